"""Predicting each next token of a text, or of the response to a prompt."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fedloom.tasks.metric import Metric, Metrics, Shared, Statistic, finite
from fedloom.tasks.task import UNSCORED, Stats, Task


@dataclass(frozen=True)
class _Tokens(Statistic):
    """The number of scored tokens, their summed cross-entropy, and how many were the likeliest."""

    key = "tokens"

    def of(self, output: Tensor, y: Tensor) -> Tensor:
        logits, true = output[y != UNSCORED], y[y != UNSCORED]
        entropy = F.cross_entropy(logits, true, reduction="none").double().sum().item()
        right = (logits.max(1).indices == true).sum().item()
        return torch.tensor([len(true), entropy, right], dtype=torch.float64)

    def metrics(self, value: Tensor) -> Metrics:
        entropy, right = value[1:] / value[0]
        return {"perplexity": finite(entropy.exp().item()), "accuracy": finite(right.item())}

    def received(self, sent: Any, samples: int, example: Any) -> Any:
        sums = torch.as_tensor(super().received(sent, samples, example), dtype=torch.float64)
        if sums[0] < 1 or (sums < 0).any() or sums[2] > sums[0]:
            raise ValueError("do not add up")
        return sums


class LanguageModel(Task):
    """The output has a logit for each sample, position and token of the vocabulary.

    The loss is a mean over a batch's scored tokens, so a long text counts for more than a short.
    """

    name = reads = "language-model"
    takes_logits = True

    @cached_property
    def metrics(self) -> Mapping[str, Metric]:
        return {n: Shared(_Tokens(), n, n == "accuracy") for n in ("perplexity", "accuracy")}

    def losses(self, output: Tensor, y: Tensor) -> Tensor:
        each = F.cross_entropy(output.flatten(0, 1), y.flatten(), reduction="none")
        return each.view_as(y).sum(1) / (y != UNSCORED).sum(1)

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(output[y != UNSCORED], y[y != UNSCORED])

    def weight(self, y: Tensor) -> int:
        return int((y != UNSCORED).sum()) if self.has_loss_of(LanguageModel) else len(y)

    def _loss_sum(self, output: Tensor, y: Tensor) -> float:
        """The task's own loss follows from the statistic, and a second softmax would be slow."""
        return 0.0 if self.has_loss_of(LanguageModel) else super()._loss_sum(output, y)

    def _statistics(self, names: Any = None) -> dict[str, Statistic]:
        return super()._statistics(names) | {_Tokens.key: _Tokens()}

    def summarise(self, stats: Stats) -> Metrics:
        count, entropy, _ = stats[_Tokens.key].tolist()
        own = {"loss": entropy / count} if self.has_loss_of(LanguageModel) else {}
        return super().summarise(stats) | own

    def bounds(self, name: str) -> tuple[float, float]:
        return {"perplexity": (1, math.inf), "accuracy": (0, 1)}.get(name, super().bounds(name))

    def strata(self, labels: NDArray[Any]) -> None:
        return None

    def counts(self, labels: NDArray[Any]) -> NDArray[np.int64]:
        return np.zeros(0, np.int64)
