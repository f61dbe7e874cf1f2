"""A narrow 3 x 3 convolution by Winograd's method, with samples in the vector lanes.

The kernels take the arguments of those in `convolution`. One row of tiles is transformed,
multiplied and transformed back at a time, while it is in the cache.
"""

from functools import cache
from itertools import product
from typing import Any

from fedloom.training.kernels.convolution import CORNERS, Shape, best, fill_planes, routed
from fedloom.training.kernels.vectors import Array, Code, Kernel, Rows, Value
from fedloom.training.kernels.winograd import INPUTS, KERNELS, OUTPUTS, SIDE, STEP, transformed

_PLANES = list(product(range(SIDE), repeat=2))
_LEVEL = 1
"""The plane at this row and column adds equally to all of a tile's outputs, as a bias does."""


def scratch(s: Shape, blocks: int, backward: bool) -> list[tuple[int, ...]]:
    kernels = SIDE, SIDE, s.outputs, s.inputs
    tiles = [(*_row_of_tiles(s, channels), s.lanes) for channels in (s.inputs, s.outputs)]
    return [kernels, *tiles, *[kernels, (s.inputs, SIDE, s.input_planes[2], s.lanes)] * backward]


def _row_of_tiles(s: Shape, channels: int) -> tuple[int, ...]:
    """With odd sides, so that the planes do not compete for the same sets of the cache."""
    return SIDE, SIDE, channels | 1, s.tiles[1] | 1


@cache
def forward_kernel(s: Shape) -> Kernel:
    code = Code(s.lanes, numbers=4, arrays=9)
    emit, (clients, samples, blocks, keep) = code.emit, code.numbers
    x = code.samples(samples, 0, s.inputs, *s.size)
    weight, bias = code.samples(s.inputs, 0, s.outputs, 3, 3), code.floats(0, s.outputs)
    y = code.samples(samples, 0, s.outputs, *s.result)
    planes, winner = code.vectors(0, *s.input_planes), code.byte_vectors(0, s.outputs, *s.result)
    kernels = code.samples(s.inputs, SIDE, SIDE, s.outputs)
    inputs, outputs = (code.vectors(*_row_of_tiles(s, n)) for n in (s.inputs, s.outputs))
    with code.loop(clients) as k:
        _transform_kernels(code, s, weight, k, kernels)
        with code.loop(blocks) as block:
            n = emit.mul(emit.add(emit.mul(k, blocks), block), keep)
            lanes = code.lanes_of(block, samples)
            fill_planes(code, s, planes.at(n), x, k, lanes)
            with code.loop(s.tiles[0]) as h:
                _transform_inputs(code, s, planes.at(n), h, inputs)
                with code.loop(SIDE) as i, code.loop(SIDE) as j:
                    _mix(code, s, False, *_plane(i, j, kernels.floats(), inputs, outputs))
                with code.loop(s.outputs) as o, code.loop(s.tiles[1]) as w:
                    tile = [[outputs[i, j, o, w] for j in range(SIDE)] for i in range(SIDE)]
                    tile[_LEVEL][_LEVEL] = emit.fadd(tile[_LEVEL][_LEVEL], code.spread(bias[k, o]))
                    tile = transformed(code, OUTPUTS, tile, adjoint=True)
                    for place, inside, window in _windows(code, s, h, w):
                        with emit.if_then(inside):
                            rivals = [tile[i][j] for i, j in window]
                            if s.ending:
                                rivals[0], winner[n, o, *place] = best(code, rivals)
                            y.store((k, o, *place), lanes, rivals[0])
    return code.compile()


@cache
def backward_kernel(s: Shape, to_input: bool) -> Kernel:
    code = Code(s.lanes, numbers=3, arrays=12)
    emit, (clients, samples, blocks) = code.emit, code.numbers
    planes, winner = code.vectors(0, *s.input_planes), code.byte_vectors(0, s.outputs, *s.result)
    weight = code.samples(s.inputs, 0, s.outputs, 3, 3)
    dy = code.samples(samples, 0, s.outputs, *s.result)
    dx = code.samples(samples, 0, s.inputs, *s.size)
    dweight, dbias = code.samples(s.inputs, 0, s.outputs, 3, 3), code.floats(0, s.outputs)
    kernels = code.samples(s.inputs, SIDE, SIDE, s.outputs)
    inputs, outputs = (code.vectors(*_row_of_tiles(s, n)) for n in (s.inputs, s.outputs))
    sums = code.samples(s.inputs, SIDE, SIDE, s.outputs)
    rows = code.vectors(s.inputs, SIDE, s.input_planes[2])
    with code.loop(clients) as k:
        _transform_kernels(code, s, weight, k, kernels)
        with code.loop(SIDE**2 * s.outputs) as row:
            for start, size in code.pieces(s.inputs, s.lanes):
                sums.store((0, 0, row), code.part(start, 0, size), code.zero)
        with code.loop(blocks) as block:
            n, lanes = emit.add(emit.mul(k, blocks), block), code.lanes_of(block, samples)
            with code.loop(s.inputs * SIDE * s.input_planes[2]) as place:
                rows[0, 0, place] = code.zero
            # One more turn writes out the rows that the last tiles overhang.
            with code.loop(s.tiles[0] + to_input) as h:
                with emit.if_then(code.within(h, s.tiles[0])[1]):
                    with code.loop(s.outputs) as o:
                        own = dy, (k, o), lanes, winner.at(n).at(o)
                        total = _transform_gradients(code, s, *own, h, outputs, o)
                        dbias[k, o] = emit.fadd(dbias[k, o], total)
                    _transform_inputs(code, s, planes.at(n), h, inputs)
                    with code.loop(SIDE) as i, code.loop(SIDE) as j:
                        _to_kernels(code, s, *_plane(i, j, sums.floats(), inputs, outputs))
                        if to_input:
                            _mix(code, s, True, *_plane(i, j, kernels.floats(), outputs, inputs))
                    if to_input:
                        _add_to_rows(code, s, inputs, rows)
                if to_input:
                    with code.loop(s.inputs) as c:
                        _write_rows(code, s, rows.at(c), h, dx, (k, c), lanes)
        with code.loop(s.outputs) as o:
            for start, size in code.pieces(s.inputs, s.lanes):
                some = code.part(start, 0, size)
                tile = [[sums.load((i, j, o), some) for j in range(SIDE)] for i in range(SIDE)]
                tile = transformed(code, KERNELS, tile, adjoint=True)
                for i, j in product(range(3), repeat=2):
                    at = (k, o, i, j), some
                    dweight.store(*at, emit.fadd(dweight.load(*at), tile[i][j]))
    return code.compile()


def _plane(i: Value, j: Value, *arrays: Array) -> Any:
    return [array.at(i).at(j) for array in arrays]


def _windows(code: Code, s: Shape, h: Value, w: Value) -> list[tuple[Any, Value, Any]]:
    """For each result of a tile: its place, whether it exists, and the outputs that it pools."""
    count = STEP // s.window
    down, across = (
        [code.within(code.plus(code.times(tile, count), n), side) for n in range(count)]
        for tile, side in zip((h, w), s.result, strict=True)
    )
    return [
        (
            (down[i][0], across[j][0]),
            code.emit.and_(down[i][1], across[j][1]),
            [(i * s.window + a, j * s.window + b) for a, b in CORNERS[: s.window**2]],
        )
        for i, j in product(range(count), repeat=2)
    ]


def _transform_kernels(code: Code, s: Shape, weight: Rows, k: Value, kernels: Rows) -> None:
    with code.loop(s.outputs) as o:
        for start, size in code.pieces(s.inputs, s.lanes):
            some = code.part(start, 0, size)
            taps = [[weight.load((k, o, i, j), some) for j in range(3)] for i in range(3)]
            tile = transformed(code, KERNELS, taps)
            for i, j in _PLANES:
                kernels.store((i, j, o), some, tile[i][j])


def _transform_inputs(code: Code, s: Shape, planes: Array, h: Value, inputs: Array) -> None:
    with code.loop(s.inputs) as c, code.loop(s.tiles[1]) as w:
        top, left = code.times(h, STEP), code.times(w, STEP)
        tile = [[planes[c, (top, i), (left, j)] for j in range(SIDE)] for i in range(SIDE)]
        tile = transformed(code, INPUTS, tile)
        for i, j in _PLANES:
            inputs[i, j, c, w] = tile[i][j]


def _transform_gradients(
    code: Code,
    s: Shape,
    dy: Rows,
    channel: tuple[Value, Value],
    lanes: Any,
    winner: Array,
    h: Value,
    outputs: Array,
    o: Value,
) -> Value:
    """Of one output channel. Returns the gradient of its bias."""
    emit, total = code.emit, code.register(code.zero)
    with code.loop(s.tiles[1]) as w:
        tile = [[code.zero] * STEP for _ in range(STEP)]
        for place, inside, window in _windows(code, s, h, w):
            gradient = emit.select(inside, dy.load((*channel, *place), lanes), code.zero)
            shares = routed(code, s, gradient, winner[place] if s.ending else None)
            for (i, j), share in zip(window, shares, strict=True):
                tile[i][j] = share
        tile = transformed(code, OUTPUTS, tile)
        for i, j in _PLANES:
            outputs[i, j, o, w] = tile[i][j]
        emit.store(emit.fadd(emit.load(total), tile[_LEVEL][_LEVEL]), total)
    return code.lane_sum(emit.load(total))


def _mix(code: Code, s: Shape, backward: bool, kernels: Array, old: Array, new: Array) -> None:
    """In one plane, each new channel is a weighted sum of the old ones."""
    olds, news = (s.outputs, s.inputs) if backward else (s.inputs, s.outputs)
    most = -(-s.tiles[1] // -(-s.tiles[1] // (s.lanes // 2)))
    for w, span in code.pieces(s.tiles[1], most):
        for c, count in code.pieces(news, min(6, (s.registers - 2) // (most + 1))):
            sums = {at: code.register(code.zero) for at in product(range(count), range(span))}
            with code.loop(olds) as d:
                places = [(d, (c, t)) if backward else ((c, t), d) for t in range(count)]
                factors = [code.spread(kernels[place]) for place in places]
                for column in range(span):
                    value = old[d, (w, column)]
                    for t, factor in enumerate(factors):
                        code.add_product(sums[t, column], factor, value)
            for (t, column), register in sums.items():
                new[(c, t), (w, column)] = code.emit.load(register)


def _to_kernels(code: Code, s: Shape, sums: Array, inputs: Array, outputs: Array) -> None:
    for o, count in code.pieces(s.outputs, 2):
        for c, span in code.pieces(s.inputs, s.lanes // 2):
            own = [[code.register(code.zero) for _ in range(span)] for _ in range(count)]
            with code.loop(s.tiles[1]) as w:
                gradients = [outputs[(o, t), w] for t in range(count)]
                for u in range(span):
                    value = inputs[(c, u), w]
                    for registers, gradient in zip(own, gradients, strict=True):
                        code.add_product(registers[u], gradient, value)
            for t, registers in enumerate(own):
                more = code.lane_sums([code.emit.load(register) for register in registers])
                sums.set_run(((o, t), c), code.emit.fadd(sums.run(((o, t), c), span), more))


def _add_to_rows(code: Code, s: Shape, inputs: Array, rows: Array) -> None:
    with code.loop(s.inputs) as c, code.loop(s.tiles[1]) as w:
        tile = [[inputs[i, j, c, w] for j in range(SIDE)] for i in range(SIDE)]
        tile, left = transformed(code, INPUTS, tile, adjoint=True), code.times(w, STEP)
        for i, j in _PLANES:
            rows[c, i, (left, j)] = code.emit.fadd(rows[c, i, (left, j)], tile[i][j])


def _write_rows(
    code: Code, s: Shape, rows: Array, h: Value, dx: Rows, channel: tuple[Value, Value], lanes: Any
) -> None:
    """The rows that are complete leave, and those that the next tiles overlap move up."""
    with code.loop(STEP) as i:
        padded = code.emit.add(code.times(h, STEP), i)
        row, inside = code.within(code.plus(padded, -s.padding[0]), s.size[0])
        with code.emit.if_then(inside), code.loop(s.size[1]) as w:
            dx.store((*channel, row, w), lanes, rows[i, (w, s.padding[1])])
    with code.loop(s.input_planes[2]) as w:
        for i in range(SIDE):
            rows[i, w] = rows[i + STEP, w] if i + STEP < SIDE else code.zero
