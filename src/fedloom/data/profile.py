"""What a site tells of its columns: aggregates, none of which rests on too few rows."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from fedloom.data.dataset import Array, Dataset, Split
from fedloom.data.prepare import NONE_HELD_OUT
from fedloom.data.samples import Samples
from fedloom.data.schema import Schema
from fedloom.errors import InputError
from fedloom.tasks.task import pixel_counts

DIGITS = tuple("0123456789")
"""A column of numbers that holds only these is counted by value, since they are likely codes."""
MOST_SLICES = 400
QUANTILES = 0.05, 0.25, 0.5, 0.75, 0.95
_Whole = Annotated[int, Field(ge=0, lt=1 << 40)]
_Number = Annotated[float, Field(gt=-1e100, lt=1e100)]
Count = tuple[_Whole, _Whole]
"""The least and the most that it can be. They differ where the count is hidden."""


class Variable(NamedTuple):
    name: str
    categories: tuple[str, ...] | None
    outcome: bool = False


class _Form(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class ColumnProfile(_Form):
    missing: Count
    known: Count
    counts: list[Count] | None = None
    """By category, or by digit."""
    mean: _Number | None = None
    sd: Annotated[_Number, Field(ge=0)] | None = None
    slices: Annotated[list[_Number], Field(max_length=MOST_SLICES)] = []
    """The means of equal slices of the sorted values (microaggregation)."""
    quantiles: dict[Literal["0.05", "0.25", "0.5", "0.75", "0.95"], _Number] = {}
    """Those of `QUANTILES` that have enough rows on both sides."""


class Profile(_Form):
    rows: Count
    columns: list[ColumnProfile]
    """In the order of `variables`. A site with too few rows has none."""


def variables(schema: Schema, label: str = "label") -> list[Variable]:
    """A table's inputs, and then the outcomes."""
    if schema.task == "language-model":
        raise InputError(
            "task.kind: a language model's data has only text, which is not described. "
            "`fedloom partition` shows how many texts each client has."
        )
    inputs = [Variable(column.name, column.categories) for column in schema.columns or ()]
    if schema.task == "single-label":
        outcomes = [(label, schema.classes)]
    else:
        outcomes = [(name, None) for name in schema.targets or schema.classes or ()]
    taken = {each.name for each in inputs}
    return inputs + [
        Variable(name + " (target)" * (name in taken), categories, True)
        for name, categories in outcomes
    ]


def distinct_splits(dataset: Dataset) -> list[Split]:
    """Where nothing is held out, the test split is the training split."""
    splits = dataset.splits
    if NONE_HELD_OUT in dataset.notes:
        del splits["the test split"]
    return list(splits.values())


def cells(splits: Sequence[Split], schema: Schema) -> Array:
    """A row for each sample and a column for each variable: its number, or its category's.

    Of a mask, it is the share that each class covers.
    """
    found, start = [], 0
    if schema.columns:
        features = np.concatenate([split.last_rows() for split in splits])
    for column in schema.columns or ():
        own, start = features[:, start : start + len(column.numeric)], start + len(column.numeric)
        numeric = column.categories is None
        found.append(own[:, 0] if numeric else np.where(own.any(1), own.argmax(1), np.nan))
    labels = np.concatenate([split.labels for split in splits])
    if schema.extent:
        labels = pixel_counts(labels, len(schema.classes or ())) / math.prod(schema.extent)
    return np.column_stack([*found, labels]).astype(np.float64)


def cells_of(samples: Samples) -> Array:
    return cells([samples.isolated()._split], samples._schema)


def profile_of(cells: Array, described: Sequence[Variable], minimum: int) -> Profile:
    if len(cells) < minimum:
        return Profile(rows=(1, minimum - 1), columns=[])
    pairs = zip(cells.T, described, strict=True)
    columns = [column_profile(values, each.categories, minimum) for values, each in pairs]
    return Profile(rows=(len(cells), len(cells)), columns=columns)


def column_profile(values: Array, categories: Sequence[str] | None, minimum: int) -> ColumnProfile:
    known = np.sort(values[~np.isnan(values)])
    gaps = len(values) - len(known)
    if categories is None and len(known) >= minimum and np.isin(known, range(10)).all():
        categories = DIGITS
    if categories is not None:
        found = np.bincount(known.astype(np.int64), minlength=len(categories)).tolist()
        missing, *counts = hidden([gaps, *found], minimum)
        rest = len(values) - missing[1], len(values) - missing[0]
        return ColumnProfile(missing=missing, known=rest, counts=counts)
    missing, rest = hidden([gaps, len(known)], minimum)
    if len(known) < minimum:
        return ColumnProfile(missing=missing, known=rest)
    # The number of slices goes by the count that is told, so that it does not give away the other.
    count = min(MOST_SLICES, max(1, rest[0] // minimum))
    starts = np.arange(count) * len(known) // count
    slices = np.add.reduceat(known, starts) / np.diff(starts, append=len(known))
    shares = [share for share in QUANTILES if min(share, 1 - share) * rest[0] >= minimum]
    exact: Any = zip(map(str, shares), map(_rounded, np.quantile(known, shares)), strict=True)
    return ColumnProfile(
        missing=missing,
        known=rest,
        quantiles=dict(exact),
        mean=_rounded(known.mean()),
        sd=_rounded(known.std(ddof=len(known) > 1)),
        slices=list(map(_rounded, slices)),
    )


def hidden(counts: Sequence[int], minimum: int) -> list[Count]:
    """Counts of a known total. The largest is blurred too, or subtraction would show the rest."""
    small = [0 < count < minimum for count in counts]
    told = [(1, minimum - 1) if hide else (n, n) for n, hide in zip(counts, small, strict=True)]
    largest = counts.index(max(counts))
    if (many := sum(small)) and not small[largest]:
        both = counts[largest] + sum(n for n, hide in zip(counts, small, strict=True) if hide)
        told[largest] = max(minimum, both - many * (minimum - 1)), both - many
    return told


def _rounded(value: float) -> float:
    """So that a slice of equal values is that value, whatever the sum's rounding."""
    return float(f"{value:.12g}")
