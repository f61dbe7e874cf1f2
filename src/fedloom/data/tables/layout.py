"""Where a text table's column names stand, and what separates its cells."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import median_high

from fedloom.data.tables.table import bare

# The comma is last, and so loses ties, because it also occurs within numbers.
SEPARATORS = "\t;|,"


@dataclass(frozen=True)
class Layout:
    separator: str
    header_line: int
    evidence: tuple[int, int]
    """How many expected names the header has, and how many lines agree on the number of cells."""


def find_layout(
    lines: Sequence[str], separators: str, header_line: int | None, expected: Collection[str]
) -> Layout:
    """The reading that best suits a file's first lines and the names that are expected in it."""
    if stated := re.fullmatch(r'"?sep=(.)"?[\s,;]*', lines[0], re.IGNORECASE):
        separators = stated[1] if len(separators) > 1 else separators
        lines = ["", *lines[1:]]
    names = set(map(bare, expected))
    layouts = [_layout(lines, separator, header_line, names) for separator in separators]
    return max(layouts, key=lambda layout: layout.evidence)


def _layout(
    lines: Sequence[str], separator: str, header_line: int | None, names: set[str]
) -> Layout:
    first = header_line or 1
    cells = {n: _cells(line, separator) for n, line in enumerate(lines[first - 1 :], first)}
    rows = {n: row for n, row in cells.items() if any(row)}
    if not rows:
        return Layout(separator, first, (0, 0))
    reach = {n: named_width(row) for n, row in rows.items()}
    width = median_high(reach.values())

    def promise(n: int) -> tuple[int, bool]:
        # A title leaves cells empty. A header may leave only the first, above an index.
        full = reach[n] >= width and all(rows[n][1:width])
        found = len(names.intersection(map(bare, rows[n]))) if names else 0
        return found, full

    header = min(rows) if header_line else max(rows, key=promise)
    below = Counter(len(row) for n, row in rows.items() if n > header and len(row) > 1)
    agreeing = 1 + max(below.values(), default=0) if len(rows[header]) > 1 else 0
    return Layout(separator, header, (promise(header)[0], agreeing))


def named_width(row: Sequence[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    return next((n for n in range(len(row), 0, -1) if row[n - 1].strip()), 0)


def _cells(line: str, separator: str) -> list[str]:
    try:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in row]
