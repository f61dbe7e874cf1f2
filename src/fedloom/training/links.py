"""The layers of a chain. Each keeps its output ``y`` and its gradient ``dy``, for one batch.

Buffers are flat, and a smaller batch uses their start. Among convolutions the samples are last in
memory, and among dense layers they are first. Kernels are given addresses, which are checked once.
"""

import math
from collections.abc import Container

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedloom.training.bound import Noise
from fedloom.training.dropout import dropout_mask
from fedloom.training.kernels import convolution, dense
from fedloom.training.kernels.convolution import Shape
from fedloom.training.kernels.operators import LANES
from fedloom.weights import Weights

Place = int
"""An address in memory."""


class Link:
    names: tuple[str, ...] = ()
    """Of its weight, and of its bias if it has one."""
    rectified = False
    """Whether ``dy`` must be the gradient before a ReLU, which the next link then undoes."""

    def __init__(self, before: "Link | None", values: int) -> None:
        self.y, self.dy = torch.zeros(values), torch.zeros(values)
        self._y, self._dy = self.y.data_ptr(), self.dy.data_ptr()
        self._dx = 0 if before is None else before.dy.data_ptr()

    def bind(
        self,
        weights: Weights,
        gradients: Weights,
        moving: Container[str],
        direct: bool,
        factor: NDArray[np.float32],
    ) -> list[str]:
        """Take a client's tensors. Returns the names that the optimiser must step.

        With ``direct``, a link may add ``factor`` times a gradient straight into the weights.
        """
        if self.names:
            self._own = [weights[name].data_ptr() for name in self.names]
            self._sums = [gradients[name].data_ptr() for name in self.names]
            for places, spare in zip((self._own, self._sums), self._spare, strict=True):
                places += [spare.data_ptr()] * (len(places) == 1)
        return [name for name in self.names if name in moving]

    def _named(self, names: tuple[str, ...], outputs: int) -> None:
        """A layer with no bias gets one of zeros, and somewhere to put its gradient."""
        self.names, self._spare = names, torch.zeros(2, outputs)

    def forward(self, x: Place, samples: int, noise: Noise) -> Place:
        raise NotImplementedError

    def backward(self, samples: int, to_input: bool) -> None:
        raise NotImplementedError


class Dense(Link):
    def __init__(
        self,
        before: Link | None,
        batch: int,
        names: tuple[str, ...],
        sizes: tuple[int, int],
        relu: bool,
    ) -> None:
        super().__init__(before, batch * sizes[1])
        self._named(names, sizes[1])
        self.rectified, rows = (
            relu,
            min((5, 6, 4), key=lambda rows: -batch % rows / batch - rows / 100),
        )
        self._forward = dense.forward_kernel(LANES, *sizes, relu, rows).raw
        self._to_weights = dense.weight_kernel(LANES, *sizes).raw
        if before is not None:
            self._to_input = dense.input_kernel(LANES, *sizes, before.rectified, rows).raw

    def bind(
        self,
        weights: Weights,
        gradients: Weights,
        moving: Container[str],
        direct: bool,
        factor: NDArray[np.float32],
    ) -> list[str]:
        stepped, self._factor = (
            super().bind(weights, gradients, moving, direct, factor),
            factor.ctypes.data,
        )
        self._moves = bool(stepped)
        for place, name in enumerate(self.names):
            if direct and name in moving:
                self._sums[place] = self._own[place]
        return [] if direct else stepped

    def forward(self, x: Place, samples: int, noise: Noise) -> Place:
        self._x = x
        self._forward(samples, x, *self._own, self._y)
        return self._y

    def backward(self, samples: int, to_input: bool) -> None:
        if to_input:
            self._to_input(samples, self._dy, self._own[0], self._x, self._dx)
        if self._moves:
            self._to_weights(samples, self._x, self._dy, *self._sums, self._factor)


class Convolution(Link):
    def __init__(self, before: Link | None, batch: int, names: tuple[str, ...], s: Shape) -> None:
        super().__init__(before, batch * s.outputs * math.prod(s.result))
        self._named(names, s.outputs)
        blocks, self._shape = -(-batch // LANES), s
        self._room = (
            torch.zeros(blocks, *s.input_planes, LANES),
            torch.zeros(blocks, s.outputs, *s.result, LANES, dtype=torch.uint8),
            torch.zeros(blocks if s.is_small else 1, *s.output_planes, LANES),
            torch.zeros(s.inputs, s.padded[1] | 1, LANES),
        )
        places = [tensor.data_ptr() for tensor in self._room]
        self._kept, self._scratch = places[:2], places[2:]
        self._forward = convolution.forward_kernel(s).raw

    def forward(self, x: Place, samples: int, noise: Noise) -> Place:
        self._forward(1, samples, -(-samples // LANES), 1, x, *self._own, self._y, *self._kept)
        return self._y

    def backward(self, samples: int, to_input: bool) -> None:
        arrays = *self._kept, self._own[0], self._dy, *self._scratch, self._dx, *self._sums
        kernel = convolution.backward_kernel(self._shape, to_input).raw
        kernel(1, samples, -(-samples // LANES), *arrays)


class Transposition(Link):
    def __init__(self, before: Link | None, batch: int, features: int, to_last: bool) -> None:
        super().__init__(before, batch * features)
        self._features, self._order = features, 1 if to_last else -1
        self._kernel = dense.transposing_kernel(LANES).raw

    def forward(self, x: Place, samples: int, noise: Noise) -> Place:
        self._kernel(*(samples, self._features)[:: self._order], x, self._y)
        return self._y

    def backward(self, samples: int, to_input: bool) -> None:
        self._kernel(*(self._features, samples)[:: self._order], self._dy, self._dx)


class Dropout(Link):
    """It works in place, on the buffers of the link before it."""

    def __init__(self, before: Link, shape: tuple[int, ...], shared: int, p: float) -> None:
        self.y, self.dy, self.rectified = before.y, before.dy, before.rectified
        self._shape, self._shared, self._p = shape, shared, p
        self._last = isinstance(before, Convolution) or getattr(before, "_last", False)

    def forward(self, x: Place, samples: int, noise: Noise) -> Place:
        self._mask = dropout_mask(noise, self._shared, (samples, *self._shape), self._p)
        self._masked(self.y, samples)
        return x

    def backward(self, samples: int, to_input: bool) -> None:
        self._masked(self.dy, samples)

    def _masked(self, buffer: Tensor, samples: int) -> None:
        values = buffer[: samples * math.prod(self._shape)]
        if self._last:
            values.view(*self._shape, samples).movedim(-1, 0).mul_(self._mask)
        else:
            values.view(samples, *self._shape).mul_(self._mask)
