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
STEP, SIDE = 4, 6
_CACHED_TILES, _CACHED_KERNELS = 200, 64
"""About this many tiles, and output channels, are transformed at a time, to stay in the cache."""
_POINTS = 0, 1, -1, 2, -2
"""With infinity, where the polynomials are evaluated."""
INPUTS: Matrix = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
KERNELS: Matrix = (
    *(tuple(p**n / d for n in range(3)) for p, d in zip(_POINTS, (4, -6, -6, 24, 24), strict=True)),
    (0, 0, 1),
)
OUTPUTS: Matrix = (*(tuple(p**n for n in range(STEP)) for p in _POINTS), (0, 0, 0, 1))


@dataclass(frozen=True)
class _Map:
    """From images (count, height, width, channels) to tiles (count * tiles, 36, channels)."""

    lanes: int
    matrix: Matrix
    size: tuple[int, ...]
    channels: int
    tiles: tuple[int, ...]
    padding: int = 0

    def room(self, images: Tensor) -> Tensor:
        """The planes come first, as matrix products need them."""
        count = len(images) * self.tiles[0] * self.tiles[1]
        return images.new_empty(count, SIDE**2, self.channels).transpose(0, 1)

    def __call__(self, images: Tensor) -> Tensor:
        planes = self.room(images)
        _kernel(self, False)(len(images), images.contiguous(), planes.transpose(0, 1))
        return planes

    def adjoint(self, planes: Tensor, images: Tensor) -> None:
        """It writes outputs, and adds to inputs and kernels."""
        _kernel(self, True)(len(images), images, planes.transpose(0, 1))


def transformed(
    code: Code, matrix: Matrix, tile: list[list[Value]], adjoint: bool = False
) -> list[list[Value]]:
    """matrix @ tile @ matrix^T."""
    matrix = tuple(zip(*matrix, strict=True)) if adjoint else matrix
    return _times(code, matrix, _times(code, matrix, tile))


def _times(code: Code, matrix: Matrix, rows: list[list[Value]]) -> list[list[Value]]:
    """(matrix @ rows), transposed."""

    def dot(factors: tuple[float, ...], values: tuple[Value, ...]) -> Value:
        terms = sorted(zip(factors, values, strict=True), key=lambda term: term[0] != 1)
        (factor, total), *rest = (term for term in terms if term[0])
        total = total if factor == 1 else code.emit.fmul(total, code.constant(factor))
        for factor, value in rest:
            if abs(factor) == 1:
                total = (code.emit.fadd if factor > 0 else code.emit.fsub)(total, value)
            else:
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
        code.vectors(0, *m.tiles, SIDE, SIDE, vectors),
    )
    emit = code.emit
    with code.loop(code.numbers[0]) as n, code.loop(m.tiles[0]) as h, code.loop(m.tiles[1]) as w:
        down, across = (
            [
                code.within(code.plus(code.times(tile, STEP), i - m.padding), side)
                for i in range(window)
            ]
            for tile, side in zip((h, w), m.size, strict=True)
        )
        with code.loop(vectors) as c:
            if adjoint:
                rows = [[tiles[n, h, w, i, j, c] for j in range(SIDE)] for i in range(SIDE)]
            else:
                rows = [
                    [emit.select(emit.and_(a, b), images[n, i, j, c], code.zero) for j, b in across]
                    for i, a in down
                ]
            rows = transformed(code, m.matrix, rows, adjoint)
            for i, j in product(range(len(rows)), repeat=2):
                if not adjoint:
                    tiles[n, h, w, i, j, c] = rows[i][j]
                    continue
                with emit.if_then(emit.and_(down[i][1], across[j][1])):
                    at = n, down[i][0], across[j][0], c
                    images[at] = emit.fadd(images[at], rows[i][j]) if window != STEP else rows[i][j]
    return code.compile()


class Convolution(torch.autograd.Function):
    """Of one client, with the channels last in inputs, kernels and outputs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, padding: int, lanes: int) -> Tensor:
        size = tuple(side + 2 * padding - 2 for side in x.shape[1:3])
        tiles = tuple(-(-side // STEP) for side in size)
        ctx.maps = of_x, of_weight, of_y = (
            _Map(lanes, INPUTS, tuple(x.shape[1:3]), x.shape[3], tiles, padding),
            _Map(lanes, KERNELS, (3, 3), x.shape[3], (1, 1)),
            _Map(lanes, OUTPUTS, size, len(weight), tiles),
        )
        ctx.save_for_backward(x, weight)
        ctx.images = _slices(len(x), -(-_CACHED_TILES // (tiles[0] * tiles[1])))
        ctx.groups = _slices(len(weight), _CACHED_KERNELS)
        y = x.new_empty(len(x), *size, len(weight))
        for some in ctx.images:
            inputs, outputs = of_x(x[some]), of_y.room(y[some])
            for group in ctx.groups:
                multiply(lanes, inputs, of_weight(weight[group]).mT, outputs[..., group])
            of_y.adjoint(outputs, y[some])
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_y) = ctx.saved_tensors, ctx.maps
        to_x, to_weight, *_ = ctx.needs_input_grad
        dx, dweight, lanes = x.new_zeros(x.shape), x.new_zeros(weight.shape), of_x.lanes
        for some in ctx.images:
            outputs = of_y(dy[some])
            if to_x:
                sums = of_x.room(x[some])
                for group in ctx.groups:
                    so_far = sums if group.start else None
                    multiply(lanes, outputs[..., group], of_weight(weight[group]), sums, so_far)
                of_x.adjoint(sums, dx[some])
            if to_weight:
                inputs = of_x(x[some])
                for group in ctx.groups:
                    sums = of_weight.room(weight[group])
                    multiply(lanes, outputs[..., group].mT, inputs, sums)
                    of_weight.adjoint(sums, dweight[group])
        return dx if to_x else None, dweight if to_weight else None, None, None


def _slices(length: int, most: int) -> list[slice]:
    size = -(-length // -(-length // most))
    return [slice(start, start + size) for start in range(0, length, size)]
