"""Agreeing on the mean and deviation of inputs and targets. It is an exchange, and is counted."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fedloom.data.samples import Samples
from fedloom.data.schema import SCALING, Schema
from fedloom.engine.channels import Collect, Sum
from fedloom.engine.method import Method, Phase, Stage
from fedloom.engine.net import Net
from fedloom.engine.node import Node
from fedloom.engine.rounds import Engine, Progress
from fedloom.engine.runtime import InProcess
from fedloom.engine.sums import plus
from fedloom.engine.topology import Topology
from fedloom.engine.world import World


class _Scaling(Method):
    """Sums flow to a root along the topology's links, and the result flows back out."""

    inward: dict[str, str]
    outward: dict[str, list[str]]
    levels_in: list[list[str]]
    levels_out: list[list[str]]
    described: Schema
    learnt: set[str]

    tasks = None
    sums = Sum()
    scaling = Collect()

    def finish(self, net: Net) -> list[Phase]:
        gather = [Phase(self.gather, level) for level in reversed(self.levels_in)]
        return gather + [Phase(self.spread, level) for level in self.levels_out]

    def gather(self, node: Node) -> None:
        # Which classes and categories a node has is told by the counts and sums that are not zero.
        counts = node.data.class_counts() if "classes" in self.learnt else ()
        sums: Any = () if self.described.keeps_types else moments(node.data), counts
        sums += (target_moments(node.data),) if self.described.targets else ()
        if below := node.total(self.sums):
            sums = plus(sums, below.sum)
        if node.name in self.inward:
            node.send(self.sums, self.inward[node.name], sums)
        else:
            node.state["mean"], node.state["std"] = (
                ([0.0], [1.0])
                if self.described.keeps_types
                else standardising(sums[0], self.described)
            )
            if self.described.targets:
                node.state["target_mean"], node.state["target_std"] = standardising(
                    sums[2], Schema()
                )
            node.state["learnt"] = self.described.model_dump_json(include=self.learnt)

    def spread(self, node: Node) -> None:
        scaling = node.receive(self.scaling) or node.state
        node.send(self.scaling, self.outward.get(node.name, ()), scaling)


def moments(samples: Samples) -> torch.Tensor:
    """By channel, the count, the sum and the sum of squares of the values that are not empty."""
    shape = samples[:0].x.shape[1:]
    sums = torch.zeros(3, shape[0], dtype=torch.float64)
    for batch in samples.batches(max(1, (1 << 20) // shape.numel())):
        x = batch.x.double().transpose(0, 1).flatten(1)
        known = ~x.isnan()
        x = x.nan_to_num()
        sums += torch.stack([known.sum(1), x.sum(1), x.square().sum(1)])
    return sums


def target_moments(samples: Samples) -> torch.Tensor:
    """Like `moments`, by target."""
    y = torch.from_numpy(samples.raw_y)
    return torch.stack([torch.ones_like(y).sum(0), y.sum(0), y.square().sum(0)])


def standardising(sums: torch.Tensor, schema: Schema) -> tuple[list[float], list[float]]:
    """The mean and the deviation. A table's features of 0 and 1 are left as they are."""
    count = sums[0].clamp(min=1)
    mean = sums[1] / count
    std = (sums[2] / count - mean.square()).clamp(min=0).sqrt()
    # A constant feature keeps its scale. Below this share of its mean, the deviation is rounding.
    std = std.where(std > 1e-7 * mean.abs(), 1.0)
    if schema.columns is not None:
        numeric = torch.tensor([each for column in schema.columns for each in column.numeric])
        mean, std = mean.where(numeric, 0.0), std.where(numeric, 1.0)
    return mean.tolist(), std.tolist()


def with_scaling(world: World, progress: Progress, record: Callable[[str], None]) -> World:
    """The world with its inputs standardised. The exchange is charged to ``progress``."""
    topology = replace(world.topology, joins={}, leaves={})
    if not topology.children and not topology.neighbours:
        # Clients with no links still agree on the scaling, over a ring that carries nothing else.
        names = topology.clients
        ring = {a: (b,) for a, b in zip(names, names[1:] + names[:1], strict=True) if a != b}
        topology = Topology(names, neighbours=ring)
    root = topology.server or topology.clients[0]
    forward: dict[str, Any] = topology.children or topology.neighbours  # type: ignore[assignment]
    backward: dict[str, Any] = dict(topology.children)
    for sender, receivers in topology.neighbours.items():
        for receiver in receivers:
            backward.setdefault(receiver, []).append(sender)
    (inward, levels_in), (sources, levels_out) = _tree(root, backward), _tree(root, forward)
    outward: dict[str, list[str]] = {}
    for name, source in sources.items():
        outward.setdefault(source, []).append(name)
    method = _Scaling(
        inward=inward,
        outward=outward,
        levels_in=levels_in,
        levels_out=levels_out,
        described=world.dataset.schema,
        learnt=set(world.dataset.learnt),
    )
    masks = tuple(guard for guard in world.guards if guard.order == "mask")
    stages = (Stage("scaling", 1, method),)
    setup = replace(
        world, method=method, stages=stages, topology=topology, parts=masks, devices=None
    )
    exchange = Progress(ledger=progress.ledger)
    Engine(setup, InProcess(setup), exchange, record).finish()
    agreed = exchange.states[root].open()["method"]
    schema = world.dataset.schema
    return scaled(world, *(getattr(schema, key) or agreed[key] for key in SCALING if key in agreed))


def scaled(world: World, *scaling: Sequence[float]) -> World:
    dataset = world.dataset.scaled(*scaling)
    return replace(world, dataset=dataset, shared_influence=frozenset(world.clients.names))


def _tree(root: str, links: dict[str, Any]) -> tuple[dict[str, str], list[list[str]]]:
    """A breadth-first tree: each node's predecessor, and the nodes by depth."""
    before: dict[str, str] = {}
    levels = [[root]]
    while levels[-1]:
        reached = {
            b: a for a in levels[-1] for b in links.get(a, ()) if b != root and b not in before
        }
        before |= reached
        levels.append(list(reached))
    return before, levels[:-1]
