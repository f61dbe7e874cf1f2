"""A convolution with samples in the vector lanes, with ReLU and 2 x 2 max-pooling if they follow.

Libraries put channels in the lanes, and so waste most of them on narrow layers. Activations here
are (clients, channels, height, width, samples). A kernel copies one vector of samples at a time,
a block, into padded planes, on which every load is whole.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import product
from typing import Any, Literal

from fedloom.training.kernels.compiler import Kernel, require
from fedloom.training.kernels.vectors import Array, Code, Lanes, Rows, Value
from fedloom.training.kernels.winograd import SIDE, STEP

Ending = Literal["", "relu", "pool"]
"""What follows the convolution. Pooling comes with ReLU."""
CORNERS = tuple(product(range(2), range(2)))
_DEAD = len(CORNERS)
"""Stored in place of the winning corner where ReLU passes no gradient."""


@dataclass(frozen=True)
class Shape:
    lanes: int
    inputs: int
    outputs: int
    size: tuple[int, ...]
    kernel: tuple[int, ...]
    padding: tuple[int, ...]
    stride: tuple[int, ...]
    ending: Ending
    stays: bool = False
    """Whether the next layer has a kernel only if the samples stay last."""
    direct: bool = False
    """Whether Winograd's method is ruled out, as it is where each sample's gradient is needed."""

    @cached_property
    def padded(self) -> tuple[int, ...]:
        return tuple(side + 2 * pad for side, pad in zip(self.size, self.padding, strict=True))

    @cached_property
    def window(self) -> int:
        return 2 if self.ending == "pool" else 1

    @cached_property
    def result(self) -> tuple[int, ...]:
        axes = zip(self.padded, self.kernel, self.stride, strict=True)
        return tuple(((side - kernel) // step + 1) // self.window for side, kernel, step in axes)

    @cached_property
    def convolved(self) -> tuple[int, ...]:
        """The part of the convolution's output that the result depends on."""
        return tuple(side * self.window for side in self.result)

    @cached_property
    def is_tiled(self) -> bool:
        """Whether Winograd's method saves more products than its transforms cost."""
        plain = (self.kernel, self.stride) == ((3, 3), (1, 1)) and not self.direct
        sized = all(10 - 2 * self.stays <= side <= 64 for side in self.convolved)
        return plain and sized and min(self.inputs, self.outputs) >= 16

    @cached_property
    def tiles(self) -> tuple[int, ...]:
        return tuple(-(-side // STEP) for side in self.convolved)

    @cached_property
    def reach(self) -> tuple[int, ...]:
        """How far the kernels read in the padded planes. The last tiles may overhang."""
        ends = [(count - 1) * STEP + SIDE if self.is_tiled else 0 for count in self.tiles]
        return tuple(map(max, self.padded, ends))

    @cached_property
    def input_planes(self) -> tuple[int, ...]:
        """With odd sides, so that the planes do not compete for the same sets of the cache."""
        return self.inputs, *(side | 1 for side in self.reach)

    @cached_property
    def output_planes(self) -> tuple[int, ...]:
        return self.outputs, *(side | 1 for side in self.convolved)

    @cached_property
    def is_small(self) -> bool:
        """Then adding up the lanes for each block would cost as much as the products."""
        return self.convolved[0] * self.convolved[1] <= 64 and not self.direct

    @cached_property
    def registers(self) -> int:
        return 2 * self.lanes


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, min(number, 32) + 1) if number % size == 0]


def _tile(s: Shape, channels: int, columns: int, registers: Callable[[int, int], int]) -> Any:
    """The channels and columns to work on at once: the most products for each load that fit."""
    tiles = product(_divisors(channels), _divisors(columns))
    fitting = [tile for tile in tiles if registers(*tile) < s.registers]
    return max(fitting, key=lambda t: (t[0] * t[1] / (t[0] + t[1]), t[1]), default=(1, 1))


def scratch(s: Shape, blocks: int, backward: bool) -> list[tuple[int, ...]]:
    """The shapes of a kernel's last arguments, which it works in. Forward's come first."""
    unpooled = blocks if s.is_small else 1, *s.output_planes, s.lanes
    return [unpooled, (s.inputs, s.padded[1] | 1, s.lanes)] * backward


def kept_arrays(code: Code, s: Shape, rooms: Any) -> tuple[Array, Array]:
    """What the forward pass keeps for the backward pass: padded inputs, and pooling's winners."""
    planes = code.vectors(rooms, *s.input_planes)
    return planes, code.byte_vectors(rooms if s.ending else 0, s.outputs, *s.result)


@cache
def forward_kernel(s: Shape) -> Kernel:
    """``rooms`` is one for each client's every block, or just one if no backward pass follows."""
    code = Code(s.lanes, numbers=4, arrays=6)
    emit, (clients, samples, blocks, rooms) = code.emit, code.numbers
    x = code.samples(samples, clients, s.inputs, *s.size)
    weight, bias = (
        code.floats(clients, s.outputs, *s.kernel, s.inputs),
        code.floats(clients, s.outputs),
    )
    y = code.samples(samples, clients, s.outputs, *s.result)
    planes, winner = kept_arrays(code, s, rooms)
    corners = CORNERS[: s.window**2]
    count, span = _tile(s, s.outputs, s.result[1], lambda t, w: (t + 1) * w * len(corners) + 1)
    places = [(down, s.window * w + right) for w in range(span) for down, right in corners]
    with code.loop(clients) as k, code.loop(blocks) as block:
        n, lanes = (
            code.below(emit.add(emit.mul(k, blocks), block), rooms),
            code.lanes_of(block, samples),
        )
        fill_planes(code, s, planes.at(n), x, k, lanes)
        with (
            code.loop(s.result[0]) as h,
            code.loop(s.result[1], span) as w,
            code.loop(s.outputs, count) as o,
        ):
            top, left = (
                code.times(v, s.window * by) for v, by in zip((h, w), s.stride, strict=True)
            )
            starts = (code.spread(bias[k, (o, t)]) for t in range(count))
            sums = [[code.register(start) for _ in places] for start in starts]
            with code.loop(s.inputs) as c, code.loop(s.kernel[0]) as i, code.loop(s.kernel[1]) as j:
                values = [
                    planes[n, c, (top, i, down * s.stride[0]), (left, j, right * s.stride[1])]
                    for down, right in places
                ]
                for t, own in enumerate(sums):
                    factor = code.spread(weight[k, (o, t), i, j, c])
                    for register, value in zip(own, values, strict=True):
                        code.add_product(register, factor, value)
            for t, column in product(range(count), range(span)):
                at = (o, t), h, (w, column)
                rivals = [emit.load(r) for r in sums[t][column * len(corners) :][: len(corners)]]
                if s.ending:
                    rivals[0], winner[n, *at] = best(code, rivals)
                y.prefetch((k, (o, t), (h, 1), (w, column)), lanes)
                y.store((k, *at), lanes, rivals[0])
    return code.compile()


def fill_planes(code: Code, s: Shape, planes: Array, x: Rows, client: Value, lanes: Lanes) -> None:
    with code.loop(s.inputs) as c:
        for axis, (pad, side) in enumerate(zip(s.padding, s.size, strict=True)):
            if edges := [*range(pad), *range(pad + side, s.reach[axis])]:
                with code.loop(s.reach[1 - axis]) as along:
                    for edge in edges:
                        planes[(c, along, edge) if axis else (c, edge, along)] = code.zero
        with code.loop(s.size[0]) as h, code.loop(s.size[1]) as w:
            x.prefetch((client, c, (h, 2), w), lanes)
            planes.prefetch((c, (h, 2, s.padding[0]), (w, s.padding[1])))
            planes[c, (h, s.padding[0]), (w, s.padding[1])] = x.load((client, c, h, w), lanes)


def best(code: Code, rivals: list[Value]) -> tuple[Value, Value]:
    """As in PyTorch, the first of equals wins, and NaN is passed on."""
    emit, top, corner = code.emit, rivals[0], code.zero
    for number, value in enumerate(rivals[1:], 1):
        nan = emit.fcmp_unordered("uno", value, value)
        wins = emit.or_(emit.fcmp_ordered(">", value, top), nan)
        top = emit.select(wins, value, top)
        corner = emit.select(wins, code.constant(number), corner)
    dead = emit.fcmp_ordered("<=", top, code.zero)
    corner = emit.select(dead, code.constant(_DEAD), corner)
    return emit.select(dead, code.zero, top), code.to_bytes(corner)


@cache
def backward_kernel(s: Shape, to_input: bool, apart: bool = False) -> Kernel:
    """Adds to the gradients of the weights and the bias, or writes each sample's ``apart``.

    If asked, it writes that of the input.
    """
    require(s.direct or not apart)
    code = Code(s.lanes, numbers=3, arrays=9)
    emit, (clients, samples, blocks) = code.emit, code.numbers
    planes, winner = kept_arrays(code, s, (clients, blocks))
    weight = code.floats(clients, s.outputs, *s.kernel, s.inputs)
    dy = code.samples(samples, clients, s.outputs, *s.result)
    dx = code.samples(samples, clients if to_input else 0, s.inputs, *s.size)
    sums = partial(code.vectors, (clients, blocks)) if apart else partial(code.floats, clients)
    dweight, dbias = sums(s.outputs, *s.kernel, s.inputs), sums(s.outputs)
    unpooled = code.vectors(blocks if s.is_small else 1, *s.output_planes)
    rows = code.vectors(s.inputs, s.padded[1] | 1)
    with code.loop(clients) as k:
        first = emit.mul(k, blocks)
        with code.loop(blocks) as block:
            n, lanes = emit.add(first, block), code.lanes_of(block, samples)
            room = block if s.is_small else 0
            with code.loop(s.outputs) as o:
                total = code.register(code.zero)
                with code.loop(s.result[0]) as h, code.loop(s.result[1]) as w:
                    dy.prefetch((k, o, (h, 2), w), lanes)
                    gradient = dy.load((k, o, h, w), lanes)
                    shares = routed(code, s, gradient, winner[n, o, h, w] if s.ending else None)
                    for (down, right), share in zip(CORNERS, shares, strict=False):
                        unpooled[room, o, (*[h] * s.window, down), (*[w] * s.window, right)] = share
                    emit.store(emit.fadd(emit.load(total), code.sum(shares)), total)
                _keep(code, dbias, (n if apart else k, o), emit.load(total), apart)
            if to_input:
                with code.loop(s.size[0]) as r:
                    _row_to_input(code, s, r, weight.at(k), unpooled.at(room), rows)
                    with code.loop(s.inputs) as c, code.loop(s.size[1]) as w:
                        dx.store((k, c, r, w), lanes, rows[c, (w, s.padding[1])])
            if not s.is_small:
                _to_weights(
                    code, s, n, None, planes, unpooled, dweight.at(n if apart else k), apart
                )
        if s.is_small:
            _to_weights(code, s, first, blocks, planes, unpooled, dweight.at(k))
    return code.compile()


def _keep(code: Code, gradients: Array, at: tuple[Any, ...], each: Value, apart: bool) -> None:
    gradients[at] = each if apart else code.emit.fadd(gradients[at], code.lane_sum(each))


def routed(code: Code, s: Any, gradient: Value, corner: Value) -> list[Value]:
    if not s.ending:
        return [gradient]
    won = (code.equal_to(corner, number) for number in range(s.window**2))
    return [code.emit.select(each, gradient, code.zero) for each in won]


def _to_weights(
    code: Code,
    s: Shape,
    first: Value,
    blocks: Value | None,
    x: Array,
    dy: Array,
    dweight: Array,
    apart: bool = False,
) -> None:
    """From one block, or from all of a client's."""
    emit, (height, width) = code.emit, s.kernel
    tall = height if 2 * height * width + 4 <= s.registers else 1
    count, _ = _tile(s, s.outputs, 1, lambda t, _: t * (tall * width + 1) + 1)
    # With fewer than eight sums, each product would wait for the one before it.
    if count * tall * width < 8 <= height * width <= s.registers - 2:
        tall, count = height, 1
    taps = list(product(range(tall), range(width)))
    with code.loop(s.outputs, count) as o, code.loop(s.inputs) as c, code.loop(height, tall) as i:
        sums = {(t, tap): code.register(code.zero) for t in range(count) for tap in taps}
        with (
            nullcontext(0) if blocks is None else code.loop(blocks) as n,
            code.loop(s.convolved[0]) as h,
            code.loop(s.convolved[1]) as w,
        ):
            gradients = [dy[n, (o, t), h, w] for t in range(count)]
            top, left = code.times(h, s.stride[0]), code.times(w, s.stride[1])
            for down, right in taps:
                value = x[(first, n), c, (top, i, down), (left, right)]
                for t, gradient in enumerate(gradients):
                    code.add_product(sums[t, (down, right)], gradient, value)
        for (t, (down, right)), register in sums.items():
            at = (o, t), (i, down), right, c
            _keep(code, dweight, at, emit.load(register), apart)


def _row_to_input(code: Code, s: Shape, r: Value, weight: Array, dy: Array, rows: Array) -> None:
    """A stretch of a row of the input's gradient stays in registers while all terms are added."""
    emit, width, (down, across) = code.emit, s.kernel[1], s.stride
    count, span = _tile(
        s, s.inputs, s.convolved[1], lambda t, w: t * ((w - 1) * across + width) + w
    )
    reach = list(product(range(count), range((span - 1) * across + width)))
    with code.loop(s.inputs) as c, code.loop(s.padded[1]) as w:
        rows[c, w] = code.zero
    with code.loop(s.convolved[1], span) as start, code.loop(s.inputs, count) as c:
        left = code.times(start, across)
        sums = {(t, k): code.register(rows[(c, t), (left, k)]) for t, k in reach}
        with (
            code.loop(s.kernel[0]) as i,
            code.if_divides(emit.sub(r, i), s.padding[0], down, s.convolved[0]) as h,
            code.loop(s.outputs) as o,
        ):
            gradients = [dy[o, h, (start, w)] for w in range(span)]
            for t, j in product(range(count), range(width)):
                factor = code.spread(weight[o, i, j, (c, t)])
                for column, gradient in enumerate(gradients):
                    code.add_product(sums[t, column * across + j], factor, gradient)
        for t, k in reach:
            rows[(c, t), (left, k)] = emit.load(sums[t, k])
