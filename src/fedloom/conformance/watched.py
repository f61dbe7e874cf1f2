"""One run in memory, with its messages, its training and its modules measured from outside."""

import copy
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fedloom.engine.codec import encode
from fedloom.engine.contract import Phase
from fedloom.engine.node import SUMMED
from fedloom.engine.rounds import Cursor, Engine, Progress
from fedloom.engine.runtime import Runtime
from fedloom.engine.scaling import with_scaling
from fedloom.engine.steps import Outcomes, Steps
from fedloom.engine.timeline import Taken
from fedloom.engine.world import Clock, World
from fedloom.evaluation.predictors import logits_of, owners
from fedloom.keys import Key, seeded
from fedloom.training.order import Order
from fedloom.training.requests import Fit
from fedloom.training.trainer import Trainer
from fedloom.weights import Weights

TOLERANCE = 2e-3
"""For the distance between the two trainers' results, as a share of the client's update."""
_NUDGES = 3


class _Wire:
    """A runtime in this process that encodes each message, and notes what reaches each node."""

    workers = 1

    def __init__(self, world: World) -> None:
        self._world, self.device = world, world.device.type
        self.step = ""
        self.sent = Counter[tuple[int, str, str, str]]()
        """Bytes by round, channel, sender and receiver."""
        self.arrived: set[tuple[str, str, str]] = set()
        """Channel, sender and receiver."""
        self.instructions = Counter[str]()
        """By step, the most numbers that its arguments held."""
        self._on_their_way = defaultdict[tuple[int, str, str], list[int]](list)

    def map(self, jobs: Sequence[Any]) -> list[Any]:
        return [self._run(job) for job in jobs]

    def _run(self, job: Steps) -> Outcomes:
        self.step = job.step
        if any(turn.name != self._world.topology.server for turn in job.turns):
            self.instructions |= Counter({job.step: _numbers_in(job.arguments)})
        for turn in job.turns:
            for channel, senders in turn.inbox.items():
                self.arrived |= {(channel, each, turn.name) for each in senders if each != SUMMED}
        done = list(job.performed(self._world))
        collected = job.collected(self._world, done)
        for outcome, letters in done:
            for letter, sent in zip(letters, outcome.sent, strict=True):
                size, source = len(encode(letter.content)), (letter.channel.name, outcome.name)
                if sent.queued:
                    self._on_their_way[job.clock.overall, *source].append(size)
                for receiver in () if sent.queued else letter.receivers:
                    self.sent[job.clock.overall, *source, receiver] += size
        return collected

    def take(self, taken: Taken, clock: Clock) -> None:
        """With a clock, an upload counts in the round that uses it, and a straggler's in none."""
        used = {upload.sequence for upload in taken.uploads}
        for upload in sorted([*taken.uploads, *taken.stragglers], key=lambda each: each.sequence):
            parent = self._world.topology.parents[upload.sender]
            for channel, *_ in upload.messages:
                size = self._on_their_way[upload.round, channel, upload.sender].pop(0)
                if upload.sequence in used:
                    self.sent[clock.overall, channel, upload.sender, parent] += size


def _numbers_in(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_numbers_in, value.values() if isinstance(value, dict) else value))
    return int(isinstance(value, int | float))


class _WiredEngine(Engine):
    runtime: _Wire

    def _arrive(self, taken: Taken, phase: Phase, clock: Clock, cursor: Cursor) -> dict[str, int]:
        self.runtime.take(taken, clock)
        return super()._arrive(taken, phase, clock, cursor)

    def runtime_for(self, names: Iterable[str]) -> Runtime:
        return self.runtime


class _Shadowed(Trainer):
    """Serves each `Fit` on both trainers, and notes their distance as a share of the update."""

    def __init__(self, world: World) -> None:
        super().__init__(world.model, world.dataset.task, world.device)
        self.gaps: list[float] = []

    def serve(self, orders: Sequence[Order[Any]]) -> list[Any]:
        answers = super().serve(orders)
        fits = [place for place, order in enumerate(orders) if isinstance(order.request, Fit)]
        gaps = {place: self._gap(orders[place], answers[place].weights) for place in fits}
        # Rounding can tip a ReLU or a sampled bit. That vanishes from a slightly different start,
        # and a fault does not.
        for attempt in range(_NUDGES):
            if doubtful := [place for place, gap in gaps.items() if gap >= TOLERANCE]:
                nudged = [_nudged(order, attempt) for order in orders]
                again = super().serve(nudged)
                for place in doubtful:
                    gaps[place] = min(gaps[place], self._gap(nudged[place], again[place].weights))
        self.gaps += gaps.values()
        return answers

    def _gap(self, order: Order[Fit], ours: Weights) -> float:
        plain = self._reference.fit(order).weights
        gap, moved = _norm(plain - ours), _norm(plain - order.request.weights)
        if not math.isfinite(gap):
            return math.inf if math.isfinite(_norm(plain)) or math.isfinite(_norm(ours)) else 0.0
        return gap / max(moved, 1e-6)


def _nudged(order: Order[Any], attempt: int) -> Order[Any]:
    generator = Key()("nudge", attempt).torch()
    weights = Weights(order.request.weights).map(
        lambda t: t * (1 + 1e-4 * torch.randn(t.shape, generator=generator)).to(t)
    )
    return replace(order, request=replace(order.request, weights=weights))


def _norm(weights: Weights) -> float:
    return math.hypot(*(float(tensor.norm()) for tensor in weights.values()))


class WatchedRun:
    def __init__(self, world: World, rounds: int) -> None:
        progress = Progress()
        if world.computes_scaling:
            world = with_scaling(world, Progress(), lambda line: None)
        self.in_evaluation_mode: set[str] = set()
        """The steps that took gradients through a module in that mode."""
        self.lines: list[dict[str, Any]] = []
        """The ledger's."""
        self.trainer, self._world = _Shadowed(world), world
        # Only steps get the model whose modules have hooks. The trainers keep the original.
        watched = replace(world, model=copy.copy(world.model))
        vars(watched.model)["build"], vars(watched)["trainer"] = self._build, self.trainer
        self.wire = _Wire(watched)
        engine = _WiredEngine(watched, self.wire, progress, self._record)
        self.losses = [self._loss(None)]
        """On the clients' training data, at the start and after each round."""
        for _ in range(rounds):
            engine.round()
            self.losses.append(self._loss(progress))
        engine.finish()

    def _record(self, line: str) -> None:
        self.lines.append(json.loads(line))

    def _build(self, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
        seen, wire = self.in_evaluation_mode, self.wire

        def notice(layer: nn.Module, _: object, output: object) -> None:
            if not (module.training or layer.training) and getattr(output, "requires_grad", False):
                output.register_hook(lambda _: seen.add(wire.step))  # type: ignore[attr-defined]

        module = self._world.model.build(weights)
        for layer in module.modules():
            if any(each.requires_grad for each in layer.parameters(recurse=False)):
                layer.register_forward_hook(notice)
        return module

    def _loss(self, progress: Progress | None) -> float:
        """The mean over the samples, each under the model that its client would predict with."""
        world, total, count = self._world, 0.0, 0
        with seeded(world.key("predict")):
            for name in world.clients.names:
                module = (
                    owners(world, progress, [name])[0].predictor(world)
                    if progress
                    else world.model.build()
                )
                data = world.samples(world.clients.train, name)
                loss = world.dataset.task.loss(logits_of(module, data, world), data.y)
                total, count = total + float(loss) * len(data), count + len(data)
        return total / count
