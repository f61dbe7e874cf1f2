"""The one scorer, for simulation and for sites. Its memory follows the number of samples."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.data.samples import Samples
from fedloom.engine.reports import Alternative
from fedloom.engine.world import World
from fedloom.evaluation.predictors import logits_of
from fedloom.tasks.metric import Metrics
from fedloom.tasks.task import MANY_OUTPUTS, Stats, Task
from fedloom.training.reference import forward_batch

Held = Literal["test", "validation"]
Names = Collection[str] | None
"""The metrics that are wanted, or ``None`` for all."""
_OUTPUTS_AT_ONCE = 1 << 19


def score(
    world: World,
    predictor: nn.Module,
    samples: Samples,
    names: Names = None,
    whole: bool = False,
    classes: Sequence[int] | None = None,
) -> Stats:
    """``whole`` promises that no other samples' statistics will be added to these."""
    task: Any = world.dataset.task
    rows = max(1, _OUTPUTS_AT_ONCE // task.outputs if task.outputs > MANY_OUTPUTS else len(samples))
    size = forward_batch(task, world.model.heavy)
    rows = size if task.extent or task.vocabulary else rows

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for some in samples[samples.by_length_order()].batches(size * -(-rows // size)):
            output = logits_of(predictor, some, world)
            if classes is not None:
                output = output.nan_to_num()
                output = task.among(output, classes) if classes else output
            yield from zip(output.split(rows), some.y.split(rows), strict=True)

    def sites() -> Iterator[tuple[Tensor, Tensor]]:
        """Samples that are scored against each other must be at one site."""
        output, y = logits_of(predictor, samples, world), samples.y
        return ((output[own], y[own]) for own in samples.rows_by_group())

    return world.dataset.task.score(batches if task.per_sample else sites, names, whole)


def score_further(world: World, further: Alternative, whole: bool) -> Stats | None:
    """On the test samples of its classes, if there are any."""
    test = held_samples(world, "test")
    test = test[torch.isin(test.y, torch.tensor(further.classes))] if further.classes else test
    return (
        score(world, further.build().eval(), test, None, whole, further.classes) if test else None
    )


def further_metrics(task: Task, stats: Stats | None, classes: Sequence[int]) -> Metrics:
    metrics = task.summarise(stats) if stats else {}
    return {task.headline: metrics[task.headline]} if classes and metrics else metrics


def known(task: Task, stats: Stats, names: Names) -> dict[str, float]:
    """The wanted metrics that are defined on these samples."""
    metrics = task.summarise(stats)
    wanted = (name for name in task.directions if names is None or name in names)
    return {n: metrics[n] for n in wanted if metrics.get(n) is not None and np.isfinite(metrics[n])}


def on_own_share(
    world: World, predictor: nn.Module, held: Held, client: str, names: Names
) -> dict[str, float]:
    shares, dataset = held_shares(world, held), world.dataset
    split = dataset.test if shares is world.clients.group_test else dataset.train
    samples = Samples(split, shares[client], dataset.schema)
    names = dataset.task.directions if names is None else names
    return known(dataset.task, score(world, predictor, samples, names, whole=True), names)


def held_kinds(world: World) -> tuple[Held, ...]:
    has_validation = world.dataset.validation or world.clients.validation
    return ("test", "validation") if has_validation else ("test",)


def held_samples(world: World, held: Held, most: int | None = None) -> Samples:
    dataset = world.dataset
    if most:
        every = held_samples(world, held)
        return every[np.sort(world.key("curves").numpy().permutation(len(every))[:most])]
    if split := dataset.test if held == "test" else dataset.validation:
        return Samples.of(split, dataset.schema)
    rows = np.unique(np.concatenate(list(world.clients.validation.values())))
    return Samples(dataset.train, rows, dataset.schema)


def held_shares(world: World, held: Held) -> Mapping[str, Any]:
    clients = world.clients
    return clients.local_test or clients.group_test if held == "test" else clients.validation
