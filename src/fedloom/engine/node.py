"""What a step sees: one node's data, state and inbox, and nobody else's."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from fedloom.data.samples import Samples
from fedloom.engine.channels import Channel, Collect, Message, Sum, Total
from fedloom.engine.codec import Tree, decode
from fedloom.engine.context import Context
from fedloom.engine.environment import START, Clock, Environment
from fedloom.engine.parcel import Parcel
from fedloom.engine.predictor import Predictor, as_module
from fedloom.engine.sums import plus
from fedloom.engine.topology import Names
from fedloom.keys import Key
from fedloom.tasks.forms import split_form
from fedloom.training.order import FORWARD_SHARE
from fedloom.training.requests import TrainSettings

State = dict[str, Any]
Inbox = dict[str, dict[str, Parcel]]
"""By channel and sender. A running sum has the sender `SUMMED`."""
SUMMED = ""
DELIVERED = "delivered totals"
_RUNS_OWN = {"round", "seconds", "bytes", "stage", "left_out", "missed", "unscored", "stragglers"}
"""The keys of ``metrics.jsonl`` that the run fills itself, beside the task's metrics."""


class Node:
    """A client, an edge or the server, for the length of one step.

    Tensors in its state and its messages may be shared with other nodes, so a step makes new
    tensors and does not change those in place.
    """

    _run: Any
    """For the example client of a report, the run that is reported."""

    def __init__(
        self,
        world: Environment,
        name: str,
        clock: Clock,
        saved: Parcel | None,
        inbox: Inbox | None = None,
        published: Tree = None,
    ) -> None:
        self._world, self._saved, self._inbox = world, saved, inbox or {}
        self._read: set[str] = set()
        self._outbox: list[tuple[Message, Names]] = []
        self._logged: dict[str, float] = {}
        self.name = name
        """A client's name is its group's value, or else its number."""
        self.role = world.topology.role(name)
        """One of client, edge and server."""
        self.stage = clock.stage
        """The stage's name."""
        self.round = clock.round
        """Within the stage, from 1."""
        self.children = world.topology.children.get(name, ())
        """The names of the nodes under it."""
        self.joining = world.topology.joins.get(name) == clock.overall > 1
        """Whether this is the first round of a client that has come late."""
        self._clock = clock
        self.model = world.model
        """The network, with its starting weights."""
        self.task = world.dataset.task
        """What is learnt: the loss and the metrics."""
        self.published = published
        """In a client's predictor, what `Method.publish` gave."""
        self.shared_influence = world.shared_influence
        """The clients whose data has reached every node, through the scaling of the inputs."""
        self.roster, self.classes = world.clients.everyone, world.dataset.classes
        self.trained_from: Mapping[str, Any] | None = None
        """The weights of this step's first `Fit`."""
        self.now = 0.0
        """With a clock, the simulated seconds at which this step begins."""
        self.staleness: Mapping[str, int] = {}
        """By sender of the uploads that this step has waited for, the rounds since it sent them."""
        self._work = 0.0

    @cached_property
    def context(self) -> Context:
        """The facts of the run."""
        return Context(self._world)

    @property
    def overall_round(self) -> int:
        """Over all stages, from 1."""
        return self._clock.overall

    @cached_property
    def neighbours(self) -> Names:
        """The peers that this one can send to in this round."""
        return self._world.topology.neighbours_at(self.name, self._clock.overall)

    @property
    def rounds(self) -> int:
        """The length of the stage at the first launch. Added rounds count beyond it."""
        return self._world.rounds_of(self.stage)

    @property
    def parent(self) -> str:
        """The name of its server or edge."""
        if self.name not in self._world.topology.parents:
            raise AttributeError(f"{self.name!r} has no parent in this method's topology")
        return self._world.topology.parents[self.name]

    @cached_property
    def train(self) -> TrainSettings:
        """The ``[train]`` table, with this round's learning rate."""
        return self._world.train_at(self._clock)

    @cached_property
    def data(self) -> Samples:
        """Its training samples."""
        samples = self._world.samples(self._world.clients.train, self.name)
        for part in self._world.parts:
            samples = part.data(self, samples)
        return samples

    @cached_property
    def validation(self) -> Samples:
        """Its validation samples."""
        samples = self._world.samples(self._world.clients.validation, self.name)
        for guard in self._world.guards:
            samples = guard.data(self, samples)
        return samples

    @cached_property
    def _stored(self) -> dict[str, Any]:
        return {"parts": {}} if self._saved is None else self._open(self._saved)

    @cached_property
    def state(self) -> State:
        """What this node keeps from step to step."""
        if "method" in self._stored:
            return self._stored["method"]  # type: ignore[no-any-return]
        first = getattr(self._world.method, f"{self.role}_state")
        return first(Node(self._world, self.name, START, None))  # type: ignore[no-any-return]

    @property
    def part_state(self) -> State:
        """What parts keep at this node. Each uses keys of its own, such as its class's name."""
        return self._stored["parts"]  # type: ignore[no-any-return]

    def key(self, *purpose: str | int) -> Key:
        """Randomness for this node, round and purpose: ``node.key("mask").torch()``."""
        return self._world.key("node", self.stage, self.round, self.name, *purpose)

    def common_key(self, *purpose: str | int) -> Key:
        """Randomness that is the same on every node in every round, as `Method.network` gets it."""
        return self._world.key("common")(*purpose)

    def secret_key(self, *purpose: str | int) -> Key:
        """Like `key`, but the seed does not give it away."""
        return self._world.secret("node", self.stage, self.round, self.name, *purpose)

    def send(
        self, channel: Channel, to: str | Iterable[str], payload: Tree, weight: float = 1
    ) -> None:
        """Each recipient is charged for. Tensors of bool and `Packed` travel as bits."""
        receivers = (to,) if isinstance(to, str) else tuple(to)
        for receiver in receivers:
            to_peer = self._world.topology.direction(self.name, receiver) == "peer"
            if to_peer and receiver not in self.neighbours:
                raise ValueError(f"the topology has no link from {self.name!r} to {receiver!r}")
        if not 0 <= weight < math.inf:
            raise ValueError(f"a message's weight must be finite and not negative, not {weight}")
        self._outbox.append((Message(channel, payload, weight), receivers))

    def receive(self, channel: Collect) -> Any:
        """The one message on the channel, or ``None``. It waits until a step reads it."""
        messages = self.collect(channel)
        if len(messages) > 1:
            raise ValueError(f"{len(messages)} messages wait on '{channel.name}': use collect")
        return next(iter(messages.values()), None)

    def collect(self, channel: Collect) -> "Messages":
        """The messages by sender. Each is loaded when it is asked for."""
        return Messages(self, self._take(channel, Collect))

    def total(self, channel: Sum) -> Total | None:
        """The weighted sum of the messages, or ``None`` if no weight has arrived."""
        messages, total = self._take(channel, Sum), None
        if messages and (rules := self._world.acting("combine", channel)):
            each = (Message(channel, *self._open(parcel)) for parcel in messages.values())
            total = rules[0].combine(self, each)
        elif messages:
            total = Total(*self._open(messages[SUMMED]))
        if self._world.guards and (own := self.part_state.get(DELIVERED, {}).pop(channel.name, ())):
            total = Total(*plus(own, (total.sum, total.weight, total.count)) if total else own)
        total = total if total and total.weight else None
        for part in reversed(self._world.acting("decode", channel)):
            total = part.decode(self, total, self._state_of(part, channel))
        return total

    def logits(self, module: Predictor, samples: Samples) -> Tensor:
        """Like `Forward`, for a predictor that is more than the network."""
        self._work += len(samples) * FORWARD_SHARE
        return self._world.logits(as_module(module), samples)

    def log(self, name: str, value: float) -> None:
        """Record a value. The round's line of ``metrics.jsonl`` gets its mean over the nodes.

        A name that the run uses itself, such as ``loss``, is recorded as ``logged_loss``.
        """
        metric = split_form(name.removeprefix("validation_"))[1]
        taken = name in _RUNS_OWN or metric in self.task.directions
        self._logged[f"logged_{name}" if taken else name] = float(value)

    def _state_of(self, part: object, channel: Channel) -> State:
        own: State = self.part_state.setdefault(f"{type(part).__name__} {channel.name}", {})
        return own

    def _take(self, channel: Channel, kind: type[Channel]) -> dict[str, Parcel]:
        if not isinstance(channel, kind):
            raise TypeError(f"'{channel.name}' must be a {kind.__name__} channel to be read so")
        self._read.add(channel.name)
        return self._inbox.get(channel.name, {})

    def _open(self, parcel: Parcel) -> Any:
        return decode(parcel.data()) if self._world.strict else parcel.open()


class Messages(Mapping[str, Any]):
    def __init__(self, node: Node, parcels: dict[str, Parcel]) -> None:
        self._node, self._parcels = node, parcels

    def __getitem__(self, sender: str) -> Any:
        return self._node._open(self._parcels[sender])[0]

    def weight(self, sender: str) -> float:
        """The weight that the sender gave its message."""
        return self._node._open(self._parcels[sender])[1]  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parcels)

    def __len__(self) -> int:
        return len(self._parcels)
