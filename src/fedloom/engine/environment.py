"""What nodes run in: the model, the data, the links and the keys."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.data.dataset import Dataset, Rows
from fedloom.data.samples import Samples
from fedloom.engine.channels import Channel, Sum
from fedloom.engine.custody import Custody
from fedloom.engine.devices import Devices
from fedloom.engine.predictor import NonModule
from fedloom.engine.releases import ReleaseLog
from fedloom.engine.topology import Topology
from fedloom.keys import Key
from fedloom.models.model import Model
from fedloom.partitions.clients import Clients
from fedloom.training.reference import forward_batch, joined
from fedloom.training.requests import TrainSettings
from fedloom.training.resident import inputs_on
from fedloom.training.trainer import Trainer


class Clock(NamedTuple):
    stage: str
    round: int
    """Within the stage, from 1."""
    overall: int
    """Over all stages, from 1."""


START = Clock("start", 0, 0)
_WORTH_LOWERING = 128


@dataclass(frozen=True)
class Pace:
    """Trade-offs of time against memory. None of them changes a result."""

    checkpoint_seconds: float = 5.0
    memory_budget: int = 128 << 20
    """Bytes of clients' states and messages that stay in memory. The rest goes to disk."""
    wave: int = 256
    """The most nodes that a worker is given at a time."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Environment:
    """The share of `World` that nodes use. Methods and parts are written in terms of nodes, so
    their types are known only there.
    """

    method: Any
    stages: tuple[Any, ...]
    model: Model
    dataset: Dataset
    clients: Clients
    topology: Topology
    train: TrainSettings
    key: Key
    secret: Key
    """For privacy noise and private sampling. It is never sent, reported or exported."""
    cohort_size: int | None = None
    parts: tuple[Any, ...] = ()
    shared_influence: frozenset[str] = frozenset()
    """The clients whose data has reached every node through the scaling of the inputs."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    notes: tuple[str, ...] = ()
    """Choices that were made for the user, which the run tells."""
    pace: Pace = Pace()
    strict: bool = False
    """Send all messages and states through the codec, and give each node a copy of its own data."""
    releases: ReleaseLog | None = None
    """Where a private run records each noisy release, before any node sees it."""
    custody: Custody | None = None
    """Only at a real site."""
    devices: Devices | None = None
    """Only where time is simulated."""

    @cached_property
    def guards(self) -> list[Any]:
        raise NotImplementedError

    @cached_property
    def channels(self) -> list[Channel]:
        raise NotImplementedError

    @cached_property
    def trainer(self) -> Trainer:
        return Trainer(self.model, self.dataset.task, self.device)

    @property
    def computes_scaling(self) -> bool:
        """Whether the inputs' scaling or encoding comes from all the clients' data."""
        pending = bool(self.dataset.schema.unscaled) or "columns" in self.dataset.learnt
        return pending or bool(self.shared_influence)

    @property
    def drawn(self) -> int | None:
        """The size of a cohort, with any over-selection."""
        if self.devices is None or self.cohort_size is None:
            return self.cohort_size
        size = math.ceil(self.cohort_size * (1 + self.devices.clock.over_selection) - 1e-9)
        return min(size, len(self.topology.clients))

    @property
    def share_needed(self) -> float:
        """Of the clients that were asked, the share whose answers a server waits for."""
        if self.cohort_size and self.drawn and self.drawn > self.cohort_size:
            return self.cohort_size / self.drawn
        return 1 / (1 + self.devices.clock.over_selection) if self.devices else 1

    def queues(self, sender: str, clock: Clock) -> bool:
        """Whether its parent may go on without this node's messages, which then wait in a queue."""
        if self.devices is None or clock.stage == "finish":
            return False
        is_client = sender not in self.topology.children
        return bool(self.method.asynchronous) or (is_client and self.devices.clock.leaves_out)

    def rounds_of(self, stage: str) -> int:
        return sum(each.rounds for each in self.stages if each.name == stage) or 1

    def train_at(self, clock: Clock) -> TrainSettings:
        """With the round's learning rate. Finishing steps are not scheduled."""
        if clock.stage == "finish":
            return self.train
        return self.train.in_round(clock.round, self.rounds_of(clock.stage))

    def logits(self, module: nn.Module, samples: Samples) -> Tensor:
        """Of a predictor, in evaluation mode."""
        module = module.to(self.device)
        quick = self.train.trainer == "stacked" and len(samples) >= _WORTH_LOWERING
        quick = quick and not isinstance(module, NonModule)
        size = forward_batch(self.dataset.task, self.model.heavy)
        batches = samples.batches(size) if samples else [samples]
        with torch.no_grad(), self.trainer.quickened(module) if quick else nullcontext():
            return joined(
                [module(inputs_on(self.device, batch)).float().cpu() for batch in batches]
            )

    def acting(self, hook: str, channel: Channel) -> list[Any]:
        """The parts that have this hook, and accept the channel."""
        return [part for part in self.parts if part.overrides(hook) and part.accepts(channel)]

    def sums(self, channel: Channel) -> bool:
        """Whether its messages are added up, and not kept apart."""
        return isinstance(channel, Sum) and not self.acting("combine", channel)

    def holds_data(self, name: str) -> bool:
        return not self.topology.children.get(name)

    def samples(self, shares: Mapping[str, Rows], name: str) -> Samples:
        """A node's share of the training split. A server with no children holds the pool."""
        rows = shares.get(name, np.empty(0, np.int64))
        if shares and name == self.topology.server and not self.topology.children[name]:
            rows = np.unique(np.concatenate(list(shares.values())))
        samples = Samples(self.dataset.train, rows, self.dataset.schema, self.dataset.augment)
        return samples.isolated() if self.strict else samples
