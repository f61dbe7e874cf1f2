"""Arrays under MedMNIST's keys become a checked data set."""

from collections.abc import Mapping

import numpy as np

from fedloom.data.dataset import Array, Dataset, Schema, Split, row_blocks
from fedloom.data.limits import MAX_CLASSES
from fedloom.errors import InputError


def from_arrays(arrays: Mapping[str, Array], origin: str) -> Dataset:
    train, test = (_split(arrays, name, origin) for name in ("train", "test"))
    validation = _split(arrays, "val", origin) if "val_labels" in arrays else None
    splits = list(filter(None, (train, test, validation)))
    if len({split.inputs.shape[1:] for split in splits}) > 1:
        shapes = " and ".join(str(split.inputs.shape[1:]) for split in splits)
        raise InputError(f"{origin}: the splits' samples differ in shape: {shapes}")
    count = max(int(split.labels.max()) for split in splits) + 1
    names = arrays.get("class_names", np.arange(min(count, MAX_CLASSES)))
    if count > len(names):
        raise InputError(f"{origin}: a label is {count - 1}, but there are {len(names)} classes")
    fixed = "train_images" in arrays and train.inputs.dtype == np.uint8
    schema = Schema(
        classes=tuple(map(str, names)),
        shape=train.inputs.shape[1:],
        task="single-label",
        mean=(0.0,) if fixed else None,
        std=(255.0,) if fixed else None,
    )
    return Dataset(train, test, validation, schema)


def _split(arrays: Mapping[str, Array], name: str, origin: str) -> Split:
    key = f"{name}_images" if f"{name}_images" in arrays else f"{name}_features"
    if key not in arrays or f"{name}_labels" not in arrays:
        raise InputError(
            f"{origin} needs {name}_images (or {name}_features) and {name}_labels. "
            f"It has: {', '.join(arrays) or 'nothing'}."
        )
    inputs, labels = arrays[key], arrays[f"{name}_labels"].reshape(-1)
    if len(inputs) != len(labels) or not len(labels):
        raise InputError(f"{origin}: {key} has {len(inputs)} rows and its labels {len(labels)}")
    if labels.dtype.kind not in "iu" or labels.min() < 0:
        raise InputError(f"{origin}: {name}_labels must be whole numbers from 0")
    for rows in row_blocks(inputs) if inputs.dtype.kind == "f" else ():
        if len(bad := np.argwhere(~np.isfinite(inputs[rows]))):
            raise InputError(f"{origin}: row {rows.start + bad[0, 0]} of {key} is not finite")
    grey = key.endswith("images") and inputs.ndim == 3
    inputs = inputs[:, None] if grey else np.moveaxis(inputs, -1, 1)
    return Split(inputs, labels.astype(np.int64), arrays.get(f"{name}_groups"))
