"""Self-attention for a stack, as one operator that copies the heads once in each direction."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedloom.training.kernels import operators
from fedloom.training.kernels.compiler import Kernel
from fedloom.training.kernels.products import multiply
from fedloom.training.kernels.stacked import drop
from fedloom.training.kernels.vectors import Code


def attend(projected: Tensor, heads: int, dropout: tuple[Tensor, int, float] | None) -> Tensor:
    """``projected`` is (clients, samples, length, 3 x width). ``dropout`` is what `drop` takes."""
    return _Attention.apply(projected, heads, dropout)  # type: ignore[no-untyped-call,no-any-return]


@cache
def _moving_kernel(lanes: int, parts: int, heads: int, width: int, to_heads: bool) -> Kernel:
    """Between (sequence, token, part, head) and (part, sequence, head, token), by whole rows."""
    code = Code(lanes, numbers=2, arrays=2)
    emit, (sequences, length) = code.emit, code.numbers
    source, target = (code.samples(width, (sequences, length, parts * heads)) for _ in range(2))
    with code.loop(sequences) as n, code.loop(length) as t:
        token = code.times(emit.add(emit.mul(n, length), t), parts * heads)
        with code.loop(parts) as part, code.loop(heads) as head:
            row = code.plus(code.times(code.plus(emit.mul(part, sequences), n), heads), head)
            places = ((token, code.times(part, heads), head),), ((emit.mul(row, length), t),)
            read, write = places if to_heads else reversed(places)
            for start, size in code.pieces(width, lanes):
                at = code.part(start, 0, size)
                target.store(write, at, source.load(read, at))
    return code.compile()


def _by_head(x: Tensor, parts: int, heads: int) -> Tensor:
    sequences, length, width = len(x) * x.shape[1], x.shape[2], x.shape[3] // (parts * heads)
    moved = x.new_empty(parts, sequences * heads, length, width)
    kernel = _moving_kernel(operators.LANES, parts, heads, width, True)
    kernel(sequences, length, x.contiguous(), moved)
    return moved


def _by_token(x: Tensor, leading: torch.Size, heads: int) -> Tensor:
    moved = x.new_empty(*leading, len(x) * heads * x.shape[3])
    kernel = _moving_kernel(operators.LANES, len(x), heads, x.shape[3], False)
    kernel(leading[0] * leading[1], leading[2], x, moved)
    return moved


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, heads: int, dropout: Any) -> Tensor:
        queries, keys, values = all_three = _by_head(projected, 3, heads)
        (count, length, width), lanes = queries.shape, operators.LANES
        ctx.terms = heads, dropout, scale = heads, dropout, 1 / math.sqrt(width)
        scores = multiply(
            lanes, queries, keys.mT, keys.new_empty(count, length, length), None, scale
        )
        shares = scores.softmax(-1)
        kept = drop(shares, *dropout) if dropout else shares
        ctx.save_for_backward(all_three, shares, kept)
        mixed = multiply(lanes, kept, values, torch.empty_like(values))
        return _by_token(mixed[None], projected.shape[:3], heads)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (all_three, shares, kept), (heads, dropout, scale) = ctx.saved_tensors, ctx.terms
        (queries, keys, values), [dmixed] = all_three, _by_head(dy, 1, heads)
        slopes, lanes = torch.empty_like(all_three), operators.LANES
        dkept = multiply(lanes, dmixed, values.mT, torch.empty_like(shares))
        dshares = drop(dkept, *dropout) if dropout else dkept
        dscores = torch.ops.aten._softmax_backward_data(dshares, shares, -1, shares.dtype)
        multiply(lanes, dscores, keys, slopes[0], None, scale)
        multiply(lanes, dscores.mT, queries, slopes[1], None, scale)
        multiply(lanes, kept.mT, dmixed, slopes[2])
        return _by_token(slopes, dy.shape[:3], heads), None, None
