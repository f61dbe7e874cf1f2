"""A step of SGD, Adam or AdamW in one pass over the weights."""

import math
from functools import cache
from typing import NamedTuple

from fedloom.training.kernels.compiler import Kernel
from fedloom.training.kernels.vectors import Code
from fedloom.training.requests import TrainSettings

BETAS, EPSILON = (0.9, 0.999), 1e-8


class Rule(NamedTuple):
    """What decides a kernel's code."""

    adam: bool
    momentum: bool
    decay: bool
    decoupled: bool
    anchor: bool
    offset: bool

    @classmethod
    def of(cls, train: TrainSettings, anchor: bool, offset: bool) -> "Rule":
        adam, decoupled = train.optimizer != "sgd", train.optimizer == "adamw"
        return cls(adam, bool(train.momentum), bool(train.weight_decay), decoupled, anchor, offset)


def factors(train: TrainSettings, pull: float, step: float, scale: float = 1) -> list[float]:
    """A client's numbers for a step, which counts from 1. ``scale`` multiplies the gradient."""
    rate, correction = -train.lr, 1.0
    if train.optimizer != "sgd":
        rate, correction = rate / (1 - BETAS[0] ** step), 1 / math.sqrt(1 - BETAS[1] ** step)
    decay = 1 - train.lr * train.weight_decay if train.optimizer == "adamw" else train.weight_decay
    return [rate, correction, scale, pull, decay, train.momentum]


@cache
def step_kernel(lanes: int, rule: Rule, clears: bool) -> Kernel:
    """For some clients' tensors of one length. With ``clears``, it leaves the gradient at zero."""
    code = Code(lanes, numbers=3, arrays=7)
    emit, (clients, length, blocks) = code.emit, code.numbers
    used = True, True, rule.adam or rule.momentum, rule.adam, rule.anchor, rule.offset
    weights, gradients, first, second, anchor, offset = (
        code.samples(length, clients if each else 0) for each in used
    )
    numbers, constant = code.floats(clients, 6), code.constant
    with code.loop(clients) as k:
        rate, correction, scale, pull, decay, momentum = (
            code.spread(numbers[k, n]) for n in range(6)
        )
        with code.loop(blocks) as block:
            at = (k,), code.lanes_of(block, length)
            weight, move = weights.load(*at), emit.fmul(gradients.load(*at), scale)
            if clears:
                gradients.store(*at, code.zero)
            if rule.anchor:
                move = code.fused(emit.fsub(weight, anchor.load(*at)), pull, move)
            if rule.offset:
                move = emit.fadd(move, offset.load(*at))
            if rule.decay and rule.decoupled:
                weight = emit.fmul(weight, decay)
            elif rule.decay:
                move = code.fused(weight, decay, move)
            if rule.adam:
                square = emit.fmul(emit.fmul(move, move), constant(1 - BETAS[1]))
                second.store(
                    *at, square := code.fused(second.load(*at), constant(BETAS[1]), square)
                )
                move = emit.fmul(move, constant(1 - BETAS[0]))
            if rule.adam or rule.momentum:
                move = code.fused(
                    first.load(*at), constant(BETAS[0]) if rule.adam else momentum, move
                )
                # A dead unit's moment decays for ever.
                first.store(*at, move := code.flushed(move))
            if rule.adam:
                root = code.intrinsic("sqrt", move.type, [square])
                move = emit.fdiv(move, code.fused(root, correction, constant(EPSILON)))
            weights.store(*at, code.fused(move, rate, weight))
    return code.compile()
