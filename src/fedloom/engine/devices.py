"""The ``[clock]`` and ``[links]`` tables, and the population of devices that they describe."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from fedloom.keys import Key
from fedloom.partitions.clients import find_clients
from fedloom.settings import Settings

Speed = Annotated[float, Field(ge=1e-9)]
Spread = Annotated[float, Field(ge=0, le=5)]
Hours = Annotated[float, Field(ge=0.01, le=24)]
HOUR, DAY = 3600, 86400


class LinkSettings(Settings):
    """Speeds are in megabits a second."""

    client_up: Speed = 10.0
    """From a client to its edge or server."""
    client_down: Speed = 50.0
    """To a client."""
    edge_up: Speed = 100.0
    """From an edge to the cloud."""
    edge_down: Speed = 100.0
    """From the cloud to an edge."""
    peer: Speed = 10.0
    """From a peer to one neighbour."""
    latency_ms: Annotated[float, Field(ge=0, le=1e12)] = 0.0
    """Added for each hop of a round."""


class Device(Settings):
    """What is known of one client. The rest is drawn."""

    speed: Speed | None = None
    """Training samples a second."""
    up: Speed | None = None
    """Its uplink, in megabits a second."""
    down: Speed | None = None
    """Its downlink, likewise."""
    hours: Hours | None = None
    """Of each day for which it is available."""
    start: Annotated[float, Field(ge=0, le=24)] | None = None
    """The hour of the day at which its available hours begin. A run begins at hour 0."""


class ClockSettings(Settings):
    """The ``[clock]`` table, which simulates time. ``[links]`` gives the median link speeds."""

    speed: Speed = 100.0
    """Training samples a second, on the median device."""
    spread: Spread = 0.8
    """The standard deviation of the logarithm of the devices' speeds. With 0, all are equal."""
    link_spread: Spread | None = None
    """Likewise for their links. By default, the same as spread."""
    hours: Hours = 24.0
    """Of each day for which a client is available. Its first hour is drawn."""
    devices: str | dict[str, Device] | None = None
    """A table's file, or a table by client, with any of speed, up, down, hours and start."""
    cost: PositiveFloat = 1.0
    """How many times as long a sample takes in this method as in plain training."""
    deadline: PositiveFloat | None = None
    """Seconds for which a server or an edge waits for its clients. Stragglers are left out."""
    over_selection: Annotated[float, Field(ge=0, le=100)] = 0.0
    """Draw this share more clients than a round needs, and use those that answer first."""
    until: PositiveFloat | None = None
    """No round begins after so many simulated seconds."""

    @property
    def leaves_out(self) -> bool:
        return bool(self.deadline or self.over_selection)


class Devices:
    """Each array has an entry for each client, in the order of ``names``."""

    def __init__(
        self,
        clock: ClockSettings,
        links: LinkSettings,
        roster: Sequence[str],
        names: Sequence[str],
        key: Key,
    ) -> None:
        """Draws go by the whole ``roster``, so that excluding a client changes no other."""
        self.clock, self.links, count = clock, links, len(roster)
        spread = clock.spread if clock.link_spread is None else clock.link_spread
        link = key("link").numpy().lognormal(0, spread, count)
        drawn = {
            "speed": clock.speed * key("speed").numpy().lognormal(0, clock.spread, count),
            "up": links.client_up * link,
            "down": links.client_down * link,
            "hours": np.full(count, clock.hours),
            "start": key("start").numpy().uniform(0, 24, count),
        }
        places = {name: place for place, name in enumerate(roster)}
        given = clock.devices if isinstance(clock.devices, dict) else {}
        listed = find_clients("clock.devices", given, roster) if given else ()
        for name, own in zip(listed, given.values(), strict=True):
            for column, value in own.model_dump(exclude_none=True).items():
                drawn[column][places[name]] = value
        kept = [places[name] for name in names]
        self.speed, self.up, self.down, hours, start = (each[kept] for each in drawn.values())
        self._open, self._start = HOUR * hours, HOUR * start
        self.always_on = bool((hours == 24).all())
        self._places = places if len(names) == count else {n: p for p, n in enumerate(names)}

    def available(self, now: float) -> NDArray[np.bool_]:
        return np.asarray((now - self._start) % DAY < self._open)

    def first_available(self, now: float) -> float:
        """The first moment from now on at which any client is."""
        if self.always_on or self.available(now).any():
            return now
        # The margin keeps rounding from putting that moment just before the client's hours.
        return now + float(((self._start - now) % DAY).min()) + 1e-6

    def trained(self, name: str, start: float, samples: float) -> float:
        """When a node that begins at ``start`` has passed over so many samples."""
        place = self._places.get(name)
        speed = self.clock.speed if place is None else self.speed.item(place)
        return self._after(place, start, samples * self.clock.cost / speed)

    def sent(self, sender: str, receiver: str, upward: bool, start: float, size: int) -> float:
        """When a message that begins to travel at ``start`` has left. Latency comes on top."""
        links, ours, theirs = self.links, self._places.get(sender), self._places.get(receiver)
        if ours is not None:
            speed = self.up.item(ours) * (1 if upward else links.peer / links.client_up)
        elif theirs is not None:
            speed = self.down.item(theirs)
        else:
            speed = links.edge_up if upward else links.edge_down
        return self._after(theirs if ours is None else ours, start, 8e-6 * size / speed)

    def _after(self, place: int | None, start: float, seconds: float) -> float:
        """A device does nothing outside its hours."""
        if place is None or not seconds or (length := self._open.item(place)) == DAY:
            return start + seconds
        into = (start - self._start.item(place)) % DAY
        done = min(into, length) + seconds
        days = math.ceil(done / length) - 1
        return float(start - into + days * DAY + done - days * length)
