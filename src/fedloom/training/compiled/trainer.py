"""The quickest trainer, for a network that is one sequence of layers which all have kernels.

It takes one client at a time, whose weights then stay in the cache. There is no autograd: a step
is a schedule of kernel calls, on buffers that every client uses in turn.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from fedloom.data.samples import Samples
from fedloom.models.model import Model
from fedloom.tasks.task import Task
from fedloom.training.bound import Noise
from fedloom.training.compiled.feeding import Feeder
from fedloom.training.compiled.layers import Dropout, Setting
from fedloom.training.compiled.layout import Layout
from fedloom.training.dropout import dropout_mask
from fedloom.training.kernels import elementwise, optimisers
from fedloom.training.kernels.operators import LANES
from fedloom.training.kernels.optimisers import Rule
from fedloom.training.kernels.schedule import Call, Moving, Schedule
from fedloom.training.order import Order, epochs_of, moments_of, tensors_of, trainable_names
from fedloom.training.requests import Fit, Trained
from fedloom.weights import Weights

_READ_AHEAD = 1 << 16
"""Values of the inputs, the targets or a dropout's masks that are prepared at a time."""
_TREES = "weights", "gradients", "first", "second", "anchor", "offset"
"""In the order that the optimiser's kernel takes them."""
Rules = tuple[tuple[str, Rule], ...]
"""The names that move, each with its rule."""


class CompiledTrainer:
    def __init__(self, model: Model, task: Task, layout: Layout, batch_size: int) -> None:
        self._model, self._task, self._batch_size = model, task, batch_size
        # With BatchNorm, a lone last sample joins the batch before it.
        room = batch_size + bool(model.batch_norms)
        self._layers = layers = layout.layers(room)
        self._dropouts = [layer for layer in layers if isinstance(layer, Dropout)]
        outputs = room * task.outputs
        widest = max([outputs, *(len(layer.y) for layer in self._dropouts)])
        self._ahead = steps = max(1, _READ_AHEAD // widest)
        # The memory of a tree that no request uses is never touched.
        self._stored = {
            tree: model.start.map(lambda t: torch.empty(_as_stored(t).shape)) for tree in _TREES
        }
        self._stored["weights"] |= model.frozen.map(lambda t: _as_stored(t).contiguous())
        self._trees = {tree: stored.map(_as_named) for tree, stored in self._stored.items()}
        self._feeder = Feeder(model.shape, room, steps)
        self._targets, self._logits = torch.zeros(2, steps, outputs)
        self._factors = torch.zeros(steps, 7)
        """The optimiser's, and then what the gradients of dense layers are multiplied by."""
        self._cleared: Rules | None = None
        self._schedule = lru_cache(maxsize=512)(self._scheduled)

    def fit(self, order: Order[Fit]) -> Trained:
        fit, train, trees = order.request, order.train, self._trees
        names, given = trainable_names(fit, self._model), tensors_of(fit)
        with torch.no_grad():
            for name, tensor in (self._model.initial | fit.weights).items():
                trees["weights"][name].copy_(tensor)
            for tree in (*moments_of(train), "anchor", "offset"):
                for name in names:
                    if name in given[tree]:
                        trees[tree][name].copy_(given[tree][name])
                    elif tree not in ("anchor", "offset"):
                        trees[tree][name].zero_()
        rules = tuple((n, Rule.of(train, n in fit.anchor, n in fit.offset)) for n in names)
        direct = _is_direct(rules)
        # A step clears the gradients that it uses. Other rules may have left some behind.
        if self._cleared != rules:
            on = self._setting(1, rules)
            for name in (name for layer in self._layers for name in layer.stepped(on)):
                trees["gradients"][name].zero_()
        self._cleared = None
        noise, loss = Noise(order.key, torch.device("cpu")), 0.0
        steps = earlier = (fit.optimizer or {}).get("steps", 0)
        for epoch, plan in enumerate(epochs_of(len(fit.data), train, self._model)):
            samples = fit.data.shuffled(order.key("epoch", epoch))
            for start, size, count in self._blocks(samples, *plan):
                scale = 1 / (size * (self._task.outputs if self._task.kernel == "sigmoid" else 1))
                own = [
                    optimisers.factors(train, fit.pull, steps + n + 1, scale) for n in range(count)
                ]
                self._factors.numpy()[:count] = [(*f, f[0] * scale if direct else 1) for f in own]
                block = samples[start : start + size * count]
                schedule = self._schedule(size, rules, self._feeder.load(block, count))
                loss += self._run(schedule, block.y, count, noise)
                steps += count
        self._cleared = rules
        state = {m: trees[m].only(names).map(_copy) for m in moments_of(train)}
        trained = Weights({name: _copy(trees["weights"][name]) for name in fit.weights})
        taken = steps - earlier
        return Trained(trained, {"steps": steps} | state, taken, loss / max(1, taken))

    def _run(self, schedule: Schedule, y: Tensor, steps: int, noise: Noise) -> float:
        """Take these steps, on equal batches. Returns the sum of their mean losses."""
        self._prepare(y, steps, noise)
        schedule.run(steps)
        size, outputs = len(y) // steps, self._task.outputs
        logits = self._logits[:steps, : size * outputs].reshape(-1, outputs)
        return float(self._task.losses(logits, y).sum()) / size

    def _prepare(self, y: Tensor, steps: int, noise: Noise) -> None:
        """The targets and the dropout masks of these steps."""
        size, outputs = len(y) // steps, self._task.outputs
        indicators = F.one_hot(y, outputs) if self._task.kernel == "softmax" else y
        self._targets[:steps, : size * outputs] = indicators.reshape(steps, -1)
        masks = [(layer, layer.masks(size, steps)) for layer in self._dropouts]
        for step in range(steps):
            for layer, room in masks:
                room[step] = dropout_mask(noise, layer.axes, (size, *layer.shape), layer.p)

    def _setting(self, size: int, rules: Rules) -> Setting:
        trees = self._stored["weights"], self._stored["gradients"]
        factor = Moving(self._factors[:, 6:])
        return Setting(size, self._ahead, *trees, dict(rules), _is_direct(rules), factor)

    def _forward(self, on: Setting, of_bytes: bool) -> tuple[list[Call], list[Tensor]]:
        """The calls up to the loss's gradient, and each layer's input."""
        size, layers = on.samples, self._layers
        inputs = [self._feeder.x, *(layer.y for layer in layers)]
        calls: list[Call] = [self._feeder.call(size, of_bytes)]
        for layer, x in zip(layers, inputs, strict=False):
            calls += layer.forward(on, x)
        exclusive = self._task.kernel == "softmax"
        arrays = inputs[-1], Moving(self._targets), Moving(self._logits), layers[-1].dy
        calls.append(
            (elementwise.slope_kernel(LANES, self._task.outputs, exclusive), size, *arrays)
        )
        return calls, inputs

    def _scheduled(self, size: int, rules: Rules, of_bytes: bool) -> Schedule:
        on, layers, by_name = self._setting(size, rules), self._layers, dict(rules)
        calls, inputs = self._forward(on, of_bytes)
        moving = [n for n, layer in enumerate(layers) if layer.trained(on)]
        for n in reversed(range(min(moving, default=len(layers)), len(layers))):
            calls += layers[n].backward(on, inputs[n], to_input=n > moving[0])
            for name in layers[n].stepped(on):
                kernel = optimisers.step_kernel(LANES, by_name[name], True)
                length = self._model.initial[name].numel()
                own = [tree[name] for tree in self._stored.values()]
                calls.append((kernel, 1, length, -(-length // LANES), *own, Moving(self._factors)))
        return Schedule(calls)

    def _blocks(self, samples: Samples, full: int, last: int) -> Sequence[tuple[int, int, int]]:
        """An epoch as runs of steps: the first sample, the batch size and the step count."""
        size, ahead = self._batch_size, self._ahead
        if not self._feeder.in_place(samples):
            ahead = min(ahead, max(1, _READ_AHEAD // len(self._feeder.x)))
        runs = [(step * size, size, min(ahead, full - step)) for step in range(0, full, ahead)]
        return runs + [(full * size, last, 1)] * bool(last)


def _is_direct(rules: Rules) -> bool:
    """Plain SGD, with nothing added to the gradients."""
    return not any(any(rule) for _, rule in rules)


def _as_stored(tensor: Tensor) -> Tensor:
    """The kernels have a convolution's input channels last."""
    return tensor.movedim(1, -1) if tensor.ndim == 4 else tensor


def _as_named(tensor: Tensor) -> Tensor:
    return tensor.movedim(-1, 1) if tensor.ndim == 4 else tensor


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
