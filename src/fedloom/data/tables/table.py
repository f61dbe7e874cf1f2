"""Named columns of cells, which know where in their file they stand."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedloom.data.dataset import Array
from fedloom.data.labels import bare, fold
from fedloom.data.questions import Question
from fedloom.errors import InputError
from fedloom.settings import suggest

MAX_FILE_BYTES = 4 << 30
MAX_COLUMNS = 100_000
MAX_CELLS = 500_000_000

# What pandas calls its own index, once that has been saved.
_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")


class Table:
    """``places`` are the lines of a text file or a sheet, or else row numbers."""

    def __init__(
        self,
        origin: str,
        header: Sequence[str],
        columns: Sequence[pa.ChunkedArray],
        places: Array,
        separator: str | None = None,
        header_line: int | None = None,
        unit: str = "row",
    ) -> None:
        self.origin, self.places, self.separator = origin, places, separator
        self.columns: dict[str, pa.ChunkedArray] = {}
        self.notes: list[str] = []
        self.question: Question | None = None
        """A doubt about the header, where the settings suit it all the same."""
        self.decimal: str | None = None
        """The decimal mark of all its text, once that has been rewritten."""
        self.faults: dict[str, InputError] = {}
        """By column, why its numbers could not be rewritten."""
        self.owners = np.zeros(len(places), np.int32)
        """For each row, which of several files it comes from."""
        self.is_sheet = bool(header_line) and not separator
        self._unit = "line" if header_line else unit
        self._header = f"{origin}, line {header_line}" if header_line else origin
        self.name_columns(header, columns)
        if not len(places):
            raise InputError(f"{origin} has no rows of data")

    def name_columns(self, header: Sequence[str], columns: Sequence[pa.ChunkedArray]) -> None:
        origin, self.columns = self.origin, {}
        self._folded: dict[str, str] = {}
        for number, (name, cells) in enumerate(zip(map(tidy, header), columns, strict=True), 1):
            if not name or _INDEX.fullmatch(name):
                if cells.null_count < len(cells):
                    self.notes.append(f"Column {number} of {origin} has no name, and is left out.")
            elif fold(name) in self._folded:
                raise InputError(f"{self._header}: two columns are named '{name}'. Rename one.")
            else:
                self.columns[name], self._folded[fold(name)] = cells, name
        self._bare = {bare(name): name for name in reversed(self.columns)}

    def __len__(self) -> int:
        return len(self.places)

    def keep(self, rows: Array) -> None:
        self.columns = {name: cells.filter(rows) for name, cells in self.columns.items()}
        self.places, self.owners = self.places[rows], self.owners[rows]

    def get(self, name: str) -> str | None:
        """This table's spelling of a column's name."""
        return self._folded.get(fold(name)) or self._bare.get(bare(name))

    def find(self, name: str, key: str) -> str:
        if (found := self.get(name)) is None:
            remedy = " If these are not the column names, set data.header_line or data.separator."
            raise InputError(
                f"{key}: {self._header} has no column '{name}'. "
                f"{suggest(name, self.columns)}{remedy if self.separator else ''}"
            )
        return found

    def distinct(self, name: str) -> tuple[pa.Array, Array]:
        """A column's different cells as trimmed text, and which of them each row holds."""
        cells = self.columns[name]
        try:
            if not pa.types.is_dictionary(cells.type):
                cells = pc.dictionary_encode(cells)
            coded = cells.combine_chunks()
            text = pc.utf8_trim_whitespace(coded.dictionary.cast(pa.large_string()))
        except pa.ArrowException:
            raise InputError(
                f"{self.origin}: column '{name}' holds {self.columns[name].type}, and a cell must "
                "be one number or text. Convert the column, or list it in data.ignore."
            ) from None
        text = pa.concat_arrays([text.fill_null(""), pa.array([""], text.type)])
        codes = coded.indices.cast(pa.int32()).fill_null(len(text) - 1).to_numpy()
        used = np.bincount(codes, minlength=len(text)) > 0
        return text.filter(used), (used.cumsum(dtype=np.int32) - 1)[codes]

    def text(self, name: str) -> list[str]:
        values, codes = self.distinct(name)
        return list(values.take(codes).to_pylist())

    def cell(self, name: str, marked: Array) -> str:
        """The start of a message about the first of the marked rows."""
        row = int(marked.argmax())
        value = self.columns[name][row].as_py()
        text = "" if value is None else str(value).strip()
        holds = f"holds {text[:60]!r}" if text else "is empty"
        return f"{self.place(row)}: column '{name}' {holds}"

    def place(self, row: int) -> str:
        return self.at(self.places[row])

    def at(self, place: int) -> str:
        return f"{self.origin}, {self._unit} {place}"


def tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def check_extent(origin: str, rows: int, columns: int) -> None:
    for size, limit, unit in (
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
    ):
        if size > limit:
            raise InputError(
                f"{origin} has more than {limit:,} {unit}, which is the limit for a table. "
                "Save a part of it, or save it as arrays in an .npz file."
            )
