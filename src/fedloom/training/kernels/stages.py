"""Runs of convolution, pooling and ReLU on a stack, through the compiled kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fedloom.training.kernels.conv_pool import Shape, backward_kernel, forward_kernel

LANES = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 0)
"""Floats in a vector register, or 0 on a processor that the kernels are not written for."""


def suits(layer: nn.Module) -> bool:
    """Whether this is a plain convolution, and too narrow for the library's kernels."""
    return (
        LANES > 0
        and type(layer) is nn.Conv2d
        and layer.weight.is_cpu
        and (layer.stride, layer.dilation, layer.groups) == ((1, 1), (1, 1), 1)
        and not isinstance(layer.padding, str)
        and layer.kernel_size[1] <= 7
        and min(layer.in_channels, layer.out_channels) < 16
    )


def run_stages(x: Tensor, stages: Sequence[tuple[Any, Tensor, Tensor | None]]) -> Tensor:
    """Each stage is a convolution's padding, weights and biases. Pooling and ReLU follow each."""
    samples = x.shape[1]
    if samples % LANES:
        x = F.pad(x, (0, 0, 0, 0, 0, 0, 0, -samples % LANES))
    x = x.unflatten(1, (-1, LANES)).permute(0, 1, 3, 4, 5, 2)
    for (rows, columns), weight, bias in stages:
        if rows or columns:
            x = F.pad(x, (0, 0, columns, columns, rows, rows))
        bias = weight.new_zeros(weight.shape[:2]) if bias is None else bias
        x = _Stage.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    return x.permute(0, 1, 5, 2, 3, 4).flatten(1, 2)[:, :samples].contiguous()


class _Stage(torch.autograd.Function):
    """Tensors are (clients, blocks of samples, channels, height, width, lanes)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
        clients, blocks, inputs, height, width, lanes = x.shape
        ctx.shape = shape = Shape(lanes, inputs, weight.shape[1], height, width, *weight.shape[3:])
        # The kernels trust their shapes and types.
        fits = weight.shape[:3] == (*bias.shape, inputs) and len(weight) == clients
        if (
            not fits
            or min(*shape.pooled, blocks) < 1
            or {x.dtype, weight.dtype, bias.dtype} != _F32
        ):
            raise ValueError(f"weights of shape {weight.shape} do not fit inputs of {x.shape}")
        y = x.new_empty(clients, blocks, shape.outputs, *shape.pooled, lanes)
        winner = torch.empty_like(y, dtype=torch.uint8)
        for arrays in zip(x, weight, bias, y, winner, strict=True):
            forward_kernel(shape)(blocks, *arrays)
        ctx.save_for_backward(x, weight, winner)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight, winner = ctx.saved_tensors
        to_input = ctx.needs_input_grad[0]
        dx = torch.zeros_like(x) if to_input else x.new_empty(len(x), 0)
        dweight, dbias = torch.zeros_like(weight), weight.new_zeros(weight.shape[:2])
        scratch = x.new_empty(4 * dy[0, 0].numel()).expand(len(x), -1)
        for arrays in zip(
            x, weight, dy.contiguous(), winner, scratch, dx, dweight, dbias, strict=True
        ):
            backward_kernel(ctx.shape, to_input)(x.shape[1], *arrays)
        return dx if to_input else None, dweight, dbias


_F32 = {torch.float32}
