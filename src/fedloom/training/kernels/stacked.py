"""Further kernels as operators on a stack. Each gives ``None`` for what it is not sure of."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedloom.training.kernels import elementwise, groups, operators, rows
from fedloom.training.kernels.activations import Activation, activation_kernel
from fedloom.training.kernels.convolution import Ending
from fedloom.training.kernels.groups import Groups
from fedloom.training.kernels.operators import has_samples_last, samples_last
from fedloom.training.kernels.recurrence import Recurrence


def usable(*tensors: Tensor) -> bool:
    plain = all(t.dtype == torch.float32 and t.is_cpu and t.numel() for t in tensors)
    return bool(operators.LANES) and plain and not torch.is_autocast_enabled("cpu")


def activate(kind: Activation, x: Tensor) -> Tensor | None:
    if not usable(x):
        return None
    if has_samples_last(x):
        return _Activation.apply(x.movedim(1, -1), kind).movedim(-1, 1)  # type: ignore[no-untyped-call,no-any-return]
    return _Activation.apply(x, kind)  # type: ignore[no-untyped-call,no-any-return]


def droppable(x: Tensor) -> bool:
    return usable(x) and not x.numel() % operators.LANES


def drop(x: Tensor, bits: Tensor, least: int, kept: float) -> Tensor:
    return _Dropout.apply(x, bits, least, kept)  # type: ignore[no-untyped-call,no-any-return]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor | None:
    fits = x.ndim > 2 and weight.shape == bias.shape == (len(x), x.shape[-1])
    return _LayerNorm.apply(x, weight, bias, eps) if fits and usable(x, weight, bias) else None  # type: ignore[no-untyped-call]


def groups_of(layer: Any, ending: Ending, shape: tuple[int, ...]) -> Groups | None:
    """``shape`` is one sample's."""
    channels, *size = shape
    fits = len(size) == 2 and layer.weight.shape == layer.bias.shape == (channels,)
    if not fits or channels % layer.num_groups or (ending == "pool" and any(n % 2 for n in size)):
        return None
    return Groups(operators.LANES, channels, layer.num_groups, tuple(size), layer.eps, ending)


def group_norm(layer: Any, ending: Ending, x: Tensor, own: Mapping[str, Tensor]) -> Tensor | None:
    weight, bias = own["weight"], own["bias"]
    if not (usable(x, weight, bias) and has_samples_last(x)):
        return None
    shape = groups_of(layer, ending, x.shape[2:])
    fits = shape and weight.shape == bias.shape == (len(x), shape.channels)
    return _GroupNorm.apply(x, weight, bias, shape) if fits else None  # type: ignore[no-untyped-call]


def recur(given: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return Recurrence.apply(given, weight, bias, operators.LANES)  # type: ignore[no-untyped-call,no-any-return]


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: Activation) -> Tensor:
        y, slopes = x.clone(memory_format=torch.contiguous_format), x.new_empty(x.shape)
        lanes = operators.LANES
        activation_kernel(lanes, kind)(y.numel(), math.ceil(y.numel() / lanes), y, slopes)
        ctx.save_for_backward(slopes)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * dy, None


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bits: Tensor, least: int, kept: float) -> Tensor:
        ctx.terms, y = (bits, least, kept), x.new_empty(x.shape)
        kernel = elementwise.dropping_kernel(operators.LANES, least, kept)
        kernel(x.numel() // operators.LANES, x.contiguous(), bits, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return drop(dy, *ctx.terms), None, None, None


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        ctx.counts, weight = (len(x), math.prod(x.shape[1:-1])), weight.contiguous()
        y, normal, precisions = x.new_empty(x.shape), x.new_empty(x.shape), x.new_empty(ctx.counts)
        kernel = rows.layer_forward_kernel(operators.LANES, x.shape[-1], eps)
        kernel(*ctx.counts, x.contiguous(), y, normal, weight, bias.contiguous(), precisions)
        ctx.save_for_backward(normal, weight, precisions)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        normal, weight, precisions = ctx.saved_tensors
        dx, sums = torch.empty_like(normal), weight.new_zeros(2, *weight.shape).unbind()
        kernel = rows.layer_backward_kernel(operators.LANES, dx.shape[-1])
        kernel(*ctx.counts, normal, dy.contiguous(), dx, weight, precisions, *sums)
        return dx, *sums, None


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, s: Groups) -> Tensor:
        (clients, samples), x, weight = x.shape[:2], x.movedim(1, -1), weight.contiguous()
        ctx.shape, ctx.counts = s, (clients, samples, math.ceil(samples / s.lanes))
        moments, winners = s.kept(clients * ctx.counts[2])
        kept = x.new_empty(moments), x.new_empty(winners, dtype=torch.uint8)
        y = x.new_empty(clients, s.channels, *s.result, samples)
        groups.forward_kernel(s)(*ctx.counts, x, weight, bias.contiguous(), y, *kept)
        ctx.save_for_backward(x, weight, *kept)
        return y.movedim(-1, 1).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *kept = ctx.saved_tensors
        dx, sums = x.new_empty(x.shape), weight.new_zeros(2, *weight.shape).unbind()
        groups.backward_kernel(ctx.shape)(
            *ctx.counts, x, dx, weight, *sums, samples_last(dy), *kept
        )
        return dx.movedim(-1, 1), *sums, None
