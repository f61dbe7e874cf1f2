"""CSV and TSV files."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedloom.data.dataset import Array
from fedloom.data.settings import DataSettings
from fedloom.data.tables.layout import SEPARATORS, Layout, find_layout, named_width
from fedloom.data.tables.table import Table, check_extent
from fedloom.errors import InputError

MAX_LINE = 16 << 20
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 100, 1 << 19
_BLOCK_CELLS = 1 << 19

Record = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


def read_delimited(
    path: Path, settings: DataSettings, expected: Collection[str], training: bool
) -> Table:
    """The settings describe the training file. For another file they are only hints."""
    if settings.separator in ('"', "\r", "\n"):
        raise InputError(f"data.separator: {settings.separator!r} cannot separate cells")
    lines = _lines(path, settings.encoding)
    sample = _sample(lines, settings.header_line or 1)
    if not any(line.strip() for line in sample):
        raise InputError(f"{path} is empty")
    if training:
        separators = settings.separator or SEPARATORS
        layout = find_layout(sample, separators, settings.header_line, expected)
    else:
        layout = find_layout(sample, SEPARATORS + (settings.separator or ""), None, expected)
    records = _records(path, islice(chain(sample, lines), layout.header_line - 1, None), layout)
    header = next(records, (0, []))[1]
    if not (width := named_width(header)):
        raise InputError(
            f"{path}, line {layout.header_line}: there are no column names here. "
            "Set data.header_line to the line that has them."
        )
    check_extent(str(path), 0, width)
    blocks, places, rows = [], [np.empty(0, np.int64)], 0
    while block := _block(path, records, width, layout):
        blocks.append(block[0])
        places.append(block[1])
        check_extent(str(path), rows := rows + len(block[1]), width)
    pieces = list(zip(blocks, map(len, places[1:]), strict=True))
    columns = [
        pa.chunked_array([cells.slice(n * size, size) for cells, size in pieces], pa.large_string())
        for n in range(width)
    ]
    place = np.concatenate(places)
    return Table(str(path), header[:width], columns, place, layout.separator, layout.header_line)


def _lines(path: Path, encoding: str) -> Iterator[str]:
    number = 0
    remedy = 'Save it as UTF-8, or set data.encoding, such as to "cp1252" or "utf-16".'
    try:
        with path.open(encoding=encoding, newline="") as file:
            while line := file.readline(MAX_LINE):
                number += 1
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


def _records(path: Path, lines: Iterable[str], layout: Layout) -> Iterator[Record]:
    # Only strict reading notices an unclosed quote, but it allows no padding after a closed one.
    padding = re.compile(rf'" +(?={re.escape(layout.separator)}|[\r\n]|$)')
    lines = (padding.sub('"', line) if '" ' in line else line for line in lines)
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True, strict=True)
    line = layout.header_line
    try:
        for cells in reader:
            yield line, cells
            line = layout.header_line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quote is not closed where its cell ends, or a cell is too "
            f'long ({error}). Close the quote, and write a quote within a cell as "".'
        ) from None


def _block(
    path: Path, records: Iterator[Record], width: int, layout: Layout
) -> tuple[pa.Array, Array] | None:
    """The next rows that are not blank: their cells, one column after another, and their lines."""
    flat: list[str] = []
    lines, ends = [], []
    for line, row in records:
        if row:
            flat += row
            lines.append(line)
            ends.append(len(flat))
            if len(flat) >= max(_BLOCK_CELLS, 100 * width):
                break
    if not flat:
        return None
    cells = pc.utf8_trim_whitespace(pa.array(flat, pa.large_string()))
    filled = pc.binary_length(cells).to_numpy() > 0
    sizes = np.diff(ends, prepend=0)
    starts = np.array(ends) - sizes
    reach = np.maximum.reduceat(filled * np.arange(1, len(flat) + 1), starts) - starts
    kept = reach > 0
    if (ragged := kept & ((sizes < width) | (reach > width))).any():
        first = ragged.argmax()
        raise InputError(
            f"{path}, line {lines[first]}: {width} columns are named in line {layout.header_line}, "
            f"and this row has {sizes[first]}. Mend or remove it, and quote any cell that contains "
            f"{layout.separator!r}. If the row is sound, set data.separator or data.header_line."
        )
    order = (np.arange(width)[:, None] + starts[kept]).ravel()
    return cells.take(pa.array(order, mask=~filled[order])), np.array(lines)[kept]
