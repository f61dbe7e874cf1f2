"""Running one phase's steps for some of its nodes, all in one process."""

import math
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from fedloom.engine.arguments import unpacked
from fedloom.engine.channels import Channel, Message
from fedloom.engine.codec import Tree, decode, encode, encoded_size, settled
from fedloom.engine.guards import Output
from fedloom.engine.method import Uploads
from fedloom.engine.node import Inbox, Node
from fedloom.engine.parcel import Parcel
from fedloom.engine.sums import FixedSum, Span, plus, times
from fedloom.engine.topology import Names
from fedloom.engine.world import Clock, World
from fedloom.keys import seed_globals, seeded
from fedloom.training.order import Order, work_of
from fedloom.training.requests import Fit, Trained
from fedloom.training.trainer import stacks_of


class Turn(NamedTuple):
    position: int
    """The node's place in its phase, and so in the tree of sums."""
    name: str
    state: Parcel | None
    inbox: Inbox
    attends: bool = True
    """If not, the step is not run, and the node's inbox is emptied."""
    time: tuple[float, dict[str, int]] | None = None
    """With a clock, `Node.now` and `Node.staleness`."""


class Letter(NamedTuple):
    channel: Channel
    receivers: Names
    size: int
    content: tuple[Tree, float]
    """The payload as it is sent, and its weight."""


class Sent(NamedTuple):
    channel: str
    receivers: Names
    size: int
    parcel: Parcel | None
    """``None`` if the message went into a sum, or was left out."""
    queued: bool = False
    """Whether it waits for its simulated arrival."""


@dataclass
class Outcome:
    position: int
    name: str
    read: set[str]
    logged: dict[str, float]
    state: Parcel | None = None
    """``None`` if the node keeps the state that it had."""
    sent: list[Sent] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    finite: bool = True
    missed: str = ""
    """Why a client that was asked gave no usable answer."""
    fitted: bool = False
    """Whether the step is known to have asked for a `Fit`."""
    trained: bool = False
    """Whether it has taken a step of training, whose loss may be withheld."""
    spent: dict[str, float] | None = None
    work: float = 0.0
    """With a clock, in training passes of one sample."""


class Outcomes(NamedTuple):
    outcomes: list[Outcome]
    sums: list[tuple[Span, Parcel]]
    """Pieces of the tree. Each holds (sum, weight, count) by receiver and channel."""
    trainers: dict[str, str]


@dataclass(frozen=True)
class Steps:
    """A job for a worker."""

    clock: Clock
    method: int
    """The position in `World.actors` of the method or part whose step it is."""
    step: str
    repeat: int
    """How often this step has already run in the round."""
    arguments: dict[str, Any]
    """JSON data, as `packed` gives it."""
    phase_size: int
    turns: list[Turn]

    def __call__(self, world: World) -> Outcomes:
        return self.collected(world, self.performed(world))

    def performed(self, world: World) -> Iterator[tuple[Outcome, list[Letter]]]:
        step = getattr(world.actors[self.method], self.step)
        shared = unpacked(self.arguments)

        def started(turn: Turn) -> _Run:
            arguments = unpacked(self.arguments) if world.strict else shared
            return _Run(world, self, turn, partial(step, **arguments))

        turns = sorted(self.turns, key=lambda turn: -world.clients.size(turn.name))
        with seeded(world.key("steps")):
            for group in stacks_of(turns, world.trainer.width(world.train) if turns[1:] else 1):
                runs = [started(turn) for turn in group]
                waiting = [run for run in runs if run.resume(None)]
                while waiting:
                    answers = world.trainer.serve([run.order for run in waiting])
                    waiting = [
                        run for run, a in zip(waiting, answers, strict=True) if run.resume(a)
                    ]
                yield from ((run.outcome, run.close()) for run in runs)
        world.model.check_frozen(thorough=world.strict)

    def collected(self, world: World, done: Iterable[tuple[Outcome, list[Letter]]]) -> Outcomes:
        sums, outcomes = FixedSum(self.phase_size), []
        for outcome, letters in done:
            leaf = _leaf(world, outcome, letters, world.queues(outcome.name, self.clock))
            sums.add((outcome.position, outcome.position + 1), leaf)
            outcomes.append(outcome)
        pieces = [(span, Parcel(piece)) for span, piece in sums.pieces.items()]
        return Outcomes(outcomes, pieces, dict(world.trainer.used))


def _leaf(world: World, outcome: Outcome, letters: list[Letter], queues: bool) -> dict[str, Any]:
    """Check the messages, and note it in the outcome. Returns the node's leaf of the tree of sums.

    If anything is not finite, the node keeps its old state, and its messages are left out.
    """
    arrived = [settled(letter.content) for letter in letters]
    outcome.finite &= all(finite for _, finite in arrived)
    outcome.state = outcome.state if outcome.finite else None
    leaf: dict[str, Any] = {}
    for (channel, receivers, size, _), ((payload, weight), _) in zip(letters, arrived, strict=True):
        parcel = None
        queued = (
            queues and outcome.finite and receivers == (world.topology.parents.get(outcome.name),)
        )
        if outcome.finite and world.sums(channel) and not queued:
            term = {channel.name: (times(payload, weight), weight, 1)}
            leaf = plus(leaf, dict.fromkeys(receivers, term))
        elif outcome.finite:
            parcel = Parcel((payload, weight))
        outcome.sent.append(Sent(channel.name, receivers, size, parcel, queued))
    return leaf


class _Run:
    """One node's step, which pauses at each request."""

    order: Order[Any]

    def __init__(self, world: World, job: Steps, turn: Turn, step: Any) -> None:
        self._world, self._requests = world, 0
        self._node = node = Node(world, turn.name, job.clock, turn.state, turn.inbox)
        node.now, node.staleness = turn.time or (0.0, {})
        self._key = node.key("step", job.step, job.repeat)
        self._name = f"{job.clock.overall} {job.clock.stage} {job.step} {job.repeat}"
        self._author = world.actors[job.method]
        self._guards = [guard for guard in world.guards if guard is not self._author]
        self._body = self._start(step, turn.attends)
        self.outcome = Outcome(turn.position, turn.name, node._read, node._logged)

    def _start(self, step: Any, attends: bool) -> Generator[Any, Any, None]:
        node = self._node
        absent = node.name in self._world.topology.absent(node._clock.overall)
        if attends and not absent:
            yield from step(node) or ()
            return
        self._guards = []
        if not absent:
            # Messages to an absent client are lost, and do not pile up.
            node._read.update(node._inbox)

    def resume(self, answer: Any) -> bool:
        """Run up to the next request. False if the step has ended."""
        if isinstance(answer, Trained) and answer.steps:
            self.outcome.losses.append(answer.loss)
            self.outcome.trained = True
        key = self._key(self._requests)
        self._requests += 1
        # Steps interleave, so one that uses a global generator needs it seeded each time.
        seed_globals(key)
        try:
            request = self._body.send(answer)
        except StopIteration:
            return False
        if isinstance(request, Fit) and self._node.trained_from is None:
            self._node.trained_from, self.outcome.fitted = request.weights, True
        train = self._node.train
        if overrides := getattr(request, "train", None):
            train = train.overridden(overrides)
        self.order = Order(request, train, key)
        for guard in self._guards:
            self.order = guard.vet(self._node, self.order)
        if self._world.devices:
            self._node._work += work_of(self.order, self._world.model)
        return True

    def close(self) -> list[Letter]:
        """Put the new state into the outcome, and return the messages as the parts encode them."""
        node, outcome = self._node, self.outcome
        messages = [
            (message, receivers)
            for original, receivers in node._outbox
            if receivers and (message := self._encoded(original))
        ]
        outcome.work = node._work
        outcome.losses = [loss for loss in outcome.losses if math.isfinite(loss)]
        if self._guards:
            output = Output(self._name, self._declared, messages, outcome.logged, outcome.losses)
            for guard in self._guards:
                guard.seal(node, output)
            messages, outcome.spent = output.messages, output.spent
        letters = [self._letter(*each) for each in messages]
        if "state" in vars(node):
            node._stored["method"] = node.state
        if "_stored" in vars(node):
            state, finite = settled(node._stored)
            outcome.finite &= finite
            parts = state["parts"] = {
                name: own for name, own in state["parts"].items() if own != {}
            }
            if outcome.finite and (parts or "method" in state):
                outcome.state = Parcel(data=encode(state)) if self._world.strict else Parcel(state)
        return letters

    def _declared(self) -> Uploads:
        node = self._node
        return self._author.uploads(Node(self._world, node.name, node._clock, None, node._inbox))

    def _encoded(self, message: Message) -> Message | None:
        node, channel = self._node, message.channel
        for part in self._world.acting("encode", channel):
            if node.role in part.roles:
                if (encoded := part.encode(node, message, node._state_of(part, channel))) is None:
                    return None
                message = encoded
        return message

    def _letter(self, message: Message, receivers: Names) -> Letter:
        content = message.payload, message.weight
        if self._world.strict:
            data = encode(content)
            return Letter(message.channel, receivers, len(data), decode(data))
        return Letter(message.channel, receivers, encoded_size(content), content)
