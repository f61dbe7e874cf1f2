"""Scoring a run's predictors. Nothing here changes the run's state."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveInt

from fedloom.data.samples import Samples
from fedloom.data.tasks import Metrics, Tally, mean_of_known
from fedloom.engine.agreement import disagreement
from fedloom.engine.codec import encoded_size
from fedloom.engine.measures import alternatives, probes
from fedloom.engine.method import Panel
from fedloom.engine.node import Node
from fedloom.engine.predictors import Owner, fingerprint, for_each, logits_of, owners
from fedloom.engine.rounds import Progress
from fedloom.engine.runtime import Runtime
from fedloom.engine.world import World
from fedloom.keys import seeded
from fedloom.settings import Settings
from fedloom.training.trainer import even_pieces

Held = Literal["test", "validation"]
Metric = Literal["accuracy", "local_accuracy", "worst_class_accuracy", "auc", "average_precision"]
_SAMPLES_IN_A_JOB, _CLIENTS_IN_A_JOB, _EXHIBITED = 1024, 64, 1000
_OF_ALTERNATIVES = "accuracy", "worst_class_accuracy", "auc"


class EvaluateSettings(Settings):
    every: PositiveInt = 1
    """Rounds between evaluations. The last round is always evaluated."""
    clients: PositiveInt = 100
    """Above this many clients, personal models are evaluated on a keyed sample of them."""
    metric: Metric = "accuracy"
    """What tuning and the verdict go by."""


@dataclass
class Scores:
    metrics: Metrics
    confusion: Any
    """Summed over the models, where there are several."""
    local: dict[str, float] = field(default_factory=dict)
    """By client, the accuracy on data like its own."""
    local_source: str = "label shares"
    traffic: int = 0
    """Bytes: models sent out to be scored, and scores sent back."""
    measures: dict[str, float] = field(default_factory=dict)
    """Figures that only some runs have."""
    alternatives: dict[str, Metrics] = field(default_factory=dict)
    missed: dict[str, str] = field(default_factory=dict)
    """The sites that these figures lack, each with the reason."""

    def measure_alternatives(self) -> None:
        for name, metrics in self.alternatives.items():
            keys = (key for key in _OF_ALTERNATIVES if metrics.get(key) is not None)
            self.measures |= {f"{name}_{key}": metrics[key] for key in keys}


class Evaluator:
    def __init__(self, world: World, runtime: Runtime, settings: EvaluateSettings) -> None:
        self._world, self._runtime = world, runtime
        names = world.clients.names
        self.clients = names
        if world.method.personal and len(names) > settings.clients:
            drawn = world.key("evaluated").numpy().choice(len(names), settings.clients, False)
            self.clients = tuple(names[i] for i in sorted(drawn))

    @property
    def notes(self) -> list[str]:
        sampled = len(self.clients) < len(self._world.clients.names)
        return [f"The figures are means over a sample of {len(self.clients)} clients."] * sampled

    def scores(self, progress: Progress, last: bool) -> dict[Held, Scores]:
        return {held: self._score(progress, held, last) for held in held_kinds(self._world)}

    def fingerprint(self, progress: Progress) -> str:
        return fingerprint(self._world, self._runtime, progress)

    def holdings(self) -> dict[str, Any]:
        sizes = [len(rows) for rows in self._world.clients.train.values()]
        return {"sizes": sizes, "class_counts": self._class_counts.tolist()}

    def exhibits(self, progress: Progress) -> list[Panel]:
        world, key = self._world, self._world.key("exhibits")
        # The size of a client's second largest class says whether it has classes to tell apart.
        name = world.clients.names[int(np.sort(self._class_counts)[:, -2:][:, 0].argmax())]
        client = Node(world, name, world.clock(progress.rounds)[0], progress.states.get(name))
        samples = held_samples(world, "test").shuffled(key)[:_EXHIBITED]
        with seeded(key):
            return world.method.exhibits(client, samples)

    def _score(self, progress: Progress, held: Held, last: bool) -> Scores:
        world = self._world
        absent = world.topology.absent(progress.rounds)
        late = [name for name in world.topology.joins if name in world.clients.train]
        scored = dict.fromkeys((*self.clients, *late))
        present = [name for name in scored if name not in absent]
        present = present or [next(name for name in world.clients.names if name not in absent)]
        models = owners(world, progress, present)
        scores = (
            self._personal(models, held) if world.method.personal else self._one(models[0], held)
        )
        if held_shares(world, held):
            own = "local_test" if world.clients.local_test else "group test samples"
            scores.local_source = own if held == "test" else "validation"
        elif not scores.local:
            scores.local_source = "all samples"
        local = list(scores.local.values()) or [scores.metrics["accuracy"]]
        scores.metrics["local_accuracy"] = math.fsum(local) / len(local)
        if newcomers := [scores.local[name] for name in late if name in scores.local]:
            scores.measures["newcomer_accuracy"] = math.fsum(newcomers) / len(newcomers)
        if held == "test" and world.method.personal:
            measured, traffic = disagreement(world, models)
            scores.measures, scores.traffic = scores.measures | measured, scores.traffic + traffic
        elif held == "test":
            scores.alternatives = alternatives(world, self._runtime, models[0], last)
            scores.measure_alternatives()
        if held == "test":
            scores.measures |= probes(world, self._runtime, models)
        return scores

    @cached_property
    def _class_counts(self) -> Any:
        return self._world.clients.class_counts(self._world.dataset)

    def _one(self, server: Owner, held: Held) -> Scores:
        world, task = self._world, self._world.dataset.task
        starts = range(0, len(held_samples(world, held)), _SAMPLES_IN_A_JOB)
        tallies = for_each(world, self._runtime, _tally, [(server, held, at) for at in starts])
        tally = reduce(operator.add, tallies)
        scores = Scores(task.metrics(tally), tally.confusion)
        if names := list(held_shares(world, held)):
            groups = even_pieces(names, -(-len(names) // _CLIENTS_IN_A_JOB))
            for local in for_each(
                world, self._runtime, _local, [(server, held, g) for g in groups]
            ):
                scores.local |= local
            exchange = encoded_size(server.predictor(world).state_dict()) + encoded_size((0, 0))
            scores.traffic = len(names) * exchange
        else:
            mixed = task.accuracy_at(scores.metrics["per_class_accuracy"], self._class_counts)
            known = zip(self.clients, mixed.tolist(), strict=True)
            scores.local = {name: value for name, value in known if not math.isnan(value)}
        return scores

    def _personal(self, clients: list[Owner], held: Held) -> Scores:
        every, confusion, traffic = [], 0, 0
        local: dict[str, float] = {}
        published = clients[0].published.open()[0]
        for own in for_each(self._world, self._runtime, _own_scores, [(c, held) for c in clients]):
            every.append(own.metrics)
            confusion = confusion + own.confusion
            local |= own.local
            traffic += own.traffic + (0 if published is None else encoded_size(published))
        metrics = {key: _mean([each[key] for each in every]) for key in every[0]}
        per_class = metrics["per_class_accuracy"]
        metrics["worst_class_accuracy"] = min(each for each in per_class if each is not None)
        return Scores(metrics, confusion, local, traffic=traffic)


def _mean(values: list[Any]) -> Any:
    if isinstance(values[0], list):
        return [mean_of_known(list(column)) for column in zip(*values, strict=True)]
    return mean_of_known(values)


def held_kinds(world: World) -> tuple[Held, ...]:
    has_validation = world.dataset.validation or world.clients.validation
    return ("test", "validation") if has_validation else ("test",)


def held_samples(world: World, held: Held) -> Samples:
    dataset = world.dataset
    if split := dataset.test if held == "test" else dataset.validation:
        return Samples.of(split, dataset.schema)
    rows = np.unique(np.concatenate(list(world.clients.validation.values())))
    return Samples(dataset.train, rows, dataset.schema)


def held_shares(world: World, held: Held) -> Mapping[str, Any]:
    clients = world.clients
    return clients.local_test or clients.group_test if held == "test" else clients.validation


def accuracy_on_own(world: World, module: torch.nn.Module, held: Held, name: str) -> float:
    shares, dataset = held_shares(world, held), world.dataset
    split = dataset.test if shares is world.clients.group_test else dataset.train
    samples = Samples(split, shares[name], dataset.schema)
    right = dataset.task.decode(logits_of(module, samples, world)) == samples.y
    return int(right.sum()) / right.numel()


def _tally(world: World, item: tuple[Owner, Held, int]) -> Tally:
    server, held, start = item
    samples = held_samples(world, held)[start : start + _SAMPLES_IN_A_JOB]
    return world.dataset.task.tally(logits_of(server.predictor(world), samples, world), samples.y)


def _overlap(world: World, names: list[str]) -> bool:
    """Whether one pass over the test set is less work than these clients' shares of it."""
    return sum(len(world.clients.group_test[name]) for name in names) > len(world.dataset.test)


def _local(world: World, item: tuple[Owner, Held, list[str]]) -> dict[str, float]:
    server, held, names = item
    module, shares = server.predictor(world), held_shares(world, held)
    if shares is world.clients.group_test and _overlap(world, names):
        test = held_samples(world, "test")
        right = world.dataset.task.decode(logits_of(module, test, world)) == test.y
        return {
            name: int(right[shares[name]].sum()) / right[shares[name]].numel() for name in names
        }
    return {name: accuracy_on_own(world, module, held, name) for name in names}


def _own_scores(world: World, item: tuple[Owner, Held]) -> Scores:
    client, held = item
    task, samples, node = world.dataset.task, held_samples(world, held), client.node(world)
    module = client.predictor(world)
    tally = task.tally(logits_of(module, samples, world), samples.y)
    scores = Scores(task.metrics(tally), tally.confusion)
    scores.traffic = encoded_size((scores.metrics, torch.from_numpy(tally.confusion)))
    local = world.method.local_predictor(node)
    module = module if local is None else local.eval()
    if client.name in held_shares(world, held):
        scores.local[client.name] = accuracy_on_own(world, module, held, client.name)
    elif not held_shares(world, held):
        if local is not None:
            tally = task.tally(logits_of(module, samples, world), samples.y)
        per_class = (scores.metrics if local is None else task.metrics(tally))["per_class_accuracy"]
        counts = world.samples(world.clients.train, client.name).class_counts().numpy()
        mixed = float(task.accuracy_at(per_class, counts[None])[0])
        scores.local = {} if math.isnan(mixed) else {client.name: mixed}
    return scores
