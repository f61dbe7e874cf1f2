"""Running sums whose bits do not depend on who adds what, or when.

The nodes of a phase are the leaves of one fixed binary tree. Two pieces are added only when they
are siblings in it, so any division of the work gives the same additions.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fedloom.engine.codec import Tree

Span = tuple[int, int]


class FixedSum:
    def __init__(self, leaves: int) -> None:
        self._root = (0, leaves)
        self.pieces: dict[Span, Tree] = {}

    def add(self, span: Span, value: Tree) -> None:
        while span != self._root:
            left, right = self._halves(span)
            other = right if span == left else left
            if other not in self.pieces:
                break
            held = self.pieces.pop(other)
            value = plus(value, held) if span == left else plus(held, value)
            span = (left[0], right[1])
        self.pieces[span] = value

    def total(self) -> Tree:
        return self.pieces[self._root]

    def _halves(self, span: Span) -> tuple[Span, Span]:
        """``span`` and its sibling, in order."""
        start, stop = self._root
        while True:
            middle = (start + stop) // 2
            halves = (start, middle), (middle, stop)
            if span in halves:
                return halves
            start, stop = halves[span[0] >= middle]


def plus(a: Any, b: Any) -> Tree:
    """Add trees place by place. A key that only one has counts as zero in the other."""
    if isinstance(a, dict):
        both = {key: plus(value, b[key]) if key in b else value for key, value in a.items()}
        return type(a)(both | {key: value for key, value in b.items() if key not in a})
    if isinstance(a, list | tuple):
        return type(a)(plus(*pair) for pair in zip(a, b, strict=True))
    if isinstance(a, Tensor) and a.shape != b.shape:
        raise ValueError(f"messages of shapes {a.shape} and {b.shape} cannot be summed")
    return a + b


def times(tree: Any, factor: float) -> Tree:
    """Small integer types are widened, so that sums of bits and counts cannot overflow."""
    if isinstance(tree, Mapping):
        return type(tree)({key: times(value, factor) for key, value in tree.items()})  # type: ignore[call-arg]
    if isinstance(tree, list | tuple):
        return type(tree)(times(value, factor) for value in tree)
    if isinstance(tree, Tensor) and tree.element_size() < 4:
        tree = tree.float() if tree.is_floating_point() else tree.int()
    elif not isinstance(tree, Tensor | int | float):
        raise TypeError(f"a Sum channel cannot add up {tree!r}. Use a Collect channel.")
    return tree if factor == 1 else tree * factor
