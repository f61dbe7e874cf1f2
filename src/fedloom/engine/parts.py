"""Parts that combine with any method whose channels have a form that they accept."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from fedloom.engine.channels import Channel, Form, Message, Sum, Total
from fedloom.settings import Settings

if TYPE_CHECKING:
    from fedloom.engine.node import Node


class Part(Settings):
    section: ClassVar[str]
    """The table of the experiment file that it comes from."""
    forms: ClassVar[tuple[Form, ...]] = ("update",)

    def accepts(self, channel: Channel) -> bool:
        return channel.form in self.forms


class Transform(Part):
    """Acts on a message as it leaves a client. The result is what is counted and sent."""

    def apply(self, node: "Node", message: Message, state: dict[str, Any]) -> Message | None:
        """``state`` is this part's own at this node and channel. ``None`` sends nothing."""
        raise NotImplementedError


class Rule(Part):
    """Takes the place of the weighted sum on a `Sum` channel."""

    collects: ClassVar[bool] = False
    """Whether it needs each message, and so `combine`, or only their sum."""

    def accepts(self, channel: Channel) -> bool:
        return isinstance(channel, Sum) and super().accepts(channel)

    def combine(self, node: "Node", messages: Iterator[Message]) -> Total:
        raise NotImplementedError

    def finish(self, node: "Node", total: Total | None) -> Total | None:
        return total
