"""A step as a list of kernel calls, which compiled code repeats with no Python in between."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedloom.training.kernels.compiler import Kernel, require
from fedloom.training.kernels.vectors import Code

_WIDTH = 18
"""A kernel's address, and room for the most arguments that any takes."""


class Moving(NamedTuple):
    """An array that advances with each step: ``rows`` has one for each."""

    rows: Tensor


Argument = Tensor | Moving
Call = tuple[Any, ...]
"""A kernel, its numbers and its arrays."""


class Schedule:
    """Its calls are checked once, and it keeps their tensors alive."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls, self._table = calls, np.zeros((len(calls), _WIDTH, 2), np.int64)
        self._most_steps = min(
            (len(a.rows) for call in calls for a in call if isinstance(a, Moving)), default=1
        )
        for row, (kernel, *arguments) in zip(self._table, calls, strict=True):
            numbers, arrays = arguments[: kernel.numbers], arguments[kernel.numbers :]
            kernel.check(numbers, [a.rows[0] if isinstance(a, Moving) else a for a in arrays])
            words = [(word, 0) for word in (kernel.address, *numbers)] + list(map(_placed, arrays))
            row[: len(words)] = words

    def run(self, steps: int) -> None:
        require(0 < steps <= self._most_steps)
        _kernel().raw(steps, len(self._calls), self._table.ctypes.data)


def _placed(array: Argument) -> tuple[int, int]:
    """Its address in the first step, and the bytes by which that advances."""
    if isinstance(array, Moving):
        return array.rows.data_ptr(), array.rows.stride(0) * array.rows.element_size()
    return array.data_ptr(), 0


@cache
def _kernel() -> Kernel:
    """On x86-64, numbers and addresses are passed alike, and spare arguments are ignored."""
    code = Code(1, numbers=2, arrays=1)
    table, emit = code.integers(code.numbers[1], _WIDTH, 2), code.emit
    with code.loop(code.numbers[0]) as step, code.loop(code.numbers[1]) as n:
        code.call(
            *(emit.add(table[n, i, 0], emit.mul(table[n, i, 1], step)) for i in range(_WIDTH))
        )
    return code.compile()
