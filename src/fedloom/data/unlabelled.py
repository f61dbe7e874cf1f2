"""New samples for a trained model, read as its training data was."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from fedloom.data import huggingface
from fedloom.data.arrays import channels_first, plain_key
from fedloom.data.dataset import Array, Selection
from fedloom.data.fields import arrays_in, check_fields, records
from fedloom.data.filenames import readable
from fedloom.data.folders import image_files
from fedloom.data.idx import idx_files, read_idx
from fedloom.data.images import SUFFIXES, read_images, size_of
from fedloom.data.loading import is_huggingface, is_table
from fedloom.data.npz import read_npy, read_npz
from fedloom.data.objects import as_array, read_samples
from fedloom.data.pairs import without_masks
from fedloom.data.prepare import check_finite
from fedloom.data.schema import Schema
from fedloom.data.settings import DataSettings
from fedloom.data.text import as_texts
from fedloom.errors import InputError


@dataclass(frozen=True)
class Unlabelled:
    inputs: Array | Selection
    """Unscaled, channels first."""
    ids: list[str] | None = None
    notes: tuple[str, ...] = ()
    sizes: list[tuple[int, int]] | None = None
    """Where masks are predicted from files, each image's own height and width."""


def read_unlabelled(data: Any, settings: DataSettings, schema: Schema) -> Unlabelled:
    """Of a source that has splits, the test split is read."""
    what = str(data) if isinstance(data, Path) else "the input"
    if isinstance(data, Path) and not data.exists():
        raise InputError(f"There is no file or folder {data}")
    if schema.is_text and isinstance(data, list | tuple | np.ndarray):
        return _texts(list(data))
    if is_huggingface(data):
        splits = huggingface.splits_of(data)
        dataset = splits.get("test", next(iter(splits.values())))
        if schema.columns is None and (column := huggingface.input_column(dataset, settings)):
            return _fitted(huggingface.read_column(dataset, column, schema, what)[0], schema, what)
        data = huggingface.as_frame(dataset)
    if isinstance(data, Path) and data.suffix.lower() in SUFFIXES and data.is_file():
        return _images([data], data.parent, schema, ())
    if is_table(data) and (schema.columns is not None or settings.image or settings.texts):
        from fedloom.data.tables import table_inputs

        ids, inputs, notes = table_inputs(data, settings, schema)
        return Unlabelled(inputs, ids, notes)
    if schema.is_text:
        raise InputError(f"{what} is not text. Give a table with its column, or a list of strings")
    if schema.columns is not None or is_table(data):
        learnt = "a table" if schema.columns is not None else f"samples of shape {schema.shape}"
        raise InputError(f"{what} is another kind of data: this model learnt from {learnt}")
    if isinstance(data, Dataset):
        return _fitted(read_samples(data, what)[0], schema, what)
    if isinstance(data, Mapping):
        return _from_keys({key: as_array(value) for key, value in data.items()}, schema, what)
    if not isinstance(data, Path):
        return _fitted(as_array(data), schema, what)
    if data.suffix.lower() == ".npy":
        return _fitted(read_npy(data), schema, what, last=True)
    if data.is_file():
        return _from_keys(read_npz(data), schema, what)
    if files := idx_files(data):
        return _from_keys({key: read_idx(file) for key, file in files.items()}, schema, what)
    images, notes = image_files(data)
    images, skipped = without_masks(images, data) if schema.extent else (images, ())
    return _images(images, data, schema, notes + skipped)


def _texts(given: list[Any]) -> Unlabelled:
    for row in (row for row, text in enumerate(given) if not isinstance(text, str)):
        raise InputError(f"This model reads text, and item {row} is a {type(given[row]).__name__}")
    return Unlabelled(as_texts([text.strip() for text in given]))


def _images(files: list[Path], root: Path, schema: Schema, notes: tuple[str, ...]) -> Unlabelled:
    if schema.bits is None:
        raise InputError(f"{files[0]} is an image file, but this model learnt from other data")
    ids = [readable(file.relative_to(root).as_posix()) for file in files]
    inputs = read_images(files, schema, str(root))[0]
    return Unlabelled(inputs, ids, notes, list(map(size_of, files)) if schema.extent else None)


def _from_keys(given: Mapping[str, Array], schema: Schema, what: str) -> Unlabelled:
    if schema.fields and schema.fields.keys() & given.keys():
        return _fitted(records(given, what), schema, what)
    arrays = {plain_key(key): array for key, array in given.items()}
    keys = [
        f"{s}_{kind}" for s in ("test", "val", "train") for kind in ("images", "features", "inputs")
    ]
    present = [key for key in keys if key in arrays] or list(arrays) * (len(arrays) == 1)
    if not present:
        raise InputError(
            f"{what} needs one array, or test_images or test_features. It has: {', '.join(given)}."
        )
    fitted = _fitted(arrays[present[0]], schema, what, last=not present[0].endswith("inputs"))
    return Unlabelled(fitted.inputs, notes=(f"Labelling {present[0]}.",) * (len(present) > 1))


def _fitted(array: Array, schema: Schema, what: str, last: bool = False) -> Unlabelled:
    """Channels may be first or last, and a lone sample needs no axis of its own."""
    if schema.fields or array.dtype.names:
        array = records(arrays_in(array), what) if array.dtype.names else array
        check_fields(what, array.dtype, schema.fields)
        check_finite(array, what)
        return Unlabelled(array)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise InputError(f"{what} must hold numbers, with a row for each sample")
    views = []
    for rows in (array, array[None]):
        moved = channels_first(rows, "features")
        views += [moved, rows, rows[:, None]] if last else [rows, moved, rows[:, None]]
    if array.ndim > 2 and array.shape[1] == 1:
        # An axis for one channel, where the training data had none.
        lone = [array[:, 0], channels_first(array[:, 0], "features")]
        views += lone[::-1] if last else lone
    inputs = next((view for view in views if view.shape[1:] == schema.shape), None)
    if inputs is None:
        raise InputError(
            f"{what} has samples of shape {array.shape[1:]}, but the model takes {schema.shape} "
            "(channels first)"
        )
    if schema.bits and array.dtype != f"uint{schema.bits}":
        raise InputError(
            f"{what} holds {array.dtype}, but the model learnt from raw pixels of "
            f"uint{schema.bits}, and scales them itself"
        )
    check_finite(inputs, what)
    return Unlabelled(inputs)
