"""A table's columns of running text."""

import math

import numpy as np

from fedloom.data.dataset import Array
from fedloom.data.settings import DataSettings
from fedloom.data.tables.table import Table
from fedloom.data.text import as_texts
from fedloom.errors import InputError

_FEWEST_WORDS, _SAMPLE = 3, 1000


def read_texts(table: Table, settings: DataSettings, training: bool) -> Array:
    """Several columns are joined by an empty line. New samples may lack all but the first."""
    first, *others = settings.texts
    names = [first, *(name for name in others if training or table.get(name))]
    columns = [_cells(table, name, "data.text") for name in names]
    texts = ["\n\n".join(filter(None, cells)) for cells in zip(*columns, strict=True)]
    if not training:
        table.notes += [
            f"{table.origin} has no column '{name}', which is taken to be empty."
            for name in others
            if name not in names
        ]
    answered = settings.response if training else None
    return as_texts(texts, _cells(table, answered, "data.response") if answered else None)


def drop_empty_texts(table: Table, settings: DataSettings) -> None:
    empty = read_texts(table, settings, training=True)[:, : 1 + bool(settings.response)] == ""
    for place, key in enumerate(("data.text", "data.response")[: empty.shape[1]]):
        if empty[:, place].all():
            raise InputError(f"{key}: this is empty in every row of {table.origin}")
    if (lacking := empty.any(1)).any():
        table.notes.append(
            f"Warning: {lacking.sum():,} of the {len(table):,} rows have no text"
            f"{' or no response' * bool(settings.response)}, and are left out. The first is "
            f"{table.place(int(lacking.argmax()))}."
        )
        table.keep(~lacking)


def is_prose(table: Table, name: str, enough: float = math.inf) -> bool:
    """Whether a column's cells have several words, and most differ, or more than ``enough`` do."""
    values, codes = table.distinct(name)
    filled = [cell for cell in values[:_SAMPLE].to_pylist() if cell]
    words = [sum(word[0].isalpha() for word in cell.split()) for cell in filled]
    return (
        len(values) > min(enough, len(codes) / 2)
        and bool(words)
        and np.median(words) >= _FEWEST_WORDS
    )


def _cells(table: Table, name: str, key: str) -> list[str]:
    return list(table.text(table.find(name, key)))
