"""The compiled model's normalisations and activation functions."""

import math
from typing import Any

import torch
from torch import Tensor

from fedloom.training.compiled.layers import InLanes, Layer, Setting
from fedloom.training.kernels import elementwise, groups, rows
from fedloom.training.kernels.activations import Activation, activation_kernel
from fedloom.training.kernels.groups import Groups
from fedloom.training.kernels.operators import LANES
from fedloom.training.kernels.schedule import Call


class Activated(Layer):
    """It works in place, on the buffers of the layer before it."""

    def __init__(self, before: Layer | None, batch: int, kind: Activation, values: int) -> None:
        assert before is not None
        self.y, self.dy, self.samples_last = before.y, before.dy, before.samples_last
        self._kind, self._values, self._slopes = kind, values, torch.zeros(batch * values)

    def forward(self, on: Setting, x: Tensor) -> list[Call]:
        return [(activation_kernel(LANES, self._kind), *self._extent(on), self.y, self._slopes)]

    def backward(self, on: Setting, x: Tensor, to_input: bool) -> list[Call]:
        return [(elementwise.masking_kernel(LANES), *self._extent(on), self.dy, self._slopes)]

    def _extent(self, on: Setting) -> tuple[int, int]:
        return (length := on.samples * self._values), -(-length // LANES)


class _Normalised(Layer):
    def __init__(
        self, before: Layer | None, values: int, inputs: int, names: tuple[str, ...]
    ) -> None:
        super().__init__(before, values)
        self.weight, self.bias, *self._running = names
        self._dx = torch.zeros(inputs) if before is None else self._dx

    def _pair(self, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return tensors[self.weight or ""], tensors[self.bias or ""]


class RowNorm(_Normalised):
    """BatchNorm if it is given the names of running statistics, and otherwise LayerNorm."""

    def __init__(
        self,
        before: Layer | None,
        batch: int,
        names: tuple[str, ...],
        features: int,
        eps: float,
        momentum: float | None,
    ) -> None:
        super().__init__(before, batch * features, batch * features, names)
        self._features, self._eps, self._momentum = features, eps, momentum
        self._normal, self._precisions = torch.zeros(len(self.y)), torch.zeros(max(batch, features))

    def forward(self, on: Setting, x: Tensor) -> list[Call]:
        arrays = x, self.y, self._normal, *self._pair(on.weights)
        if not self._running:
            kernel = rows.layer_forward_kernel(LANES, self._features, self._eps)
            return [(kernel, 1, on.samples, *arrays, self._precisions)]
        momentum = self._momentum if on.samples > 1 else None
        kernel = rows.batch_forward_kernel(LANES, self._features, self._eps, momentum)
        running = (on.weights[name] for name in self._running)
        return [(kernel, on.samples, *arrays, *running, self._precisions)]

    def backward(self, on: Setting, x: Tensor, to_input: bool) -> list[Call]:
        arrays = self._normal, self.dy, self._dx, self._pair(on.weights)[0], self._precisions
        arrays_and_sums = *arrays, *self._pair(on.gradients)
        if not self._running:
            return [
                (rows.layer_backward_kernel(LANES, self._features), 1, on.samples, *arrays_and_sums)
            ]
        training = self._momentum is not None and on.samples > 1
        kernel = rows.batch_backward_kernel(LANES, self._features, training)
        return [(kernel, on.samples, *arrays_and_sums)]


class GroupNorm(_Normalised, InLanes):
    def __init__(self, before: Layer | None, batch: int, names: tuple[str, ...], s: Groups) -> None:
        outputs, inputs = (batch * s.channels * math.prod(size) for size in (s.result, s.size))
        super().__init__(before, outputs, inputs, names)
        moments, winners = s.kept(-(-batch // LANES))
        self._shape, self._kept = s, (torch.zeros(moments), torch.zeros(winners, dtype=torch.uint8))

    def forward(self, on: Setting, x: Tensor) -> list[Call]:
        arrays = x, *self._pair(on.weights), self.y, *self._kept
        return [(groups.forward_kernel(self._shape), 1, on.samples, on.blocks, *arrays)]

    def backward(self, on: Setting, x: Tensor, to_input: bool) -> list[Call]:
        weights = self._pair(on.weights)[0], *self._pair(on.gradients)
        arrays = x, self._dx, *weights, self.dy, *self._kept
        return [(groups.backward_kernel(self._shape), 1, on.samples, on.blocks, *arrays)]

    def backward_apart(self, on: Setting, x: Tensor, to_input: bool, own: Any) -> list[Call]:
        arrays = x, self._dx, self._pair(on.weights)[0], *own, self.dy, *self._kept
        return [(groups.backward_kernel(self._shape, True), 1, on.samples, on.blocks, *arrays)]
