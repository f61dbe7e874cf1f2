"""Privacy mechanisms: parts that see all that a step asks for, and all that it puts out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedloom.engine.channels import Message
from fedloom.engine.environment import START
from fedloom.engine.method import Uploads
from fedloom.engine.net import Net
from fedloom.engine.node import DELIVERED, Node, State
from fedloom.engine.parts import Part
from fedloom.engine.sums import plus
from fedloom.engine.topology import Names
from fedloom.training.order import Order


@dataclass
class Output:
    """What is about to leave a node, once the parts have encoded its messages."""

    step: str
    """Names this run of the step, alike at every node."""
    declared: Callable[[], Uploads]
    messages: list[tuple[Message, Names]]
    logged: dict[str, float]
    losses: list[float]
    spent: dict[str, float] | None = None
    """The node's privacy budget, which the coordinator keeps in `Net.spent`."""


class Guard(Part):
    """Its own steps are not guarded. Held-out samples pass through its `data` too."""

    def vet(self, node: Node, order: Order[Any]) -> Order[Any]:
        """The request that the trainer gets in place of this one."""
        return order

    def seal(self, node: Node, output: Output) -> None:
        """Change the output in place."""

    def exhausted(self, net: Net) -> bool:
        """Whether the budget allows no further round."""
        return False


def declared_uploads(net: Net) -> Uploads:
    """By the method and the parts, for a client that has heard nothing yet."""
    client, context = Node(net._world, net.clients[0], START, None), net.context
    actors = context.method, *context.parts
    return {channel: form for actor in actors for channel, form in actor.uploads(client).items()}


def deliver(node: Node, channel: str, total: tuple[Any, float, int]) -> None:
    """A sum, its weight and its count, which `Node.total` then reads as if they had arrived."""
    waiting = node.part_state.setdefault(DELIVERED, {})
    waiting[channel] = plus(waiting[channel], total) if channel in waiting else total


def take_back_state(node: Node) -> State | None:
    """The method's state as this step has left it. The node keeps the one from before the step."""
    if "state" not in vars(node):
        return None
    before = node._open(node._saved) if node._saved else {}
    node._stored.pop("method", None)
    node._stored.update({key: before[key] for key in before.keys() & {"method"}})
    return vars(node).pop("state")  # type: ignore[no-any-return]
