"""The base of all tasks."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property, reduce
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedloom.tasks.estimates import Estimate
from fedloom.tasks.metric import Metric, Metrics, Shared, Single, Statistic, mean_of_known

Reading = Literal[
    "single-label", "multi-label", "regression", "survival", "segmentation", "language-model"
]
Counts = NDArray[np.int64]
Stats = dict[str, Any]
"""The number of ``samples``, their summed ``loss``, and each statistic under its key."""
Batches = Callable[[], Iterable[tuple[Tensor, Tensor]]]
"""Gives the model's outputs and the targets, as often as it is called."""
MANY_OUTPUTS = 256
"""Above this, a table of samples by outputs is too large to hold."""
UNLABELLED = 255
"""In a mask, a pixel that has no label."""
UNSCORED = -100
"""In a language model's targets, a token of the prompt, or padding. PyTorch's losses skip it."""
EXAMPLE_TOKENS = 4
_QUANTILES = 10


def pixel_counts(masks: NDArray[Any], classes: int) -> Counts:
    """A row for each mask, with its pixels of each class."""
    rows = [np.bincount(mask.ravel(), minlength=classes)[:classes] for mask in masks]
    return np.array(rows, np.int64).reshape(len(masks), classes)


class Task:
    """What is learnt. A subclass gives `losses` or `loss`, and its `metrics`.

    The members up to `strata` are the public ones. The rest is how a run uses them.
    """

    reads: Reading = "regression"
    """How labels are read: as class numbers, rows of 0 and 1, rows of numbers, masks or tokens."""
    per_sample: bool = True
    """Whether the loss is a mean over samples. If not, as with risk sets, define `loss`."""
    standardised: bool = False
    """Whether the model and the loss see numbers as standard scores. Metrics never do."""
    classes: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    """The names of the classes, or of the numbers. The run sets them from the data."""
    extent: tuple[int, ...] = ()
    """With masks, their height and width, which the model's output has as its last axes."""
    vocabulary: int = 0
    """For a language model, the number of different tokens."""
    scaling: tuple[tuple[float, ...], tuple[float, ...]] = (0.0,), (1.0,)

    @cached_property
    def name(self) -> str:
        return type(self).__name__

    @cached_property
    def outputs(self) -> int:
        """The width of the model's output."""
        return len(self.classes or self.targets) or self.vocabulary

    @cached_property
    def metrics(self) -> Mapping[str, Metric]:
        """By name. The first is the headline."""
        return {}

    def losses(self, output: Tensor, y: Tensor) -> Tensor:
        """One loss for each sample."""
        raise NotImplementedError(f"{self.name} defines neither losses nor loss")

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        """Of one client's batch."""
        return self.losses(output, y).mean()

    def check(self, output: Tensor, y: Tensor) -> None:
        """Raise `InputError` if these targets cannot be learnt. It runs before training."""

    def decode(self, output: Tensor) -> Mapping[str, Tensor]:
        """Predictions by column. A column named ``label`` holds class numbers."""
        if self.extent:
            return {"mask": output.max(1).indices}
        return {"output": self.in_units(output)}

    def strata(self, labels: NDArray[Any]) -> Counts | None:
        """A whole number for each sample, for stratified samples and non-IID partitions."""
        if self.classes:
            return labels if labels.ndim == 1 else None
        edges = np.quantile(labels[:, 0], np.arange(1, _QUANTILES) / _QUANTILES)
        return np.unique(np.searchsorted(edges, labels[:, 0]), return_inverse=True)[1]

    takes_logits = False
    """Whether the loss applies a softmax or a sigmoid, which the model must then not apply."""
    kernel: Literal["softmax", "sigmoid"] | None = None
    """Set if the loss is one of the two that the compiled trainer has."""
    joins_batches = False
    """Whether `losses` may take several clients' batches at once, with each client's exact bits."""
    shown: tuple[Statistic, ...] = ()
    """The statistics that `describe` reads."""

    added: Mapping[str, Metric] = MappingProxyType({})
    """The metrics of ``task.metrics``."""

    @cached_property
    def _metrics(self) -> dict[str, Metric]:
        return {**self.metrics, **self.added}

    @property
    def headline(self) -> str:
        """The name of its first metric."""
        return next(iter(self._metrics), "loss")

    @property
    def directions(self) -> dict[str, bool]:
        """For each metric, whether higher is better."""
        own = {name: bool(metric.higher_is_better) for name, metric in self._metrics.items()}
        return own | {"loss": False}

    @property
    def brief(self) -> tuple[str, ...]:
        """The metrics that are recorded for a method's further predictors."""
        return (self.headline,)

    @property
    def binary(self) -> bool:
        """Whether each sample is of one of two classes, so that a threshold can decide."""
        return False

    @property
    def by_site(self) -> tuple[str, ...]:
        """The metrics that each site reports with a confidence interval."""
        return tuple(self._metrics) or ("loss",)

    def estimates(self, stats: Stats) -> dict[str, Estimate]:
        """Of those, the ones whose interval has a closed form. The rest take the jackknife."""
        return {}

    def bounds(self, name: str) -> tuple[float, float]:
        """The least and the most that a metric can be."""
        return self.statistics.get(name, Statistic).limits

    def has_loss_of(self, kind: type["Task"]) -> bool:
        """Whether neither a subclass nor ``task.loss`` has replaced that class's loss."""
        own = (getattr(getattr(self, name), "__func__", None) for name in ("loss", "losses"))
        return tuple(own) == (kind.loss, kind.losses)

    def counts(self, labels: NDArray[Any]) -> Counts:
        """The number of samples of each class."""
        if labels.ndim == 1:
            return np.bincount(labels, minlength=len(self.classes))
        if labels.ndim == 3:
            return np.asarray((pixel_counts(labels, len(self.classes)) > 0).sum(0), np.int64)
        return np.asarray(labels[:, : len(self.classes)].sum(0), dtype=np.int64)

    def strata_of(self, labels: NDArray[Any]) -> Counts:
        strata = self.strata(labels) if len(labels) else None
        return np.zeros(len(labels), np.int64) if strata is None else np.asarray(strata, np.int64)

    def weight(self, y: Tensor) -> int:
        """What `loss` is a mean over, so that the losses of a batch's pieces can be joined."""
        return len(y)

    @property
    def example_shape(self) -> tuple[int, ...]:
        """Of the output for one of `example_targets`."""
        return (EXAMPLE_TOKENS, self.outputs) if self.vocabulary else (self.outputs, *self.extent)

    def example_targets(self, count: int) -> Tensor:
        numbers = torch.arange(count)
        if self.vocabulary:
            return (numbers[:, None] + torch.arange(EXAMPLE_TOKENS)) % self.vocabulary
        if self.reads == "single-label":
            return numbers % len(self.classes)
        if self.extent:
            return torch.arange(count * math.prod(self.extent)).view(-1, *self.extent) % 2
        table = numbers[:, None] + torch.arange(len(self.classes or self.targets))
        return (table % 2).to(torch.uint8) if self.classes else 1.0 + table % 3

    def in_units(self, values: Tensor) -> Tensor:
        """Outputs or targets in the targets' own units."""
        if not self.standardised:
            return values
        mean, std = (torch.tensor(each, dtype=torch.float64) for each in self.scaling)
        return values.double() * std + mean

    def combine(self, outputs: Tensor, vote: bool) -> Tensor:
        """An ensemble's output, from its members' stacked ones. One that gives NaN abstains."""
        known = outputs.where(outputs.isfinite().all(-1, keepdim=True), torch.nan)
        return known.nanmedian(0).values if vote else known.nanmean(0)

    def table(self, output: Tensor) -> dict[str, Any]:
        """The columns that `predict` writes."""
        columns: dict[str, Any] = {}
        for name, values in self.decode(output).items():
            if name == "label" and self.classes and values.ndim == 1:
                columns[name] = [self.classes[number] for number in values.tolist()]
            elif name == "probabilities" and values.shape[1:] == (len(self.classes),):
                columns |= {
                    f"p_{c}": p for c, p in zip(self.classes, values.numpy().T, strict=True)
                }
            elif (flat := values.reshape(len(values), -1)).shape[1] == 1:
                columns[name] = flat[:, 0].numpy()
            else:
                columns |= {f"{name}_{n}": own for n, own in enumerate(flat.numpy().T, 1)}
        return columns

    def exported(self, output: Tensor) -> Any:
        """What an exported program returns."""
        return dict(self.decode(output))

    @cached_property
    def statistics(self) -> dict[str, Statistic]:
        """By the name of the metric."""
        return {
            name: metric.statistic if isinstance(metric, Shared) else Single(name, metric)
            for name, metric in self._metrics.items()
        }

    def _statistics(self, names: Collection[str] | None = None) -> dict[str, Statistic]:
        """By key, those that these metrics need, or with no names all."""
        own = [s for name, s in self.statistics.items() if names is None or name in names]
        return {each.key: each for each in (*own, *(self.shown if names is None else ()))}

    def score(self, batches: Batches, names: Collection[str] | None, whole: bool) -> Stats:
        """``whole`` promises that nothing will be added to the result."""
        return self._summed(batches(), self._statistics(names))

    def _summed(self, batches: Iterable[Any], statistics: Mapping[str, Statistic]) -> Stats:
        def of(output: Tensor, y: Tensor) -> Stats:
            own = self.in_units(output), self.in_units(y)
            found = {key: statistic.of(*own) for key, statistic in statistics.items()}
            return {"samples": len(y), "loss": self._loss_sum(output, y)} | found

        return reduce(self.add, (of(*batch) for batch in batches))

    def _loss_sum(self, output: Tensor, y: Tensor) -> float:
        return float(self.loss(output, y)) * len(y)

    def add(self, a: Stats, b: Stats) -> Stats:
        own = self._statistics()
        return {k: own[k].add(a[k], b[k]) if k in own else a[k] + b[k] for k in a}

    def summarise(self, stats: Stats) -> Metrics:
        found: Metrics = {}
        for key, statistic in self._statistics().items():
            found |= statistic.metrics(stats[key]) if key in stats else {}
        return found | {"loss": stats["loss"] / stats["samples"]}

    def averaged(self, each: Mapping[str, NDArray[np.float64]]) -> Metrics:
        """Over personalised models. Each metric has a row for each model, with NaN if unknown."""

        def mean(values: Any) -> Any:
            if values.ndim > 1:
                return [mean(column) for column in values.T]
            return mean_of_known(values[~np.isnan(values)].tolist())

        # A loss of NaN is not unknown: it means that a model has diverged.
        loss = mean_of_known(each["loss"].tolist())
        return {name: mean(values) for name, values in each.items()} | {"loss": loss}

    def expected(self, stats: Stats, counts: Counts, names: Collection[str]) -> dict[str, Any]:
        """By metric, its value for each row of ``counts`` on such a mix of classes, or NaN."""
        return {}

    def describe(self, stats: Stats) -> tuple[dict[str, Any], dict[str, Any]]:
        """Further keys for ``summary.json``, and for ``details.json``."""
        return {}, {}

    def reply(self, stats: Stats, metrics: Metrics) -> Any:
        """What a simulated client is taken to send back from an evaluation."""
        return metrics

    def sent(self, stats: Stats) -> Any:
        own = self._statistics()
        return {key: own[key].sent(value) if key in own else value for key, value in stats.items()}

    def received(self, sent: Any) -> Stats:
        """A site's statistics. Raises ValueError, with words that follow "its scores"."""
        own = self._statistics()
        if not isinstance(sent, dict) or sent.keys() != {"samples", "loss", *own}:
            raise ValueError("have other names")
        samples, loss = sent["samples"], sent["loss"]
        if type(samples) is not int or not 0 < samples < 1 << 40 or type(loss) is not float:
            raise ValueError("do not add up")
        pair = torch.zeros(2, *self.example_shape), self.example_targets(2)
        example = self._summed([pair], own)
        found = {key: own[key].received(sent[key], samples, example[key]) for key in own}
        return {"samples": samples, "loss": loss} | found
