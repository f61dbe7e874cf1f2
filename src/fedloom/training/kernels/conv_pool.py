"""A convolution, 2 x 2 max-pooling and ReLU as one kernel, with samples in the vector lanes.

Libraries put channels in the lanes, and so waste most of them on the narrow convolutions of small
networks. Each kernel here serves one client, whose samples come in ``count`` blocks of one vector.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product

from fedloom.training.kernels.vectors import Array, Code, Value

_WINDOW = tuple(product(range(2), range(2)))
_DEAD = len(_WINDOW)
"""Stored in place of the winning corner where ReLU passes no gradient."""


@dataclass(frozen=True)
class Shape:
    lanes: int
    inputs: int
    outputs: int
    height: int
    """Of the input, after its padding."""
    width: int
    kernel_height: int
    kernel_width: int

    @property
    def pooled(self) -> tuple[int, int]:
        return (self.height - self.kernel_height + 1) // 2, (
            self.width - self.kernel_width + 1
        ) // 2

    @property
    def registers(self) -> int:
        """How many can hold sums: three quarters of AVX-512's 32, or of AVX2's 16."""
        return self.lanes * 3 // 2

    def tile(self, sums_each: int) -> int:
        """The most output channels to work on at once."""
        most = max(1, self.registers // sums_each)
        return max(size for size in range(1, most + 1) if self.outputs % size == 0)


@cache
def forward_kernel(s: Shape) -> Callable[..., None]:
    code = Code(s.lanes, 5)
    x = code.vectors(0, s.inputs, s.height, s.width)
    weight = code.floats(s.outputs, s.inputs, s.kernel_height, s.kernel_width)
    bias = code.floats(s.outputs)
    y, winner = code.vectors(0, s.outputs, *s.pooled), code.byte_vectors(0, s.outputs, *s.pooled)
    emit, tile = code.emit, range(s.tile(len(_WINDOW)))
    with (
        code.loop(code.count) as n,
        code.loop(s.pooled[0]) as h,
        code.loop(s.outputs, len(tile)) as o,
        code.loop(s.pooled[1]) as w,
    ):
        sums = [[code.register(code.spread(bias[((o, t),)])) for _ in _WINDOW] for t in tile]
        with (
            code.loop(s.inputs) as c,
            code.loop(s.kernel_height) as i,
            code.loop(s.kernel_width) as j,
        ):
            corners = [x[n, c, (h, h, i, down), (w, w, j, right)] for down, right in _WINDOW]
            for t in tile:
                factor = code.spread(weight[(o, t), c, i, j])
                for register, corner in zip(sums[t], corners, strict=True):
                    code.add_product(register, factor, corner)
        for t in tile:
            best, corner = emit.load(sums[t][0]), code.bytes_of(0)
            for number, register in enumerate(sums[t][1:], 1):
                # As in PyTorch, the first of equals wins, and NaN is passed on.
                value = emit.load(register)
                nan = emit.fcmp_unordered("uno", value, value)
                wins = emit.or_(emit.fcmp_ordered(">", value, best), nan)
                best = emit.select(wins, value, best)
                corner = emit.select(wins, code.bytes_of(number), corner)
            dead = emit.fcmp_ordered("<=", best, code.zero)
            y[n, (o, t), h, w] = emit.select(dead, code.zero, best)
            winner[n, (o, t), h, w] = emit.select(dead, code.bytes_of(_DEAD), corner)
    return code.compile()


@cache
def backward_kernel(s: Shape, to_input: bool) -> Callable[..., None]:
    """Adds to the gradients of the weights, the bias and, if asked, the input."""
    code = Code(s.lanes, 8)
    x = code.vectors(0, s.inputs, s.height, s.width)
    weight = code.floats(s.outputs, s.inputs, s.kernel_height, s.kernel_width)
    dy, winner = code.vectors(0, s.outputs, *s.pooled), code.byte_vectors(0, s.outputs, *s.pooled)
    unpooled = code.vectors(s.outputs, 2 * s.pooled[0], 2 * s.pooled[1])
    dx = code.vectors(0, s.inputs, s.height, s.width)
    dweight = code.floats(s.outputs, s.inputs, s.kernel_height, s.kernel_width)
    dbias = code.floats(s.outputs)
    emit = code.emit
    with code.loop(code.count) as n:
        with code.loop(s.outputs) as o:
            total = code.register(code.zero)
            with code.loop(s.pooled[0]) as h, code.loop(s.pooled[1]) as w:
                gradient, corner = dy[n, o, h, w], winner[n, o, h, w]
                for number, (down, right) in enumerate(_WINDOW):
                    won = emit.icmp_unsigned("==", corner, code.bytes_of(number))
                    unpooled[o, (h, h, down), (w, w, right)] = emit.select(won, gradient, code.zero)
                alive = emit.icmp_unsigned("!=", corner, code.bytes_of(_DEAD))
                emit.store(
                    emit.fadd(emit.load(total), emit.select(alive, gradient, code.zero)), total
                )
            dbias[(o,)] = emit.fadd(dbias[(o,)], code.lane_sum(emit.load(total)))
        _to_weights(code, s, n, x, unpooled, dweight)
        if to_input:
            _to_input(code, s, n, weight, unpooled, dx)
    return code.compile()


def _to_weights(code: Code, s: Shape, n: Value, x: Array, dy: Array, dweight: Array) -> None:
    emit, tile, row = code.emit, range(s.tile(s.kernel_width)), range(s.kernel_width)
    with (
        code.loop(s.outputs, len(tile)) as o,
        code.loop(s.inputs) as c,
        code.loop(s.kernel_height) as i,
    ):
        sums = {(t, j): code.register(code.zero) for t in tile for j in row}
        with code.loop(2 * s.pooled[0]) as h, code.loop(2 * s.pooled[1]) as w:
            gradients = [dy[(o, t), h, w] for t in tile]
            for j in row:
                value = x[n, c, (h, i), (w, j)]
                for t in tile:
                    code.add_product(sums[t, j], gradients[t], value)
        for (t, j), register in sums.items():
            at = (o, t), c, i, j
            dweight[at] = emit.fadd(dweight[at], code.lane_sum(emit.load(register)))


def _to_input(code: Code, s: Shape, n: Value, weight: Array, dy: Array, dx: Array) -> None:
    """A stretch of one row of the input's gradient stays in registers while all terms are added."""
    emit, width = code.emit, 2 * s.pooled[1]
    most = max(1, s.registers - 2 * s.kernel_width + 4)
    stretch = max(size for size in range(1, most + 1) if width % size == 0)
    reach = range(stretch + s.kernel_width - 1)
    with code.loop(s.height) as r, code.loop(s.inputs) as c, code.loop(width, stretch) as start:
        sums = [code.register(dx[n, c, r, (start, k)]) for k in reach]
        with code.loop(s.kernel_height) as i:
            h = emit.sub(r, i)
            with code.if_within(h, 2 * s.pooled[0]), code.loop(s.outputs) as o:
                factors = [code.spread(weight[o, c, i, j]) for j in range(s.kernel_width)]
                for w in range(stretch):
                    gradient = dy[o, h, (start, w)]
                    for j, factor in enumerate(factors):
                        code.add_product(sums[w + j], factor, gradient)
        for k in reach:
            dx[n, c, r, (start, k)] = emit.load(sums[k])
