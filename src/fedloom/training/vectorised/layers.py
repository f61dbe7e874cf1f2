"""How ordinary layers run for a stack of clients at once.

Every tensor here has the clients on its first axis. For convolutions, pooling and BatchNorm the
clients are merged into the channels, last in memory, so a stack is one grouped convolution.

A client's bits must not depend on its neighbours. So a layer has a rule only if it rounds alike
at every position in a stack of two or more. Any other layer runs client by client.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import EllipsisType, NoneType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedloom.models.state import tensors_by_name
from fedloom.training.bound import Distribution, Noise
from fedloom.training.dropout import DROPOUT_FUNCTIONS, DROPOUT_LAYERS, dropout, in_bits
from fedloom.training.kernels.operators import convolve_wide, has_samples_last, product
from fedloom.training.kernels.stacked import drop, droppable
from fedloom.training.order import map_tensors, tensors_in, with_tensors

_VECTOR = 16


@dataclass
class Pass:
    """What the layers of one step share."""

    noises: Sequence[Noise]
    kernels: bool = True
    taped: Mapping[int, str] = field(default_factory=dict)
    """By ``id``, the dense weights whose gradients are never formed: see `Stack.step`."""
    tape: list[tuple[str, Tensor, Tensor]] = field(default_factory=list)
    """The name, input and output of each use of a taped weight."""
    frozen: Collection[int] = ()
    """The addresses of the frozen weights, which all clients read in one place."""
    alike: bool = False
    """Whether the clients are one client's samples, and so have the same taped weights."""
    all_kernels: bool = False
    attends: bool = False
    """As `KeyedDropout` is told."""

    @property
    def clients(self) -> int:
        return len(self.noises)

    def draw(self, distribution: Distribution, shape: Sequence[int]) -> Tensor:
        # A lone client stands in its stack twice, and must draw once.
        drawn = {noise: noise(distribution, shape) for noise in dict.fromkeys(self.noises)}
        each = [drawn[noise] for noise in self.noises]
        return torch.stack(each) if each[1:] else each[0][None]


def client_by_client(function: Callable[..., Any], stack: Pass, *args: Any, **kwargs: Any) -> Any:
    tree = (args, kwargs)
    rows = [tensor.unbind() for tensor in tensors_in(tree)]
    if not rows:
        result = function(*args, **kwargs)
        return map_tensors(lambda t: t.expand(stack.clients, *t.shape), result)
    results = []
    for tensors in zip(*rows, strict=True):
        own = [
            t
            if stack.frozen and t.data_ptr() in stack.frozen and t.is_contiguous()
            else t.clone(memory_format=torch.contiguous_format)
            for t in tensors
        ]
        own_args, own_kwargs = with_tensors(tree, own)
        results.append(function(*own_args, **own_kwargs))
    return map_tensors(lambda *each: torch.stack(each), *results)


def merged(x: Tensor) -> Tensor:
    """(clients, batch, channels, ...) as (batch, clients * channels, ...), channels-last."""
    last = x.movedim((0, 2), (-2, -1))
    return _restrided(last, (*last.shape[:-2], -1)).movedim(-1, 1)


def unmerged(x: Tensor, clients: int) -> Tensor:
    last = x.movedim(1, -1)
    return _restrided(last, (*last.shape[:-1], clients, -1)).movedim((-2, -1), (0, 2))


def _restrided(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """With the usual strides also on axes of length 1, because PyTorch picks kernels by them."""
    return x.contiguous().view(-1).view(shape)


def dense(stack: Pass, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if stack.alike and (name := stack.taped.get(id(weight))) and weight.ndim == 3:
        x = input.reshape(stack.clients, -1, input.shape[-1])
        y = _taped(stack, name, x, x @ weight[0].detach().T, bias)
        return y.view(*input.shape[:-1], -1)
    # On a CPU, the library rounds a product by its place in the stack.
    unusual = weight.ndim != 3 or (bias is not None and bias.shape != weight.shape[:2])
    if unusual or (input.is_cpu and not stack.kernels):
        return client_by_client(F.linear, stack, input, weight, bias)  # type: ignore[no-any-return]
    x = input if input.ndim == 3 else input.reshape(stack.clients, -1, input.shape[-1])
    name = stack.taped.get(id(weight)) if torch.is_grad_enabled() else None
    matrix = (weight if name is None else weight.detach()).mT
    y = product(x, matrix, bias)
    if y.requires_grad:
        # The bias's gradient is a sum, whose order follows the layout of this gradient.
        y.register_hook(_contiguous)
    if name is not None:
        stack.tape.append((name, x.detach(), y.requires_grad_()))
    return y if input.ndim == 3 else y.view(*input.shape[:-1], -1)


def _taped(stack: Pass, name: str, x: Tensor, y: Tensor, bias: Tensor | None) -> Tensor:
    """Both have the clients first, and the features last."""
    if torch.is_grad_enabled():
        stack.tape.append((name, x.detach(), y.requires_grad_()))
    return y.clone() if bias is None else y + bias.reshape(stack.clients, 1, -1)


def _contiguous(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()


def convolution(
    function: Callable[..., Tensor],
    stack: Pass,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    name = stack.taped.get(id(weight)) if stack.alike and input.ndim == weight.ndim == 5 else None
    if name and groups == input.shape[1] == 1 and not isinstance(padding, str):
        # A convolution is a dense layer on its input's patches.
        patches = F.unfold(input[:, 0].detach(), weight.shape[3:], dilation, padding, stride).mT
        y = function(input[:, 0], weight[0].detach(), None, stride, padding, dilation)
        return _taped(stack, name, patches, y.flatten(2).mT, bias).mT.reshape(y.shape)[:, None]
    # On a CPU, the library rounds a narrow convolution by its place in the stack.
    if input.ndim != weight.ndim or (input.is_cpu and not stack.kernels):
        arguments = input, weight, bias, stride, padding, dilation, groups
        return client_by_client(function, stack, *arguments)  # type: ignore[no-any-return]
    if function is F.conv1d:
        stride, dilation = (1, *_one(stride)), (1, *_one(dilation))
        padding = padding if isinstance(padding, str) else (0, *_one(padding))
        arguments = input.unsqueeze(3), weight.unsqueeze(3), bias, stride, padding, dilation, groups
        return convolution(F.conv2d, stack, *arguments).squeeze(3)
    options = stride, padding, dilation, groups
    if (
        stack.kernels
        and not stack.alike
        and (wide := convolve_wide(input, weight, bias, options)) is not None
    ):
        return wide
    kernels = weight.flatten(0, 1).contiguous(memory_format=torch.channels_last)
    biases = None if bias is None else bias.flatten()
    y = function(merged(input), kernels, biases, stride, padding, dilation, groups * stack.clients)
    return unmerged(y, stack.clients)


def _one(value: int | Sequence[int]) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value)


def pooling(function: Callable[..., Any], axes: int, stack: Pass, *args: Any, **kwargs: Any) -> Any:
    if not args or args[0].ndim != axes + 3 or kwargs.get("return_indices"):
        return client_by_client(function, stack, *args, **kwargs)
    if has_samples_last(x := args[0]):
        # The samples stand in for channels, and every channel for a sample.
        pooled: Tensor = function(x.transpose(1, 2).flatten(0, 1), *args[1:], **kwargs)
        return pooled.unflatten(0, (stack.clients, -1)).transpose(1, 2)
    return unmerged(function(merged(args[0]), *args[1:], **kwargs), stack.clients)


def batch_norm(layer: Any, stack: Pass, x: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
    training = "running_mean" not in tensors or (layer.training and x.shape[1] > 1)
    last = merged(x).movedim(1, -1)
    channels = last.shape[-1]
    rows = last.view(-1, channels)
    own = {name: tensor.reshape(-1) for name, tensor in tensors.items()}
    # Channels past the last whole vector would round differently, so fill that vector up.
    if spare := -channels % _VECTOR if x.is_cpu else 0:
        own = {name: F.pad(tensor, (0, spare), value=1.0) for name, tensor in own.items()}
        rows = F.pad(rows, (0, spare))
    mean, variance, weight, bias = map(own.get, ("running_mean", "running_var", "weight", "bias"))
    y = F.batch_norm(rows, mean, variance, weight, bias, training, layer.momentum, layer.eps)
    if spare:
        y = y[:, :channels]
        for name in own.keys() & {"running_mean", "running_var"} if training else ():
            tensors[name].data.copy_(own[name][:channels].view_as(tensors[name]))
    return unmerged(y.view(last.shape).movedim(-1, 1), stack.clients)


def group_norm(layer: Any, stack: Pass, x: Tensor, own: Mapping[str, Tensor]) -> Tensor:
    weight, bias = own.get("weight"), own.get("bias")
    if not stack.alike or weight is None or bias is None:
        return client_by_client(F.group_norm, stack, x, layer.num_groups, weight, bias, layer.eps)  # type: ignore[no-any-return]
    shape = stack.clients, 1, -1, *[1] * (x.ndim - 3)
    normal = F.group_norm(x.flatten(0, 1).contiguous(), layer.num_groups, eps=layer.eps).view(
        x.shape
    )
    return torch.addcmul(bias.reshape(shape), normal, weight.reshape(shape))


def elementwise(function: Callable[..., Any], stack: Pass, *args: Any, **kwargs: Any) -> Any:
    if len({tensor.shape for tensor in tensors_in((args, kwargs))}) != 1:
        # The gradient of a broadcast is a sum, whose order would follow the stack's layout.
        return client_by_client(function, stack, *args, **kwargs)
    return function(*args, **kwargs)


def relu(stack: Pass, input: Tensor, inplace: bool = False) -> Tensor:
    return input.relu()


def keyed_dropout(
    axes: int,
    stack: Pass,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Tensor:
    shape = input.shape[1:]
    if stack.attends and training and 0 < p < 0.99 and not axes and droppable(input):
        return drop(input, stack.draw("bits", shape), *in_bits(p))
    return dropout(stack.draw, axes, shape, input, p, training, quick=stack.attends)


def flatten(stack: Pass, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return input.flatten(_axis(start_dim), _axis(end_dim))


def reshape(stack: Pass, input: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    shape = shape or (sizes[0] if isinstance(sizes[0], Sequence) else sizes)
    return input.reshape(stack.clients, *shape)


def concatenate(stack: Pass, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if stack.all_kernels and dim == 1 and all(map(has_samples_last, tensors)):
        return torch.cat([each.movedim(1, -1) for each in tensors], 1).movedim(-1, 1)
    return torch.cat(list(tensors), _axis(dim))


def interpolate(stack: Pass, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Only copies of the nearest pixel are sure to be the same at every place in a stack."""
    nearest = not args[2:] and kwargs.get("mode", "nearest") == "nearest"
    if stack.all_kernels and nearest and has_samples_last(input):
        return pooling(F.interpolate, 2, stack, input, *args, **kwargs)
    return client_by_client(F.interpolate, stack, input, *args, **kwargs)


def size(stack: Pass, input: Tensor, dim: int | None = None) -> Any:
    return input.shape[1:] if dim is None else input.shape[_axis(dim)]


def attribute(stack: Pass, value: Any, name: str) -> Any:
    if isinstance(value, Tensor) and name == "shape":
        return value.shape[1:]
    return client_by_client(getattr, stack, value, name)


def item(stack: Pass, value: Any, index: Any) -> Any:
    if not isinstance(value, Tensor):
        return value[index]
    parts = index if isinstance(index, tuple) else (index,)
    if stack.all_kernels and all(
        type(each) in (int, slice, NoneType, EllipsisType) for each in parts
    ):
        return value[:, *parts].contiguous()
    return client_by_client(operator.getitem, stack, value, index)


def transpose(stack: Pass, input: Tensor, dim0: int, dim1: int) -> Any:
    if stack.all_kernels and input.ndim > 1:
        return input.transpose(_axis(dim0), _axis(dim1)).contiguous()
    return client_by_client(torch.transpose, stack, input, dim0, dim1)


def _axis(axis: int) -> int:
    return axis + 1 if axis >= 0 else axis


Rule = Callable[..., Any]
_EXACT: list[Rule] = [operator.add, operator.sub, operator.mul, operator.truediv, operator.neg]
_EXACT += [torch.add, torch.mul, torch.exp, torch.abs]
_POOLS: dict[Rule, int] = {
    F.max_pool1d: 1,
    F.max_pool2d: 2,
    F.avg_pool2d: 2,
    F.adaptive_max_pool2d: 2,
}

FUNCTIONS: dict[Any, Rule] = {
    **{function: partial(elementwise, function) for function in _EXACT},
    **{function: partial(pooling, function, axes) for function, axes in _POOLS.items()},
    **{function: partial(convolution, function) for function in (F.conv1d, F.conv2d)},
    **{function: partial(keyed_dropout, axes) for function, axes in DROPOUT_FUNCTIONS.items()},
    **dict.fromkeys([F.relu, torch.relu, "relu"], relu),
    **dict.fromkeys([torch.flatten, "flatten"], flatten),
    **dict.fromkeys([torch.reshape, "reshape", "view"], reshape),
    **dict.fromkeys([torch.transpose, "transpose"], transpose),
    F.linear: dense,
    torch.cat: concatenate,
    F.interpolate: interpolate,
    "size": size,
    "contiguous": lambda stack, x: x,
    getattr: attribute,
    operator.getitem: item,
}
"""Rules for functions, and by name for tensors' methods."""

_POOL_LAYERS = {nn.MaxPool1d: 1, nn.MaxPool2d: 2, nn.AvgPool2d: 2, nn.AdaptiveMaxPool2d: 2}
LayerRule = Callable[[Pass, Tensor, Mapping[str, Tensor]], Tensor]


def layer_rule(layer: Any) -> LayerRule | None:
    """The rule for a layer, as a function of the pass, the input and the layer's own tensors."""
    kind = type(layer)
    if getattr(layer, "return_indices", False) or not _has_its_own_tensors(layer):
        return None
    if kind is nn.Linear:
        return lambda stack, x, own: dense(stack, x, own["weight"], own.get("bias"))
    if kind in (nn.Conv1d, nn.Conv2d) and layer.padding_mode == "zeros":
        function = F.conv1d if kind is nn.Conv1d else F.conv2d
        options = layer.stride, layer.padding, layer.dilation, layer.groups
        return lambda stack, x, own: convolution(
            function, stack, x, own["weight"], own.get("bias"), *options
        )
    if kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d) and layer.momentum is not None:
        if layer.track_running_stats != (layer.running_mean is not None):
            return None
        return partial(batch_norm, layer)
    if kind is nn.GroupNorm:
        return partial(group_norm, layer)
    if kind in _POOL_LAYERS:
        return lambda stack, x, _: pooling(layer.forward, _POOL_LAYERS[kind], stack, x)
    if kind in DROPOUT_LAYERS:
        return lambda stack, x, _: keyed_dropout(
            DROPOUT_LAYERS[kind], stack, x, layer.p, layer.training
        )
    if kind is nn.ReLU:
        return lambda stack, x, _: x.relu()
    if kind is nn.Flatten:
        return lambda stack, x, _: flatten(stack, x, layer.start_dim, layer.end_dim)
    if kind is nn.Identity:
        return lambda stack, x, _: x
    return None


def _has_its_own_tensors(layer: nn.Module) -> bool:
    """Whether the tensors that PyTorch's layer reads are just its registered weights."""
    own, saved = tensors_by_name(layer), layer.state_dict(keep_vars=True)
    names = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"
    read = {name: getattr(layer, name, None) for name in names}
    same = all(tensor is own.get(name) is saved.get(name) for name, tensor in read.items())
    return same and own.keys() <= read.keys()
