"""CSV and TSV files, plain or compressed with gzip."""

import csv
import gzip
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from fedloom.data.settings import DataSettings
from fedloom.data.tables.layout import SEPARATORS, Record, find_layout
from fedloom.data.tables.records import table_of
from fedloom.data.tables.table import MAX_FILE_BYTES, Table
from fedloom.errors import InputError

MAX_LINE = 16 << 20
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 100, 1 << 19
_TERMINATED = re.compile(r"([^;,\t|]*[,\t|][^;]*);\s*")


def read_delimited(
    path: Path, settings: DataSettings, expected: Collection[str], training: bool
) -> Table:
    """The settings describe the training file. For another file they are only hints."""
    if settings.separator in ('"', "\r", "\n"):
        raise InputError(f"data.separator: {settings.separator!r} cannot separate cells")
    lines = lines_of(path, settings.encoding)
    sample = _sample(lines, settings.header_line or 1)
    if not any(line.strip() for line in sample):
        raise InputError(f"{path} is empty")
    if settings.separator != ";" and _end_in_semicolons(sample):
        sample, lines = list(map(_unterminated, sample)), map(_unterminated, lines)
    # Without a header, a cell that holds 3 is no sign of the column named 3.
    names = () if settings.header is False else expected
    if training:
        layout = find_layout(sample, settings.separator or SEPARATORS, settings.header_line, names)
    else:
        layout = find_layout(sample, SEPARATORS + (settings.separator or ""), None, names)
    start = layout.start(settings, expected, training)
    rest = islice(chain(sample, lines), start - 1, None)
    records = _records(path, rest, layout.separator or ",", start)
    return table_of(str(path), layout, records, settings, expected, training)


def _end_in_semicolons(lines: list[str]) -> bool:
    """Data loggers end each record with one, and separate its cells with something else."""
    marked = [line for line in lines if ";" in line]
    most = 2 * len(marked) > sum(bool(line.strip()) for line in lines)
    return most and all(map(_TERMINATED.fullmatch, marked))


def _unterminated(line: str) -> str:
    return line.rstrip().removesuffix(";") + "\n" if ";" in line else line


def lines_of(path: Path, encoding: str) -> Iterator[str]:
    number = size = 0
    opened = gzip.open if path.suffix.lower() == ".gz" else open
    remedy = 'Save it as UTF-8, or set data.encoding, such as to "cp1252" or "utf-16".'
    try:
        with opened(path, "rt", encoding=encoding, newline="") as file:
            while line := file.readline(MAX_LINE):
                number, size = number + 1, size + len(line)
                if size > MAX_FILE_BYTES:
                    raise InputError(
                        f"{path} unpacks to more than the limit of {MAX_FILE_BYTES >> 30} GiB."
                    )
                if len(line) == MAX_LINE:
                    raise InputError(
                        f"{path}, line {number}: the limit for a line is {MAX_LINE:,} characters"
                    )
                if "\0" in line:
                    raise InputError(
                        f"{path}, line {number}: a zero byte shows that the file is damaged, or is "
                        f"not {encoding} text. {remedy}"
                    )
                yield line.removeprefix("\ufeff")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(
            f"{path} is damaged, or is not a gzip file. Copy or compress it again. ({error})"
        ) from None
    except LookupError:
        raise InputError(f"data.encoding: '{encoding}' is not a known text encoding") from None
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            number += error.object.count(b"\n", 0, error.start)
        raise InputError(f"{path}, line {number + 1}: this is not {encoding}. {remedy}") from None


def _sample(lines: Iterator[str], header_line: int) -> list[str]:
    """Enough lines to show the layout: fewer where they are long."""
    sample, filled, size = list(islice(lines, header_line - 1)), 0, 0
    for line in lines:
        sample.append(line)
        filled, size = filled + bool(line.strip(SEPARATORS + " \r\n")), size + len(line)
        if filled >= _SAMPLE_LINES or (size > _SAMPLE_CHARACTERS and filled > 10):
            break
    return sample


def _records(path: Path, lines: Iterable[str], separator: str, start: int) -> Iterator[Record]:
    # Only strict reading notices an unclosed quote, but it allows no padding after a closed one.
    padding = re.compile(rf'" +(?={re.escape(separator)}|[\r\n]|$)')
    lines = (padding.sub('"', line) if '" ' in line else line for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = start
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quote is not closed where its cell ends, or a cell is too "
            f'long ({error}). Close the quote, and write a quote within a cell as "".'
        ) from None
