"""Hugging Face ``datasets`` objects, and the folders that ``save_to_disk`` writes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.arrays import SPLIT_NAMES, from_arrays
from fedloom.data.cache import gathered
from fedloom.data.dataset import Array, Selection
from fedloom.data.images import Embedded, File, read_images
from fedloom.data.labels import fold
from fedloom.data.objects import as_array
from fedloom.data.schema import Schema
from fedloom.data.settings import DataSettings
from fedloom.data.source import Source
from fedloom.errors import InputError, lacks_extra
from fedloom.settings import suggest

_SPLIT = "split of the data set"


def is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (folder / "dataset_info.json").is_file()


def is_object(data: object) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__)


def splits_of(data: Any) -> dict[str, Any]:
    """The data set's splits, under our names."""
    try:
        import datasets
    except ImportError:
        raise lacks_extra(f"{data} is a Hugging Face data set, which", "hub") from None
    if isinstance(data, Path):
        try:
            data = datasets.load_from_disk(str(data))
        except (OSError, ValueError, KeyError, IndexError) as error:
            raise InputError(
                f"{data} is damaged, or was not written by save_to_disk: {error}"
            ) from None
    parts = data if isinstance(data, Mapping) else {"train": data}
    splits = {
        SPLIT_NAMES[name.lower()]: part
        for name, part in parts.items()
        if name.lower() in SPLIT_NAMES
    }
    if not splits or not all(isinstance(part, datasets.Dataset) for part in splits.values()):
        raise InputError(
            "data: a Hugging Face data set needs a train split, and cannot be streamed"
        )
    return {name: part.with_format(None) for name, part in splits.items()}


def huggingface_source(data: Any, settings: DataSettings) -> Source:
    import datasets

    splits = splits_of(data)
    origin = str(data) if isinstance(data, Path) else "data"
    whole = datasets.concatenate_datasets(list(splits.values()))
    which = np.repeat(list(splits), [len(part) for part in splits.values()])
    label = settings.label or (None if settings.models_language else _label_column(whole))
    roles = {"labels": label, "groups": settings.group, "together": settings.keep_together}
    roles = {role: _column(whole, name) for role, name in roles.items() if isinstance(name, str)}
    if (column := input_column(whole, settings, roles.values())) is None:
        from fedloom.data.tables import table_source

        changes = {"label": label} | ({"split": _SPLIT} if len(splits) > 1 else {})
        frame = as_frame(whole).assign(**{_SPLIT: which} if len(splits) > 1 else {})
        return table_source(frame, settings.model_copy(update=changes))
    rows, labels, schema, notes = _labels(whole, settings.model_copy(update={"label": label}))
    columns = {r: as_array(list(whole[name]))[rows] for r, name in roles.items() if r != "labels"}
    which, (inputs, remarks) = which[rows], read_column(whole, column, settings.declared, origin)
    # Inputs that are mapped from disk stay there: the splits hold their row numbers at first.
    arrays = {
        f"{name}_{role}": values[which == name]
        for name in splits
        for role, values in (columns | {"inputs": rows, "labels": labels}).items()
    }
    names = {"class_names": np.array(schema.classes)} if schema.classes else {}
    source = from_arrays(arrays | names, origin)
    parts = {
        n: replace(s, inputs=Selection(inputs, s.inputs[:][:, 0])) for n, s in source.splits.items()
    }
    bits = (
        8 * inputs.itemsize if inputs.ndim == 4 and inputs.dtype in (np.uint8, np.uint16) else None
    )
    schema = source.schema.model_copy(update={"bits": bits, "targets": schema.targets})
    return Source(origin, parts, schema, (*notes, *remarks))


def _labels(dataset: Any, settings: DataSettings) -> tuple[Array, Array, Schema, list[str]]:
    """The rows that have labels, those labels, their names, and notes."""
    columns = [_column(dataset, name) for name in settings.labels]
    if settings.numeric_labels and all(_is_plain(dataset.features[name]) for name in columns):
        from fedloom.data.tables import table_targets

        split, schema, notes = table_targets(as_frame(dataset.select_columns(columns)), settings)
        return split.inputs[:], split.labels, schema, notes
    values = [as_array(list(dataset[name])) for name in columns]
    if isinstance(settings.label, str):
        labels, names = values[0], getattr(dataset.features[columns[0]], "names", None)
    else:
        labels, names = np.stack(values, 1), columns
    return np.arange(len(dataset)), labels, Schema.model_construct(classes=names), []


def _is_plain(feature: Any) -> bool:
    return type(feature).__name__ in ("Value", "ClassLabel")


def input_column(dataset: Any, settings: DataSettings, taken: Any = ()) -> str | None:
    """The column of images or of arrays. A data set with none is a table."""
    if settings.image or settings.texts:
        return _column(dataset, settings.image) if settings.image else None
    skipped = {fold(name) for name in (*taken, *settings.ignore)}
    found = [
        name
        for name, feature in dataset.features.items()
        if fold(name) not in skipped
        and (not settings.inputs or fold(name) in map(fold, settings.inputs))
        and not _is_plain(feature)
    ]
    if len(found) > 1:
        raise InputError(
            f"data.ignore: {' and '.join(found)} could each be the input. Ignore all but one."
        )
    return str(found[0]) if found else None


def read_column(
    dataset: Any, column: str, declared: Schema, origin: str
) -> tuple[Array, tuple[str, ...]]:
    import datasets

    what = f"{origin}: {column}"
    if isinstance(dataset.features[column], datasets.Image):
        raw = dataset.select_columns(column).cast_column(column, datasets.Image(decode=False))
        return read_images(_Files(raw, column, what), declared, what)
    rows = dataset.select_columns(column).with_format("numpy")
    first = np.asarray(rows[0][column])

    def blocks() -> Iterator[Array]:
        for start in range(0, len(rows), 256):
            block = rows[start : start + 256][column]
            if block.dtype.kind not in "biuf" or block.shape[1:] != first.shape:
                raise InputError(
                    f"{what}: rows from {start} are not all numbers of shape {first.shape}"
                )
            yield block

    return gathered(what, (len(rows), *first.shape), np.float32, blocks, None), ()


def as_frame(dataset: Any) -> Any:
    """A table, with names in place of numbered classes."""
    frame = dataset.to_pandas()
    for name, feature in dataset.features.items():
        if names := getattr(feature, "names", None):
            frame[name] = frame[name].map(dict(enumerate(names)))
    return frame


def _label_column(dataset: Any) -> str:
    named = [name for name in dataset.features if fold(name) in ("label", "labels")]
    named = named or [name for name, f in dataset.features.items() if hasattr(f, "names")]
    if len(named) != 1:
        raise InputError(f"data.label: name the label column, one of {', '.join(dataset.features)}")
    return str(named[0])


def _column(dataset: Any, name: str) -> str:
    columns: dict[str, str] = {fold(column): column for column in dataset.features}
    if fold(name) not in columns:
        raise InputError(f"data: there is no column '{name}'. {suggest(name, columns.values())}")
    return columns[fold(name)]


class _Files(Sequence[File]):
    """A column of image files, read as they are asked for."""

    def __init__(self, rows: Any, column: str, what: str) -> None:
        self._rows, self._column, self._what = rows, column, what

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: Any) -> Any:
        if (cell := self._rows[row][self._column]) is None:
            raise InputError(f"{self._what}: row {row} has no image")
        return (
            Embedded(f"{self._what}, row {row}", cell["bytes"])
            if cell["bytes"]
            else Path(cell["path"])
        )
