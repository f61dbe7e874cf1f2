"""A task owns the targets' shape, the loss, the decoding and the metrics.

Metrics come from a tally. Tallies add, so each site can count its own samples.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fedloom.data.ranks import Ranks

Counts = NDArray[np.int64]
Metrics = dict[str, Any]


@dataclass(frozen=True)
class Tally:
    samples: int
    loss: float
    confusion: Counts
    """True by predicted class. In a multi-label task, a 2 x 2 table for each label."""
    ranks: Ranks

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.samples + other.samples,
            self.loss + other.loss,
            self.confusion + other.confusion,
            self.ranks + other.ranks,
        )


@dataclass(frozen=True)
class Task(ABC):
    outputs: int
    name: ClassVar[str]

    @abstractmethod
    def losses(self, logits: Tensor, y: Tensor) -> Tensor:
        """One loss for each sample."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def targets(self, y: Tensor) -> Tensor:
        """A sample's loss has the gradient (probabilities - targets) / terms."""

    @property
    def terms(self) -> int:
        return 1

    @abstractmethod
    def logits(self, probabilities: Tensor) -> Tensor:
        """The inverse of `probabilities`, kept finite."""

    @abstractmethod
    def ballots(self, logits: Tensor) -> Tensor:
        """Predictions as probabilities of 0 and 1."""

    @abstractmethod
    def decode(self, logits: Tensor) -> Tensor:
        """Predictions in the form of the targets."""

    @abstractmethod
    def counts(self, labels: NDArray[Any]) -> Counts:
        """The number of samples of each class."""

    @abstractmethod
    def strata(self, labels: NDArray[Any]) -> Counts:
        """One class for each sample, for stratified sampling and skewed splits."""

    @abstractmethod
    def tally(self, logits: Tensor, y: Tensor) -> Tally: ...

    @abstractmethod
    def _hits(self, confusion: Counts) -> tuple[Counts, Counts]:
        """By class, the right decisions and all decisions."""

    def accuracy_at(self, per_class: list[float | None], counts: Counts) -> NDArray[np.float64]:
        """For each row of ``counts``, the accuracy on such a mix of classes; NaN if unknown."""
        accuracy = np.array(per_class, dtype=float)
        known = ~np.isnan(accuracy)
        total = counts[:, known].sum(1)
        hits: NDArray[np.float64] = counts[:, known] @ accuracy[known]
        return hits / np.where(total, total, np.nan)

    def metrics(self, tally: Tally) -> Metrics:
        """A class with no sample has ``None`` for its figures, and the means leave it out."""
        right, seen = self._hits(tally.confusion)
        per_class = [float(r / n) if n else None for r, n in zip(right, seen, strict=True)]
        auc, precision = tally.ranks.areas(self.outputs)
        return {
            "accuracy": float(right.sum() / seen.sum()),
            "loss": tally.loss / tally.samples,
            "per_class_accuracy": per_class,
            "worst_class_accuracy": min(each for each in per_class if each is not None),
            "auc": mean_of_known(auc),
            "per_class_auc": auc,
            "average_precision": mean_of_known(precision),
            "per_class_average_precision": precision,
        }


class SingleLabel(Task):
    name = "single-label"

    def losses(self, logits: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(logits, y, reduction="none")

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def targets(self, y: Tensor) -> Tensor:
        return torch.zeros(len(y), self.outputs).scatter_(1, y[:, None], 1)

    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp(min=1e-30).log()

    def ballots(self, logits: Tensor) -> Tensor:
        return F.one_hot(self.decode(logits), self.outputs).float()

    def decode(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def counts(self, labels: NDArray[Any]) -> Counts:
        return np.bincount(labels, minlength=self.outputs)

    def strata(self, labels: NDArray[Any]) -> Counts:
        return labels

    def tally(self, logits: Tensor, y: Tensor) -> Tally:
        classes = self.outputs
        confusion = torch.bincount(y * classes + self.decode(logits), minlength=classes**2)
        log_p = logits.double().log_softmax(-1)
        log_odds = log_p - (-log_p.expm1()).log()
        return Tally(
            len(y),
            -log_p.gather(1, y[:, None]).sum().item(),
            confusion.view(classes, classes).numpy(),
            Ranks.of(log_odds.numpy(), F.one_hot(y, classes).numpy()),
        )

    def _hits(self, confusion: Counts) -> tuple[Counts, Counts]:
        return confusion.diagonal(), confusion.sum(1)


class MultiLabel(Task):
    name = "multi-label"

    def losses(self, logits: Tensor, y: Tensor) -> Tensor:
        # Binary cross-entropy, from operators that round alike at every position in a stack.
        size = logits.abs()
        return ((logits + size) / 2 - logits * y + (1 + (-size).exp()).log()).mean(-1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def targets(self, y: Tensor) -> Tensor:
        return y.float()

    @property
    def terms(self) -> int:
        return self.outputs

    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.logit(1e-7)

    def ballots(self, logits: Tensor) -> Tensor:
        return self.decode(logits).float()

    def decode(self, logits: Tensor) -> Tensor:
        return (logits > 0).long()

    def counts(self, labels: NDArray[Any]) -> Counts:
        return np.asarray(labels.sum(0), dtype=np.int64)

    def strata(self, labels: NDArray[Any]) -> Counts:
        """A sample's rarest label. Samples with none form a class of their own."""
        rarity = np.where(labels > 0, self.counts(labels), len(labels) + 1)
        return np.where(labels.any(1), rarity.argmin(1), self.outputs)

    def tally(self, logits: Tensor, y: Tensor) -> Tally:
        cells = 4 * torch.arange(self.outputs) + 2 * y.long() + self.decode(logits)
        confusion = torch.bincount(cells.flatten(), minlength=4 * self.outputs).view(-1, 2, 2)
        loss = self.losses(logits.double(), y).sum().item()
        return Tally(len(y), loss, confusion.numpy(), Ranks.of(logits.numpy(), y.long().numpy()))

    def _hits(self, confusion: Counts) -> tuple[Counts, Counts]:
        return confusion.trace(axis1=1, axis2=2), confusion.sum((1, 2))

    def accuracy_at(self, per_class: list[float | None], counts: Counts) -> NDArray[np.float64]:
        # Every sample is scored on every label, so label shares say nothing about its accuracy.
        return np.full(len(counts), np.nan)


def mean_of_known(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
