"""A data set in memory: raw arrays, and the schema that says what they mean."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedloom.data.tasks import MultiLabel, SingleLabel, Task
from fedloom.settings import Settings

Array = NDArray[Any]
Rows = NDArray[np.int64]


class Schema(Settings):
    """What all parties agree on before training. What is left out is read from the data."""

    classes: tuple[str, ...] | None = None
    """The names of the classes, in the order of the model's outputs."""
    shape: tuple[int, ...] | None = None
    """The shape of one sample, channels first."""
    task: Literal["single-label", "multi-label"] | None = None
    """Whether a sample has one class or any number of labels."""
    mean: tuple[float, ...] | None = None
    """Subtracted from the inputs: one value, or one for each channel or feature."""
    std: tuple[float, ...] | None = None
    """Divides the inputs, likewise."""


@dataclass(frozen=True)
class Split:
    """Samples as they were read: unscaled, in their own type, channels first."""

    inputs: Array
    labels: Array
    groups: Array | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Rows) -> "Split":
        groups = None if self.groups is None else self.groups[rows]
        return Split(self.inputs[rows], self.labels[rows], groups)


@dataclass(frozen=True)
class Dataset:
    """Training, test and perhaps validation data. ``schema`` lacks at most the scaling."""

    train: Split
    test: Split
    validation: Split | None
    schema: Schema
    notes: tuple[str, ...] = field(default=())

    @property
    def classes(self) -> tuple[str, ...]:
        return self.schema.classes or ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.train.inputs.shape[1:]

    @cached_property
    def task(self) -> Task:
        return task_of(self.schema)

    def scaled(self, mean: tuple[float, ...], std: tuple[float, ...]) -> "Dataset":
        return replace(self, schema=self.schema.model_copy(update={"mean": mean, "std": std}))

    def digest(self) -> str:
        """A hash of the content, which does not depend on where it was read from."""
        digest = hashlib.sha256(self.schema.model_dump_json(exclude_none=True).encode())
        for split in filter(None, (self.train, self.test, self.validation)):
            for array in (split.inputs, split.labels, split.groups):
                if array is None:
                    continue
                digest.update(f"{array.dtype.str}{array.shape}".encode())
                for rows in row_blocks(array):
                    digest.update(np.ascontiguousarray(array[rows]).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


def task_of(schema: Schema) -> Task:
    kind = MultiLabel if schema.task == "multi-label" else SingleLabel
    return kind(len(schema.classes or ()))


def row_blocks(array: Array, values: int = 1 << 22) -> list[slice]:
    """Slices that cover the rows, so that a pass over a large array needs little memory."""
    step = max(1, values // max(1, array[:1].size))
    return [slice(start, start + step) for start in range(0, len(array), step)]
