"""Changes to a traced graph that leave its function as it was, and make it quicker."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from fedloom.training.kernels.convolution import Ending
from fedloom.training.kernels.operators import suits
from fedloom.training.vectorised.layers import layer_rule

RELUS = nn.ReLU, F.relu, torch.relu, "relu"
_MAX_POOLS = nn.MaxPool1d, nn.MaxPool2d, F.max_pool1d, F.max_pool2d


def pool_before_relu(graph: fx.Graph, root: nn.Module, shapes: dict[fx.Node, Any]) -> None:
    """max(relu(x)) is relu(max(x)), gradients included, and the second touches fewer values."""
    for pool in list(graph.nodes):
        if kind_of(pool, root) in _MAX_POOLS:
            relu: Any = pool.args[0]
            if kind_of(relu, root) in RELUS and len(relu.users) == 1 and pool in shapes:
                shapes[relu] = shapes[pool]
                pool.replace_all_uses_with(relu)
                pool.update_arg(0, relu.args[0])
                relu.update_arg(0, pool)
                pool.append(relu)


def compiled_chains(graph: fx.Graph, root: nn.Module) -> Iterator[tuple[list[fx.Node], Ending]]:
    """Each layer that has a kernel, with the pooling and ReLU that alone read its output."""
    for node in graph.nodes:
        kind = kind_of(node, root)
        if kind in (nn.Conv2d, nn.BatchNorm2d, nn.GroupNorm) and suits(
            root.get_submodule(node.target)
        ):
            second = _only_user(node)
            third = second and _only_user(second)
            pools = kind is not nn.BatchNorm2d and second and _halves(second, root)
            if pools and second and third and kind_of(third, root) in RELUS:
                yield [node, second, third], "pool"
            elif second and kind_of(second, root) in RELUS:
                yield [node, second], "relu"
            else:
                yield [node], ""


def feeds_group_norm(node: fx.Node, root: nn.Module) -> bool:
    user: Any = _only_user(node)
    return bool(
        user and kind_of(user, root) is nn.GroupNorm and suits(root.get_submodule(user.target))
    )


def _only_user(node: fx.Node) -> fx.Node | None:
    user = next(iter(node.users), None)
    return user if user and len(node.users) == 1 and user.all_input_nodes == [node] else None


def kind_of(node: Any, root: nn.Module) -> Any:
    if not node.args or node.kwargs.get("return_indices"):
        return None
    if node.op == "call_module":
        layer = root.get_submodule(node.target)
        return type(layer) if layer_rule(layer) and not (node.args[1:] or node.kwargs) else None
    return node.target


def _halves(pool: Any, root: nn.Module) -> bool:
    kind, names = kind_of(pool, root), ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
    if kind is nn.MaxPool2d:
        options = vars(root.get_submodule(pool.target))
    elif kind is F.max_pool2d:
        options = dict(zip(names, pool.args[1:], strict=False)) | dict(pool.kwargs)
    else:
        return False
    wanted = zip(names, (2, 2, 0, 1, False), strict=True)
    return all(options.get(name) in (None, value, (value, value)) for name, value in wanted)
