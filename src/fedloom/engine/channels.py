"""The kinds of message. A method declares its channels as class attributes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from fedloom.engine.codec import Tree
from fedloom.engine.sums import times

Form = Literal["update", "weights", "other", "protocol"]
"""What a payload is, which decides the parts that can act on it. An update is `Weights` that hold
a delta to a model that the receiver has. Weights are a model, or a part of one. No part acts on
the messages of a protocol, such as keys and masked values."""


class Channel:
    name: str

    def __init__(self, form: Form = "other") -> None:
        self.form = form

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name


class Collect(Channel):
    """Messages are kept apart until they are read. A sender's newer one replaces its older one."""


class Sum(Channel):
    """Messages are weighted and added up as they are sent, so only the sum takes memory."""


@dataclass(frozen=True)
class Message:
    """What a node sends on a channel."""

    channel: Channel
    payload: Tree
    """Tensors and numbers, or dicts, lists and tuples of them."""
    weight: float = 1
    """In a weighted sum."""


@dataclass(frozen=True)
class Total:
    """What has arrived on a `Sum` channel."""

    sum: Tree
    """The sum of weight x payload."""
    weight: float
    """The sum of the messages' weights."""
    count: int
    """The number of messages."""

    @cached_property
    def mean(self) -> Tree:
        """The weighted mean."""
        return times(self.sum, 1 / self.weight)
