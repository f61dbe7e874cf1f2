"""Wide 3 x 3 convolutions with a quarter of the multiplications (Lavin and Gray, 2016).

Inputs and kernels are transformed tile by tile into 36 planes, each pair of planes is one matrix
product, and a third transform gives 4 x 4 outputs a tile. The channels are in the lanes. All the
transforms, forward and backward, are one linear map or its adjoint, with different matrices.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedloom.training.kernels.products import multiply
from fedloom.training.kernels.vectors import Code, Kernel, Value

Matrix = tuple[tuple[float, ...], ...]
_STEP, _SIDE = 4, 6
_CACHED_TILES = 400
"""About this many are transformed at a time, so that they stay in the cache."""
_POINTS = 0, 1, -1, 2, -2
"""With infinity, where the polynomials are evaluated."""
_INPUTS: Matrix = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNELS: Matrix = (
    *(tuple(p**n / d for n in range(3)) for p, d in zip(_POINTS, (4, -6, -6, 24, 24), strict=True)),
    (0, 0, 1),
)
_OUTPUTS: Matrix = (*(tuple(p**n for n in range(_STEP)) for p in _POINTS), (0, 0, 0, 1))


@dataclass(frozen=True)
class _Map:
    """From images (count, height, width, channels) to tiles (count * tiles, 36, channels)."""

    lanes: int
    matrix: Matrix
    size: tuple[int, ...]
    channels: int
    tiles: tuple[int, ...]
    padding: int = 0

    def __call__(self, images: Tensor) -> Tensor:
        """The planes come first, as matrix products need them."""
        tiles = images.new_empty(
            len(images) * self.tiles[0] * self.tiles[1], _SIDE**2, self.channels
        )
        _kernel(self, False)(len(images), images.contiguous(), tiles)
        return tiles.transpose(0, 1)

    def adjoint(self, left: Tensor, right: Tensor, images: Tensor) -> None:
        """Of the planes' products. Where tiles overlap, it adds to ``images``."""
        tiles = left.new_empty(left.shape[1], _SIDE**2, self.channels)
        multiply(self.lanes, left, right, tiles.transpose(0, 1))
        _kernel(self, True)(len(images), images, tiles)


def _times(code: Code, matrix: Matrix, rows: list[list[Value]]) -> list[list[Value]]:
    """(matrix @ rows), transposed."""

    def dot(factors: tuple[float, ...], values: tuple[Value, ...]) -> Value:
        terms = sorted(zip(factors, values, strict=True), key=lambda term: term[0] != 1)
        (factor, total), *rest = (term for term in terms if term[0])
        total = total if factor == 1 else code.emit.fmul(total, code.constant(factor))
        for factor, value in rest:
            total = code.fused(value, code.constant(factor), total)
        return total

    return [[dot(factors, column) for factors in matrix] for column in zip(*rows, strict=True)]


@cache
def _kernel(m: _Map, adjoint: bool) -> Kernel:
    code, vectors, window = (
        Code(m.lanes, numbers=1, arrays=2),
        m.channels // m.lanes,
        len(m.matrix[0]),
    )
    images, tiles = (
        code.vectors(0, *m.size, vectors),
        code.vectors(0, *m.tiles, _SIDE, _SIDE, vectors),
    )
    matrix, emit = tuple(zip(*m.matrix, strict=True)) if adjoint else m.matrix, code.emit
    with code.loop(code.numbers[0]) as n, code.loop(m.tiles[0]) as h, code.loop(m.tiles[1]) as w:
        down, across = (
            [
                code.within(code.plus(code.times(tile, _STEP), i - m.padding), side)
                for i in range(window)
            ]
            for tile, side in zip((h, w), m.size, strict=True)
        )
        with code.loop(vectors) as c:
            if adjoint:
                rows = [[tiles[n, h, w, i, j, c] for j in range(_SIDE)] for i in range(_SIDE)]
            else:
                rows = [
                    [emit.select(emit.and_(a, b), images[n, i, j, c], code.zero) for j, b in across]
                    for i, a in down
                ]
            rows = _times(code, matrix, _times(code, matrix, rows))
            for i, j in product(range(len(rows)), repeat=2):
                if not adjoint:
                    tiles[n, h, w, i, j, c] = rows[i][j]
                    continue
                with emit.if_then(emit.and_(down[i][1], across[j][1])):
                    at = n, down[i][0], across[j][0], c
                    images[at] = emit.fadd(images[at], rows[i][j]) if window > _STEP else rows[i][j]
    return code.compile()


class Convolution(torch.autograd.Function):
    """Of one client, with the channels last in inputs, kernels and outputs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, padding: int, lanes: int) -> Tensor:
        size = tuple(side + 2 * padding - 2 for side in x.shape[1:3])
        tiles = tuple(-(-side // _STEP) for side in size)
        ctx.maps = of_x, of_weight, of_y = (
            _Map(lanes, _INPUTS, tuple(x.shape[1:3]), x.shape[3], tiles, padding),
            _Map(lanes, _KERNELS, (3, 3), x.shape[3], (1, 1)),
            _Map(lanes, _OUTPUTS, size, len(weight), tiles),
        )
        kernels, y = of_weight(weight), x.new_empty(len(x), *size, len(weight))
        ctx.save_for_backward(x, kernels)
        ctx.images = -(-_CACHED_TILES // (tiles[0] * tiles[1]))
        for own_x, own_y in zip(x.split(ctx.images), y.split(ctx.images), strict=True):
            of_y.adjoint(of_x(own_x), kernels.mT, own_y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, kernels), (of_x, of_weight, of_y) = ctx.saved_tensors, ctx.maps
        to_x, to_weight, *_ = ctx.needs_input_grad
        dx, sums = x.new_zeros(x.shape) if to_x else None, torch.empty_like(kernels)
        for start in range(0, len(x), ctx.images):
            some = slice(start, start + ctx.images)
            outputs = of_y(dy[some])
            if dx is not None:
                of_x.adjoint(outputs, kernels, dx[some])
            if to_weight:
                multiply(of_x.lanes, outputs.mT, of_x(x[some]), sums, sums if start else None)
        dweight = x.new_empty(dy.shape[3], 3, 3, x.shape[3]) if to_weight else None
        if dweight is not None:
            _kernel(of_weight, True)(len(dweight), dweight, sums.transpose(0, 1))
        return dx, dweight, None, None
