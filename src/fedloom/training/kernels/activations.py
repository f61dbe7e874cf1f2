"""Activation functions. A kernel writes the slope beside the value, for the backward pass."""

import math
from functools import cache, reduce
from typing import NamedTuple

from fedloom.training.kernels.compiler import Kernel
from fedloom.training.kernels.vectors import Code, Value

_LARGEST_POWER = 40
"""Beyond this, a result no longer changes in float32, and its products would turn subnormal."""
_ROUNDER = 1.5 * 2**23 + 127
"""Added to a float, this rounds it, and leaves it in the last bits with an exponent's bias."""
_LOG_2 = 0.693359375, math.log(2) - 0.693359375
"""In two parts, of which the first times a small whole number is exact."""
_ERFC = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0)
"""Abramowitz and Stegun's formula 7.1.26, whose error is under 1.5e-7."""


class Activation(NamedTuple):
    name: str
    """relu, leaky_relu, elu, gelu, tanh_gelu, silu, sigmoid or tanh."""
    factor: float = 0.0
    """For leaky_relu and elu, on negative inputs."""


def _polynomial(code: Code, x: Value, factors: tuple[float, ...]) -> Value:
    return reduce(lambda sum, term: code.fused(sum, x, term), map(code.constant, factors))


def _power(code: Code, x: Value) -> tuple[Value, Value]:
    """2^n and e^r - 1, where x = n log 2 + r. NaN is passed on."""
    emit, constant = code.emit, code.constant
    for side, limit in ("<", constant(-_LARGEST_POWER)), (">", constant(_LARGEST_POWER)):
        x = emit.select(emit.fcmp_ordered(side, x, limit), limit, x)
    rounded = code.fused(x, constant(1 / math.log(2)), constant(_ROUNDER))
    n = emit.fsub(rounded, constant(_ROUNDER))
    r = code.fused(n, constant(-_LOG_2[1]), code.fused(n, constant(-_LOG_2[0]), x))
    series = _polynomial(code, r, tuple(1 / math.factorial(k) for k in range(7, 1, -1)))
    return code.as_exponent(rounded), code.fused(emit.fmul(r, r), series, r)


def exp(code: Code, x: Value) -> Value:
    scale, rest = _power(code, x)
    return code.fused(scale, rest, scale)


def _expm1(code: Code, x: Value) -> Value:
    scale, rest = _power(code, x)
    return code.fused(scale, rest, code.emit.fsub(scale, code.constant(1)))


def sigmoid(code: Code, x: Value) -> Value:
    emit, one = code.emit, code.constant(1)
    return emit.fdiv(one, emit.fadd(one, exp(code, emit.fneg(x))))


def tanh(code: Code, x: Value) -> Value:
    grown = _expm1(code, code.emit.fadd(x, x))
    return code.emit.fdiv(grown, code.emit.fadd(grown, code.constant(2)))


def sigmoid_slope(code: Code, y: Value) -> Value:
    return code.fused(code.emit.fneg(y), y, y)


def tanh_slope(code: Code, y: Value) -> Value:
    return code.fused(code.emit.fneg(y), y, code.constant(1))


def _value_and_slope(code: Code, kind: Activation, x: Value) -> tuple[Value, Value]:
    emit, constant = code.emit, code.constant
    one, factor, alive = constant(1), constant(kind.factor), code.alive(x)
    match kind.name:
        case "relu":
            return code.rectified(x), emit.select(alive, one, code.zero)
        case "leaky_relu":
            slope = emit.select(alive, one, factor)
            return emit.fmul(x, slope), slope
        case "elu":
            below = emit.fmul(_expm1(code, x), factor)
            return emit.select(alive, x, below), emit.select(alive, one, emit.fadd(below, factor))
        case "sigmoid":
            return (y := sigmoid(code, x)), sigmoid_slope(code, y)
        case "tanh":
            return (y := tanh(code, x)), tanh_slope(code, y)
        case "silu":
            density = sigmoid_slope(code, gate := sigmoid(code, x))
        case "tanh_gelu":
            square, a, b = emit.fmul(x, x), math.sqrt(8 / math.pi), 0.044715
            gate = sigmoid(code, emit.fmul(x, _polynomial(code, square, (a * b, a))))
            density = emit.fmul(
                sigmoid_slope(code, gate), _polynomial(code, square, (3 * a * b, a))
            )
        case _:
            size = code.intrinsic("fabs", x.type, [x])
            t = emit.fdiv(one, code.fused(size, constant(_ERFC[0] / math.sqrt(2)), one))
            bell = exp(code, emit.fmul(emit.fmul(x, x), constant(-0.5)))
            tail = emit.fmul(_polynomial(code, t, tuple(a / 2 for a in _ERFC[1])), bell)
            gate = emit.select(alive, emit.fsub(one, tail), tail)
            density = emit.fmul(bell, constant(1 / math.sqrt(2 * math.pi)))
    return emit.fmul(x, gate), code.fused(x, density, gate)


@cache
def activation_kernel(lanes: int, kind: Activation) -> Kernel:
    """It changes its first array in place."""
    code = Code(lanes, numbers=2, arrays=2)
    length, blocks = code.numbers
    values, slopes = code.samples(length, 1), code.samples(length, 1)
    with code.loop(blocks) as block:
        at = (0,), code.lanes_of(block, length)
        value, slope = _value_and_slope(code, kind, values.load(*at))
        values.store(*at, value)
        slopes.store(*at, slope)
    return code.compile()
