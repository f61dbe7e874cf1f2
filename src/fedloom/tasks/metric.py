"""Metrics, and the statistics that they are computed from.

Statistics add up over batches, workers and sites, so predictions never have to be in one place.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

Metrics = dict[str, Any]
"""Values by name. One that is not known is ``None``, and some are lists, as by class."""


class Metric:
    """A measure of predictions. Any object with these three members is one."""

    higher_is_better: bool = True
    """Its direction, for tuning and verdicts."""

    def stats(self, output: Tensor, y: Tensor) -> Any:
        """Counts or sums over a batch: numbers and tensors, or a tuple or dict of them.

        Those of two batches must add up to those of both together.
        """
        raise NotImplementedError

    def compute(self, stats: Any) -> float | None:
        """The metric from summed statistics, or ``None`` where it is not defined."""
        raise NotImplementedError


class Statistic:
    """A sum over samples from which one or more metrics follow."""

    key: str
    limits: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    """Of its metrics."""

    def of(self, output: Tensor, y: Tensor) -> Any:
        raise NotImplementedError

    def metrics(self, value: Any) -> Metrics:
        raise NotImplementedError

    def add(self, a: Any, b: Any) -> Any:
        return by_leaf(operator.add, a, b)

    def sent(self, value: Any) -> Any:
        """As tensors and numbers, to leave a site."""
        return value

    def received(self, sent: Any, samples: int, example: Any) -> Any:
        """The inverse of `sent`. Raises ValueError unless `of` could have given it."""

        def checked(ours: Any, theirs: Any) -> Any:
            a, b = torch.as_tensor(ours), torch.as_tensor(theirs, dtype=torch.float64)
            if a.shape != b.shape or (b.abs() > 1e100).any():
                raise ValueError("have the wrong shape")
            return theirs

        return by_leaf(checked, example, sent)


@dataclass(frozen=True)
class Shared(Metric):
    """One of several metrics that follow from one statistic, which is then computed once."""

    statistic: Statistic
    name: str
    higher_is_better: bool = True

    def stats(self, output: Tensor, y: Tensor) -> Any:
        return self.statistic.of(output, y)

    def compute(self, stats: Any) -> float | None:
        return self.statistic.metrics(stats)[self.name]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Single(Statistic):
    """The statistic of a metric that has one to itself."""

    key: str
    metric: Metric

    def of(self, output: Tensor, y: Tensor) -> Any:
        return by_leaf(_summable, self.metric.stats(output, y))

    def metrics(self, value: Any) -> Metrics:
        try:
            found = self.metric.compute(value)
        except ZeroDivisionError:
            found = None
        return {self.key: None if found is None else finite(float(found))}


def _summable(value: Any) -> Any:
    """In types that are wide enough for any number of samples."""
    if isinstance(value, np.generic | bool):
        return np.asarray(value).item() + 0
    if isinstance(value, Tensor | np.ndarray):
        tensor = torch.as_tensor(value).detach()
        return tensor.double() if tensor.is_floating_point() else tensor.long()
    if not isinstance(value, int | float):
        raise TypeError(f"stats must give numbers and tensors, not a {type(value).__name__}")
    return value


def by_leaf(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Raises ValueError if the trees differ in structure."""
    if isinstance(tree, Mapping):
        if any(not isinstance(each, Mapping) or each.keys() != tree.keys() for each in others):
            raise ValueError("have other names")
        return {k: by_leaf(function, v, *(each[k] for each in others)) for k, v in tree.items()}
    if isinstance(tree, list | tuple):
        return tuple(by_leaf(function, *each) for each in zip(tree, *others, strict=True))
    return function(tree, *others)


def finite(value: float) -> float | None:
    return value if np.isfinite(value) else None


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def listed(values: Any) -> list[float | None]:
    """With ``None`` in place of NaN."""
    return [None if value != value else value for value in np.asarray(values, float).tolist()]
