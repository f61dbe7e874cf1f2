"""The ``[aggregate]`` table: rules that a few poisoned updates cannot drag far."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from fedloom.engine.contract import Context, Message, Node, Part, Sum, Total, Weights
from fedloom.errors import InputError


class Aggregate(Part):
    """The robust rules give each update one vote, because a client can claim any weight."""

    section = "aggregate"

    kind: Literal["mean", "median", "trimmed-mean", "krum"] = "mean"
    """mean is the method's own weighted mean."""
    trim: Annotated[float, Field(ge=0, lt=0.5)] = 0.2
    """trimmed-mean: the share of the values to drop at each end."""
    faulty: NonNegativeInt = 1
    """krum: the number of Byzantine clients to withstand."""
    keep: PositiveInt = 1
    """krum: the number of best updates to average."""

    def check(self, context: Context) -> None:
        super().check(context)
        for channel in context.channels:
            if (
                isinstance(channel, Sum)
                and channel.form != "protocol"
                and not self.accepts(channel)
            ):
                raise InputError(
                    f"aggregate.kind: {type(context.method).__name__} also sums '{channel.name}', "
                    f"which {self.kind} would leave unprotected"
                )
        # The rule has most to choose from at the aggregator that hears from most nodes.
        children = context.children.values()
        cohort = max(map(len, children), default=len(context.clients))
        cohort = min(cohort, context.cohort_size or cohort)
        if self.kind == "trimmed-mean" and 0 < self.trim * cohort < 1 - 1e-9:
            raise InputError(
                f"aggregate.trim: {self.trim} of {cohort} updates is none, which leaves a plain "
                "mean. Raise it, or use the median"
            )
        if self.kind == "krum" and cohort < 2 * self.faulty + 3:
            raise InputError(
                f"aggregate.faulty: Krum needs {2 * self.faulty + 3} clients a round to withstand "
                f"{self.faulty}, and no server hears from more than {cohort}"
            )

    def combine(self, node: Node, messages: Iterator[Message]) -> Total:
        updates, weights = zip(*((m.payload, m.weight) for m in messages), strict=True)
        count = len(updates)
        if self.kind == "krum" and count >= 2 * self.faulty + 3:
            chosen = krum(updates, self.faulty)[: self.keep]
            centre = _by_name([updates[i] for i in chosen], lambda values: values.mean(0))
        else:
            # The median is the most that can be trimmed. Krum falls back on it when few report.
            cut = int(self.trim * count + 1e-9) if self.kind == "trimmed-mean" else (count - 1) // 2
            centre = _by_name(updates, lambda values: values.sort(0)[0][cut : count - cut].mean(0))
        return Total(centre * sum(weights), sum(weights), count)


def krum(updates: Sequence[Weights], faulty: int) -> list[int]:
    """Best first, by the squared distances to the n - f - 2 nearest (Blanchard et al., 2017)."""
    distances = torch.zeros(len(updates), len(updates), dtype=torch.float64)
    for name in updates[0]:
        rows = torch.stack([update[name].flatten() for update in updates]).double()
        distances += torch.cdist(rows, rows).square()
    scores = distances.sort(1)[0][:, 1 : len(updates) - faulty - 1].sum(1)
    return scores.argsort(stable=True).tolist()


def _by_name(updates: Sequence[Weights], rule: Callable[[Tensor], Tensor]) -> Weights:
    return Weights(
        {name: rule(torch.stack([each[name] for each in updates])) for name in updates[0]}
    )
