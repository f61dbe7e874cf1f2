"""DP-SGD: Poisson batches, each sample's gradient clipped, and Gaussian noise on their sum."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.data.samples import Samples
from fedloom.errors import InputError
from fedloom.keys import Key
from fedloom.keystream import Keystream
from fedloom.training.bound import Noise
from fedloom.training.order import Order, clip_factors, trainable_names
from fedloom.training.reference import ReferenceTrainer
from fedloom.training.requests import Fit, Trained
from fedloom.weights import Weights

ClippedSum = Callable[[Order[Fit], Weights, Any, Samples, Key], Weights]
"""Takes the order, the weights, what the loss is given, a batch, and a key for its randomness."""


class PrivateTrainer(ReferenceTrainer):
    """The order's key is secret, and decides the batches, the noise and any dropout."""

    def fit_with(self, order: Order[Fit], vectorised: ClippedSum | None) -> Trained:
        self._clipped_sum = vectorised or self._one_by_one
        self._stream = Keystream(order.key("batches and noise").digest)
        return self.fit(order)

    def _batches(self, order: Order[Fit]) -> Iterator[Samples]:
        data, private = order.request.data, order.private
        assert private is not None
        for step in range(private.steps):
            self._key = order.key("step", step)
            drawn = np.flatnonzero(self._stream.uniform(len(data)) < private.rate)
            yield data[drawn].shuffled(self._key)

    def _accumulated(
        self,
        order: Order[Fit],
        given: Any,
        weights: Weights,
        batch: Samples,
        noise: Noise,
        backward: bool,
    ) -> Tensor:
        """An empty batch takes a step of noise alone. The loss is withheld."""
        private, moving = order.private, weights.only(trainable_names(order.request, self._model))
        assert private is not None
        total = (
            self._clipped_sum(order, weights, given, batch, self._key) if batch and moving else {}
        )
        sizes, expected = (
            [w.numel() for w in moving.values()],
            private.rate * len(order.request.data),
        )
        drawn = self._stream.normal(sum(sizes)).mul_(private.noise * private.clip).to(self._device)
        for (name, weight), own in zip(moving.items(), drawn.split(sizes), strict=True):
            noisy = own.view(weight.shape) + total.get(name, 0)
            weight.grad = (noisy / expected).to(weight.dtype)
        return torch.tensor(math.nan)

    def _one_by_one(
        self, order: Order[Fit], weights: Weights, given: Any, batch: Samples, key: Key
    ) -> Weights:
        assert order.private is not None
        moving = weights.only(trainable_names(order.request, self._model))
        total = moving.map(lambda weight: torch.zeros_like(weight, dtype=torch.float64))
        buffers = Weights(self._tensors).only(self._model.buffers)
        start, before = buffers.map(Tensor.clone), weights.without(buffers).map(Tensor.clone)
        for place, sample in enumerate(batch.batches(1)):
            loss = self._loss(order, given, weights, sample, Noise(key(place), self._device))
            own = torch.autograd.grad(loss, [*moving.values()], materialize_grads=True)
            norm = torch.nn.utils.get_total_norm(own)
            if factor := float(clip_factors(norm, order.private.clip)):
                for each, gradient in zip(total.values(), own, strict=True):
                    each.add_(gradient, alpha=factor)
            # No sample may reach another's gradient, or the result, through a buffer.
            for name, tensor in start.items():
                self._module.get_buffer(name).copy_(tensor)
        for name in (name for name, old in before.items() if (old != weights[name]).any()):
            if before[name].isfinite().all():
                raise InputError(
                    f"privacy: the model changes '{name}' as it runs, as an embedding with "
                    "max_norm does, and no noise covers that"
                )
        return total
