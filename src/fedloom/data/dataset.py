"""A data set in memory: raw arrays, and the schema that says what they mean."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedloom.data.schema import SCALING, Schema
from fedloom.data.windows import Spans
from fedloom.tasks.choice import Choice
from fedloom.tasks.task import Task

Array = NDArray[Any]
Rows = NDArray[np.int64]


class Selection:
    """Some rows of an array that is too large to copy."""

    def __init__(self, array: "Array | Selection", rows: Rows) -> None:
        self._array, self._rows = array, rows
        self.shape: tuple[int, ...] = (len(rows), *array.shape[1:])
        self.dtype: np.dtype[Any] = array.dtype

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Rows | slice) -> Array:
        return np.asarray(self._array[self._rows[rows]])


class Windows(Selection):
    """Stretches of an array's rows, as (features, time). A row that they share is stored once."""

    def __init__(self, array: Array, starts: Rows, length: int) -> None:
        super().__init__(array, starts)
        self.shape = (*self.shape, length)

    def __getitem__(self, rows: Rows | slice) -> Array:
        return self._array[self._rows[rows][:, None] + np.arange(self.shape[2])].swapaxes(1, 2)


@dataclass(frozen=True)
class Split:
    """Samples as they were read: unscaled, in their own type, channels first."""

    inputs: Array | Selection
    labels: Array
    groups: Array | None = None
    """Whose sample each is."""
    together: Array | None = None
    """Samples that share a value stay on one side of every held-out share."""
    origins: Rows | None = None
    """For a selection, the rows of the source's split that it holds."""
    ids: Array | None = None
    """Until the test split is made, what decides each row's side."""
    spans: Spans | None = None
    """Of samples that are windows."""

    @property
    def numbers(self) -> Rows:
        return np.arange(len(self)) if self.origins is None else self.origins

    def last_rows(self) -> Array:
        """Of a table, a row of features for each sample. That of a window is its last."""
        blocks = (self.inputs[rows] for rows in row_blocks(self.inputs))
        return np.concatenate([each[:, :, -1].copy() if self.spans else each for each in blocks])

    def renumbered(self) -> "Split":
        return replace(self, origins=None)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Rows) -> "Split":
        mapped = isinstance(self.inputs, np.memmap | Selection)
        inputs = Selection(self.inputs, rows) if mapped else self.inputs[rows]
        groups, together = (None if a is None else a[rows] for a in (self.groups, self.together))
        return Split(
            inputs,
            self.labels[rows],
            groups,
            together,
            rows if self.origins is None else self.origins[rows],
            None if self.ids is None else self.ids[rows],
            self.spans and self.spans[rows],
        )


@dataclass(frozen=True)
class Dataset:
    """Training, test and perhaps validation data. ``schema`` lacks at most the scaling."""

    train: Split
    test: Split
    validation: Split | None
    schema: Schema
    notes: tuple[str, ...] = ()
    augment: tuple[str, ...] = ()
    source_rows: int | None = None
    """The length of the source's training split, before anything was held out."""
    superclasses: tuple[int, ...] = ()
    learnt: tuple[str, ...] = ()
    """The keys of the schema whose values were found by looking at all the clients' data."""
    choice: Choice | None = None
    """The user's task, loss and metrics."""

    @classmethod
    def without_samples(cls, schema: Schema) -> "Dataset":
        labels = np.empty((0, len(schema.targets))) if schema.targets else np.empty(0, np.int64)
        empty = Split(np.empty((0, *(schema.shape or ())), np.float32), labels)
        return cls(empty, empty, None, schema)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.schema.classes or ()

    @property
    def shape(self) -> tuple[int, ...]:
        """Tokens are stored only as wide as the longest text."""
        return self.schema.shape or () if self.schema.vocabulary else self.train.inputs.shape[1:]

    @cached_property
    def task(self) -> Task:
        return task_of(self.schema, self.choice)

    def scaled(self, *scaling: Sequence[float]) -> "Dataset":
        """With the values of the schema's `SCALING`, in that order."""
        values = dict(zip(SCALING, map(tuple, scaling), strict=False))
        return replace(self, schema=self.schema.model_copy(update=values))

    @property
    def splits(self) -> dict[str, Split]:
        every = {"training": self.train, "test": self.test, "validation": self.validation}
        return {f"the {name} split": split for name, split in every.items() if split}

    def for_task(self, choice: Choice) -> "Dataset":
        own = self.schema.targets and not task_of(self.schema, choice).standardised
        plain = {"target_mean": (0.0,), "target_std": (1.0,)} if own else {}
        return replace(self, choice=choice, schema=self.schema.model_copy(update=plain))

    def only(self, rows: Mapping[str, Rows]) -> "Dataset":
        """With these rows of the splits that are named."""
        return replace(self, **{name: getattr(self, name)[kept] for name, kept in rows.items()})

    def digest(self) -> str:
        """A hash of the content, which does not depend on where it was read from."""
        digest = hashlib.sha256(self.schema.model_dump_json(exclude_none=True).encode())
        for split in filter(None, (self.train, self.test, self.validation)):
            for array in (split.inputs, split.labels, split.groups, split.together):
                if array is None:
                    continue
                digest.update(f"{array.dtype.str}{array.shape}".encode())
                for rows in row_blocks(array):
                    digest.update(_content(array[rows]))
        return digest.hexdigest()


def _content(array: Array) -> Any:
    if array.dtype.kind == "O":
        return json.dumps(array.tolist()).encode()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def task_of(schema: Schema, choice: Choice | None = None) -> Task:
    scaling = schema.target_mean or (0.0,), schema.target_std or (1.0,)
    names: dict[str, Any] = {"classes": schema.classes or (), "targets": schema.targets or ()}
    if schema.task == "language-model":
        names["vocabulary"] = schema.vocabulary or 0
    return (choice or Choice()).made(schema.task, scaling=scaling, extent=schema.extent, **names)


def row_blocks(array: Array | Selection, values: int = 1 << 22) -> list[slice]:
    """Slices that cover the rows, so that a pass over a large array needs little memory."""
    step = max(1, values // max(1, math.prod(array.shape[1:]) * -(-array.dtype.itemsize // 8)))
    return [slice(start, start + step) for start in range(0, len(array), step)]
