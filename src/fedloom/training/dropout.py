"""Dropout with keyed noise, so that both trainers drop the same units."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedloom.training.bound import Distribution

Draw = Callable[[Distribution, Sequence[int]], Tensor]

SHARED_AXES: dict[Any, int] = {F.dropout: 0, F.dropout1d: 1, F.dropout2d: 2, F.dropout3d: 3}
"""For each kind of dropout, how many trailing axes are dropped together."""


def dropout(
    draw: Draw,
    shared: int,
    shape: Sequence[int],
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Tensor:
    """``shape`` is one client's. The later arguments are those of PyTorch's function."""
    if not training or p == 0:
        return input
    mask = dropout_mask(draw, shared, shape, p, input.dtype)
    return input.mul_(mask) if inplace else input * mask


def dropout_mask(
    draw: Draw, shared: int, shape: Sequence[int], p: float, dtype: torch.dtype = torch.float32
) -> Tensor:
    keep = draw("uniform", (*shape[: len(shape) - shared], *[1] * shared)) >= p
    return keep.to(dtype) / (1 - p if p < 1 else 1)


class KeyedDropout(TorchFunctionMode):
    def __init__(self, draw: Draw) -> None:
        super().__init__()
        self._draw = draw

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in SHARED_AXES:
            return dropout(self._draw, SHARED_AXES[func], args[0].shape, *args, **kwargs or {})
        return func(*args, **kwargs or {})
