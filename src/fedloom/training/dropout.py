"""Dropout with seeded noise of each client's own, so that all trainers drop the same units."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedloom.training.bound import Distribution

Draw = Callable[[Distribution, Sequence[int]], Tensor]

DROPOUT_FUNCTIONS: dict[Any, int] = {F.dropout: 0, F.dropout1d: 1, F.dropout2d: 2, F.dropout3d: 3}
_DROPPING = {*DROPOUT_FUNCTIONS, F.multi_head_attention_forward}
_redispatch: Any = getattr(torch.overrides, "redispatch_function", None)
"""Where PyTorch lacks this, attention keeps its own dropout, and so the reference trainer."""
DROPOUT_LAYERS = {nn.Dropout: 0, nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}
"""For each kind of dropout, the axes of a channel, which is dropped whole."""


def dropout(
    draw: Draw,
    axes: int,
    shape: Sequence[int],
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    quick: bool = False,
) -> Tensor:
    """``shape`` is one client's. The later arguments are those of PyTorch's function.

    A model with attention needs so many masks that they are drawn in a ``quick`` way.
    """
    if not training or p == 0:
        return input
    mask = dropout_mask(draw, axes, shape, p, input.dtype, quick)
    return input.mul_(mask) if inplace else input * mask


def dropout_mask(
    draw: Draw,
    axes: int,
    shape: Sequence[int],
    p: float,
    dtype: torch.dtype = torch.float32,
    quick: bool = False,
) -> Tensor:
    # With too few axes, PyTorch takes the input for one sample. Dropout2d alone never does.
    apart = len(shape) if not axes else 2 if axes == 2 or len(shape) == axes + 2 else 1
    sizes = *shape[:apart], *[1] * (len(shape) - apart)
    least, kept = in_bits(p) if quick else (p, 1 - p)
    drawn = draw("bits", sizes).int() & 0xFFFF if quick else draw("uniform", sizes)
    return (drawn >= least).to(dtype) / (kept or 1)


def in_bits(p: float) -> tuple[int, float]:
    """The least 16-bit number that is kept, and the share of them that is."""
    return (least := round(p * 0x10000)), 1 - least / 0x10000


class KeyedDropout(TorchFunctionMode):
    def __init__(self, draw: Draw, attention: bool) -> None:
        """``attention`` says that the model has it, and that its dropout is keyed too."""
        super().__init__()
        self._attention = attention
        self._draw, self._outside = draw, _autograd_mode()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Activation checkpointing runs layers again, and can repeat only PyTorch's own draws.
        keyed = func in _DROPPING and _autograd_mode() == self._outside
        if keyed and func in DROPOUT_FUNCTIONS:
            return dropout(
                self._draw,
                DROPOUT_FUNCTIONS[func],
                args[0].shape,
                *args,
                **kwargs or {},
                quick=self._attention,
            )
        if keyed and self._attention and _redispatch:
            return self._attended(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _attended(self, *args: Any, **kwargs: Any) -> Any:
        """PyTorch calls `F.dropout` on attention's weights only if it is asked to return them."""
        function = F.multi_head_attention_forward
        options = inspect.signature(function).bind(*args, **kwargs).arguments
        if not (options["dropout_p"] and options.get("training", True)):
            return function(**options)
        with self:
            output, weights = _redispatch(function, (), (), options | {"need_weights": True})
        return output, weights if options.get("need_weights", True) else None


def _autograd_mode() -> tuple[bool, bool]:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return torch.is_grad_enabled(), hooks is None
