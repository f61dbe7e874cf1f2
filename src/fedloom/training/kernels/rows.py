"""BatchNorm and LayerNorm on (samples, features), with the features in the vector lanes.

Forward kernels keep the normalised values and each 1 / deviation. Backward ones add to the
gradients of the weight and the bias.
"""

from collections.abc import Callable, Iterator
from functools import cache

from fedloom.training.kernels.compiler import Kernel
from fedloom.training.kernels.vectors import Code, Lanes, Value


def _columns(code: Code, features: int) -> Iterator[Lanes]:
    return (code.part(start, 0, size) for start, size in code.pieces(features, code.lanes))


def _add(code: Code, register: Value, value: Value) -> None:
    code.emit.store(code.emit.fadd(code.emit.load(register), value), register)


@cache
def batch_forward_kernel(lanes: int, features: int, eps: float, momentum: float | None) -> Kernel:
    """With no ``momentum``, it uses the running statistics, and leaves them as they are."""
    code = Code(lanes, numbers=1, arrays=8)
    emit, [samples] = code.emit, code.numbers
    x, y, normal = (code.samples(features, samples) for _ in range(3))
    weight, bias, means, variances, precisions = (code.samples(features, 1) for _ in range(5))
    count = code.as_floats(samples)
    for at in _columns(code, features):
        mean, variance = running = means.load((0,), at), variances.load((0,), at)
        if momentum is not None:
            total, squares = code.register(code.zero), code.register(code.zero)
            with code.loop(samples) as n:
                _add(code, total, x.load((n,), at))
            mean = emit.fdiv(emit.load(total), count)
            with code.loop(samples) as n:
                code.add_product(squares, gap := emit.fsub(x.load((n,), at), mean), gap)
            variance = emit.fdiv(emit.load(squares), count)
            unbiased = emit.fdiv(emit.load(squares), emit.fsub(count, code.constant(1)))
            for kept, old, new in zip((means, variances), running, (mean, unbiased), strict=True):
                rest = emit.fmul(old, code.constant(1 - momentum))
                kept.store((0,), at, code.fused(new, code.constant(momentum), rest))
        precisions.store((0,), at, precision := code.inverse_deviation(variance, eps))
        scale, shift = weight.load((0,), at), bias.load((0,), at)
        with code.loop(samples) as n:
            normal.store((n,), at, value := emit.fmul(emit.fsub(x.load((n,), at), mean), precision))
            y.store((n,), at, code.fused(value, scale, shift))
    return code.compile()


@cache
def batch_backward_kernel(lanes: int, features: int, training: bool) -> Kernel:
    code = Code(lanes, numbers=1, arrays=7)
    emit, [samples] = code.emit, code.numbers
    normal, dy, dx = (code.samples(features, samples) for _ in range(3))
    weight, precisions, dweight, dbias = (code.samples(features, 1) for _ in range(4))
    for at in _columns(code, features):
        level, slope = code.register(code.zero), code.register(code.zero)
        with code.loop(samples) as n:
            _add(code, level, gradient := dy.load((n,), at))
            code.add_product(slope, gradient, normal.load((n,), at))
        for kept, own in (dbias, level), (dweight, slope):
            kept.store((0,), at, emit.fadd(kept.load((0,), at), emit.load(own)))
        level, slope = (emit.fdiv(emit.load(r), code.as_floats(samples)) for r in (level, slope))
        scale = emit.fmul(weight.load((0,), at), precisions.load((0,), at))
        with code.loop(samples) as n:
            gradient = dy.load((n,), at)
            if training:
                gradient = emit.fsub(gradient, code.fused(normal.load((n,), at), slope, level))
            dx.store((n,), at, emit.fmul(gradient, scale))
    return code.compile()


def _row_mean(code: Code, features: int, term: Callable[[Lanes], Value]) -> Value:
    """In every lane. ``term`` must be zero past the row's end."""
    total = code.register(code.zero)
    for at in _columns(code, features):
        _add(code, total, term(at))
    return code.emit.fdiv(
        code.spread(code.lane_sum(code.emit.load(total))), code.constant(features)
    )


@cache
def layer_forward_kernel(lanes: int, features: int, eps: float) -> Kernel:
    code = Code(lanes, numbers=2, arrays=6)
    emit, (clients, rows) = code.emit, code.numbers
    x, y, normal = (code.samples(features, (clients, rows)) for _ in range(3))
    weight, bias = (code.samples(features, clients) for _ in range(2))
    precisions = code.floats((clients, rows))
    with code.loop(clients) as k, code.loop(rows) as row:
        n = (emit.add(emit.mul(k, rows), row),)
        mean = _row_mean(code, features, lambda at: x.load(n, at))

        def square(at: Lanes) -> Value:
            gap = emit.fsub(x.load(n, at), mean)
            gap = gap if at.mask is None else emit.select(at.mask, gap, code.zero)
            return emit.fmul(gap, gap)

        precision = code.inverse_deviation(_row_mean(code, features, square), eps)
        precisions[n] = code.first_lane(precision)
        for at in _columns(code, features):
            normal.store(n, at, value := emit.fmul(emit.fsub(x.load(n, at), mean), precision))
            y.store(n, at, code.fused(value, weight.load((k,), at), bias.load((k,), at)))
    return code.compile()


@cache
def layer_backward_kernel(lanes: int, features: int) -> Kernel:
    code = Code(lanes, numbers=2, arrays=7)
    emit, (clients, rows) = code.emit, code.numbers
    normal, dy, dx = (code.samples(features, (clients, rows)) for _ in range(3))
    weight, precisions = code.samples(features, clients), code.floats((clients, rows))
    dweight, dbias = (code.samples(features, clients) for _ in range(2))
    with code.loop(clients) as k, code.loop(rows) as row:
        n = (emit.add(emit.mul(k, rows), row),)

        def scaled(at: Lanes) -> Value:
            return emit.fmul(dy.load(n, at), weight.load((k,), at))

        level = _row_mean(code, features, scaled)
        slope = _row_mean(code, features, lambda at: emit.fmul(scaled(at), normal.load(n, at)))
        for at in _columns(code, features):
            gradient, value = dy.load(n, at), normal.load(n, at)
            dweight.store((k,), at, code.fused(gradient, value, dweight.load((k,), at)))
            dbias.store((k,), at, emit.fadd(gradient, dbias.load((k,), at)))
            rest = emit.fsub(scaled(at), code.fused(value, slope, level))
            dx.store(n, at, emit.fmul(rest, code.spread(precisions[n])))
    return code.compile()
