"""The small steps between a chain's layers."""

from functools import cache

from fedloom.training.kernels.compiler import Kernel
from fedloom.training.kernels.vectors import Code


@cache
def gathering_kernel(lanes: int, values: int, of_bytes: bool) -> Kernel:
    """Reads samples by their addresses, and writes (sample - mean) / std."""
    code = Code(lanes, numbers=1, arrays=4)
    addresses, mean, std = code.integers(code.numbers), code.floats(values), code.floats(values)
    x, emit = code.floats(code.numbers, values), code.emit
    with code.loop(code.numbers[0]) as n:
        sample = code.found_at(addresses[(n,)], of_bytes)
        for start, size in code.pieces(values, lanes):
            raw, centre, spread = (each.run((start,), size) for each in (sample, mean, std))
            x.set_run((n, start), emit.fdiv(emit.fsub(raw, centre), spread))
    return code.compile()


@cache
def transposing_kernel(lanes: int, features: int, to_last: bool) -> Kernel:
    """Between (samples, features), as dense layers have it, and the convolutions' reverse."""
    code = Code(lanes, numbers=2, arrays=2)
    samples, blocks = code.numbers
    step = 1 if to_last else -1
    shapes = (features, samples), (samples, features)
    rows, columns = [code.samples(*shape) for shape in shapes[::step]][::step]
    with code.loop(blocks) as block:
        some = code.lanes_of(block, samples)
        # Past the last sample, rows repeat it. Stores go backwards, so that the true one stays.
        each = [code.below(code.plus(some.start, row), samples) for row in range(lanes)]
        for start, size in code.pieces(features, lanes):
            part = code.part(start, 0, size)
            if to_last:
                square = code.transposed([rows.load((row,), part) for row in each])
                for n in range(size):
                    columns.store(((start, n),), some, square[n])
            else:
                square = [columns.load(((start, n),), some) for n in range(size)]
                square = code.transposed(square + [code.zero] * (lanes - size))
                for row, vector in reversed(list(zip(each, square, strict=True))):
                    rows.store((row,), part, vector)
    return code.compile()


@cache
def masking_kernel(lanes: int) -> Kernel:
    """Multiplies an array in place by another."""
    code = Code(lanes, numbers=2, arrays=2)
    length, blocks = code.numbers
    values, mask = code.samples(length, 1), code.samples(length, 1)
    with code.loop(blocks) as block:
        at = (0,), code.lanes_of(block, length)
        values.store(*at, code.emit.fmul(values.load(*at), mask.load(*at)))
    return code.compile()


@cache
def dropping_kernel(lanes: int, least: int, kept: float) -> Kernel:
    """Dropout, by 16 random bits for each value."""
    code = Code(lanes, numbers=1, arrays=3)
    x, bits, y = (
        code.vectors(code.numbers),
        code.halves(code.numbers, lanes),
        code.vectors(code.numbers),
    )
    with code.loop(code.numbers[0]) as n:
        keeps = code.emit.fcmp_ordered(">=", bits.run((n, 0), lanes), code.constant(least))
        y[(n,)] = code.emit.fmul(
            x[(n,)], code.emit.select(keeps, code.constant(1 / kept), code.zero)
        )
    return code.compile()


@cache
def slope_kernel(lanes: int, outputs: int, exclusive: bool) -> Kernel:
    """Keeps a copy of the logits, and writes their softmax, or else sigmoid, minus the targets."""
    code = Code(lanes, numbers=1, arrays=4)
    logits, targets, copy, slope = (code.floats(code.numbers, outputs) for _ in range(4))
    emit = code.emit
    with code.loop(code.numbers[0]) as n:
        one = logits[n, 0].type(1)
        top, total = code.register(logits[n, 0]), code.register(one.type(0))
        with code.loop(outputs) as o:
            copy[n, o] = value = logits[n, o]
            higher = emit.fcmp_ordered(">", value, emit.load(top))
            emit.store(emit.select(higher, value, emit.load(top)), top)
        if exclusive:
            with code.loop(outputs) as o:
                slope[n, o] = share = code.exp(emit.fsub(logits[n, o], emit.load(top)))
                emit.store(emit.fadd(emit.load(total), share), total)
        with code.loop(outputs) as o:
            if exclusive:
                p = emit.fdiv(slope[n, o], emit.load(total))
            else:
                p = emit.fdiv(one, emit.fadd(one, code.exp(emit.fneg(logits[n, o]))))
            slope[n, o] = emit.fsub(p, targets[n, o])
    return code.compile()
