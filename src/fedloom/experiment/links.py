"""With no clock, ``[links]`` turns the ledger into an estimate of the time spent sending."""

import json
from collections import Counter
from itertools import groupby
from pathlib import Path

from fedloom.engine.devices import LinkSettings
from fedloom.engine.topology import Topology


def transfer_seconds(ledger: Path, topology: Topology, links: LinkSettings) -> dict[str, float]:
    """By kind of link. In a round the kinds take turns, and each waits for its fullest link."""
    seconds: dict[str, float] = {}
    with ledger.open("rb") as file:
        for _, lines in groupby(map(json.loads, file), key=lambda line: line["round"]):
            loads: Counter[tuple[str, str]] = Counter()
            for line in (line for line in lines if "relayed" not in line):
                loads[line["from"], line["to"]] += line["bytes"]
            fullest: dict[str, int] = {}
            for (sender, receiver), size in loads.items():
                kind = _kind(topology, sender, receiver)
                fullest[kind] = max(size, fullest.get(kind, 0))
            for kind, size in fullest.items():
                hop = 8 * size / (1e6 * getattr(links, kind)) + links.latency_ms / 1000
                seconds[kind] = seconds.get(kind, 0) + hop
    return seconds | {"total": sum(seconds.values())}


def _kind(topology: Topology, sender: str, receiver: str) -> str:
    if topology.parents.get(sender) == receiver:
        return f"{topology.role(sender)}_up"
    return f"{topology.role(receiver)}_down" if topology.parents.get(receiver) == sender else "peer"
