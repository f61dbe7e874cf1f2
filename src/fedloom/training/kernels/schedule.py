"""A step as a list of kernel calls, which compiled code repeats with no Python in between."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fedloom.training.kernels.compiler import Kernel
from fedloom.training.kernels.vectors import Code

_WIDTH = 18
"""A kernel's address, and room for the most arguments that any takes."""


class Moving(NamedTuple):
    """An address that advances with each step."""

    start: int
    stride: int


Argument = int | Moving
Call = tuple[Any, ...]
"""A kernel, and its arguments."""


class Schedule:
    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls, self._table = calls, np.zeros((len(calls), _WIDTH, 2), np.int64)
        for row, (kernel, *arguments) in zip(self._table, calls, strict=True):
            words = [kernel.address, *arguments]
            row[: len(words)] = [w if isinstance(w, Moving) else (w, 0) for w in words]

    def run(self, steps: int) -> None:
        _kernel().raw(steps, len(self._calls), self._table.ctypes.data)


@cache
def _kernel() -> Kernel:
    """On x86-64, numbers and addresses are passed alike, and spare arguments are ignored."""
    code = Code(1, numbers=2, arrays=1)
    table, emit = code.integers(0, _WIDTH, 2), code.emit
    with code.loop(code.numbers[0]) as step, code.loop(code.numbers[1]) as n:
        code.call(
            *(emit.add(table[n, i, 0], emit.mul(table[n, i, 1], step)) for i in range(_WIDTH))
        )
    return code.compile()
