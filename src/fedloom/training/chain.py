"""The quickest trainer, for a network that is one chain of layers which all have kernels.

It takes one client at a time, whose weights then stay in the cache. There is no autograd, and
nothing is allocated in a step: each link calls its kernels on buffers that it keeps.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedloom.data.tasks import Task
from fedloom.models.model import Model
from fedloom.training.bound import Noise
from fedloom.training.kernels import optimisers
from fedloom.training.kernels.operators import LANES
from fedloom.training.links import Link, Place
from fedloom.training.order import Order, batch_plan, trainable_names
from fedloom.training.requests import Fit, Trained
from fedloom.training.stack import moments_of
from fedloom.weights import Weights

_READ_AHEAD = 1 << 16
"""Input values that are fetched at a time."""


class ChainTrainer:
    def __init__(self, model: Model, task: Task, links: list[Link], batch_size: int) -> None:
        self._model, self._task, self._batch_size = model, task, batch_size
        self._links = links
        self._gradients = model.initial.map(lambda tensor: torch.zeros_like(_laid_out(tensor)))
        self._factors = np.zeros(7, np.float32)
        """The optimiser's, and then what the gradients of dense layers are multiplied by."""
        self._last = self._links[-1].y.view(batch_size, -1), self._links[-1].dy.view(batch_size, -1)

    def serves(self, fit: Fit) -> bool:
        """The kernels trust their shapes and types."""
        initial, state = self._model.initial, fit.optimizer or {}
        trees = fit.weights, fit.anchor, fit.offset, state.get("first", {}), state.get("second", {})
        return fit.loss is None and all(
            name in initial and (t.shape, t.dtype) == (initial[name].shape, torch.float32)
            for tree in trees
            for name, t in tree.items()
        )

    def fit(self, order: Order[Fit]) -> Trained:
        fit, train, earlier = order.request, order.train, order.request.optimizer or {}
        names = trainable_names(fit, self._model)
        weights = (self._model.initial | fit.weights).map(_laid_out)
        moments = {
            moment: (
                weights.only(names).map(torch.zeros_like)
                | Weights(earlier.get(moment, {})).only(names).map(_laid_out)
            )
            for moment in moments_of(train)
        }
        anchor, offset = (
            Weights(each).only(names).map(_laid_out) for each in (fit.anchor, fit.offset)
        )
        trees = (
            weights,
            self._gradients,
            moments.get("first", {}),
            moments.get("second", {}),
            anchor,
            offset,
        )
        updates, direct = [], not (moments or anchor or offset or train.weight_decay)
        for link in self._links:
            for name in link.bind(weights, self._gradients, names, direct, self._factors[6:]):
                rule = optimisers.Rule.of(train, name in anchor, name in offset)
                length = self._gradients[name].zero_().numel()
                places = [tree[name].data_ptr() if name in tree else 0 for tree in trees]
                arguments = 1, length, -(-length // LANES), *places, self._factors.ctypes.data
                updates.append((optimisers.step_kernel(LANES, rule, True).raw, arguments))
        moving = [n for n, link in enumerate(self._links) if set(link.names) & set(names)]
        backward = self._links[min(moving, default=len(self._links)) :][::-1]
        noise, steps, loss = Noise(order.key, torch.device("cpu")), earlier.get("steps", 0), 0.0
        for epoch in range(train.epochs):
            samples = fit.data.shuffled(order.key("epoch", epoch))
            for start, size, count in self._blocks(len(samples)):
                block = samples[start : start + size * count]
                x, y = block.x, block.y
                logits, slope = (each[:size] for each in self._last)
                seen, place, stride = [], x.data_ptr(), x[:size].nbytes
                for target in self._task.targets(y).split(size):
                    steps += 1
                    scale = 1 / (size * self._task.terms)
                    own = optimisers.factors(train, fit.pull, steps, scale)
                    self._factors[:] = *own, own[0] * scale if direct else 1
                    self._forward(place, size, noise)
                    seen.append(logits.clone())
                    torch.sub(self._task.probabilities(logits), target, out=slope)
                    for link in backward:
                        link.backward(size, link is not backward[-1])
                    for kernel, arguments in updates:
                        kernel(*arguments)
                    place += stride
                loss += float(self._task.losses(torch.cat(seen), y).sum()) / size
        taken = steps - earlier.get("steps", 0)
        state = {"steps": steps} | {name: each.map(_usual) for name, each in moments.items()}
        trained = Weights({name: _usual(weights[name]) for name in fit.weights})
        return Trained(trained, state, taken, loss / max(1, taken))

    def _forward(self, x: Place, size: int, noise: Noise) -> None:
        for link in self._links:
            x = link.forward(x, size, noise)

    def _blocks(self, samples: int) -> Sequence[tuple[int, int, int]]:
        """An epoch as runs of steps: the first sample, the batch size and the step count."""
        size = self._batch_size
        full, last = batch_plan(samples, size, self._model)
        ahead = max(1, _READ_AHEAD // (size * math.prod(self._model.shape)))
        runs = [(step * size, size, min(ahead, full - step)) for step in range(0, full, ahead)]
        return runs + [(full * size, last, 1)] * bool(last)


def _laid_out(tensor: Tensor) -> Tensor:
    """A copy, with a convolution's input channels last."""
    ordered = tensor.detach().movedim(1, -1) if tensor.ndim == 4 else tensor.detach()
    return ordered.clone(memory_format=torch.contiguous_format)


def _usual(tensor: Tensor) -> Tensor:
    return tensor.movedim(-1, 1).contiguous() if tensor.ndim == 4 else tensor
