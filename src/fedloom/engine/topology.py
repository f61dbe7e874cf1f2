"""Who exists, and who may send to whom."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal

from pydantic import PositiveInt

from fedloom.errors import InputError
from fedloom.partitions.clients import find_clients
from fedloom.settings import Settings, look_up

SERVER = "server"
Role = Literal["server", "edge", "client"]
Direction = Literal["up", "down", "peer"]
Layout = Literal["star", "hierarchy", "graph", "isolated", "pooled"]
Names = tuple[str, ...]


class TopologySettings(Settings):
    """The ``[topology]`` table, which the methods with edges or peers read."""

    edges: PositiveInt | tuple[int, ...] | dict[str, tuple[str | int, ...]] = 2
    """The number of edge servers, or of clients under each, or a table of their clients' names."""
    graph: str = "ring"
    """ring, two-way-ring or complete."""


@dataclass(frozen=True)
class Topology:
    clients: Names
    server: str | None = None
    children: Mapping[str, Names] = field(default_factory=dict)
    neighbours: Mapping[str, Names] = field(default_factory=dict)
    """The peers that each peer sends to."""

    @cached_property
    def parents(self) -> dict[str, str]:
        return {child: parent for parent, children in self.children.items() for child in children}

    @property
    def edges(self) -> Names:
        return tuple(name for name in self.children if name != self.server)

    def role(self, name: str) -> Role:
        return "server" if name == self.server else "edge" if name in self.children else "client"

    def direction(self, sender: str, receiver: str) -> Direction:
        if self.parents.get(sender) == receiver:
            return "up"
        if self.parents.get(receiver) == sender:
            return "down"
        if receiver in self.neighbours.get(sender, ()):
            return "peer"
        raise ValueError(f"the topology has no link from {sender!r} to {receiver!r}")


def _by_offsets(clients: Names, offsets: Sequence[int]) -> dict[str, Names]:
    count = len(clients)
    distinct = list(dict.fromkeys(offset % count for offset in offsets if offset % count))
    return {
        name: tuple(clients[(i + o) % count] for o in distinct) for i, name in enumerate(clients)
    }


GRAPHS: dict[str, Callable[[Names], dict[str, Names]]] = {
    "ring": lambda clients: _by_offsets(clients, [1]),
    "two-way-ring": lambda clients: _by_offsets(clients, [1, -1]),
    "complete": lambda clients: _by_offsets(clients, range(len(clients))),
}


def make_topology(layout: Layout, clients: Names, settings: TopologySettings) -> Topology:
    graph = look_up("topology.graph", settings.graph, GRAPHS)
    if layout == "graph":
        return Topology(clients, neighbours=graph(clients))
    if layout == "isolated":
        return Topology(clients)
    children = {SERVER: clients if layout == "star" else ()}
    if layout == "hierarchy":
        edges = _edges(clients, settings)
        children = {SERVER: tuple(edges), **edges}
    if taken := children.keys() & set(clients):
        raise InputError(f"a client is named '{min(taken)}', as a server is. Rename the client.")
    return Topology(clients, SERVER, children)


def _edges(clients: Names, settings: TopologySettings) -> dict[str, Names]:
    edges, count = settings.edges, len(clients)
    if isinstance(edges, dict):
        named = {e: find_clients(f"topology.edges.{e}", its, clients) for e, its in edges.items()}
        return _named_edges(clients, {edge: tuple(its) for edge, its in named.items()})
    if isinstance(edges, int):
        if edges > count:
            raise InputError(f"topology.edges: {edges} edges are more than the {count} clients")
        edges = tuple(count // edges + (edge < count % edges) for edge in range(edges))
    if min(edges, default=0) < 1:
        raise InputError("topology.edges: every edge needs at least one client")
    if sum(edges) != count:
        raise InputError(f"topology.edges: these add up to {sum(edges)} clients, not {count}")
    bounds = pairwise(accumulate(edges, initial=0))
    return {f"edge-{edge}": clients[start:stop] for edge, (start, stop) in enumerate(bounds)}


def _named_edges(clients: Names, edges: dict[str, Names]) -> dict[str, Names]:
    unplaced = dict.fromkeys(clients)
    for edge, names in edges.items():
        if edge == SERVER or not names:
            raise InputError(f"topology.edges.{edge}: an edge needs clients, and a name of its own")
        for name in names:
            if name not in unplaced:
                raise InputError(f"topology.edges.{edge}: client '{name}' is listed twice")
            del unplaced[name]
    if unplaced:
        raise InputError(f"topology.edges: client '{next(iter(unplaced))}' is under no edge")
    return edges
