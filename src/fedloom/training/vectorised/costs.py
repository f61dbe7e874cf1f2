"""What a step costs on a CPU, from its shapes alone: a plan that timed itself would not repeat."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fedloom.training.kernels import operators
from fedloom.training.kernels.convolution import Shape
from fedloom.training.order import tensors_in
from fedloom.training.vectorised.rewrites import compiled_chains, feeds_group_norm
from fedloom.training.vectorised.sequences import gains
from fedloom.training.vectorised.tracing import SAMPLES, Traced

_PER_VALUE = 20
"""Writing an activation takes about as long as this many multiplications."""
FILLS_A_CORE = 100_000_000
"""Multiplications in one client's step, from which stacking gains nothing."""
_SMALL = 20_000_000
"""Multiplications in a step, up to which a stack gains by sharing each operator's overhead."""


class _Layer(NamedTuple):
    module: Any
    products: int
    kernel: Shape | None


class Costs:
    """Of one sample's forward pass."""

    def __init__(self, traced: Traced, values: Mapping[fx.Node, Any]) -> None:
        root = traced.root
        chains = {chain[0]: (chain, end) for chain, end in compiled_chains(traced.graph, root)}
        self.activations = self.convolutions = 0
        """Values written, and multiplications in convolutions."""
        self._layers: list[_Layer] = []
        for node, value in values.items():
            if node.op != "call_module" or not (outputs := tensors_in(value)):
                continue
            layer, written = root.get_submodule(str(node.target)), outputs[0].numel() // SAMPLES
            if isinstance(value, Tensor):
                self.activations += written
                if isinstance(weight := getattr(layer, "weight", None), Tensor) and weight.ndim > 2:
                    self.convolutions += written * weight[0].numel()
            kernel = None
            if type(layer) is nn.Conv2d and node in chains:
                (chain, ending), size = chains[node], values[node.all_input_nodes[0]].shape[-2:]
                kernel = operators.shape_of(layer, ending, size, feeds_group_norm(chain[-1], root))
            self._layers.append(_Layer(layer, _products(layer, outputs[0]) // SAMPLES, kernel))
        self.products = sum(layer.products for layer in self._layers)

    def favour_reference(self, batch_size: int, compiled: bool) -> bool:
        """Whether a step is large, and most of it would run in PyTorch's operators all the same."""
        # One client's ordinary convolutions still gain, by having their channels last in memory.
        ordinary = self.convolutions * batch_size >= FILLS_A_CORE and all(
            (each.module.groups, each.module.dilation) == (1, (1, 1))
            for each in self._layers
            if type(each.module) is nn.Conv2d
        )
        gaining = (e.products for e in self._layers if _gains(e, batch_size, compiled, ordinary))
        large = (self.products + _PER_VALUE * self.activations) * batch_size > _SMALL
        return large and 2 * sum(gaining) < self.products


def _products(layer: nn.Module, output: Tensor) -> int:
    """Each weight is used once at each position of the output."""
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return 0
    weights = sum(tensor.numel() for tensor in layer.parameters() if tensor.ndim > 1)
    width = getattr(layer, "out_channels", math.prod(output.shape[-1:]))
    return weights * output.numel() // max(1, width)


def _gains(layer: _Layer, batch_size: int, compiled: bool, ordinary: bool) -> bool:
    module, kind = layer.module, type(layer.module)
    if kind is nn.Linear:
        return compiled
    if kind is not nn.Conv2d:
        return bool(operators.LANES) and gains(module)
    if layer.kernel and operators.pays(layer.kernel, batch_size, True):
        return 2 * batch_size >= operators.LANES
    options = module.stride, module.padding, module.dilation, module.groups
    return ordinary or operators.is_wide(module.weight.shape, options)
