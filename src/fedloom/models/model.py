"""A network as methods see it: starting weights, and which names are what."""

import copy
import random
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedloom.errors import InputError
from fedloom.keys import Key, seeded
from fedloom.settings import suggest
from fedloom.weights import Weights


class Model:
    """The run's network.

    Its weights are its parameters and its floating-point buffers. Integer buffers, such as
    BatchNorm's counters, are no part of them: they never travel and are never averaged.
    """

    def __init__(
        self, module: nn.Module, shape: tuple[int, ...], outputs: int, head: str | None = None
    ) -> None:
        self.shape, self.outputs = shape, outputs
        self._template = copy.deepcopy(module).cpu().float().eval()
        self.head_layer = self._check_fit(head)
        named = dict(self._template.named_parameters())
        saved = self._template.state_dict()
        buffers = {
            name: buffer
            for name, buffer in self._template.named_buffers()
            if buffer.is_floating_point() and name in saved
        }
        self.initial = Weights(named | buffers).map(lambda t: t.detach().contiguous().clone())
        """The starting weights, the same on every node."""
        self.parameters = tuple(name for name, tensor in named.items() if tensor.requires_grad)
        """The names that training moves by gradients."""
        self.buffers = tuple(buffers)
        """The names of running statistics."""
        self.head = self.names_under(self.head_layer) if self.head_layer is not None else ()
        self.body = tuple(name for name in self.initial if name not in self.head)
        self.batch_norms = tuple(
            name for name, layer in self._template.named_modules() if isinstance(layer, _BatchNorm)
        )
        """The paths of the BatchNorm layers."""

    def layers(self) -> dict[str, nn.Module]:
        """By path, to look at and not to change."""
        return dict(self._template.named_modules())

    def names_under(self, *layers: str) -> tuple[str, ...]:
        """The names of the weights of these layers."""
        prefixes = tuple(f"{layer}." if layer else "" for layer in layers)
        return tuple(name for name in self.initial if name.startswith(prefixes))

    def build(self, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
        """A new module in evaluation mode. Names that ``weights`` lacks keep their start."""
        module = copy.deepcopy(self._template)
        tensors = module.state_dict()
        for name, tensor in (weights or {}).items():
            tensors[name].copy_(tensor)
        return module

    def starting_at(self, weights: Mapping[str, Tensor]) -> "Model":
        return Model(self.build(weights), self.shape, self.outputs, self.head_layer)

    def probe(self, samples: int) -> Tensor:
        """Random inputs of the right shape."""
        return torch.randn(samples, *self.shape, generator=Key()("probe").torch())

    @cached_property
    def draws(self) -> bool:
        """Whether a training pass uses a global random generator, as dropout does."""
        with seeded(Key()), torch.no_grad():
            before = generator_states()
            self.build().train()(self.probe(2))
            return generator_states() != before

    @cached_property
    def feature_shape(self) -> tuple[int, ...]:
        """Of one sample's input to the head."""
        network, inputs = self.build(), list[Tensor]()
        head = network.get_submodule(self.head_layer or "")
        head.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
        with seeded(Key()), torch.no_grad():
            network(self.probe(2))
        return tuple(inputs[-1].shape[1:])

    @cached_property
    def ends_in_head(self) -> bool:
        """Whether the logits are the head's output, with nothing done to it."""
        if self.head_layer is None:
            return False
        network, outputs = self.build(), list[Tensor]()
        head = network.get_submodule(self.head_layer)
        head.register_forward_hook(lambda _, x, output: outputs.append(output.clone()))
        with seeded(Key()), torch.no_grad():
            logits = network(self.probe(2))
        return type(head) is nn.Linear and len(outputs) == 1 and torch.equal(logits, outputs[0])

    def _check_fit(self, head: str | None) -> str | None:
        """Run the network once, which also gives lazy layers their shapes, and find its head."""
        layers = self.layers()
        if head is not None and head not in layers:
            raise InputError(f"model.head: there is no layer '{head}'. {suggest(head, layers)}")
        called: list[str] = []
        hooks = [
            layer.register_forward_hook(lambda *_, name=name: called.append(name))
            for name, layer in layers.items()
            if isinstance(layer, nn.Linear)
        ]
        self._try(self._template, 2)
        for hook in hooks:
            hook.remove()
        # A last batch may hold one sample, which an unguarded squeeze() does not survive.
        self._try(copy.deepcopy(self._template), 1)
        self._try(copy.deepcopy(self._template).train(), 2)
        return head if head is not None else called[-1] if called else None

    def _try(self, module: nn.Module, samples: int) -> None:
        wanted = (
            f"model: {'in training mode, ' * module.training}it must turn inputs of shape "
            f"{(samples, *self.shape)} into {(samples, self.outputs)}, a logit for each class,"
        )
        try:
            with torch.no_grad():
                logits = module(self.probe(samples))
        except Exception as error:
            raise InputError(f"{wanted} but it failed: {type(error).__name__}: {error}") from error
        gave = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        if gave != (samples, self.outputs):
            raise InputError(f"{wanted} but it gave {gave}")


def generator_states() -> tuple[object, ...]:
    numpy = np.random.get_state(legacy=False)["state"]
    torch_state = torch.get_rng_state().numpy().tobytes()
    return torch_state, random.getstate(), numpy["key"].tobytes(), numpy["pos"]


def plain_attributes(network: nn.Module) -> list[dict[str, Any]]:
    """Each layer's numbers and strings, which PyTorch does not count as state."""
    return [
        {
            k: v
            for k, v in vars(layer).items()
            if isinstance(v, int | float | str) and k != "training"
        }
        for layer in network.modules()
    ]
