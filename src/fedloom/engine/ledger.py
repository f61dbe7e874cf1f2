"""Every byte that is sent: totals in memory, and a line for each link on disk."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from fedloom.engine.steps import Sent
from fedloom.engine.topology import Direction, Topology


class Ledger:
    def __init__(self, topology: Topology, totals: dict[str, Any], write: Callable[[str], None]):
        self._topology, self._write = topology, write
        self._links: dict[str, int] = totals.setdefault("links", {})
        self._nodes: dict[str, list[int]] = totals.setdefault("nodes", {})
        self._relayed: dict[str, int] = totals.setdefault("relayed", {})

    def charge(
        self, round: int, sender: str, sent: Sent, times: Sequence[tuple[float, float]] = ()
    ) -> None:
        """A broadcast is charged once for each recipient. ``times`` are of sending and arrival."""
        role, size = self._topology.role, sent.size
        start = json.dumps({"round": round, "channel": sent.channel, "bytes": size, "from": sender})
        for place, receiver in enumerate(sent.receivers):
            link = f"{role(sender)} {role(receiver)} {self._topology.direction(sender, receiver)}"
            self._links[link] = self._links.get(link, 0) + size
            self._nodes.setdefault(sender, [0, 0])[0] += size
            self._nodes.setdefault(receiver, [0, 0])[1] += size
            when = ', "sent": {!r}, "arrived": {!r}'.format(*times[place]) if times else ""
            self._write(f'{start[:-1]}, "to": {json.dumps(receiver)}{when}}}')

    def relay(self, round: int, purpose: str, site: str, direction: Direction, size: int) -> None:
        """What was really carried to or from a site. It is no part of the method's own bytes."""
        self._relayed[direction] = self._relayed.get(direction, 0) + size
        ends = dict(
            zip(("from", "to") if direction == "up" else ("to", "from"), (site, None), strict=True)
        )
        line = {"round": round, "channel": purpose, "bytes": 0, "relayed": size}
        self._write(json.dumps(line | ends))

    def relayed(self) -> dict[str, int]:
        return {"up": 0, "down": 0} | self._relayed | {"total": sum(self._relayed.values())}

    def totals(self) -> dict[str, int]:
        totals = {"up": 0, "down": 0, "peer": 0}
        for link, size in self._links.items():
            totals[link.split()[2]] += size
        return totals | {"total": sum(totals.values())}

    def by_tier(self) -> list[dict[str, Any]]:
        return [
            dict(zip(("from", "to", "direction", "bytes"), (*link.split(), size), strict=True))
            for link, size in self._links.items()
        ]

    def by_node(self) -> dict[str, dict[str, int]]:
        return {name: {"sent": out, "received": back} for name, (out, back) in self._nodes.items()}
