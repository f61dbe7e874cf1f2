"""Turns a module into a program that runs a stack of clients, by tracing its layers."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.func import functional_call

from fedloom.keys import Key, seeded
from fedloom.models.model import generator_states, plain_attributes
from fedloom.training.bound import Noise
from fedloom.training.chaining import Layout
from fedloom.training.dropout import KeyedDropout
from fedloom.training.kernels.convolution import Ending
from fedloom.training.kernels.operators import convolve, normalise
from fedloom.training.layers import FUNCTIONS, Pass, client_by_client, layer_rule
from fedloom.training.order import map_tensors, tensors_in
from fedloom.training.rewrites import compiled_chains, pool_before_relu

Stacked = Mapping[str, Tensor]
Operation = Callable[[Pass, Stacked, Any, Any], Any]


class CannotLower(Exception):
    """The message completes "The reference trainer is used, because ..."."""


class Program:
    """One part of a network, in one mode. It is checked against the module when it is made."""

    def __init__(
        self, network: nn.Module, part: str, training: bool, head: str | None, inputs: list[Tensor]
    ) -> None:
        self._network = network = copy.deepcopy(network).train(training)
        named = [*network.named_parameters(), *network.named_buffers()]
        self._names = {id(tensor): name for name, tensor in named}
        self._head = None if head is None else network.get_submodule(head)
        self._features: fx.Node | None = None
        self._spent: dict[fx.Node, list[fx.Node]] = {}
        self.work = self.activations = 0
        """Multiplications, and values written, for one sample."""
        original = copy.deepcopy(network)
        with seeded(Key()), torch.enable_grad():
            before = generator_states()
            self._lower(network.get_submodule(part), len(inputs))
            self._check(original, part, inputs)
            if generator_states() != before:
                raise CannotLower("the model draws random numbers other than by dropout")
        self.layout = Layout(self._graph, self._root, self._shapes, self._names)
        chains = list(compiled_chains(self._graph, self._root))
        self.is_compiled = bool(chains)
        for chain, ending in chains:
            self._fuse(chain, ending)
        self._find_last_uses()

    def __call__(
        self, stack: Pass, weights: Stacked, inputs: tuple[Tensor, ...], features: bool = False
    ) -> Any:
        values = self._evaluate(stack, weights, inputs)
        output = fx.node.map_arg(self._output, values.__getitem__)
        if not features:
            return output
        if self._features is None:
            raise CannotLower("the head is not a single layer")
        return output, values[self._features]

    def _evaluate(self, stack: Pass, weights: Stacked, inputs: Any) -> dict[fx.Node, Any]:
        values = dict(zip(self._inputs, inputs, strict=True))
        for node, operation in self._operations.items():
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = operation(stack, weights, args, kwargs)
            for spent in self._spent.get(node, ()):
                del values[spent]
        return values

    def _find_last_uses(self) -> None:
        """Memory that is freed at once is used again while it is still in the cache."""
        last = {used: node for node in self._operations for used in node.all_input_nodes}
        kept = [self._features]
        fx.node.map_arg(self._output, kept.append)
        for used, node in last.items():
            if used not in kept:
                self._spent.setdefault(node, []).append(used)

    def _lower(self, module: nn.Module, inputs: int) -> None:
        tracer = fx.Tracer()
        if tracer.is_leaf_module(module, ""):
            module = nn.Sequential(module)
        with _traceable_len(module):
            before = plain_attributes(module)
            graph = tracer.trace(module)
        if plain_attributes(module) != before or any(map(_has_side_effect, graph.nodes)):
            raise CannotLower("the model changes its weights, its attributes or a tensor in place")
        self._root, self._graph = module, graph
        pool_before_relu(graph, module)
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        self._inputs = placeholders[:inputs]
        self._operations: dict[fx.Node, Operation] = {}
        for node in graph.nodes:
            if node.op == "output":
                self._output = node.args[0]
            elif node not in self._inputs:
                self._operations[node] = self._operation(node)

    def _operation(self, node: Any) -> Operation:
        if node.op == "placeholder":
            return lambda stack, weights, args, kwargs: args[0]
        if node.op == "get_attr":
            owner, _, attribute = node.target.rpartition(".")
            tensor = getattr(self._root.get_submodule(owner), attribute)
            return lambda stack, weights, *_: self._stacked(tensor, stack, weights)
        if node.op == "call_module":
            return self._layer(node, self._root.get_submodule(node.target))
        function = node.target
        if node.op == "call_method":
            function = lambda value, *args, **kwargs: getattr(value, node.target)(*args, **kwargs)  # noqa: E731
        rule = FUNCTIONS.get(node.target) or partial(client_by_client, function)
        return lambda stack, weights, args, kwargs: rule(stack, *args, **kwargs)

    def _layer(self, node: Any, layer: nn.Module) -> Operation:
        if layer is self._head:
            self._features = node.args[0]
        tensors = dict(layer.named_parameters()) | dict(layer.named_buffers())
        if (rule := layer_rule(layer)) and len(node.args) == 1:
            floats = {name: t for name, t in tensors.items() if t.is_floating_point()}
            return lambda stack, weights, args, _: rule(
                stack, args[0], {n: self._stacked(t, stack, weights) for n, t in floats.items()}
            )
        if any(True for _ in layer.buffers()):
            raise CannotLower(f"the layer {node.target} keeps statistics of its own")

        def alone(own: dict[str, Tensor], args: Any, kwargs: Any) -> Any:
            return (
                functional_call(layer, own, args, dict(kwargs)) if own else layer(*args, **kwargs)
            )

        def operation(stack: Pass, weights: Stacked, args: Any, kwargs: Any) -> Any:
            own = {name: self._stacked(t, stack, weights) for name, t in tensors.items()}
            return client_by_client(alone, stack, own, args, kwargs)

        return operation

    def _fuse(self, chain: list[fx.Node], ending: Ending) -> None:
        layer = self._root.get_submodule(str(chain[0].target))
        kernel = convolve if type(layer) is nn.Conv2d else normalise
        named = (*layer.named_parameters(), *layer.named_buffers())
        floats = {name: tensor for name, tensor in named if tensor.is_floating_point()}
        plain = [(self._operations[node], node.args[1:], node.kwargs) for node in chain]

        def operation(stack: Pass, weights: Stacked, args: Any, _: Any) -> Any:
            own = {name: self._stacked(t, stack, weights) for name, t in floats.items()}
            if (x := kernel(layer, ending, args[0], own)) is None:
                x = args[0]
                for each, options, keywords in plain:
                    x = each(stack, weights, (x, *options), keywords)
            return x

        for node in chain[:-1]:
            del self._operations[node]
        chain[-1].args, self._operations[chain[-1]] = chain[0].args, operation

    def _stacked(self, tensor: Tensor, stack: Pass, weights: Stacked) -> Tensor:
        """The clients' own versions of one of the module's tensors, or else a constant."""
        own = weights.get(self._names.get(id(tensor), ""))
        return tensor.detach().expand(stack.clients, *tensor.shape) if own is None else own

    def _check(self, network: nn.Module, part: str, like: list[Tensor]) -> None:
        """Tracing misses side effects, so compare outputs, gradients and buffers on noise."""
        generator = Key()("check").torch()
        inputs = [
            torch.randn(3, *x.shape[1:], generator=generator).to(x.device)
            if x.is_floating_point()
            else x.new_zeros(3, *x.shape[1:])
            for x in like
        ]
        # In float64, rounding cannot be mistaken for a difference, nor a difference for rounding.
        inputs = [x.double() if x.is_floating_point() else x for x in inputs]
        network.double()
        own = dict(network.named_parameters()) | dict(network.named_buffers())
        weights = {
            name: tensor.detach().clone().unsqueeze(0).requires_grad_(tensor.requires_grad)
            for name, tensor in own.items()
        }
        noises = [Noise(Key(), inputs[0].device) for _ in range(2)]
        values = self._evaluate(Pass(noises[:1]), weights, [x.unsqueeze(0) for x in inputs])
        self._measure(values, samples=3)
        ours = fx.node.map_arg(self._output, values.__getitem__)
        with KeyedDropout(noises[1]):
            theirs = network.get_submodule(part)(*inputs)
        after = dict(network.named_parameters()) | dict(network.named_buffers())
        for a, b in zip(_effects(ours, weights), _effects(theirs, after), strict=True):
            if not _agree(a, b):
                raise CannotLower("the model does something that tracing does not see")

    def _measure(self, values: dict[fx.Node, Any], samples: int) -> None:
        # A tensor whose first axis is not the samples gets a shape that no layer of a chain takes.
        self._shapes = {
            node: tuple(value.shape[2:]) if value.shape[1:2] == (samples,) else (0,) * 9
            for node, value in values.items()
            if isinstance(value, Tensor)
        }
        for node, value in values.items():
            if node.op != "call_module" or not isinstance(value, Tensor):
                continue
            self.activations += value.numel() // samples
            weight = getattr(self._root.get_submodule(str(node.target)), "weight", None)
            if isinstance(weight, Tensor) and weight.ndim > 2:
                self.work += value.numel() // samples * weight[0].numel()


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """In pieces, the comparison needs no fresh memory."""
    pieces = zip(*(t.reshape(-1).split(1 << 16) for t in (ours, theirs)), strict=True)
    return all(a.equal(b) or a.allclose(b, 1e-6, 1e-8, equal_nan=True) for a, b in pieces)


def _has_side_effect(node: Any) -> bool:
    """Such an effect may be idle at the starting weights, where no check by numbers can see it."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    if node.target is getattr:
        return bool(node.args[1] == "data")
    if not (name.endswith("_") and not name.endswith("__")) and not node.kwargs.get("inplace"):
        return "out" in node.kwargs
    changed = node.args[0]
    return not node.users or len(changed.users) > 1 or changed.op in ("get_attr", "placeholder")


@contextmanager
def _traceable_len(module: nn.Module) -> Iterator[None]:
    """``x.view(len(x), -1)`` is common, and the built-in ``len`` cannot return a traced value."""

    def traced(value: Any) -> Any:
        if isinstance(value, fx.Proxy):
            return value.tracer.create_proxy("call_function", len, (value,), {})
        return len(value)

    scopes = [getattr(layer.forward, "__globals__", {}) for layer in module.modules()]
    scopes = [scope for scope in scopes if "len" not in scope]
    for scope in scopes:
        scope["len"] = traced
    try:
        yield
    finally:
        for scope in scopes:
            scope.pop("len", None)


def _effects(output: Any, tensors: Stacked) -> list[Tensor]:
    outputs = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
    total: Any = sum(tensor.sin().sum() for tensor in outputs)
    moving = [tensor for tensor in tensors.values() if tensor.requires_grad]
    gradients: Any = ()
    if moving and total.requires_grad:
        gradients = torch.autograd.grad(total, moving, allow_unused=True, materialize_grads=True)
    floats = [tensor for tensor in tensors.values() if tensor.is_floating_point()]
    return list(map_tensors(Tensor.detach, [*outputs, *gradients, *floats]))
