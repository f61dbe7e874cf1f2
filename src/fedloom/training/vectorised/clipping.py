"""The sum of a batch's clipped gradients, from a stack in which every sample is a client."""

from collections import defaultdict

import torch
from torch import Tensor

from fedloom.training.order import clip_factors
from fedloom.training.vectorised.layers import Pass
from fedloom.weights import Weights


def clipped_sum(losses: Tensor, moving: Weights, forward: Pass, clip: float) -> Weights:
    """A dense layer's gradient for one sample is the outer product of its output's gradient and its
    input. Its norm is the product of theirs, so it is never formed.
    """
    wanted = [*moving.values(), *(output for _, _, output in forward.tape)]
    found = torch.autograd.grad(losses.sum(), wanted, allow_unused=True)
    whole = {name: own for name, own in zip(moving, found, strict=False) if own is not None}
    uses, outer = defaultdict(list), {}
    for (name, x, _), gradient in zip(forward.tape, found[len(moving) :], strict=True):
        if gradient is not None:
            uses[name].append((x, gradient))
    for name, pairs in uses.items():
        for x, gradient in pairs:
            if len(pairs) == x.shape[1] == 1 and name not in whole:
                outer[name] = gradient[:, 0], x[:, 0]
            else:
                product = (gradient.mT @ x).view(moving[name].shape)
                whole[name] = whole[name] + product if name in whole else product
    norms = [own.reshape(len(losses), -1).norm(dim=1) for own in whole.values()]
    norms += [gradient.norm(dim=1) * x.norm(dim=1) for gradient, x in outer.values()]
    factors = clip_factors(torch.stack([torch.zeros_like(losses), *norms]).norm(dim=0), clip)
    kept = slice(None) if factors.all() else factors > 0
    total = {name: torch.tensordot(factors[kept], own[kept], 1) for name, own in whole.items()}
    for name, (gradient, x) in outer.items():
        total[name] = ((gradient * factors[:, None])[kept].T @ x[kept]).view(moving[name].shape[1:])
    return Weights(total)
