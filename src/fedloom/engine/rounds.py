"""The loop: rounds of phases, over a state that is explicit at every moment."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from fedloom.engine.arguments import packed
from fedloom.engine.hooks import hook, is_hook
from fedloom.engine.ledger import Ledger
from fedloom.engine.method import Actor, Method, Phase
from fedloom.engine.net import Net
from fedloom.engine.node import SUMMED, Inbox, Node
from fedloom.engine.parcel import Parcel
from fedloom.engine.runtime import InProcess, Runtime, share_out, waves
from fedloom.engine.steps import Outcome, Steps, Turn
from fedloom.engine.sums import FixedSum, plus, times
from fedloom.engine.timeline import Taken, Timeline
from fedloom.engine.world import Clock, World
from fedloom.errors import Diverged

Letters = list[tuple[str, str, list[str], Parcel]]
"""Each message's sender, channel, receivers and content."""


@dataclass
class Cursor:
    """How far the present round has come."""

    server_state: Parcel | None
    """As the round began, so that a resumed round is planned as it was at first."""
    phase: int = 0
    position: int = 0
    letters: Letters = field(default_factory=list)
    sums: list[tuple[tuple[int, int], Parcel]] = field(default_factory=list)
    logged: dict[str, list[float]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    missed: dict[str, str] = field(default_factory=dict)
    """The clients that gave no answer, each with the reason. They sit out the round's rest."""
    trained: bool = False
    """Whether any client has trained by `Fit` and stayed finite."""
    finite: dict[str, bool] = field(default_factory=dict)
    """For each phase in which clients worked without `Fit`, whether any of them stayed finite."""
    fit_failed: bool = False
    stragglers: list[str] = field(default_factory=list)
    """The clients that a server has stopped waiting for. They sit out the round's rest."""


@dataclass
class Progress:
    """All of a run's state. It is JSON data and parcels, so a checkpoint knows no method."""

    rounds: int = 0
    states: dict[str, Parcel] = field(default_factory=dict)
    mail: dict[str, Inbox] = field(default_factory=dict)
    ledger: dict[str, Any] = field(default_factory=dict)
    trainers: dict[str, str] = field(default_factory=dict)
    failing: list[str] = field(default_factory=list)
    """The clients that have been left out since any client last trained well."""
    cursor: Cursor | None = None
    spent: dict[str, dict[str, float]] = field(default_factory=dict)
    time: dict[str, Any] = field(default_factory=dict)
    """The `Timeline`'s."""

    def as_data(self) -> dict[str, Any]:
        return vars(self) | {"cursor": self.cursor and vars(self.cursor)}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Progress":
        return replace(cls(**data), cursor=data["cursor"] and Cursor(**data["cursor"]))


class Engine:
    def __init__(
        self,
        world: World,
        runtime: Runtime,
        progress: Progress,
        record: Callable[[str], None],
        hold: Callable[[Parcel], None] = lambda parcel: None,
    ) -> None:
        """``record`` takes the ledger's lines. ``hold`` may move a parcel to disk."""
        self.world, self.runtime, self.progress, self._hold = world, runtime, progress, hold
        self.ledger = Ledger(world.topology, progress.ledger, record)
        self.timeline = world.devices and Timeline(world, progress.time, self.ledger.charge)
        self._channels = {channel.name: channel for channel in world.channels}

    def round(self, pause: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Run or finish the next round. ``pause`` is called wherever a checkpoint can be taken."""
        clock, method = self.world.clock(self.progress.rounds + 1)
        line = self._play(clock, method.round, pause)
        self.progress.rounds += 1
        return line

    @property
    def done(self) -> bool:
        """Whether the method wants no further round, or the simulated time is up."""
        if self.progress.cursor:
            return False
        method, devices = self.world.clock(self.progress.rounds + 1)[1], self.world.devices
        until = (devices and devices.clock.until) or math.inf
        return (net := self._next()).now >= until or bool(hook(method, "done")(net))

    @property
    def exhausted(self) -> bool:
        """Whether a privacy budget allows no further round."""
        guards = () if self.progress.cursor else self.world.guards
        return any(guard.exhausted(self._next()) for guard in guards)

    def _next(self) -> Net:
        world, progress = self.world, self.progress
        clock = world.clock(progress.rounds + 1)[0]
        net = Net(world, clock, progress.states.get(world.topology.server or ""))
        net.spent, net.now = progress.spent, self.timeline.elapsed if self.timeline else 0.0
        return net

    def finish(self, pause: Callable[[], None] = lambda: None) -> dict[str, Any]:
        clock = Clock("finish", 1, self.progress.rounds)
        return self._play(clock, self.world.finishing_phases, pause)

    def runtime_for(self, names: Iterable[str]) -> Runtime:
        """Steps that need no data are cheaper to run here than to send away."""
        return self.runtime if any(map(self.world.holds_data, names)) else InProcess(self.world)

    def _play(
        self, clock: Clock, plan: Callable[[Net], list[Phase]], pause: Callable[[], None]
    ) -> dict[str, Any]:
        progress = self.progress
        server_state = progress.states.get(self.world.topology.server or "")
        if self.timeline and not progress.cursor:
            self.timeline.begin_round(clock)
        cursor = progress.cursor = progress.cursor or Cursor(server_state)
        net = Net(self.world, clock, cursor.server_state)
        if self.timeline:
            net.now, net._busy = self.timeline.at_start()
        phases = plan(net)
        for part in self.world.parts:
            phases = [each for phase in phases for each in part.around(phase, net)]
        while cursor.phase < len(phases):
            for _ in self._phase(clock, phases, cursor):
                pause()
        self._stop_if_diverged(clock, cursor)
        progress.cursor = None
        line: dict[str, Any] = {k: math.fsum(v) / len(v) for k, v in cursor.logged.items()}
        absences = {
            "left_out": cursor.left_out,
            "missed": cursor.missed,
            "stragglers": cursor.stragglers,
        }
        return line | {key: names for key, names in absences.items() if names}

    def _phase(self, clock: Clock, phases: list[Phase], cursor: Cursor) -> Iterator[None]:
        phase, world, progress = phases[cursor.phase], self.world, self.progress
        names, step = phase.nodes, phase.step.__name__
        method, arguments = self._checked(phase)
        # The count keys the step's randomness, which the phases that parts add must not alter.
        repeat = sum(_same_step(earlier, phase) for earlier in phases[: cursor.phase])
        sums = FixedSum(len(names))
        sums.pieces = {(span[0], span[1]): parcel.open() for span, parcel in cursor.sums}
        runtime = self.runtime_for(names)
        for wave in waves(world, names, runtime, cursor.position):
            turns = [self._turn(clock, cursor, phase, position) for position in wave]
            costs = [world.clients.size(turn.name) for turn in turns]
            shares = share_out(turns, costs, runtime.workers)
            jobs = [Steps(clock, method, step, repeat, arguments, len(names), s) for s in shares]
            del turns, shares
            results = runtime.map(jobs)
            del jobs
            for result in results:
                progress.trainers |= result.trainers
                for span, parcel in result.sums:
                    sums.add(span, parcel.open())
            outcomes = [outcome for result in results for outcome in result.outcomes]
            for outcome in sorted(outcomes, key=lambda outcome: outcome.position):
                self._absorb(clock, cursor, outcome)
            del results, outcomes
            if wave.stop < len(names):
                cursor.position = wave.stop
                cursor.sums = [(span, Parcel(piece)) for span, piece in sums.pieces.items()]
                yield
        self._deliver(cursor.letters, sums.total() if names else {})
        if self.timeline:
            self.timeline.end_phase()
        cursor.phase, cursor.position, cursor.letters, cursor.sums = cursor.phase + 1, 0, [], []

    def _turn(self, clock: Clock, cursor: Cursor, phase: Phase, position: int) -> Turn:
        world, name, time = self.world, phase.nodes[position], None
        asked = attends = name not in cursor.missed and name not in cursor.stragglers
        if world.parts and world.topology.role(name) == "client":
            node = Node(world, name, clock, None)
            attends &= all(part.attends(node) for part in world.parts)
        if timeline := self.timeline:
            if asked and not attends:
                timeline.fail(name, clock)
            staleness = self._arrive(timeline.take(name, phase.wait, clock), phase, clock, cursor)
            time = timeline.start_of(name), staleness
        state, inbox = self.progress.states.get(name), self.progress.mail.get(name, {})
        return Turn(position, name, state, inbox, attends, time)

    def _arrive(self, taken: Taken, phase: Phase, clock: Clock, cursor: Cursor) -> dict[str, int]:
        """Deliver what a node has waited for. Returns the staleness by sender."""
        states, wait = self.progress.states, phase.wait
        for each in sorted(taken.stragglers, key=lambda each: -each.sequence):
            states.update({each.sender: each.before}) if each.before else states.pop(each.sender, 0)
        cursor.stragglers += dict.fromkeys(each.sender for each in taken.stragglers)
        if not taken.uploads:
            return {}
        parent = self.world.topology.parents[taken.uploads[0].sender]
        sums, letters, staleness = FixedSum(len(taken.uploads)), [], {}
        for place, upload in enumerate(taken.uploads):
            leaf: dict[str, Any] = {}
            age = staleness[upload.sender] = clock.overall - upload.round
            for name, _, parcel in upload.messages:
                channel, (payload, weight) = self._channels[name], parcel.open()
                factor = (
                    wait.discount(age) if wait and wait.discount and wait.channel is channel else 1
                )
                if self.world.sums(channel):
                    leaf = plus(leaf, {name: (times(payload, weight * factor), weight, 1)})
                else:
                    own = parcel if factor == 1 else Parcel((times(payload, factor), weight))
                    letters.append((upload.sender, name, [parent], own))
            sums.add((place, place + 1), leaf)
        self._deliver(letters, {parent: sums.total()})
        if self.world.method.asynchronous:
            cursor.logged.setdefault("staleness", []).extend(staleness.values())
        return staleness

    def _checked(self, phase: Phase) -> tuple[int, dict[str, Any]]:
        owner = getattr(phase.step, "__self__", None)
        if not isinstance(owner, Actor) or owner not in self.world.actors:
            raise TypeError(
                f"the step {phase.step!r} must be a method of the run's Method, of one in its "
                "fields, of one of its stages, or of one of the run's parts"
            )
        if is_hook(phase.step.__name__, getattr(phase.step, "__func__", None)):
            raise TypeError(
                f"{phase.step.__qualname__} has the name and the parameters of a hook, so it "
                "cannot be a step. If it hides a step named report, use facts and panels."
            )
        topology = self.world.topology
        if phase.wait and not (
            self.world.method.asynchronous and topology.children.keys() >= set(phase.nodes)
        ):
            raise TypeError(
                "after() is for a server or edges, in a method that sets asynchronous = True"
            )
        for name in phase.nodes:
            if name not in self.world.clients.train and name not in topology.children:
                raise ValueError(f"there is no node {name!r}")
        if len(set(phase.nodes)) < len(phase.nodes):
            raise ValueError("a node can run only once in a phase")
        return self.world.actors.index(owner), packed(phase.step.__name__, phase.arguments)

    def _absorb(self, clock: Clock, cursor: Cursor, outcome: Outcome) -> None:
        name, progress = outcome.name, self.progress
        role = self.world.topology.role(name)
        if not outcome.finite and role != "client":
            raise _diverged(clock, f"the state or a message of {name} is not finite")
        if outcome.missed:
            cursor.missed[name] = outcome.missed
        if not outcome.finite:
            cursor.left_out.append(name)
        elif outcome.losses:
            cursor.trained = True
            outcome.logged.setdefault("train_loss", math.fsum(outcome.losses) / len(outcome.losses))
        elif outcome.trained and self.world.guards:
            cursor.trained = True
        if outcome.spent:
            progress.spent[name] = outcome.spent
        if outcome.fitted:
            cursor.fit_failed |= not outcome.finite
        elif role == "client" and (outcome.sent or outcome.state or not outcome.finite):
            phase = str(cursor.phase)
            cursor.finite[phase] = cursor.finite.get(phase, False) or outcome.finite
        for key, value in outcome.logged.items():
            if outcome.finite and math.isfinite(value):
                cursor.logged.setdefault(key, []).append(value)
        if self.timeline:
            self.timeline.end(outcome, progress.states.get(name), clock)
        if outcome.state is not None:
            progress.states[name] = outcome.state
            if role == "client":
                self._hold(outcome.state)
        inbox = progress.mail.pop(name, {})
        if unread := {key: letters for key, letters in inbox.items() if key not in outcome.read}:
            progress.mail[name] = unread
        for sent in outcome.sent:
            if not self.timeline:
                self.ledger.charge(clock.overall, name, sent)
            if sent.parcel is not None:
                if not sent.queued:
                    cursor.letters.append((name, sent.channel, list(sent.receivers), sent.parcel))
                if len(sent.receivers) == 1 or role == "client":
                    self._hold(sent.parcel)

    def _deliver(self, letters: Letters, sums: dict[str, Any]) -> None:
        mail = self.progress.mail
        for sender, channel, receivers, parcel in letters:
            for receiver in receivers:
                mail.setdefault(receiver, {}).setdefault(channel, {})[sender] = parcel
        for receiver, channels in sums.items():
            for channel, total in channels.items():
                box = mail.setdefault(receiver, {}).setdefault(channel, {})
                box[SUMMED] = Parcel(plus(box[SUMMED].open(), total) if box else total)
                if self.world.topology.role(receiver) == "client":
                    self._hold(box[SUMMED])

    def _stop_if_diverged(self, clock: Clock, cursor: Cursor) -> None:
        """One or two failing clients may be faulty. When no client trains well, the model is."""
        progress = self.progress
        # Any step without Fit may be a plain loop, so each must have gone well for some client.
        looped = bool(cursor.finite) and all(cursor.finite.values()) and not cursor.fit_failed
        well = cursor.trained or looped
        progress.failing = [] if well else sorted({*progress.failing, *cursor.left_out})
        everyone = len(self.world.topology.clients)
        enough = everyone if self.world.method.contains_faults else min(3, everyone)
        if cursor.left_out and len(progress.failing) >= enough:
            raise _diverged(clock, "every client's result is NaN or infinite")


def _same_step(a: Phase, b: Phase) -> bool:
    if a.step.__name__ != b.step.__name__:
        return False
    first, second = (getattr(phase.step, "__self__", None) for phase in (a, b))
    return first == second or (isinstance(first, Method) and isinstance(second, Method))


def _diverged(clock: Clock, cause: str) -> Diverged:
    return Diverged(f"Training diverged in round {clock.overall}: {cause}.")
