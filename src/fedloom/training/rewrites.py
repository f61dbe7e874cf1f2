"""Changes to a traced graph that leave its function as it was, and make it quicker."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from fedloom.training.kernels.stages import suits
from fedloom.training.layers import layer_rule

_RELUS = nn.ReLU, F.relu, torch.relu, "relu"
_MAX_POOLS = nn.MaxPool1d, nn.MaxPool2d, F.max_pool1d, F.max_pool2d


def pool_before_relu(graph: fx.Graph, root: nn.Module) -> None:
    """max(relu(x)) is relu(max(x)), gradients included, and the second touches fewer values."""
    for pool in list(graph.nodes):
        if _kind(pool, root) in _MAX_POOLS:
            relu: Any = pool.args[0]
            if _kind(relu, root) in _RELUS and len(relu.users) == 1:
                pool.replace_all_uses_with(relu)
                pool.update_arg(0, relu.args[0])
                relu.update_arg(0, pool)
                pool.append(relu)


def narrow_stages(graph: fx.Graph, root: nn.Module) -> list[list[fx.Node]]:
    """Chains of (narrow convolution, 2 x 2 max-pooling, ReLU) whose inner values stay inside."""
    chains: list[list[fx.Node]] = []
    for node in graph.nodes:
        if _kind(node, root) is nn.Conv2d and suits(root.get_submodule(node.target)):
            pool = _only_user(node)
            relu = pool and _only_user(pool)
            if pool and relu and _halves(pool, root) and _kind(relu, root) in _RELUS:
                if not (chains and _only_user(chains[-1][-1]) is node):
                    chains.append([])
                chains[-1] += [node, pool, relu]
    return chains


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _kind(node: Any, root: nn.Module) -> Any:
    if not node.args or node.kwargs.get("return_indices"):
        return None
    if node.op == "call_module":
        layer = root.get_submodule(node.target)
        return type(layer) if layer_rule(layer) else None
    return node.target


def _halves(pool: Any, root: nn.Module) -> bool:
    kind, names = _kind(pool, root), ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
    if kind is nn.MaxPool2d:
        options = vars(root.get_submodule(pool.target))
    elif kind is F.max_pool2d:
        options = dict(zip(names, pool.args[1:], strict=False)) | dict(pool.kwargs)
    else:
        return False
    wanted = zip(names, (2, 2, 0, 1, False), strict=True)
    return all(options.get(name) in (None, value, (value, value)) for name, value in wanted)
