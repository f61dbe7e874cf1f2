"""DP-SGD's sum of clipped gradients, for a compiled model. It takes one backward pass."""

from functools import lru_cache
from typing import Any

import torch

from fedloom.data.samples import Samples
from fedloom.keys import Key
from fedloom.models.model import Model
from fedloom.tasks.task import Task
from fedloom.training.bound import Noise
from fedloom.training.compiled.layout import Layout
from fedloom.training.compiled.trainer import CompiledTrainer
from fedloom.training.kernels.schedule import Call, Schedule
from fedloom.training.order import Order, clip_factors, trainable_names
from fedloom.training.requests import Fit
from fedloom.weights import Weights

MOST_AT_ONCE = 64


class CompiledClipping(CompiledTrainer):
    def __init__(self, model: Model, task: Task, layout: Layout) -> None:
        super().__init__(model, task, layout, MOST_AT_ONCE)
        self._squares, self._shares = torch.zeros(2, MOST_AT_ONCE)
        self._factors[:, 6] = 1
        self._passes = lru_cache(maxsize=512)(self._two_passes)

    def clipped_sum(
        self, order: Order[Fit], weights: Weights, given: Any, batch: Samples, key: Key
    ) -> Weights:
        assert order.private is not None
        names, trees = trainable_names(order.request, self._model), self._trees
        with torch.no_grad():
            for name, tensor in (self._model.initial | weights).items():
                trees["weights"][name].copy_(tensor)
        for name in names:
            trees["gradients"][name].zero_()
        noise = Noise(key, torch.device("cpu"))
        scale = 1 / self._task.outputs if self._task.kernel == "sigmoid" else 1
        for piece in batch.batches(MOST_AT_ONCE):
            size = len(piece)
            measuring, adding = self._passes(size, names, self._feeder.load(piece, 1))
            self._squares.zero_()
            self._prepare(piece.y, 1, noise)
            measuring.run(1)
            self._shares.zero_()
            norms = self._squares[:size].sqrt() * scale
            self._shares[:size] = clip_factors(norms, order.private.clip) * scale
            adding.run(1)
        return trees["gradients"].only(names).map(torch.Tensor.double)

    def _two_passes(
        self, size: int, names: tuple[str, ...], of_bytes: bool
    ) -> tuple[Schedule, Schedule]:
        on = self._setting(size, ())._replace(moving=names, direct=False)
        layers, (calls, inputs) = self._layers, self._forward(on, of_bytes)
        first, adding = min(n for n, layer in enumerate(layers) if layer.trained(on)), list[Call]()
        for n in reversed(range(first, len(layers))):
            calls += layers[n].measure(on, inputs[n], n > first, self._squares)
            adding += layers[n].add_clipped(on, inputs[n], self._shares)
        return Schedule(calls), Schedule(adding)
