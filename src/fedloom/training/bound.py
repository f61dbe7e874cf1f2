"""What a loss sees: the model bound to one client's weights, and one batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedloom.keys import Key
from fedloom.weights import Weights

Distribution = Literal["uniform", "normal", "bits"]
"""Bits are 16 for each value, in an int16. They are ten times as quick to draw."""


@dataclass(frozen=True)
class Call:
    """One use of the model in a loss."""

    part: str = ""
    training: bool = True
    features: bool = False
    replaced: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class BoundModel:
    """Call it on inputs to get logits. Its methods return variants of it."""

    weights: Weights
    """The tensors that are being trained, for a loss that reads them."""
    _run: Callable[[Call, tuple[Tensor, ...]], Any]
    _call: Call = field(default_factory=Call)

    def __call__(self, *inputs: Any) -> Any:
        return self._run(self._call, inputs)

    def with_features(self, x: Any) -> tuple[Tensor, Tensor]:
        """The logits, and the input of the head."""
        logits, features = self._run(replace(self._call, features=True), (x,))
        return logits, features

    def part(self, path: str) -> "BoundModel":
        """One submodule, such as ``"encoder"``."""
        path = f"{self._call.part}.{path}" if self._call.part else path
        return replace(self, _call=replace(self._call, part=path))

    def using(self, weights: Mapping[str, Tensor]) -> "BoundModel":
        """The model with these weights in place of its own: a teacher's, or computed ones."""
        replaced = {**self._call.replaced, **weights}
        return replace(self, _call=replace(self._call, replaced=replaced))

    def eval(self) -> "BoundModel":
        """The model with no dropout, and with BatchNorm's running statistics."""
        return replace(self, _call=replace(self._call, training=False))


@dataclass(frozen=True)
class Batch:
    """One step's samples, as a loss function gets them: inputs ``x`` and targets ``y``."""

    x: Any
    """A tensor, or a dict of tensors, samples first."""
    y: Tensor
    """The targets."""
    _draw: Callable[[Distribution, Sequence[int]], Tensor]

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """Keyed noise on [0, 1)."""
        return self._draw("uniform", shape)

    def normal(self, shape: Sequence[int]) -> Tensor:
        """Keyed standard normal noise."""
        return self._draw("normal", shape)


class Noise:
    """One client's noise for one request. A CUDA device draws its own, which is not the CPU's."""

    def __init__(self, key: Key, device: torch.device) -> None:
        self._key, self._device = key, device
        self._generator: torch.Generator | None = None
        self._bits: np.random.SFC64 | None = None

    def __call__(self, distribution: Distribution, shape: Sequence[int]) -> Tensor:
        place = self._device if self._device.type == "cuda" else torch.device("cpu")
        if distribution == "bits" and place.type == "cpu":
            self._bits = self._bits or np.random.SFC64(self._key("bits").seed)
            words = self._bits.random_raw(-(-(count := math.prod(shape)) // 4))
            return (
                torch.from_numpy(words.view(np.int16)[:count]).view(tuple(shape)).to(self._device)
            )
        if self._generator is None:
            self._generator = torch.Generator(place).manual_seed(self._key("noise").seed)
        options: Any = {"generator": self._generator, "device": place}
        if distribution == "bits":
            return torch.randint(-(1 << 15), 1 << 15, tuple(shape), dtype=torch.int16, **options)
        draw = torch.rand if distribution == "uniform" else torch.randn
        return draw(tuple(shape), **options).to(self._device)
