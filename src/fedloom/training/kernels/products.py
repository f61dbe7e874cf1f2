"""Batches of matrix products, of any shapes.

MKL's rounding on AMD processors follows a matrix's address, so a client's bits would follow its
place in a stack. This kernel adds each result's terms in one order, wherever they lie.
"""

import ctypes
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fedloom.training.kernels.compiler import Kernel, require
from fedloom.training.kernels.vectors import Code, Value

_DEPTH = 512
"""Terms at a time. A panel of this many rows stays in the cache."""


def multiply(
    lanes: int, a: Tensor, b: Tensor, out: Tensor, start: Tensor | None = None, factor: float = 1
) -> Tensor:
    """out = start + factor * a @ b. ``start`` may be ``out``. Both have their rows contiguous."""
    (count, height, depth), width = a.shape, b.shape[2]
    start = None if start is None else start.expand(out.shape)
    # The kernel follows strides, so its bounds are checked here.
    require((b.shape, out.shape) == ((count, depth, width), (count, height, width)))
    require(all(t is None or (t.dtype == torch.float32 and t.is_cpu) for t in (a, b, start, out)))
    require(all(t is None or t.stride(2) == 1 or width == 1 for t in (start, out)))
    require(min(count, height, depth, width) > 0)
    b = b if 1 in b.stride()[1:] else b.contiguous()
    flipped = b.stride(2) != 1
    vectors = min(lanes // 4, 1 << (-(-width // lanes) - 1).bit_length())
    # AVX2's masked stores are slow. Short, tall products are worth a kernel that has none.
    whole = lanes == 8 and height >= 32 and width % (vectors * lanes) == 0
    kernel, scale = _kernel(lanes, vectors, flipped, whole), ctypes.c_float(factor)
    panel = torch.empty(min(depth, _DEPTH) + lanes, vectors * lanes, dtype=torch.float32)
    for first in range(0, depth, _DEPTH):
        old = out if start is None else start
        sizes = count, height, width, min(_DEPTH, depth - first), 0 if start is None else width
        strides = *a.stride(), b.stride(0), b.stride(1 + flipped), *old.stride()[:2]
        terms = (t.data_ptr() + 4 * first * t.stride(axis) for t, axis in ((a, 2), (b, 1)))
        arrays = old.data_ptr(), out.data_ptr(), panel.data_ptr(), ctypes.addressof(scale)
        kernel.raw(*sizes, *strides, *out.stride()[:2], *terms, *arrays)
        start = out
    return out


@cache
def _kernel(lanes: int, vectors: int, flipped: bool, whole: bool) -> Kernel:
    """Some columns of b are copied into a panel, which then meets a few rows of a at a time."""
    code, rows = Code(lanes, numbers=14, arrays=6), 6 if vectors == lanes // 4 else 8
    count, height, width, depth, started, *strides = code.numbers
    a, b, start, out = (code.samples(1, 0) for _ in range(4))
    panel, factor, emit = code.vectors(0, vectors), code.spread(code.floats(0)[(0,)]), code.emit

    def at(first: int, *indices: Value) -> Any:
        return (tuple(map(emit.mul, indices, strides[first:])),)

    # While it multiplies, it fetches the next rows and the next panel. Only speed depends on that.
    first_lanes = code.part(0, 0, lanes)
    a_step = emit.select(code.within(strides[2], 2)[1], strides[2].type(rows), strides[2])
    with code.loop(count) as n, code.loop(width, vectors * lanes) as left:
        lefts = [code.plus(left, v * lanes) for v in range(vectors)]
        columns = [code.part(e, 0, lanes) if whole else code.lanes_from(e, width) for e in lefts]
        following = code.plus(left, vectors * lanes)
        beside = emit.mul(following, strides[4]) if flipped else following
        next_panel = emit.select(code.within(following, width)[1], beside, strides[3])
        next_panel = emit.add(emit.mul(n, strides[3]), next_panel)
        if flipped:
            with code.loop(vectors) as v, code.loop(depth, lanes) as k:
                first, some = emit.add(left, code.times(v, lanes)), code.lanes_from(k, depth)
                each = (code.below(code.plus(first, j), width) for j in range(lanes))
                for j, row in enumerate(code.transposed([b.load(at(3, n, j), some) for j in each])):
                    panel[(k, j), v] = row
        else:
            with code.loop(depth) as k:
                for v, some in enumerate(columns):
                    panel[k, v] = b.load(at(3, n, k), some)
        with code.loop(height, rows) as top:
            own = [code.plus(top, r) for r in range(rows)]
            read = [at(0, n, code.below(row, height)) for row in own]
            sums = {tile: code.register(code.zero) for tile in product(range(rows), range(vectors))}
            for row, some in product(own, columns):
                out.prefetch(at(7, n, row), some)
            turn = code.times(emit.urem(emit.udiv(top, top.type(rows)), top.type(vectors)), lanes)
            next_rows = at(0, n, code.plus(top, rows))[0]
            with code.loop(depth) as k:
                # With AVX2, these loads would take the place of those that feed the products.
                if lanes > 8:
                    ahead = code.times(k, vectors * lanes) if flipped else emit.mul(k, strides[4])
                    b.prefetch(((next_panel, ahead, turn),), first_lanes)
                    a.prefetch(((*next_rows, emit.mul(k, a_step)),), first_lanes)
                values, along = [panel[k, v] for v in range(vectors)], emit.mul(k, strides[2])
                for r, (place,) in enumerate(read):
                    term = code.spread(a.floats()[(*place, along), 0])
                    for v, value in enumerate(values):
                        code.add_product(sums[r, v], term, value)
            for r, row in enumerate(own):
                with emit.if_then(emit.icmp_signed("<", row, height)):
                    for v, some in enumerate(columns):
                        old = start.load(at(5, n, row), code.lanes_from(lefts[v], started))
                        total = code.fused(emit.load(sums[r, v]), factor, old)
                        out.store(at(7, n, row), some, total)
    return code.compile()


def _product(a: Tensor, b: Tensor, bias: Tensor | None, lanes: int) -> Tensor:
    start = None if bias is None else bias.contiguous().unsqueeze(1)
    return multiply(lanes, a, b, a.new_empty(*a.shape[:2], b.shape[2]), start)


class Product(torch.autograd.Function):
    """a @ b + bias, for each client."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, lanes: int) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.lanes = lanes
        return _product(a, b, bias, lanes)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (to_a, to_b, to_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        times: Any = Product.apply if torch.is_grad_enabled() else _product
        return (
            times(dy, b.mT, None, ctx.lanes) if to_a else None,
            times(dy.mT, a, None, ctx.lanes).mT if to_b else None,
            dy.sum(1) if to_bias else None,
            None,
        )
