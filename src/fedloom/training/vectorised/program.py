"""Turns a traced module into a program that runs a stack of clients."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.func import functional_call

from fedloom.keys import Key, seeded
from fedloom.models.ids import example_ids
from fedloom.models.model import Model
from fedloom.models.state import generator_states, tensors_by_name
from fedloom.training.bound import Noise
from fedloom.training.dropout import KeyedDropout
from fedloom.training.kernels.convolution import Ending
from fedloom.training.kernels.operators import convolve, normalise
from fedloom.training.kernels.stacked import activate, group_norm
from fedloom.training.order import map_tensors, tensors_in
from fedloom.training.plan import Unsupported, or_unsupported
from fedloom.training.vectorised.activations import activation_of
from fedloom.training.vectorised.costs import Costs
from fedloom.training.vectorised.layers import FUNCTIONS, Pass, client_by_client, layer_rule
from fedloom.training.vectorised.rewrites import compiled_chains, feeds_group_norm, pool_before_relu
from fedloom.training.vectorised.sequences import RULES, SEQUENCES
from fedloom.training.vectorised.tracing import SAMPLES, function_of, trace
from fedloom.weights import Weights

Stacked = Mapping[str, Tensor]
Operation = Callable[[Pass, Stacked, Any, Any], Any]
_CHEAP = 1 << 20
"""Up to this many weights, the program is checked at the start as well as near it."""


class Program:
    """One part of a network, in one mode. It is checked against the module when it is made."""

    def __init__(self, model: Model, part: str, training: bool, like: list[Tensor]) -> None:
        self._features: fx.Node | None = None
        self._attends = model.attends
        self._spent: dict[fx.Node, list[fx.Node]] = {}
        self._sources: dict[fx.Node, fx.Node] = {}
        """For the last node of fused layers, the first."""
        with seeded(Key()), torch.enable_grad(), or_unsupported("the model cannot be traced"):

            def build() -> nn.Module:
                return model.build(device=like[0].device).train(training)

            inputs = _noise_like(like)
            before = generator_states()
            self.traced = trace(build, part, model.start, inputs)
            self._lower(model.head_layer, len(inputs))
            small = sum(tensor.numel() for tensor in model.start.values()) <= _CHEAP
            for weights in [model.initial] * small + [model.perturbed()]:
                self._check(build(), weights, part, inputs)
            if generator_states() != before:
                raise Unsupported("the model draws random numbers other than by dropout")
        shared = Weights(tensors_by_name(self.traced.network)).only(model.frozen)
        self.frozen = frozenset(tensor.data_ptr() for tensor in shared.values())
        chains = list(compiled_chains(self.traced.graph, self._root))
        self.is_compiled = bool(chains)
        self.has_sequences = any(type(each) in SEQUENCES for each in self._root.modules())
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
            raise Unsupported("the head is not a single layer")
        return output, values[self._features]

    def _evaluate(self, stack: Pass, weights: Stacked, inputs: Any) -> dict[fx.Node, Any]:
        values = dict(zip(self._inputs, inputs, strict=True))
        for node, operation in self._operations.items():
            source = self._sources.get(node, node)
            args, kwargs = fx.node.map_arg((source.args, source.kwargs), values.__getitem__)
            values[node] = operation(stack, weights, args, kwargs)
            for spent in self._spent.get(node, ()):
                del values[spent]
        return values

    def _find_last_uses(self) -> None:
        """Memory that is freed at once is used again while it is still in the cache."""
        last = {
            used: node
            for node in self._operations
            for used in self._sources.get(node, node).all_input_nodes
        }
        kept = [self._features]
        fx.node.map_arg(self._output, kept.append)
        for used, node in last.items():
            if used not in kept:
                self._spent.setdefault(node, []).append(used)

    def _lower(self, head: str | None, inputs: int) -> None:
        graph, self._root = self.traced.graph, self.traced.root
        self._head = None if head is None else self.traced.network.get_submodule(head)
        pool_before_relu(graph, self._root, self.traced.shapes)
        self._inputs = graph.find_nodes(op="placeholder")[:inputs]
        self._operations: dict[fx.Node, Operation] = {}
        for node in graph.nodes:
            if node.op == "output":
                self._output = node.args[0]
            elif node not in self._inputs:
                self._operations[node] = self._with_kernel(node, self._operation(node))

    def _with_kernel(self, node: fx.Node, plain: Operation) -> Operation:
        if (kind := activation_of(node, self._root)) is None or kind.name == "relu":
            return plain

        def operation(stack: Pass, weights: Stacked, args: Any, kwargs: Any) -> Any:
            fast = activate(kind, args[0]) if stack.all_kernels else None
            return plain(stack, weights, args, kwargs) if fast is None else fast

        return operation

    def _operation(self, node: Any) -> Operation:
        if node.op == "placeholder":
            return lambda stack, weights, args, kwargs: args[0]
        if node.op == "get_attr":
            tensor = self.traced.tensors[node]
            return lambda stack, weights, *_: self._stacked(tensor, stack, weights)
        if node.op == "call_module":
            return self._layer(node, self._root.get_submodule(node.target))
        rule = FUNCTIONS.get(node.target) or partial(
            client_by_client, function_of(node, self._root)
        )
        return lambda stack, weights, args, kwargs: rule(stack, *args, **kwargs)

    def _layer(self, node: Any, layer: nn.Module) -> Operation:
        if layer is self._head and node.args:
            self._features = node.args[0]
        tensors = tensors_by_name(layer)
        if (rule := layer_rule(layer)) and len(node.args) == 1 and not node.kwargs:
            floats = {name: t for name, t in tensors.items() if t.is_floating_point()}
            return lambda stack, weights, args, _: rule(
                stack, args[0], {n: self._stacked(t, stack, weights) for n, t in floats.items()}
            )
        if any(True for _ in layer.buffers()):
            raise Unsupported(f"the model's layer '{node.target}' keeps statistics of its own")

        whole: Any = RULES.get(type(layer))

        def alone(own: dict[str, Tensor], args: Any, kwargs: Any) -> Any:
            return (
                functional_call(layer, own, args, dict(kwargs)) if own else layer(*args, **kwargs)
            )

        def operation(stack: Pass, weights: Stacked, args: Any, kwargs: Any) -> Any:
            own = {name: self._stacked(t, stack, weights) for name, t in tensors.items()}
            sure = whole and stack.all_kernels and len(args) == 1 and not kwargs
            fast = whole(layer, stack, args[0], own) if sure and torch.is_tensor(args[0]) else None
            return client_by_client(alone, stack, own, args, kwargs) if fast is None else fast

        return operation

    def _fuse(self, chain: list[fx.Node], ending: Ending) -> None:
        layer = self._root.get_submodule(str(chain[0].target))
        stays = feeds_group_norm(chain[-1], self._root)

        def kernel(stack: Pass, *arguments: Any) -> Tensor | None:
            if type(layer) is nn.Conv2d:
                return convolve(*arguments, stays=stays and stack.all_kernels)  # type: ignore[misc]
            if type(layer) is nn.GroupNorm:
                return group_norm(*arguments) if stack.all_kernels else None
            return normalise(*arguments)

        floats = {name: t for name, t in tensors_by_name(layer).items() if t.is_floating_point()}
        plain = [(self._operations[node], node.args[1:], node.kwargs) for node in chain]

        def operation(stack: Pass, weights: Stacked, args: Any, _: Any) -> Any:
            own = {name: self._stacked(t, stack, weights) for name, t in floats.items()}
            fused = stack.kernels and not stack.alike
            if (x := kernel(stack, layer, ending, args[0], own) if fused else None) is None:
                x = args[0]
                for each, options, keywords in plain:
                    x = each(stack, weights, (x, *options), keywords)
            return x

        for node in chain[:-1]:
            del self._operations[node]
        self._sources[chain[-1]], self._operations[chain[-1]] = chain[0], operation

    def _stacked(self, tensor: Tensor, stack: Pass, weights: Stacked) -> Tensor:
        """The clients' own versions of one of the module's tensors, or else a constant."""
        own = weights.get(self.traced.names.get(id(tensor), ""))
        return tensor.detach().expand(stack.clients, *tensor.shape) if own is None else own

    def _check(self, network: nn.Module, at: Stacked, part: str, inputs: list[Tensor]) -> None:
        """Compare outputs, gradients and buffers with the module's own."""
        # In float64, rounding cannot be mistaken for a difference, nor a difference for rounding.
        inputs = [x.double() if x.is_floating_point() else x.clone() for x in inputs]
        own = tensors_by_name(network.double())
        for name, tensor in at.items():
            own[name].detach().copy_(tensor)
        for tensor in network.parameters():
            tensor.requires_grad_(tensor.is_floating_point())
        weights = {
            name: tensor.detach().clone().unsqueeze(0).requires_grad_(tensor.requires_grad)
            for name, tensor in own.items()
        }
        noises = [Noise(Key(), inputs[0].device) for _ in range(2)]
        values = self._evaluate(
            Pass(noises[:1], all_kernels=True, attends=self._attends),
            weights,
            [x.clone()[None] for x in inputs],
        )
        self.costs = Costs(self.traced, values)
        ours = fx.node.map_arg(self._output, values.__getitem__)
        with KeyedDropout(noises[1], self._attends):
            theirs = network.get_submodule(part)(*inputs)
        after = tensors_by_name(network)
        for a, b in zip(_effects(ours, weights), _effects(theirs, after), strict=True):
            if a.shape != (1, *b.shape) or not _agree(a, b):
                raise Unsupported("the model does something that tracing does not see")


def _noise_like(inputs: list[Tensor]) -> list[Tensor]:
    generator = Key()("check").torch()
    return [
        torch.randn(SAMPLES, *x.shape[1:], generator=generator).to(x.device)
        if x.is_floating_point()
        else example_ids((SAMPLES, *x.shape[1:]), generator).to(x)
        for x in inputs
    ]


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """In pieces, the comparison needs no fresh memory."""
    pieces = zip(*(t.reshape(-1).split(1 << 16) for t in (ours, theirs)), strict=True)
    return all(a.equal(b) or a.allclose(b, 1e-6, 1e-8, equal_nan=True) for a, b in pieces)


def _effects(output: Any, tensors: Stacked) -> list[Tensor]:
    outputs = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
    total: Any = sum(tensor.sin().sum() for tensor in outputs)
    moving = [tensor for tensor in tensors.values() if tensor.requires_grad]
    gradients: Any = ()
    if moving and total.requires_grad:
        gradients = torch.autograd.grad(total, moving, allow_unused=True, materialize_grads=True)
    floats = [tensor for tensor in tensors.values() if tensor.is_floating_point()]
    return list(map_tensors(Tensor.detach, [*outputs, *gradients, *floats]))
