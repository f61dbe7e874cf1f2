"""The choice of a reader for a table, and the tables whose columns have types."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedloom.data.labels import fold
from fedloom.data.limits import check_size
from fedloom.data.mapping import EVERY_ROW, LAYOUT, site_key
from fedloom.data.questions import Question
from fedloom.data.settings import DataSettings
from fedloom.data.site_files import SiteFiles
from fedloom.data.tables import json_lines
from fedloom.data.tables.delimited import read_delimited
from fedloom.data.tables.joined import Joined
from fedloom.data.tables.mapped import as_written, mapped, with_decimal_points
from fedloom.data.tables.table import MAX_FILE_BYTES, Table, check_extent
from fedloom.errors import InputError
from fedloom.settings import suggest

_FORMATS = (
    "Tables are read from CSV, TSV, JSON Lines and Parquet files and from .xlsx workbooks, and "
    'arrays from .npz files. Unpack it, or save it as "CSV UTF-8" or in another of these formats.'
)
_OTHER_SUFFIXES = re.compile(
    r"\.(json|xml|html?|ya?ml|toml|arff|xlsb?|ods|numbers|docx?|pdf|sav|dta|sas7bdat|xpt"
    r"|rds|rdata|mat|h5|hdf5|feather|arrow|pkl|pickle|pth?|db|sqlite3?|zip|gz|tgz|bz2|xz|zst|tar|7z"
    r"|png|jpe?g|tiff?|dcm|nii)"
)
# JSON, XML, ZIP, older Office files and gzip, under any name.
_OTHER_STARTS = re.compile(
    rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"|<\?xml|PK\x03\x04|\xd0\xcf\x11\xe0|\x1f\x8b'
)


TableLike: TypeAlias = Path | pd.DataFrame | SiteFiles


def read_table(
    table: TableLike, settings: DataSettings, expected: Collection[str], training: bool
) -> Table:
    """In the agreed names, codes and units.

    ``expected`` names help to tell a text file's header from the lines around it.
    """
    if isinstance(table, SiteFiles):
        joined = Joined(str(table), read_sites(table, settings, expected), settings, expected)
        joined.notes += table.notes
        return joined
    return mapped(_read(table, *as_written(settings, expected), training), settings, training)


def read_sites(
    files: SiteFiles, settings: DataSettings, expected: Collection[str]
) -> dict[str, Table]:
    """Each site's table, with decimal points."""
    for site in settings.sites or ():
        if site != EVERY_ROW and fold(site) not in map(fold, files.files):
            hint = suggest(site, files.files)
            raise InputError(f"data.sites: data.source has no file for '{site}'. {hint}")
    parts, questions = {}, {}
    for site, file in files.files.items():
        try:
            parts[site] = read_table(file, own := settings.at_site(site), expected, training=True)
            with_decimal_points(parts[site], own, training=True)
        except Question as question:
            questions[site] = question
        except InputError as error:
            raise _of_site(error, site) from None
        else:
            parts[site].faults = {n: _of_site(e, site) for n, e in parts[site].faults.items()}
            if doubt := parts[site].question:
                parts[site].question = _asked_of(doubt, site)
    for site, first in questions.items():
        # What every file asks is answered once.
        everywhere = [q.answers for q in questions.values()] == [first.answers] * len(files.files)
        raise first if everywhere else _asked_of(first, site)
    return parts


def _own_keys(text: str, site: str) -> str:
    """A remedy for one file belongs in its site's table."""
    keys = rf"data\.(sites\.\*|(?=({'|'.join(LAYOUT)})\b))"
    return re.sub(keys, lambda found: site_key(site) + "." * (not found[1]), text)


def _of_site(error: InputError, site: str) -> InputError:
    return InputError(_own_keys(str(error), site))


def _asked_of(question: Question, site: str) -> Question:
    answers = {
        answer: {_own_keys(key, site): value for key, value in settings.items()}
        for answer, settings in question.answers.items()
    }
    return Question(question.text, answers)


def _read(
    table: Path | pd.DataFrame, settings: DataSettings, expected: Collection[str], training: bool
) -> Table:
    if isinstance(table, pd.DataFrame):
        return _from_frame(table, training)
    try:
        check_size(str(table), table.stat().st_size, MAX_FILE_BYTES)
        with table.open("rb") as file:
            start, suffix = file.read(100), table.suffix.lower()
        if suffix in (".xlsx", ".xlsm"):
            # Only those who have workbooks should wait for their library's import.
            from fedloom.data.tables.workbook import read_workbook

            return read_workbook(table, settings, expected, training)
        if suffix in (".parquet", ".pq"):
            return _read_parquet(table, training)
        if suffix == ".gz":
            start, suffix = b"", Path(table.stem).suffix.lower()
        if suffix in json_lines.SUFFIXES:
            return json_lines.read_json_lines(table, settings.encoding)
        if _OTHER_SUFFIXES.fullmatch(suffix) or _OTHER_STARTS.match(start):
            raise InputError(f"{table} is in a format that is not read. {_FORMATS}")
        return read_delimited(table, settings, expected, training)
    except OSError as error:
        raise InputError(f"{table} cannot be read: {error.strerror}") from None


def _read_parquet(path: Path, training: bool) -> Table:
    try:
        # Arrow takes only names that are UTF-8 as text, and any as bytes.
        source = pa.OSFile(os.fsencode(path))
        about = pq.read_metadata(source)
        check_extent(str(path), about.num_rows, about.num_columns)
        size = sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups))
        check_size(f"{path}, unpacked,", size, MAX_FILE_BYTES)
        # As a dictionary, a long text that is repeated takes its room only once.
        names = [about.schema.column(n).path for n in range(about.num_columns)]
        with source:
            file = pq.ParquetFile(source, read_dictionary=names, page_checksum_verification=True)
            content = file.read()
        content.validate(full=True)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or is not a Parquet file. Copy or export it again. "
            f"({str(error).strip()})"
        ) from None
    return _typed(str(path), content.column_names, content.columns, content.num_rows, training)


def _from_frame(frame: pd.DataFrame, training: bool) -> Table:
    origin = "the data frame"
    check_extent(origin, *frame.shape)
    columns = list(frame.items())
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns += [(name, frame.index.get_level_values(name).to_series()) for name in named]
    cells = [_from_series(series) for _, series in columns]
    return _typed(origin, [str(name) for name, _ in columns], cells, len(frame), training)


def _from_series(series: pd.Series) -> pa.ChunkedArray:
    try:
        cells = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        # Mixed types are read as the text that a file would hold.
        cells = pa.array(list(map(str, series)), mask=series.isna().to_numpy())
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def _typed(
    origin: str, names: list[str], columns: list[pa.ChunkedArray], rows: int, training: bool
) -> Table:
    kept = np.full(rows, not training or any(not cells.null_count for cells in columns))
    if not kept.all():
        for cells in columns:
            kept |= cells.is_valid().to_numpy()
        columns = [cells.filter(kept) for cells in columns]
    return Table(origin, names, columns, np.flatnonzero(kept))
