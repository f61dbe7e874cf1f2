"""Payloads as flat lists of numbers. A layout is a payload with a description for each leaf."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fedloom.engine.codec import Tree
from fedloom.errors import InputError
from fedloom.weights import Weights

Ring = Literal["weights", "bits", "exact"]


class Leaf(NamedTuple):
    ring: Ring
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def read(cls, text: str) -> "Leaf":
        ring: Any
        ring, dtype, *shape = text.split()
        return cls(ring, dtype, tuple(map(int, shape)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def holding(self, values: Any) -> Any:
        if self.dtype in ("int", "float"):
            return round(values[0]) if self.dtype == "int" else float(values[0])
        dtype = getattr(torch, self.dtype)
        if self.ring == "exact" and not dtype.is_floating_point:
            values = list(map(round, values))
        return torch.as_tensor(values, dtype=dtype).view(self.shape)


def layout_of(payload: Tree, in_weights: bool = False) -> Tree:
    if isinstance(payload, Mapping | list | tuple):
        return _mapped(lambda each: layout_of(each, isinstance(payload, Weights)), payload)
    if not isinstance(payload, Tensor):
        return f"exact {'float' if isinstance(payload, float) else 'int'}"
    if payload.dtype == torch.bool:
        words = ["bits", "int32"]
    else:
        ring = "weights" if in_weights and payload.dtype == torch.float32 else "exact"
        words = [ring, str(payload.dtype).removeprefix("torch.")]
    return " ".join([*words, *map(str, payload.shape)])


def leaves(layout: Tree, payload: Tree = None) -> Iterator[tuple[Leaf, Any]]:
    """In the layout's order. Without a payload, each value is ``None``."""
    if isinstance(layout, str):
        yield Leaf.read(layout), payload
        return
    for key in layout if isinstance(layout, Mapping) else range(len(layout)):
        yield from leaves(layout[key], None if payload is None else payload[key])


def filled(layout: Tree, take: Callable[[Leaf], Any]) -> Tree:
    if isinstance(layout, str):
        return (leaf := Leaf.read(layout)).holding(take(leaf))
    return _mapped(lambda each: filled(each, take), layout)


def padded(payload: Tree, example: Tree) -> Tree:
    """Whole-number keys, such as classes, would show what a client has. So every declared one is
    sent, beside a count of the clients that have it.
    """
    if isinstance(payload, list | tuple):
        examples = example if isinstance(example, list | tuple) else [None] * len(payload)
        return type(payload)(map(padded, payload, examples))
    if not isinstance(payload, Mapping):
        return payload
    known = example if isinstance(example, Mapping) else {}
    if any(isinstance(key, int) and key not in known for key in payload):
        raise InputError(
            "secure_aggregation: a message has whole-number keys, which would show what a client "
            "has. Declare all that can occur in the method's uploads."
        )
    zeros = {key: (0, _zeros(each)) for key, each in known.items() if isinstance(key, int)}
    own = {key: padded(each, known.get(key)) for key, each in payload.items()}
    counted = {key: (1, each) if isinstance(key, int) else each for key, each in own.items()}
    return type(payload)(zeros | counted)  # type: ignore[call-arg]


def unpadded(total: Tree) -> Tree:
    if isinstance(total, Mapping):
        kept = {key: each for key, each in total.items() if isinstance(key, str) or each[0]}
        own = {key: each[1] if isinstance(key, int) else each for key, each in kept.items()}
        total = type(total)(own)  # type: ignore[call-arg]
    return _mapped(unpadded, total) if isinstance(total, Mapping | list | tuple) else total


def _zeros(example: Tree) -> Tree:
    if isinstance(example, Mapping | list | tuple):
        return _mapped(_zeros, example)
    return 0 if isinstance(example, range) else example * 0


def _mapped(function: Callable[[Any], Any], tree: Any) -> Tree:
    if isinstance(tree, Mapping):
        return type(tree)({key: function(each) for key, each in tree.items()})  # type: ignore[call-arg]
    return type(tree)(map(function, tree))
