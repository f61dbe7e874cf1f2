"""What `Method.round` sees."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from fedloom.data.samples import Samples
from fedloom.engine.context import Context
from fedloom.engine.environment import Clock, Environment
from fedloom.engine.node import Node, State
from fedloom.engine.parcel import Parcel
from fedloom.engine.topology import Names


class Net:
    """The names of the nodes, the round, and the server's state at the start of the round."""

    def __init__(self, world: Environment, clock: Clock, server_state: Parcel | None) -> None:
        self._world, self._clock, self._server_state = world, clock, server_state
        self.clients, self.edges = world.topology.clients, world.topology.edges
        self.roster = world.clients.everyone
        """All the clients of the partition, also those that are empty, excluded or withdrawn."""
        self.computes_scaling = world.computes_scaling
        self.has_validation = bool(world.clients.validation)
        self.classes = world.dataset.classes
        self.example: Callable[[], tuple[Node, Samples] | None] = lambda: None
        """For reports only: a client with its state, and some test samples, where both are here."""
        self.results: dict[str, Any] = {}
        """For reports only: the test metrics of "predictor", and of each further predictor."""
        self.planted: dict[str, int] = {}
        """Likewise: each client's group, where the partition has planted some."""
        self.spent: dict[str, dict[str, float]] = {}
        """Between rounds and in reports: by node, the privacy budget that it says it has spent."""
        self.stage = clock.stage
        """The stage's name."""
        self.round = clock.round
        """Within the stage, from 1."""
        self.overall_round = clock.overall
        """Over all stages."""
        self.now = 0.0
        """With a clock, the simulated seconds at which the round begins."""
        self._busy: frozenset[str] = frozenset()
        self.context = Context(world)
        """The facts of the run."""

    @property
    def idle(self) -> Names:
        """The clients that are present and available, and have no upload on its way."""
        return self.sample(None, "")

    @property
    def server(self) -> str:
        """The server's name."""
        if self._world.topology.server is None:
            raise AttributeError("this method's topology has no server")
        return self._world.topology.server

    @property
    def state(self) -> State:
        """The server's state as the round began."""
        return Node(self._world, self.server, self._clock, self._server_state).state

    @property
    def part_state(self) -> State:
        """What parts keep at the server."""
        return Node(self._world, self.server, self._clock, self._server_state).part_state

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator that is seeded for this round and purpose."""
        return self._world.key("round", self.stage, self.round, purpose).numpy()

    def cohort(self) -> Names:
        """This round's clients: ``clients_per_round`` of them, drawn without replacement.

        In an asynchronous method, those that are still at work count towards that number.
        """
        for part in self._world.parts:
            if (cohort := part.cohort(self)) is not None:
                return tuple(cohort)
        size = self._world.drawn
        return self.sample(size and max(0, size - len(self._busy)), "cohort")

    def sample(self, size: int | None, purpose: str) -> Names:
        """At most this many of the `idle` clients."""
        names, devices, busy = self.clients, self._world.devices, self._busy
        places: Any = range(len(names))
        if (
            devices
            and not devices.always_on
            and self._world.topology.parents
            and self.stage != "finish"
        ):
            places = np.flatnonzero(devices.available(self.now))
        if absent := self._world.topology.absent(self._clock.overall):
            places = [place for place in places if names[place] not in absent]
        if size is None or size >= len(places):
            return tuple(names[place] for place in places if names[place] not in busy)
        # The draw comes in random order, and has enough even if it holds all the busy ones.
        drawn = self.rng(purpose).choice(len(places), min(len(places), size + len(busy)), False)
        idle = (places[i] for i in drawn.tolist() if names[places[i]] not in busy)
        return tuple(names[place] for place in sorted(islice(idle, size)))
