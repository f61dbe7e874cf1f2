"""The layers of a compiled model. Each keeps its output ``y`` and gradient ``dy``, for one batch.

Buffers are flat, and a smaller batch uses their start. Among convolutions the samples are last in
memory, and among dense layers they are first. A layer runs nothing: it lists its kernels' calls.
"""

import math
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedloom.training.kernels import clipping, convolution, dense, elementwise
from fedloom.training.kernels.convolution import Shape
from fedloom.training.kernels.operators import LANES, kernels_for
from fedloom.training.kernels.schedule import Call, Moving
from fedloom.weights import Weights


class Setting(NamedTuple):
    """What a step works on."""

    samples: int
    steps: int
    """The most that run at a time."""
    weights: Weights
    gradients: Weights
    moving: Container[str]
    direct: bool
    """Whether a dense layer adds ``factor`` times its gradients straight into its weights."""
    factor: Moving

    @property
    def blocks(self) -> int:
        return -(-self.samples // LANES)


class Layer:
    weight: str | None = None
    bias: str | None = None
    """The names of its parameters."""
    rectified = False
    """Whether ``dy`` must be the gradient before a ReLU, which the next layer then undoes."""
    samples_last = False

    def __init__(self, before: "Layer | None", values: int) -> None:
        self.y, self.dy = torch.zeros(values), torch.zeros(values)
        self._dx = torch.empty(0) if before is None else before.dy

    def forward(self, on: Setting, x: Tensor) -> list[Call]:
        raise NotImplementedError

    def backward(self, on: Setting, x: Tensor, to_input: bool) -> list[Call]:
        raise NotImplementedError

    def measure(self, on: Setting, x: Tensor, to_input: bool, squares: Tensor) -> list[Call]:
        """For DP-SGD, in the place of `backward`: add to each sample's squared gradient norm."""
        assert not self.weight
        return self.backward(on, x, to_input)

    def add_clipped(self, on: Setting, x: Tensor, shares: Tensor) -> list[Call]:
        """Afterwards, add each sample's gradient times its share."""
        return []

    def trained(self, on: Setting) -> list[str]:
        return [name for name in (self.weight, self.bias) if name and name in on.moving]

    def stepped(self, on: Setting) -> list[str]:
        """The names that it leaves for the optimiser to update."""
        return self.trained(on)

    def _named(self, names: tuple[str, str | None], outputs: int) -> None:
        """A layer with no bias gets one of zeros, and somewhere to put its gradient."""
        (self.weight, self.bias), (self._no_bias, self._waste) = names, torch.zeros(2, outputs)

    def _own(self, tensors: Weights, spare: Tensor) -> tuple[Tensor, Tensor]:
        return tensors[self.weight or ""], tensors[self.bias] if self.bias else spare


class InLanes(Layer):
    """A layer that has the samples in the lanes, and so can keep each one's gradient."""

    samples_last = True
    _apart: tuple[Tensor, ...] = ()

    def backward_apart(self, on: Setting, x: Tensor, to_input: bool, own: Any) -> list[Call]:
        raise NotImplementedError

    def measure(self, on: Setting, x: Tensor, to_input: bool, squares: Tensor) -> list[Call]:
        if not self._apart:
            weight = on.weights[self.weight or ""]
            self._apart = tuple(torch.zeros(len(squares), n) for n in (weight.numel(), len(weight)))
        calls = self.backward_apart(on, x, to_input, self._apart)
        for _, own in self._moving(on):
            calls.append((clipping.squares_kernel(LANES, own.shape[1]), on.blocks, own, squares))
        return calls

    def add_clipped(self, on: Setting, x: Tensor, shares: Tensor) -> list[Call]:
        return [
            (
                clipping.weighted_kernel(LANES, own.shape[1]),
                on.blocks,
                own,
                shares,
                on.gradients[name],
            )
            for name, own in self._moving(on)
        ]

    def _moving(self, on: Setting) -> list[tuple[str, Tensor]]:
        pairs = zip((self.weight, self.bias), self._apart, strict=True)
        return [(name, own) for name, own in pairs if name and name in on.moving]


class Dense(Layer):
    def __init__(
        self,
        before: Layer | None,
        batch: int,
        names: tuple[str, str | None],
        sizes: tuple[int, ...],
        relu: bool,
    ) -> None:
        super().__init__(before, batch * sizes[1])
        self._named(names, sizes[1])
        self.rectified, self._after_relu = relu, before is not None and before.rectified
        self._sizes = sizes
        self._rows = min((5, 6, 4), key=lambda rows: -batch % rows / batch - rows / 100)

    def forward(self, on: Setting, x: Tensor) -> list[Call]:
        kernel = dense.forward_kernel(LANES, *self._sizes, self.rectified, self._rows)
        return [(kernel, on.samples, x, *self._own(on.weights, self._no_bias), self.y)]

    def backward(self, on: Setting, x: Tensor, to_input: bool) -> list[Call]:
        calls: list[Call] = []
        if to_input:
            kernel = dense.input_kernel(LANES, *self._sizes, self._after_relu, self._rows)
            weight, _ = self._own(on.weights, self._no_bias)
            calls.append((kernel, on.samples, self.dy, weight, x, self._dx))
        if moving := self.trained(on):
            sums = on.gradients | on.weights.only(moving if on.direct else ())
            kernel = dense.weight_kernel(LANES, *self._sizes)
            calls.append((kernel, on.samples, x, self.dy, *self._own(sums, self._waste), on.factor))
        return calls

    def measure(self, on: Setting, x: Tensor, to_input: bool, squares: Tensor) -> list[Call]:
        moves = (name in self.trained(on) for name in (self.weight, self.bias))
        kernel = clipping.dense_squares_kernel(LANES, *self._sizes, *moves)
        own = [(kernel, on.samples, x, self.dy, squares)] if self.trained(on) else []
        return [*self.backward(on._replace(moving=()), x, to_input), *own]

    def add_clipped(self, on: Setting, x: Tensor, shares: Tensor) -> list[Call]:
        scaling = clipping.dense_scaling_kernel(LANES, *self._sizes), on.samples, x, self.dy, shares
        return [scaling, *self.backward(on, x, False)] if self.trained(on) else []

    def stepped(self, on: Setting) -> list[str]:
        return [] if on.direct else self.trained(on)


class Convolution(InLanes):
    def __init__(
        self, before: Layer | None, batch: int, names: tuple[str, str | None], s: Shape
    ) -> None:
        super().__init__(before, batch * s.outputs * math.prod(s.result))
        self._named(names, s.outputs)
        blocks, self._shape = -(-batch // LANES), s
        self._kernels = kernels_for(s)
        self._kept = (
            torch.zeros(blocks, *s.input_planes, LANES),
            torch.zeros(blocks, s.outputs, *s.result, LANES, dtype=torch.uint8),
        )
        self._scratch = [torch.zeros(shape) for shape in self._kernels.scratch(s, blocks, True)]

    def forward(self, on: Setting, x: Tensor) -> list[Call]:
        kernel = self._kernels.forward_kernel(self._shape)
        arrays = x, *self._own(on.weights, self._no_bias), self.y, *self._kept, *self._scratch
        return [(kernel, 1, on.samples, on.blocks, on.blocks, *arrays[: len(kernel.extents)])]

    def backward(self, on: Setting, x: Tensor, to_input: bool) -> list[Call]:
        weight, _ = self._own(on.weights, self._no_bias)
        sums = self._own(on.gradients, self._waste)
        arrays = *self._kept, weight, self.dy, self._dx, *sums, *self._scratch
        kernel = self._kernels.backward_kernel(self._shape, to_input)
        return [(kernel, 1, on.samples, on.blocks, *arrays)]

    def backward_apart(self, on: Setting, x: Tensor, to_input: bool, own: Any) -> list[Call]:
        weight, _ = self._own(on.weights, self._no_bias)
        arrays = *self._kept, weight, self.dy, self._dx, *own, *self._scratch
        return [
            (
                convolution.backward_kernel(self._shape, to_input, True),
                1,
                on.samples,
                on.blocks,
                *arrays,
            )
        ]


class Transposition(Layer):
    def __init__(self, before: Layer | None, batch: int, features: int, to_last: bool) -> None:
        super().__init__(before, batch * features)
        self._features, self.samples_last = features, to_last

    def forward(self, on: Setting, x: Tensor) -> list[Call]:
        kernel = elementwise.transposing_kernel(LANES, self._features, self.samples_last)
        return [(kernel, on.samples, on.blocks, x, self.y)]

    def backward(self, on: Setting, x: Tensor, to_input: bool) -> list[Call]:
        kernel = elementwise.transposing_kernel(LANES, self._features, not self.samples_last)
        return [(kernel, on.samples, on.blocks, self.dy, self._dx)]


class Dropout(Layer):
    """It works in place, on the buffers of the layer before it."""

    def __init__(self, before: Layer, shape: tuple[int, ...], axes: int, p: float) -> None:
        self.y, self.dy = before.y, before.dy
        self.rectified, self.samples_last = before.rectified, before.samples_last
        self.shape, self.axes, self.p = shape, axes, p
        self._masks: Tensor | None = None

    def masks(self, samples: int, steps: int) -> Tensor:
        """To be filled before the steps run. Its axes are the step and the usual ones."""
        assert self._masks is not None
        room = self._masks[:steps, : samples * math.prod(self.shape)]
        if self.samples_last:
            return room.view(steps, *self.shape, samples).movedim(-1, 1)
        return room.view(steps, samples, *self.shape)

    def forward(self, on: Setting, x: Tensor) -> list[Call]:
        return self._masking(on, self.y)

    def backward(self, on: Setting, x: Tensor, to_input: bool) -> list[Call]:
        return self._masking(on, self.dy)

    def _masking(self, on: Setting, buffer: Tensor) -> list[Call]:
        if self._masks is None:
            self._masks = torch.zeros(on.steps, len(self.y))
        length, kernel = on.samples * math.prod(self.shape), elementwise.masking_kernel(LANES)
        return [(kernel, length, -(-length // LANES), buffer, Moving(self._masks))]
