"""Which activation function a traced node is, among those that have a kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fedloom.training.kernels.activations import Activation

_NAMES: dict[Any, str] = {
    **dict.fromkeys((nn.ReLU, F.relu, torch.relu, "relu"), "relu"),
    **dict.fromkeys((nn.LeakyReLU, F.leaky_relu), "leaky_relu"),
    **dict.fromkeys((nn.ELU, F.elu), "elu"),
    **dict.fromkeys((nn.GELU, F.gelu), "gelu"),
    **dict.fromkeys((nn.SiLU, F.silu), "silu"),
    **dict.fromkeys((nn.Sigmoid, torch.sigmoid, "sigmoid"), "sigmoid"),
    **dict.fromkeys((nn.Tanh, torch.tanh, "tanh"), "tanh"),
}
_FACTORS = {"leaky_relu": ("negative_slope", 0.01), "elu": ("alpha", 1.0)}


def activation_of(node: Any, root: nn.Module) -> Activation | None:
    kind, options = node.target, dict(node.kwargs)
    if len(node.args) != 1 or node.all_input_nodes != list(node.args):
        return None
    if node.op == "call_module":
        layer = root.get_submodule(node.target)
        if options or layer.state_dict():
            return None
        kind, options = type(layer), vars(layer)
    if (name := _NAMES.get(kind)) is None:
        return None
    if name == "gelu":
        name = {"none": name, "tanh": "tanh_gelu"}.get(options.get("approximate", "none"))
    factor = options.get(*_FACTORS[name]) if name in _FACTORS else 0.0
    return Activation(name, float(factor)) if name and isinstance(factor, int | float) else None
