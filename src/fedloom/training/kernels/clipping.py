"""For DP-SGD: each sample's squared gradient norm, and the sum of the clipped gradients.

A sample whose factor is zero adds nothing, even if its gradient is not finite.
"""

from functools import cache

from fedloom.training.kernels.compiler import Kernel
from fedloom.training.kernels.vectors import Code, Value


def _if_counted(code: Code, factor: Value, value: Value) -> Value:
    return code.emit.select(code.emit.fcmp_ordered(">", factor, code.zero), value, code.zero)


@cache
def squares_kernel(lanes: int, count: int) -> Kernel:
    """Of gradients that have the samples in the lanes."""
    code = Code(lanes, numbers=1, arrays=2)
    gradients, norms = code.vectors(code.numbers, count), code.vectors(code.numbers)
    with code.loop(code.numbers[0]) as block:
        total = code.register(norms[(block,)])
        with code.loop(count) as n:
            code.add_product(total, gradients[block, n], gradients[block, n])
        norms[(block,)] = code.emit.load(total)
    return code.compile()


@cache
def weighted_kernel(lanes: int, count: int) -> Kernel:
    code = Code(lanes, numbers=1, arrays=3)
    gradients, factors = code.vectors(code.numbers, count), code.vectors(code.numbers)
    sums, emit = code.floats(count), code.emit
    with code.loop(count) as n:
        total = code.register(code.zero)
        with code.loop(code.numbers[0]) as block:
            factor = factors[(block,)]
            code.add_product(total, _if_counted(code, factor, gradients[block, n]), factor)
        sums[(n,)] = emit.fadd(sums[(n,)], code.lane_sum(emit.load(total)))
    return code.compile()


@cache
def dense_squares_kernel(lanes: int, inputs: int, outputs: int, weight: bool, bias: bool) -> Kernel:
    """A sample's gradient is the outer product of dy and x, so their norms multiply."""
    code = Code(lanes, numbers=1, arrays=3)
    rows = [(code.samples(width, code.numbers), width) for width in (inputs, outputs)]
    norms, emit = code.floats(code.numbers), code.emit
    with code.loop(code.numbers[0]) as n:
        squares = []
        for array, width in rows:
            total = code.register(code.zero)
            for start, size in code.pieces(width, lanes):
                code.add_product(total, value := array.load((n,), code.part(start, 0, size)), value)
            squares.append(code.lane_sum(emit.load(total)))
        # A frozen weight's input is left out, but must still spoil the norm if it is not finite.
        of_x = emit.fadd(emit.fmul(squares[0], squares[0].type(weight)), squares[0].type(bias))
        norms[(n,)] = emit.fadd(norms[(n,)], emit.fmul(of_x, squares[1]))
    return code.compile()


@cache
def dense_scaling_kernel(lanes: int, inputs: int, outputs: int) -> Kernel:
    """Changes x and dy in place, so that their product is the sum of the clipped gradients."""
    code = Code(lanes, numbers=1, arrays=3)
    x, dy = (code.samples(width, code.numbers) for width in (inputs, outputs))
    factors = code.floats(code.numbers)
    with code.loop(code.numbers[0]) as n:
        factor = code.spread(factors[(n,)])
        for array, width, scale in (x, inputs, code.constant(1)), (dy, outputs, factor):
            for start, size in code.pieces(width, lanes):
                at = (n,), code.part(start, 0, size)
                array.store(*at, _if_counted(code, factor, code.emit.fmul(array.load(*at), scale)))
    return code.compile()
