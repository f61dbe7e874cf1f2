"""From a table's input columns to rows of features."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedloom.data.dataset import Array
from fedloom.data.labels import fold, natural_order
from fedloom.data.limits import MAX_CATEGORIES, check_size
from fedloom.data.questions import some
from fedloom.data.schema import Column
from fedloom.data.settings import DataSettings
from fedloom.data.tables.kinds import DATE, kind_of
from fedloom.data.tables.names import Names, name_key, names_of
from fedloom.data.tables.numbers import Numbers, cells_of, is_typed_number
from fedloom.data.tables.table import Table
from fedloom.errors import InputError


@dataclass(frozen=True)
class Features:
    """Input columns that have been read, but not yet encoded."""

    origin: str
    columns: dict[str, Array | Names]

    def empty_rows(self) -> Array:
        """Whether each row has no value in any input."""
        columns = self.columns.values()
        empty = [v.codes < 0 if isinstance(v, Names) else np.isnan(v) for v in columns]
        return np.asarray(np.all(empty, 0))

    def fit(self, rows: Array) -> tuple[tuple[Column, ...], list[str]]:
        """The encoding that suits these rows, and notes."""
        columns, empty = [], []
        for name, values in self.columns.items():
            if isinstance(values, Names):
                seen = [values.names[n] for n in np.unique(values.codes[rows]) if n >= 0]
                column = Column(name=name, categories=tuple(natural_order(seen)))
                filled = bool(seen)
            else:
                gaps = np.isnan(values[rows])
                column, filled = Column(name=name, gaps=bool(gaps.any())), not gaps.all()
            if filled:
                columns.append(column)
            else:
                empty.append(name)
        if not columns:
            raise InputError(
                f"{self.origin} has no column with values to learn from, beside those that the "
                "settings name. Check data.ignore and data.separator."
            )
        note = f"Columns that are empty in all training rows are left out: {some(empty)}."
        return tuple(columns), [note] if empty else []

    def encode(self, columns: Sequence[Column], rows: Array) -> tuple[Array, list[str]]:
        """The features, and notes on categories that ``columns`` do not list."""
        widths = [len(column.numeric) for column in columns]
        widest = columns[widths.index(max(widths))].name
        numbers = (each for each in self.columns.values() if not isinstance(each, Names))
        dtype = np.result_type(np.float32, *{each.dtype for each in numbers})
        check_size(
            f"{self.origin}: {len(rows):,} rows of {sum(widths):,} features ({max(widths):,} from "
            f"column '{widest}', which data.ignore can leave out)",
            dtype.itemsize * len(rows) * sum(widths),
        )
        features, notes, start = np.zeros((len(rows), sum(widths)), dtype), [], 0
        for column, width in zip(columns, widths, strict=True):
            values = self.columns[column.name]
            if isinstance(values, Names):
                codes = values.codes[rows]
                places = _places(values.names, column.categories or ())[codes]
                known = places >= 0
                features[known, start + places[known]] = 1
                if len(unseen := codes[~known & (codes >= 0)]):
                    names = natural_order(values.names[n] for n in np.unique(unseen))
                    notes.append(
                        f"Column '{column.name}' has a category that training does not know in "
                        f"{len(unseen):,} of {len(rows):,} rows, read as empty: {some(names)}."
                    )
            else:
                features[:, start] = values[rows]
                if column.gaps:
                    features[:, start + 1] = np.isnan(features[:, start])
            start += width
        return features, notes


def unknown_counts(note: str) -> tuple[int, int]:
    """Of a note from `Features.encode`, the rows with an unknown category, and all the rows."""
    found = re.search(r"does not know in ([\d,]+) of ([\d,]+) rows", note)
    return (int(found[1].replace(",", "")), int(found[2].replace(",", ""))) if found else (0, 0)


def declared_features(
    table: Table, columns: Sequence[Column], settings: DataSettings, numbers: Numbers
) -> Features:
    if not columns:
        raise InputError("data.schema.columns: list at least one column, or remove the key")
    own = {column.name: table.find(column.name, "data.schema.columns") for column in columns}
    for column in columns:
        if column.categories is None:
            numbers.add(own[column.name])
    values = numbers.values()
    read: dict[str, Array | Names] = {
        column.name: values[own[column.name]]
        if column.categories is None
        else names_of(table, own[column.name], settings.missing_in(column.name))
        for column in columns
    }
    return Features(table.origin, read)


def found_features(
    table: Table, names: Sequence[str], settings: DataSettings, numbers: Numbers
) -> Features:
    categorical = {table.find(name, "data.categorical") for name in settings.categorical}
    read: dict[str, Array | Names] = {}
    for name in names:
        if name in categorical:
            read[name] = _categories(table, name, settings)
        elif is_typed_number(table, name):
            numbers.add(name)
        elif (
            kind := kind_of(cells := cells_of(table, name, settings.missing_in(name)))
        ) == "category":
            read[name] = _categories(table, name, settings)
        elif kind == "date":
            raise InputError(
                f"{table.cell(name, cells.match(DATE)[cells.codes])}, and dates and times are not "
                "read as inputs. List the column in data.ignore, or turn it into a number, such "
                "as an age or a count of days. If it holds codes, list it in data.categorical."
            )
        elif kind == "id":
            raise InputError(
                f"{table.cell(name, ~cells.empty[cells.codes])}, and another text on nearly every "
                "row, so nothing can be learnt from it. Name it in data.id, or list it in "
                "data.ignore. If it lists image files, name it in data.image."
            )
        else:
            numbers.add(name, cells)
    read |= numbers.values()
    return Features(table.origin, {name: read[name] for name in names})


def _categories(table: Table, name: str, settings: DataSettings) -> Names:
    found = names_of(table, name, settings.missing_in(name))
    if len(found.names) > MAX_CATEGORIES:
        raise InputError(
            f"{table.origin}: column '{name}' has {len(found.names):,} categories, and the limit "
            f"is {MAX_CATEGORIES:,}. Merge some, or list the column in data.ignore."
        )
    return found


def _places(names: Sequence[str], categories: Sequence[str]) -> Array:
    """Each name's place among the categories, or -1. The last entry serves the empty cells."""
    places = {name_key(name, None): n for n, name in enumerate(categories)}
    places |= {fold(name): n for n, name in enumerate(categories)}
    return np.array([*(places.get(fold(name), -1) for name in names), -1])
