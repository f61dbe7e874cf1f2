"""GroupNorm with samples in the vector lanes, with ReLU and 2 x 2 max-pooling if they follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from fedloom.training.kernels.compiler import Kernel
from fedloom.training.kernels.convolution import CORNERS, Ending, best, routed
from fedloom.training.kernels.vectors import Code, Lanes, Value


class Groups(NamedTuple):
    lanes: int
    channels: int
    groups: int
    size: tuple[int, ...]
    """The height and the width, which pooling needs even."""
    eps: float
    ending: Ending

    @property
    def window(self) -> int:
        return 2 if self.ending == "pool" else 1

    @property
    def result(self) -> tuple[int, ...]:
        return tuple(side // self.window for side in self.size)

    @property
    def values(self) -> int:
        """The values of one sample in a group."""
        return self.channels // self.groups * self.size[0] * self.size[1]

    def kept(self, blocks: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of each group's mean and 1 / deviation, and of pooling's winners."""
        winners = blocks * bool(self.ending), self.channels, *self.result, self.lanes
        return (blocks, self.groups, 2, self.lanes), winners


@contextmanager
def _each_group(code: Code, s: Groups) -> Iterator[tuple[Value, Value, Value, Lanes]]:
    """The client, the block among all clients' blocks, the group, and the samples."""
    clients, samples, blocks = code.numbers
    with code.loop(clients) as k, code.loop(s.groups) as g, code.loop(blocks) as block:
        yield k, code.emit.add(code.emit.mul(k, blocks), block), g, code.lanes_of(block, samples)


@contextmanager
def _each_channel(code: Code, s: Groups, group: Value) -> Iterator[Value]:
    with code.loop(s.channels // s.groups) as place:
        yield code.plus(code.times(group, s.channels // s.groups), place)


def _window(s: Groups, h: Value, w: Value) -> list[tuple[Any, Any]]:
    corners = CORNERS[: s.window**2]
    return [((*[h] * s.window, down), (*[w] * s.window, right)) for down, right in corners]


def _kept(code: Code, s: Groups) -> tuple[Any, Any]:
    rooms = code.numbers[0], code.numbers[2]
    moments = code.vectors(rooms, s.groups, 2)
    return moments, code.byte_vectors(rooms if s.ending else 0, s.channels, *s.result)


@cache
def forward_kernel(s: Groups) -> Kernel:
    code = Code(s.lanes, numbers=3, arrays=6)
    emit, (clients, samples, _) = code.emit, code.numbers
    x = code.samples(samples, clients, s.channels, *s.size)
    weight, bias = (code.floats(clients, s.channels) for _ in range(2))
    y, (moments, winner) = code.samples(samples, clients, s.channels, *s.result), _kept(code, s)
    with _each_group(code, s) as (k, n, g, lanes):
        mean = code.zero
        # The second pass is around the mean, so a large one costs no precision.
        for power in 1, 2:
            total = code.register(code.zero)
            with _each_channel(code, s, g) as c, code.loop(s.size[0]) as h:
                row = code.register(code.zero)
                with code.loop(s.size[1]) as w:
                    gap = emit.fsub(x.load((k, c, h, w), lanes), mean)
                    code.add_product(row, gap, gap if power == 2 else code.constant(1))
                emit.store(emit.fadd(emit.load(total), emit.load(row)), total)
            moment = emit.fdiv(emit.load(total), code.constant(s.values))
            mean = moment if power == 1 else mean
        moments[n, g, 0], moments[n, g, 1] = (
            mean,
            (precision := code.inverse_deviation(moment, s.eps)),
        )
        with _each_channel(code, s, g) as c:
            scale, shift = emit.fmul(code.spread(weight[k, c]), precision), code.spread(bias[k, c])
            with code.loop(s.result[0]) as h, code.loop(s.result[1]) as w:
                gaps = (emit.fsub(x.load((k, c, *at), lanes), mean) for at in _window(s, h, w))
                rivals = [code.fused(gap, scale, shift) for gap in gaps]
                if s.ending:
                    rivals[0], winner[n, c, h, w] = best(code, rivals)
                y.store((k, c, h, w), lanes, rivals[0])
    return code.compile()


@cache
def backward_kernel(s: Groups, apart: bool = False) -> Kernel:
    """Adds to the gradients of the weight and the bias, or writes each sample's ``apart``.

    It also writes that of the input.
    """
    code = Code(s.lanes, numbers=3, arrays=8)
    emit, (clients, samples, _) = code.emit, code.numbers
    x, dx = (code.samples(samples, clients, s.channels, *s.size) for _ in range(2))
    weight, rooms = code.floats(clients, s.channels), (clients, code.numbers[2])
    dweight, dbias = (
        code.vectors(rooms, s.channels) if apart else code.floats(clients, s.channels)
        for _ in range(2)
    )
    dy, (moments, winner) = code.samples(samples, clients, s.channels, *s.result), _kept(code, s)
    with _each_group(code, s) as (k, n, g, lanes):
        mean, precision = moments[n, g, 0], moments[n, g, 1]

        def terms(c: Value, h: Value, w: Value) -> list[tuple[Any, Value, Value]]:
            """Each place in a window, its distance from the mean, and its gradient."""
            corner = winner[n, c, h, w] if s.ending else None
            shares = routed(code, s, dy.load((k, c, h, w), lanes), corner)
            return [
                (at, emit.fsub(x.load((k, c, *at), lanes), mean), share)
                for at, share in zip(_window(s, h, w), shares, strict=True)
            ]

        level, slope = code.register(code.zero), code.register(code.zero)
        with _each_channel(code, s, g) as c:
            total, products = code.register(code.zero), code.register(code.zero)
            with code.loop(s.result[0]) as h, code.loop(s.result[1]) as w:
                own = terms(c, h, w)
                emit.store(emit.fadd(emit.load(total), code.sum([t[2] for t in own])), total)
                code.add_product(products, code.sum([emit.fmul(*t[1:]) for t in own]), precision)
            for kept, part, whole in (dbias, total, level), (dweight, products, slope):
                if apart:
                    kept[n, c] = emit.load(part)
                else:
                    kept[k, c] = emit.fadd(kept[k, c], code.lane_sum(emit.load(part)))
                code.add_product(whole, emit.load(part), code.spread(weight[k, c]))
        share = emit.fdiv(precision, code.constant(-s.values))
        level = emit.fmul(emit.load(level), share)
        slope = emit.fmul(emit.fmul(emit.load(slope), share), precision)
        with _each_channel(code, s, g) as c:
            scale = emit.fmul(code.spread(weight[k, c]), precision)
            with code.loop(s.result[0]) as h, code.loop(s.result[1]) as w:
                for at, gap, gradient in terms(c, h, w):
                    value = code.fused(gradient, scale, code.fused(gap, slope, level))
                    dx.store((k, c, *at), lanes, value)
    return code.compile()
