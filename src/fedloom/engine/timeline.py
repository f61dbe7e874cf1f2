"""Simulated time. Steps run at once, and this works out when each would have begun and ended.

Every node has a time of its own, at which it is ready for its next step. That is after its last
step, and after the messages to it have arrived. Where a server may not wait for all its clients,
their messages stay in a queue by (time, sender, sequence), and are added up when it takes them.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fedloom.engine.environment import Clock
from fedloom.engine.method import Wait
from fedloom.engine.parcel import Parcel
from fedloom.engine.steps import Outcome, Sent
from fedloom.engine.world import World

Charge = Callable[[int, str, Sent, list[tuple[float, float]]], None]


class Upload(NamedTuple):
    """All that one step sends to its node's parent. It arrives as one."""

    arrives: float
    sender: str
    sequence: int
    round: int
    left: float
    messages: list[tuple[str, int, Parcel]]
    """Each one's channel, size and content."""
    before: Parcel | None
    """The sender's state before the step, to which a straggler goes back."""


class Taken(NamedTuple):
    uploads: list[Upload]
    """In the order in which they were sent."""
    stragglers: list[Upload]


class Timeline:
    def __init__(self, world: World, state: dict[str, Any], charge: Charge) -> None:
        """``state`` is JSON data and parcels, which checkpoints hold."""
        assert world.devices is not None
        self._world, self._devices, self._charge = world, world.devices, charge
        self._state, self._topology = state, world.topology
        for key in "elapsed", "began", "sequence":
            state.setdefault(key, 0)
        self._ready: dict[str, float] = state.setdefault("ready", {})
        self._arriving: dict[str, float] = state.setdefault("arriving", {})
        """By receiver, the last arrival of what the present phase has sent."""
        self._counts: dict[str, dict[str, int]] = state.setdefault(
            "counts", {"used": {}, "left_out": {}, "staleness": {}}
        )
        self._queues: dict[str, list[Upload]] = state.setdefault("queues", {})
        for queue in self._queues.values():
            queue[:] = (Upload(*each) for each in queue)

    @property
    def elapsed(self) -> float:
        return float(self._state["elapsed"])

    @property
    def counts(self) -> dict[str, dict[str, int]]:
        """Uploads that were used and left out, by client. Those used, by their staleness."""
        return self._counts

    def at_start(self) -> tuple[float, frozenset[str]]:
        """The time at which the present round began, and the clients that were at work then."""
        return self._state["began"], frozenset(self._state.get("busy", ()))

    def begin_round(self, clock: Clock) -> None:
        if clock.stage == "finish":
            self._state.update(began=self.elapsed, busy=[])
            return
        servers, queued = self._topology.children, self._queues.values()
        busy = [each.sender for queue in queued for each in queue if each.sender not in servers]
        now = max((self._ready.get(name, 0.0) for name in servers), default=self.elapsed)
        if (
            self._topology.parents
            and not busy
            and (later := self._devices.first_available(now)) > now
        ):
            self._ready.update(dict.fromkeys(servers, now := later))
        self._state.update(began=now, busy=busy)
        if servers and len(self._ready) > 2 * (len(busy) + len(servers)):
            floor = self._ready.get(self._topology.server or "", 0.0)
            for name in [n for n, time in self._ready.items() if time < floor and n not in servers]:
                del self._ready[name]

    def start_of(self, name: str) -> float:
        """No node acts before its server has asked it to."""
        return max(self._ready.get(name, 0.0), self._ready.get(self._topology.server or "", 0.0))

    def take(self, name: str, wait: Wait | None, clock: Clock) -> Taken:
        """Before a step of a server or an edge: wait, and empty its queue as far as that goes."""
        if not (queue := self._queues.get(name)) or clock.stage == "finish":
            return Taken([], [])
        start = self.start_of(name)
        if self._world.method.asynchronous:
            now, taken = self._first(queue, start, wait)
        else:
            now, taken = self._in_time(queue, start)
        self._ready[name] = now
        for each in taken.stragglers:
            self._ready[each.sender] = now
        for each in taken.uploads:
            for channel, size, _ in each.messages:
                sent = Sent(channel, (name,), size, None)
                self._charge(clock.overall, each.sender, sent, [(each.left, each.arrives)])
            self._count("used", each.sender)
            self._count("staleness", str(clock.overall - each.round))
        for sender in {each.sender for each in taken.stragglers}:
            self._count("left_out", sender)
        return taken._replace(uploads=sorted(taken.uploads, key=lambda each: each.sequence))

    def _first(self, queue: list[Upload], now: float, wait: Wait | None) -> tuple[float, Taken]:
        """Asynchronous: those up to the last that is waited for. The rest stay on their way."""
        uploads, lacking = list[Upload](), wait.count if wait else 0
        end = now + wait.timeout if wait and wait.timeout is not None else math.inf
        while wait and queue and lacking:
            if queue[0].arrives > end:
                return end, Taken(uploads, [])
            uploads.append(each := heapq.heappop(queue))
            lacking -= any(channel == wait.channel.name for channel, _, _ in each.messages)
            now = max(now, each.arrives)
        return now, Taken(uploads, [])

    def _in_time(self, queue: list[Upload], start: float) -> tuple[float, Taken]:
        """Synchronous: those of the clients that answer first, and by the deadline."""
        clock, every = self._devices.clock, sorted(queue)
        queue.clear()
        ends = sorted((time, name) for name, time in {u.sender: u.arrives for u in every}.items())
        wanted = math.ceil(len(ends) * self._world.share_needed - 1e-9)
        limit = start + clock.deadline if clock.deadline else math.inf
        first = {name: time for time, name in ends[:wanted] if time <= limit and time < math.inf}
        # With no deadline, a server is taken to know which clients have failed.
        now = limit if len(first) < wanted and clock.deadline else max([start, *first.values()])
        late = [each for each in every if each.sender not in first and each.messages]
        return now, Taken([each for each in every if each.sender in first], late)

    def fail(self, name: str, clock: Clock) -> None:
        """A client that was asked gives no answer, and is waited for all the same."""
        if self._devices.clock.leaves_out and self._world.queues(name, clock):
            self._enqueue(name, math.inf, clock, 0.0, [], None)

    def end(self, outcome: Outcome, before: Parcel | None, clock: Clock) -> None:
        """After a step: its work, and then its messages one after another on each link."""
        name, devices = outcome.name, self._devices
        is_client, latency = name not in self._topology.children, devices.links.latency_ms / 1000
        done = devices.trained(name, self.start_of(name), outcome.work)
        free: dict[str, float] = {}
        queued = [(sent.channel, sent.size, sent.parcel) for sent in outcome.sent if sent.queued]
        for sent in outcome.sent:
            times = []
            for receiver, link, upward in self._links(name, is_client, sent):
                start = free.get(link, done)
                free[link] = devices.sent(name, receiver, upward, start, sent.size)
                times.append((start, arrives := free[link] + latency))
                if not sent.queued:
                    self._arriving[receiver] = max(arrives, self._arriving.get(receiver, 0.0))
            if not sent.queued:
                self._charge(clock.overall, name, sent, times)
        if queued:
            arrives = free["" if is_client else self._topology.parents[name]] + latency
            self._enqueue(name, arrives, clock, done, queued, before)
        else:
            self._state["elapsed"] = max(done, self.elapsed)
            if is_client and outcome.sent and outcome.finite:
                self._count("used", name)
        self._ready[name] = free.get("", done)

    def end_phase(self) -> None:
        for name, time in self._arriving.items():
            self._ready[name] = max(time, self._ready.get(name, 0.0))
        self._arriving.clear()

    def _links(self, name: str, is_client: bool, sent: Sent) -> Iterator[tuple[str, str, bool]]:
        """A client has one uplink, named "". A server has a link to each receiver."""
        parent = self._topology.parents.get(name)
        return ((each, "" if is_client else each, each == parent) for each in sent.receivers)

    def _enqueue(
        self, name: str, arrives: float, clock: Clock, left: float, sent: Any, before: Parcel | None
    ) -> None:
        self._state["sequence"] = number = self._state["sequence"] + 1
        before = None if self._world.method.asynchronous else before
        upload = Upload(arrives, name, number, clock.overall, left, sent, before)
        heapq.heappush(self._queues.setdefault(self._topology.parents[name], []), upload)

    def _count(self, kind: str, key: str) -> None:
        if key not in self._topology.children:
            self._counts[kind][key] = self._counts[kind].get(key, 0) + 1
