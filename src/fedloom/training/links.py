"""The layers of a chain. Each keeps its output ``y`` and its gradient ``dy``, for one batch.

Buffers are flat, and a smaller batch uses their start. Among convolutions the samples are last in
memory, and among dense layers they are first. A link runs nothing: it lists its kernels' calls.
"""

import math
from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from fedloom.training.kernels import dense, elementwise
from fedloom.training.kernels.convolution import Shape
from fedloom.training.kernels.operators import LANES, kernels_for
from fedloom.training.kernels.schedule import Argument, Call, Moving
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


class Link:
    names: tuple[str, ...] = ()
    """Of its weight, and of its bias if it has one."""
    rectified = False
    """Whether ``dy`` must be the gradient before a ReLU, which the next link then undoes."""
    samples_last = False

    def __init__(self, before: "Link | None", values: int) -> None:
        self.y, self.dy = torch.zeros(values), torch.zeros(values)
        self._y, self._dy = self.y.data_ptr(), self.dy.data_ptr()
        self._dx = 0 if before is None else before.dy.data_ptr()

    def forward(self, on: Setting, x: Argument) -> list[Call]:
        raise NotImplementedError

    def backward(self, on: Setting, x: Argument, to_input: bool) -> list[Call]:
        raise NotImplementedError

    def stepped(self, on: Setting) -> list[str]:
        """The names that it leaves for the optimiser to move."""
        return [name for name in self.names if name in on.moving]

    def _named(self, names: tuple[str, ...], outputs: int) -> None:
        """A layer with no bias gets one of zeros, and somewhere to put its gradient."""
        self.names, (self._no_bias, self._waste) = names, torch.zeros(2, outputs)

    def _places(self, tensors: Weights, spare: Tensor) -> list[int]:
        return [t.data_ptr() for t in (*(tensors[name] for name in self.names), spare)][:2]


class Dense(Link):
    def __init__(
        self,
        before: Link | None,
        batch: int,
        names: tuple[str, ...],
        sizes: tuple[int, ...],
        relu: bool,
    ) -> None:
        super().__init__(before, batch * sizes[1])
        self._named(names, sizes[1])
        self.rectified, self._after_relu = relu, before is not None and before.rectified
        self._sizes = sizes
        self._rows = min((5, 6, 4), key=lambda rows: -batch % rows / batch - rows / 100)

    def forward(self, on: Setting, x: Argument) -> list[Call]:
        kernel = dense.forward_kernel(LANES, *self._sizes, self.rectified, self._rows)
        return [(kernel, on.samples, x, *self._places(on.weights, self._no_bias), self._y)]

    def backward(self, on: Setting, x: Argument, to_input: bool) -> list[Call]:
        calls: list[Call] = []
        if to_input:
            kernel = dense.input_kernel(LANES, *self._sizes, self._after_relu, self._rows)
            weight = on.weights[self.names[0]].data_ptr()
            calls.append((kernel, on.samples, self._dy, weight, x, self._dx))
        if moving := super().stepped(on):
            sums = on.gradients | on.weights.only(moving if on.direct else ())
            places, kernel = (
                self._places(sums, self._waste),
                dense.weight_kernel(LANES, *self._sizes),
            )
            calls.append((kernel, on.samples, x, self._dy, *places, on.factor))
        return calls

    def stepped(self, on: Setting) -> list[str]:
        return [] if on.direct else super().stepped(on)


class Convolution(Link):
    samples_last = True

    def __init__(self, before: Link | None, batch: int, names: tuple[str, ...], s: Shape) -> None:
        super().__init__(before, batch * s.outputs * math.prod(s.result))
        self._named(names, s.outputs)
        blocks, self._shape = -(-batch // LANES), s
        self._kernels = kernels_for(s)
        self._room = (
            torch.zeros(blocks, *s.input_planes, LANES),
            torch.zeros(blocks, s.outputs, *s.result, LANES, dtype=torch.uint8),
            *map(torch.zeros, self._kernels.scratch(s, blocks, True)),
        )
        places = [tensor.data_ptr() for tensor in self._room]
        self._kept, self._scratch = places[:2], places[2:]

    def forward(self, on: Setting, x: Argument) -> list[Call]:
        arrays = x, *self._places(on.weights, self._no_bias), self._y, *self._kept, *self._scratch
        return [(self._kernels.forward_kernel(self._shape), 1, on.samples, on.blocks, 1, *arrays)]

    def backward(self, on: Setting, x: Argument, to_input: bool) -> list[Call]:
        weight, sums = on.weights[self.names[0]], self._places(on.gradients, self._waste)
        arrays = *self._kept, weight.data_ptr(), self._dy, self._dx, *sums, *self._scratch
        kernel = self._kernels.backward_kernel(self._shape, to_input)
        return [(kernel, 1, on.samples, on.blocks, *arrays)]


class Transposition(Link):
    def __init__(self, before: Link | None, batch: int, features: int, to_last: bool) -> None:
        super().__init__(before, batch * features)
        self._features, self.samples_last = features, to_last

    def forward(self, on: Setting, x: Argument) -> list[Call]:
        kernel = elementwise.transposing_kernel(LANES, self._features, self.samples_last)
        return [(kernel, on.samples, on.blocks, x, self._y)]

    def backward(self, on: Setting, x: Argument, to_input: bool) -> list[Call]:
        kernel = elementwise.transposing_kernel(LANES, self._features, not self.samples_last)
        return [(kernel, on.samples, on.blocks, self._dy, self._dx)]


class Dropout(Link):
    """It works in place, on the buffers of the link before it."""

    def __init__(self, before: Link, shape: tuple[int, ...], shared: int, p: float) -> None:
        self.y, self.dy = before.y, before.dy
        self.rectified, self.samples_last = before.rectified, before.samples_last
        self.shape, self.shared, self.p = shape, shared, p
        self._masks: Tensor | None = None

    def masks(self, samples: int, steps: int) -> Tensor:
        """To be filled before the steps run. Its axes are the step and the usual ones."""
        assert self._masks is not None
        room = self._masks[:steps, : samples * math.prod(self.shape)]
        if self.samples_last:
            return room.view(steps, *self.shape, samples).movedim(-1, 1)
        return room.view(steps, samples, *self.shape)

    def forward(self, on: Setting, x: Argument) -> list[Call]:
        return self._masking(on, self.y)

    def backward(self, on: Setting, x: Argument, to_input: bool) -> list[Call]:
        return self._masking(on, self.dy)

    def _masking(self, on: Setting, buffer: Tensor) -> list[Call]:
        if self._masks is None:
            self._masks = torch.zeros(on.steps, len(self.y))
        length, masks = on.samples * math.prod(self.shape), by_step(self._masks)
        kernel = elementwise.masking_kernel(LANES)
        return [(kernel, length, -(-length // LANES), buffer.data_ptr(), masks)]


def by_step(rows: Tensor) -> Moving:
    return Moving(rows.data_ptr(), rows.stride(0) * rows.element_size())
