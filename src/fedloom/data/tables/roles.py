"""The columns that are not features: labels, owners, the split and image files."""

import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedloom.data.dataset import Array
from fedloom.data.labels import fold
from fedloom.data.settings import DataSettings
from fedloom.data.tables.names import as_strings, required_names
from fedloom.data.tables.numbers import NO_NUMBER
from fedloom.data.tables.table import Table
from fedloom.errors import InputError

SPLITS = {"train": 0, "training": 0, "test": 2, "testing": 2} | dict.fromkeys(
    ("val", "valid", "validate", "validation", "dev"), 1
)
SWITCHES = {"0": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}
_MOST_GRADES = 20


def label_names(settings: DataSettings) -> tuple[str, ...]:
    return (settings.label,) if isinstance(settings.label, str) else settings.label or ()


def named_columns(settings: DataSettings) -> list[tuple[str, str]]:
    """Each column that the settings keep out of the features, with its key."""
    keys = "group", "keep_together", "split", "id", "image"
    return [
        *((name, "data.label") for name in label_names(settings)),
        *((name, f"data.{key}") for key in keys if (name := getattr(settings, key))),
        *((name, "data.ignore") for name in settings.ignore),
    ]


def read_labels(table: Table, settings: DataSettings) -> Array:
    columns = [table.find(name, "data.label") for name in label_names(settings)]
    if len(set(columns)) < len(columns):
        raise InputError("data.label: a column is listed twice")
    if len(columns) > 1:
        what = "0 or 1, true or false, or yes or no"
        return np.stack([_choices(table, name, settings, SWITCHES, what) for name in columns], 1)
    [column] = columns
    found = required_names(table, column, settings.missing, "a label")
    fractions = np.array(
        ["." in n and n.lstrip("-").replace(".", "", 1).isdigit() for n in found.names]
    )
    if fractions.sum() > _MOST_GRADES and fractions.mean() > 0.5:
        raise InputError(
            f"{table.cell(column, fractions[found.codes])}, one of {len(fractions):,} different "
            "numbers, but labels name classes. Bin them, or name another column in data.label."
        )
    table.notes += [
        f"'{name}' in column '{column}' is read as a class. If it means no label, remove its rows."
        for name in found.names
        if fold(name) in NO_NUMBER - {"none", "-"}
    ]
    return as_strings(table, column, found)


def read_owners(table: Table, settings: DataSettings, key: str) -> Array | None:
    if not (name := getattr(settings, key)):
        return None
    column = table.find(name, f"data.{key}")
    found = required_names(table, column, settings.missing, f"a value for data.{key}")
    return as_strings(table, column, found)


def read_split(table: Table, settings: DataSettings, name: str) -> dict[str, Array]:
    """The rows of each split."""
    column = table.find(name, "data.split")
    parts = _choices(table, column, settings, SPLITS, "train, val or test")
    return {part: np.flatnonzero(parts == SPLITS[part]) for part in ("train", "val", "test")}


def image_paths(table: Table, column: str, folder: Path) -> list[Path]:
    paths = [_image_path(folder, text) for text in table.text(column)]
    if any(lost := [path is None for path in paths]):
        raise InputError(
            f"{table.cell(column, np.array(lost))}, so it names no file. Paths are relative to "
            f"{folder.resolve()}, and {sum(lost):,} of the {len(lost):,} lead nowhere."
        )
    return [path for path in paths if path]


def _image_path(folder: Path, text: str) -> Path | None:
    # The table may have been written on Windows, or on a system that stores accents another way.
    forward = text.replace("\\", "/")
    forms = text, unicodedata.normalize("NFC", forward), unicodedata.normalize("NFD", forward)
    # Unlike Path.is_file, this does not raise on a text that is too long to be a path.
    return next(filter(os.path.isfile, (folder / form for form in forms)), None)


def _choices(
    table: Table, column: str, settings: DataSettings, known: Mapping[str, int], what: str
) -> Array:
    found = required_names(table, column, settings.missing, what)
    values = np.array([known.get(fold(name), -1) for name in found.names], np.int8)[found.codes]
    if (values < 0).any():
        raise InputError(f"{table.cell(column, values < 0)}, but must be {what}.")
    return np.asarray(values)
