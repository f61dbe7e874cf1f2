"""One party's view of the data: row numbers into arrays that are stored once."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.data.augment import draw_moves, moved
from fedloom.data.dataset import Array, Rows, Split, task_of
from fedloom.data.fields import Fields
from fedloom.data.labels import rows_by_name
from fedloom.data.schema import Schema
from fedloom.data.text import lengths, next_tokens, token_fields
from fedloom.keys import Key


@dataclass(frozen=True, eq=False)
class Samples:
    """Labelled samples. ``samples[which]`` selects by slice, positions or mask, without a copy."""

    _split: Split = field(repr=False)
    _rows: Rows = field(repr=False)
    _schema: Schema = field(repr=False)
    _augment: tuple[str, ...] = ()
    _moves: Rows | None = field(default=None, repr=False)

    @classmethod
    def of(cls, split: Split, schema: Schema) -> "Samples":
        return cls(split, np.arange(len(split)), schema)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, which: slice | Rows | Tensor) -> "Samples":
        index = which.numpy() if isinstance(which, Tensor) else which
        moves = None if self._moves is None else self._moves[index]
        return Samples(self._split, self._rows[index], self._schema, self._augment, moves)

    @property
    def x(self) -> Any:
        """The inputs: scaled, in float32 and channels first; or ids; or a dict of tensors."""
        raw = self.raw
        return scale(raw if self._moves is None else moved(raw, self._moves), self._schema)

    @property
    def raw(self) -> Array:
        """The inputs as they were read."""
        return np.asarray(self._split.inputs[self._rows])

    @property
    def y(self) -> Tensor:
        """The targets: class numbers, rows of 0 and 1, masks, next tokens, or scaled numbers."""
        if self._schema.task == "language-model":
            return next_tokens(self.raw, self.raw_y)
        return self._as_targets(self._split.labels)

    @property
    def latest_y(self) -> Tensor | None:
        """In a forecast, what the target is in each window's last row."""
        latest = self._split.spans.latest_labels if self._split.spans else None
        return None if latest is None else self._as_targets(latest)

    def _as_targets(self, every: Array) -> Tensor:
        labels, schema = every[self._rows], self._schema
        if schema.extent:
            labels = labels if self._moves is None else moved(labels[:, None], self._moves)[:, 0]
            labels = labels.astype(np.int64)
        elif schema.targets:
            labels = ((labels - (schema.target_mean or 0)) / (schema.target_std or 1)).astype("f4")
        return torch.from_numpy(labels)

    @property
    def raw_y(self) -> Array:
        """The targets as they were read."""
        return self._split.labels[self._rows]

    @property
    def form(self) -> tuple[object, ...]:
        """The shape of an input, and the shape and type of a target."""
        labels = self._split.labels
        return self._split.inputs.shape[1:], labels.shape[1:], labels.dtype

    def stored(self) -> tuple[Array, Rows, Schema] | None:
        """Where the inputs lie, if only their scaling stands between that and ``x``."""
        inputs, as_they_are = self._split.inputs, not self._augment and not self._schema.columns
        if as_they_are and isinstance(inputs, np.ndarray) and inputs.flags.c_contiguous:
            return inputs, self._rows, self._schema
        return None

    def class_counts(self) -> Tensor:
        """The number of samples of each class."""
        return torch.from_numpy(task_of(self._schema).counts(self._split.labels[self._rows]))

    def batches(self, size: int) -> Iterator["Samples"]:
        """Consecutive batches, of which the last may be short."""
        return (self[start : start + size] for start in range(0, len(self), size))

    def by_length_order(self) -> Rows:
        """For text, from the shortest to the longest, so that batches need little padding."""
        if not self._schema.vocabulary:
            return np.arange(len(self))
        return np.argsort(lengths(self.raw), kind="stable")

    def rows_by_group(self) -> list[Rows]:
        """The positions of each group's samples. Without groups, all are one."""
        if (groups := self._split.groups) is None:
            return [np.arange(len(self))]
        return list(rows_by_name(groups[self._rows]).values())

    def shuffled(self, key: Key) -> "Samples":
        """The samples as one epoch of training meets them."""
        samples = self[key.numpy().permutation(len(self))]
        if not self._augment:
            return samples
        shape = self._split.inputs.shape[1:]
        return replace(
            samples, _moves=draw_moves(self._augment, len(self), shape, key("moves").numpy())
        )

    def altered(self, inputs: Array | None = None, labels: Array | None = None) -> "Samples":
        """A copy with other raw inputs, or other labels."""
        own = self._split[self._rows]
        split = Split(
            own.inputs if inputs is None else np.asarray(inputs),
            own.labels if labels is None else np.asarray(labels),
        )
        if len(split.inputs) != len(split.labels):
            raise ValueError(
                f"{len(split.inputs)} inputs cannot go with {len(split.labels)} labels. To change "
                "the number of samples, give both."
            )
        moves = self._moves if len(split) == len(self) else None
        return replace(self, _split=split, _rows=np.arange(len(split)), _moves=moves)

    def isolated(self) -> "Samples":
        """A copy from which nobody else's rows can be reached."""
        return replace(self, _split=self._split[self._rows], _rows=np.arange(len(self)))


def scale(raw: Array, schema: Schema) -> Any:
    """(raw - mean) / std as a new float32 tensor. The conversion comes first: float16 overflows."""
    if schema.vocabulary:
        return token_fields(raw)
    if schema.fields:
        own = {
            name: raw[name].astype(each.dtype, order="C") for name, each in schema.fields.items()
        }
        return Fields({name: torch.from_numpy(array) for name, array in own.items()})
    if schema.dtype == "int64":
        return torch.from_numpy(raw.astype(np.int64, order="C"))
    return standardise(torch.from_numpy(raw.astype(schema.dtype or np.float32, order="C")), schema)


def standardise(x: Tensor, schema: Schema) -> Tensor:
    """In place, where it can be."""
    if schema.mean and any(schema.mean):
        x.sub_(_by_channel(schema.mean, x.ndim, x.dtype, x.device))
    if schema.std:
        x.div_(_by_channel(schema.std, x.ndim, x.dtype, x.device))
        if schema.columns is not None:
            # A table's empty cell becomes its column's mean.
            x.nan_to_num_()
    return x.float()


@lru_cache(maxsize=16)
def _by_channel(
    values: tuple[float, ...], ndim: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device).view(-1, *[1] * (ndim - 2))
