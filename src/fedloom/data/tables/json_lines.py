"""JSON Lines: an object on each line, plain or compressed with gzip."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedloom.data.tables.delimited import lines_of
from fedloom.data.tables.table import Table, check_extent
from fedloom.errors import InputError

SUFFIXES = ".jsonl", ".ndjson"


def read_json_lines(path: Path, encoding: str) -> Table:
    """Every cell becomes the text that a CSV file would hold, so both give the same samples."""
    rows: list[dict[str, Any]] = []
    places: list[int] = []
    names: dict[str, None] = {}
    for number, line in enumerate(lines_of(path, encoding), 1):
        if line.strip() and (row := _object(line, f"{path}, line {number}")):
            rows.append(row)
            places.append(number)
            names |= dict.fromkeys(row)
            check_extent(str(path), len(rows), len(names))
    try:
        columns = [_column([row.get(name) for row in rows]) for name in names]
    except UnicodeError as error:
        raise InputError(f"{path} holds an escape that is no character: {error}") from None
    return Table(str(path), list(names), columns, np.array(places, np.int64), unit="line")


def _object(line: str, place: str) -> dict[str, Any]:
    try:
        row = json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", "it is nested too deep")
        raise InputError(f"{place} is not JSON ({problem}). Each line is one object.") from None
    if not isinstance(row, dict):
        raise InputError(f'{place} is no object. Each line is one, such as {{"text": "Hello"}}.')
    return row


def _column(cells: list[Any]) -> pa.ChunkedArray:
    if any(isinstance(cell, list | dict) for cell in cells):
        # The column can then be ignored, and is refused by name wherever it is used.
        return pa.chunked_array([[[json.dumps(cell)] for cell in cells]])
    words = [str(cell).lower() if isinstance(cell, bool) else cell or None for cell in cells]
    return pa.chunked_array([pa.array(words, pa.large_string())])
