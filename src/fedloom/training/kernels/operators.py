"""The compiled kernels as operators on a stack. Each gives ``None`` where it would not pay.

Results have the usual axes, with the samples last in memory. Elementwise operators keep that
order, so a chain of such layers never transposes.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fedloom.training.kernels import (
    convolution,
    elementwise,
    normalisation,
    optimisers,
    products,
    tiled,
    winograd,
)
from fedloom.training.kernels.convolution import Ending, Shape
from fedloom.training.kernels.optimisers import Rule

_REGISTERS = {"AVX512": 16, "AVX2": 8} if sys.platform == "linux" else {}
LANES = _REGISTERS.get(torch.backends.cpu.get_cpu_capability(), 0)
"""Floats in a vector register, or 0 on a system that the kernels have not been tested on."""
_WIDE, _FEWEST_OUTPUTS = 64, 256
_shape = cache(Shape)


def suits(layer: Any) -> bool:
    """Whether a layer that has a rule also has a kernel. Sizes come from its real tensors."""
    if not LANES or type(layer) not in (nn.Conv2d, nn.BatchNorm2d, nn.GroupNorm):
        return False
    if type(layer) is nn.GroupNorm:
        affine = all(isinstance(t, Tensor) and t.is_cpu for t in (layer.weight, layer.bias))
        return affine and isinstance(layer.eps, float) and layer.eps > 0
    if type(layer) is nn.BatchNorm2d:
        return all(isinstance(t := getattr(layer, n), Tensor) and t.is_cpu for n in _BATCH_NORM)
    return bool(
        layer.weight.is_cpu
        and (layer.dilation, layer.groups) == ((1, 1), 1)
        and _is_pair(layer.padding, range(1 << 10))
        and _is_pair(layer.stride, range(1, 3))
        and _is_pair(tuple(layer.weight.shape[2:]), range(1, 8))
        and 0 < min(layer.weight.shape[:2]) <= 64
    )


def _is_pair(value: object, allowed: range) -> bool:
    return type(value) is tuple and len(value) == 2 and all(each in allowed for each in value)


def has_samples_last(x: Tensor) -> bool:
    return x.ndim == 5 and x.shape[1] > 1 and x.stride(1) == 1 and x.movedim(1, -1).is_contiguous()


def samples_last(x: Tensor) -> Tensor:
    """``x.movedim(1, -1).contiguous()``, which PyTorch would copy a number at a time."""
    if not x.is_contiguous() or x.shape[1] == 1 or not x.numel():
        return x.movedim(1, -1).contiguous()
    samples, turned = x.shape[1], x.new_empty(len(x), *x.shape[2:], x.shape[1])
    kernel = elementwise.transposing_kernel(LANES, math.prod(x.shape[2:]), True)
    for own in zip(x.unbind(), turned.unbind(), strict=True):
        kernel(samples, math.ceil(samples / LANES), *own)
    return turned


def convolve(
    layer: Any, ending: Ending, x: Tensor, own: Mapping[str, Tensor], stays: bool = False
) -> Tensor | None:
    if x.ndim != 5 or not x.shape[1]:
        return None
    if not pays(
        shape := shape_of(layer, ending, x.shape[3:], stays), x.shape[1], has_samples_last(x)
    ):
        return None
    weight = own["weight"]
    bias = own["bias"] if "bias" in own else weight.new_zeros(weight.shape[:2])
    wanted = len(x), shape.outputs, x.shape[2], *shape.kernel
    fits = weight.shape == wanted and bias.shape == wanted[:2] and x.shape[2] == shape.inputs
    if not fits or min(shape.result) < 1 or not _plain(x, weight, bias):
        return None
    y: Tensor = _Convolution.apply(x, weight, bias, shape)  # type: ignore[no-untyped-call]
    return y


def shape_of(layer: Any, ending: Ending, size: tuple[int, ...], stays: bool = False) -> Shape:
    outputs, inputs, *kernel = layer.weight.shape
    options = tuple(kernel), layer.padding, layer.stride
    return _shape(LANES, inputs, outputs, tuple(size), *options, ending, stays)


def kernels_for(s: Shape) -> Any:
    return tiled if s.is_tiled else convolution


def pays(s: Shape, samples: int, in_order: bool) -> bool:
    """Above 32 channels the library is quicker, except where pooling shrinks what is written.

    ``in_order`` says that the samples are last in the input.
    """
    fewer, more = sorted((s.inputs, s.outputs))
    if fewer < 16:
        return s.stays or s.ending == "pool" or more <= 32
    fills_lanes = samples > 0.55 * LANES * math.ceil(samples / LANES)
    small = math.prod(s.size) <= 64
    return fills_lanes and (s.stays or (in_order and (more <= 32 or small or s.ending == "pool")))


def is_wide(weight: torch.Size, options: Any) -> bool:
    """``options`` are the stride, the padding, the dilation and the groups."""
    stride, padding, dilation, groups = map(_one_number, options)
    plain = (stride, dilation, groups, weight[2:]) == (1, 1, 1, (3, 3)) and padding in (0, 1)
    return bool(LANES) and plain and all(n >= _WIDE and not n % LANES for n in weight[:2])


def _one_number(option: Any) -> Any:
    return option[0] if isinstance(option, tuple | list) and len(set(option)) == 1 else option


def convolve_wide(x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> Tensor | None:
    if not (x.is_cpu and _plain(x, weight)) or torch.is_autocast_enabled("cpu"):
        return None
    if not is_wide(weight.shape[1:], options) or weight.shape[2] != x.shape[2]:
        return None
    if not x.numel() or (bias is not None and bias.shape != weight.shape[:2]):
        return None
    padding = _one_number(options[1])
    sides = [side + 2 * padding - 2 for side in x.shape[3:]]
    # Transforming the kernels costs the same for any batch, and a tile's unused part is wasted.
    if min(sides) < 3 or x.shape[1] * math.prod(sides) < _FEWEST_OUTPUTS:
        return None
    pairs = zip(x.movedim(2, -1).unbind(), weight.movedim(2, -1).unbind(), strict=True)
    each = [winograd.Convolution.apply(*pair, padding, LANES) for pair in pairs]  # type: ignore[no-untyped-call]
    each = each if bias is None else [y + own for y, own in zip(each, bias.unbind(), strict=True)]
    y = torch.stack(each, 3) if each[1:] else each[0].unsqueeze(3)
    return y.permute(3, 0, 4, 1, 2)


def product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """a @ b + bias, for each client."""
    if _multiplies(a, b) and (bias is None or (_plain(bias) and bias.shape == b.shape[::2])):
        return products.Product.apply(a, b, bias, LANES)  # type: ignore[no-untyped-call,no-any-return]
    # A library rounds by the layout, which follows the stack's size.
    a = a if a.stride(2) == 1 and a.stride(1) == a.shape[2] else a.contiguous()
    return torch.bmm(a, b) if bias is None else torch.baddbmm(bias.unsqueeze(1), a, b)


def add_product(total: Tensor, a: Tensor, b: Tensor, factor: float) -> None:
    if _multiplies(a, b) and total.is_contiguous():
        products.multiply(LANES, a, b, total, total, factor)
    else:
        total.baddbmm_(a, b.contiguous(), alpha=factor)


def _multiplies(a: Tensor, b: Tensor) -> bool:
    fits = b.ndim == 3 and a.shape[::2] == b.shape[:2] and a.numel() > 0 and b.numel() > 0
    return bool(
        LANES and a.is_cpu and fits and _plain(a, b) and not torch.is_autocast_enabled("cpu")
    )


def descend(rule: Rule, numbers: Tensor, tensors: Sequence[Tensor | None]) -> None:
    """A step of the optimiser on a stack. ``tensors`` are `step_kernel`'s, and may change."""
    ordered = [t.movedim(2, -1) if t is not None and t.ndim == 5 else t for t in tensors]
    dense = [numbers if t is None else t.contiguous() for t in ordered]
    if not (length := dense[0][0].numel()):
        return
    kernel = optimisers.step_kernel(LANES, rule, False)
    kernel(len(numbers), length, math.ceil(length / LANES), *dense, numbers)
    for place in (0, 2, 3):
        if (own := ordered[place]) is not None and own is not dense[place]:
            own.copy_(dense[place])


def normalise(layer: Any, ending: Ending, x: Tensor, own: Mapping[str, Tensor]) -> Tensor | None:
    weight, bias, mean, variance = (own[name] for name in _BATCH_NORM)
    fits = (
        x.numel()
        and has_samples_last(x)
        and all(own[n].shape == (len(x), x.shape[2]) for n in _BATCH_NORM)
    )
    needs_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in (x, weight, bias))
    if not fits or not _plain(x, *own.values()) or (needs_gradient and not layer.training):
        return None
    if layer.training:
        count, running = x[0, :, 0].numel(), (mean, variance)
        mean, variance = x.new_empty(2, *weight.shape).unbind()
        normalisation.moments_kernel(LANES)(*_extent(x), x.detach().movedim(1, -1), mean, variance)
        for old, new in zip(running, (mean, variance * (count / (count - 1))), strict=True):
            old.data.mul_(1 - layer.momentum).add_(new * layer.momentum)
    arguments = x, weight, bias, mean, 1 / (variance + layer.eps), bool(ending)
    y: Tensor = _Normalisation.apply(*arguments)  # type: ignore[no-untyped-call]
    return y


_BATCH_NORM = "weight", "bias", "running_mean", "running_var"


def _plain(*tensors: Tensor) -> bool:
    return all(tensor.dtype == torch.float32 for tensor in tensors)


def _extent(x: Tensor) -> tuple[int, int, int]:
    length = x[0, :, 0].numel()
    return len(x) * x.shape[2], length, math.ceil(length / LANES)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, s: Shape) -> Tensor:
        clients, samples = x.shape[:2]
        counts = clients, samples, math.ceil(samples / s.lanes)
        room = clients * counts[2] if any(ctx.needs_input_grad) else 1
        weight, y = (
            weight.movedim(2, -1).contiguous(),
            x.new_empty(clients, s.outputs, *s.result, samples),
        )
        planes = x.new_empty(room, *s.input_planes, s.lanes)
        winner = x.new_empty(
            room * bool(s.ending), s.outputs, *s.result, s.lanes, dtype=torch.uint8
        )
        arrays = samples_last(x), weight, bias.contiguous(), y, planes, winner
        scratch = map(x.new_empty, kernels_for(s).scratch(s, counts[2], False))
        kernels_for(s).forward_kernel(s)(*counts, room, *arrays, *scratch)
        ctx.shape, ctx.counts = s, counts
        ctx.save_for_backward(planes, winner, weight)
        return y.movedim(-1, 1).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        s, (clients, samples, blocks), weight = ctx.shape, ctx.counts, ctx.saved_tensors[2]
        to_input = ctx.needs_input_grad[0]
        scratch = map(dy.new_empty, kernels_for(s).scratch(s, blocks, True))
        dx = dy.new_empty(clients * to_input, s.inputs, *s.size, samples)
        dweight, dbias = torch.zeros_like(weight), dy.new_zeros(clients, s.outputs)
        arrays = samples_last(dy), dx, dweight, dbias, *scratch
        kernels_for(s).backward_kernel(s, to_input)(*ctx.counts, *ctx.saved_tensors, *arrays)
        return dx.movedim(-1, 1) if to_input else None, dweight.movedim(-1, 2), dbias, None


class _Normalisation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        precision: Tensor,
        relu: bool,
    ) -> Tensor:
        ctx.extent, ctx.relu, x = _extent(x), relu, x.movedim(1, -1)
        by_channel = [t.contiguous() for t in (mean, weight * precision.sqrt(), bias, precision)]
        y = x.new_empty(x.shape)
        normalisation.forward_kernel(LANES, relu)(*ctx.extent, x, y, *by_channel[:3])
        ctx.save_for_backward(x, *by_channel)
        return y.movedim(-1, 1).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, *by_channel = ctx.saved_tensors
        dx, (level, slope) = x.new_empty(x.shape), x.new_empty(2, *x.shape[:2]).unbind()
        arrays = x, samples_last(dy), dx, *by_channel, level, slope
        normalisation.backward_kernel(LANES, ctx.relu)(*ctx.extent, *arrays)
        count = ctx.extent[1]
        dweight = slope * by_channel[3].sqrt() * count
        return dx.movedim(-1, 1), dweight, level * count, None, None, None
