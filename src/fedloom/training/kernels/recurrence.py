"""One layer and direction of an LSTM or a GRU, over all time steps, with units in the lanes.

The inputs' share of the gates is one matrix product beforehand, and so are the weights' gradients
afterwards. Rows are (client, time, sample). States have one more time step, which is the first.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedloom.training.kernels.activations import sigmoid, sigmoid_slope, tanh, tanh_slope
from fedloom.training.kernels.compiler import Kernel
from fedloom.training.kernels.products import multiply
from fedloom.training.kernels.vectors import Code, Value

LSTM, GRU = 4, 3
"""Each by its number of gates."""
_KEPT = {LSTM: 5, GRU: 4}


def _cell(code: Code, given: list[Value], own: list[Value], before: Value) -> tuple[Any, ...]:
    """The output, the memory and the gradient's terms. ``own`` is the state's share of a gate."""
    emit = code.emit
    if len(given) == GRU:
        r, z = (sigmoid(code, emit.fadd(*pair)) for pair in zip(given[:2], own, strict=False))
        new = tanh(code, code.fused(r, own[2], given[2]))
        h = code.fused(z, emit.fsub(before, new), new)
        return h, h, [r, z, new, own[2]]
    functions = zip((sigmoid, sigmoid, tanh, sigmoid), given, own, strict=True)
    i, f, g, o = (function(code, emit.fadd(*pair)) for function, *pair in functions)
    squashed = tanh(code, memory := code.fused(f, before, emit.fmul(i, g)))
    return emit.fmul(o, squashed), memory, [i, f, g, o, squashed]


def _slopes(code: Code, kept: list[Value], before: Value, dh: Value, dm: Value) -> tuple[Any, ...]:
    """The gradients of ``given``, of ``own`` and of the memory before."""
    emit, times = code.emit, code.emit.fmul
    if len(kept) == _KEPT[GRU]:
        (r, z, new, own), dh = kept, emit.fadd(dh, dm)
        dn = times(emit.fsub(dh, times(dh, z)), tanh_slope(code, new))
        dr = times(times(dn, own), sigmoid_slope(code, r))
        dz = times(times(dh, emit.fsub(before, new)), sigmoid_slope(code, z))
        return [dr, dz, dn], [dr, dz, times(dn, r)], times(dh, z)
    i, f, g, o, squashed = kept
    dm = code.fused(times(dh, o), tanh_slope(code, squashed), dm)
    gates = [
        times(times(dm, g), sigmoid_slope(code, i)),
        times(times(dm, before), sigmoid_slope(code, f)),
        times(times(dm, i), tanh_slope(code, g)),
        times(times(dh, squashed), sigmoid_slope(code, o)),
    ]
    return gates, gates, times(dm, f)


def _first_row(code: Code, client: Value, steps: Value, time: Value) -> Value:
    return code.emit.mul(code.emit.add(code.emit.mul(client, steps), time), code.numbers[3])


@cache
def _forward_kernel(lanes: int, gates: int, hidden: int) -> Kernel:
    """The weights come as (block of units, input, gate), with the bias as one more input."""
    code, rows = Code(lanes, numbers=4, arrays=5), (3 if lanes == 8 else 4)
    emit, (clients, steps, states, samples) = code.emit, code.numbers
    given = code.samples(hidden, (clients, steps, samples), gates)
    weight = code.vectors(clients, -(-hidden // lanes), hidden + 1, gates)
    outputs, memories = (code.samples(hidden, (clients, states, samples)) for _ in range(2))
    kept = code.samples(hidden, (clients, steps, samples), _KEPT[gates])
    with code.loop(clients) as k, code.loop(steps) as t:
        now, earlier = _first_row(code, k, steps, t), _first_row(code, k, states, t)
        for start, size in code.pieces(hidden, lanes):
            at = code.part(start, 0, size)
            block = (
                start // lanes if isinstance(start, int) else emit.udiv(start, start.type(lanes))
            )
            with code.loop(samples, rows) as first:
                some = [code.below(code.plus(first, row), samples) for row in range(rows)]
                sums = [
                    [code.register(weight[k, block, hidden, g]) for g in range(gates)] for _ in some
                ]
                with code.loop(hidden) as j:
                    values = [code.spread(outputs.floats()[(earlier, n), j]) for n in some]
                    for g in range(gates):
                        factor = weight[k, block, j, g]
                        for own, value in zip(sums, values, strict=True):
                            code.add_product(own[g], factor, value)
                for n, own in zip(some, sums, strict=True):
                    terms = [given.load(((now, n), g), at) for g in range(gates)]
                    before = memories.load(((earlier, n),), at)
                    output, memory, keep = _cell(code, terms, list(map(emit.load, own)), before)
                    outputs.store(((earlier, samples, n),), at, output)
                    memories.store(((earlier, samples, n),), at, memory)
                    for place, value in enumerate(keep):
                        kept.store(((now, n), place), at, value)
    return code.compile()


@cache
def _backward_kernel(lanes: int, gates: int, hidden: int) -> Kernel:
    """``carried`` has the gradients of the output and of the memory that later steps hand back."""
    code, rows = Code(lanes, numbers=4, arrays=7), (6 if lanes == 8 else 4)
    emit, (clients, steps, states, samples) = code.emit, code.numbers
    every = clients, steps, samples
    weight, kept = (
        code.samples(hidden, clients, gates * hidden),
        code.samples(hidden, every, _KEPT[gates]),
    )
    memories, dy = code.samples(hidden, (clients, states, samples)), code.samples(hidden, every)
    carried = code.samples(hidden, (clients, samples), 2)
    down, dgiven = (
        code.samples(hidden, every, gates),
        code.samples(hidden, every if gates == GRU else 0, gates),
    )
    with code.loop(clients) as k, code.loop(steps) as back:
        t, ours = emit.sub(code.plus(steps, -1), back), emit.mul(k, samples)
        now, earlier = _first_row(code, k, steps, t), _first_row(code, k, states, t)
        with code.loop(samples) as n:
            for start, size in code.pieces(hidden, lanes):
                at = code.part(start, 0, size)
                dh, dm = (carried.load(((ours, n), place), at) for place in range(2))
                keep = [kept.load(((now, n), place), at) for place in range(_KEPT[gates])]
                dh = emit.fadd(dh, dy.load(((now, n),), at))
                to_given, to_own, dm = _slopes(
                    code, keep, memories.load(((earlier, n),), at), dh, dm
                )
                carried.store(((ours, n), 1), at, code.flushed(dm))
                for g in range(gates):
                    down.store(((now, n), g), at, code.flushed(to_own[g]))
                    if gates == GRU:
                        dgiven.store(((now, n), g), at, code.flushed(to_given[g]))
        for start, size in code.pieces(hidden, lanes * lanes // 4):
            columns = [code.part(start, shift, size - shift) for shift in range(0, size, lanes)]
            with code.loop(samples, rows) as first:
                some = [code.below(code.plus(first, row), samples) for row in range(rows)]
                sums = [[code.register(code.zero) for _ in columns] for _ in some]
                with code.loop(gates * hidden) as j:
                    factors = [weight.load((k, j), at) for at in columns]
                    for n, own in zip(some, sums, strict=True):
                        value = code.spread(down.floats()[(now, n), 0, j])
                        for register, factor in zip(own, factors, strict=True):
                            code.add_product(register, factor, value)
                for n, own in zip(some, sums, strict=True):
                    for register, at in zip(own, columns, strict=True):
                        carried.store(((ours, n), 0), at, emit.load(register))
    return code.compile()


class Recurrence(torch.autograd.Function):
    """From the inputs' share of the gates, (clients, time, samples, gates x units), to the outputs
    and the last memory. It starts from zeros.
    """

    @staticmethod
    def forward(ctx: Any, given: Tensor, weight: Tensor, bias: Tensor, lanes: int) -> Any:
        (clients, steps, samples, width), hidden = given.shape, weight.shape[2]
        gates = width // hidden
        packed = torch.cat([weight, bias[..., None]], 2).view(clients, gates, hidden, -1)
        packed = F.pad(packed, (0, 0, 0, -hidden % lanes)).unflatten(2, (-1, lanes))
        outputs, memories = given.new_empty(2, clients, steps + 1, samples, hidden)
        outputs[:, 0] = memories[:, 0] = 0
        kept = given.new_empty(clients, steps, samples, _KEPT[gates], hidden)
        ctx.counts, ctx.terms = (clients, steps, steps + 1, samples), (lanes, gates, hidden)
        arrays = given.contiguous(), packed.permute(0, 2, 4, 1, 3).contiguous(), outputs, memories
        _forward_kernel(*ctx.terms)(*ctx.counts, *arrays, kept)
        ctx.save_for_backward(weight, kept, memories, outputs)
        return outputs[:, 1:].detach(), memories[:, -1].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dmemory: Tensor) -> tuple[Tensor | None, ...]:
        (weight, kept, memories, outputs), (lanes, gates, hidden) = ctx.saved_tensors, ctx.terms
        carried = torch.stack([torch.zeros_like(dmemory), dmemory], 2)
        down = dy.new_empty(*dy.shape[:3], gates * hidden)
        dgiven = torch.empty_like(down) if gates == GRU else down
        arrays = weight.contiguous(), kept, memories, dy.contiguous(), carried, down
        _backward_kernel(*ctx.terms)(
            *ctx.counts, *arrays, dgiven if gates == GRU else dy.new_empty(0)
        )
        rows, before = down.flatten(1, 2), outputs[:, :-1].flatten(1, 2)
        dweight = multiply(lanes, rows.mT, before, weight.new_empty(weight.shape))
        return dgiven, dweight, rows.sum(1), None
