"""A module as a graph of recognised operators, with the evidence that tracing has lost nothing.

`torch.fx` records only what is done to its proxies. It misses the autograd mode, custom backward
functions, assignments, in-place changes seen through a view, and whatever Python computes. Each
of these is looked for by structure, because its effect may be idle at any given weights.
"""

import operator
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from fedloom.keys import Key
from fedloom.models.copying import held_by
from fedloom.models.review import Reads
from fedloom.models.signature import Adapted
from fedloom.models.state import attributes, other_state, tensor_bytes, tensors_by_name
from fedloom.training.bound import Noise
from fedloom.training.dropout import KeyedDropout
from fedloom.training.order import tensors_in
from fedloom.training.plan import Unsupported
from fedloom.training.vectorised.recognition import OF_SHAPES, check_module, check_node, name_of

SAMPLES = 3
"""In the batches that checks run on."""
_OF_FORM = OF_SHAPES | {"__len__", "requires_grad", "is_cuda", "is_floating_point"}
_IN_PLACE = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
}


@dataclass
class Traced:
    network: nn.Module
    root: nn.Module
    """The part of the network that was traced."""
    graph: fx.Graph
    tensors: dict[fx.Node, Tensor]
    """What each ``get_attr`` node reads."""
    names: dict[int, str]
    """Of the network's parameters and buffers, by ``id``."""
    shapes: dict[fx.Node, tuple[int, ...]] = field(default_factory=dict)
    """Of each tensor, for one sample. It is empty where the first axis is not the samples."""
    changes_input: bool = False


def trace(
    build: Callable[[], nn.Module], part: str, weights: Container[str], inputs: list[Tensor]
) -> Traced:
    """``weights`` are the names whose values differ by request."""
    network, untouched = build(), build()
    check_module(network)
    root = network.get_submodule(part)
    # Of the root, tracing runs only `forward`.
    if isinstance(root, Adapted) or fx.Tracer().is_leaf_module(root, ""):
        root = nn.Sequential(root)
    own = tensors_by_name(network)
    watched = {id(t): n for n, t in own.items() if n in weights or isinstance(t, nn.Parameter)}
    before = other_state(network)
    # Proxies for buffers fail where Python reads a constant one, so they come second.
    tracer = _Tracer(watched, buffers=False)
    graph, tensors = tracer.record(root)
    if tracer.lost:
        tracer = _Tracer(watched, buffers=True)
        graph, tensors = tracer.record(root)
    for cause in tracer.lost:
        raise Unsupported(f"the model {cause}")
    with torch.no_grad():
        again = tracer.record(root)
    after = other_state(network)
    for name in before.keys() | after.keys():
        # A stored activation is harmless, unless the second trace has read it.
        stored = isinstance(after.get(name), fx.Proxy) and name not in own
        if not stored and before.get(name) != after.get(name):
            raise Unsupported(f"the model changes its attribute '{name}'")
    if _text(*again) != _text(graph, tensors):
        raise Unsupported("the model does not do the same in every pass")
    for node in graph.nodes:
        check_node(node, root)
    traced = Traced(network, root, graph, tensors, {id(t): name for name, t in own.items()})
    ours, replayed = _autograd_graph(network, lambda *x: _replay(traced, x), inputs)
    theirs, called = _autograd_graph(untouched, untouched.get_submodule(part), inputs)
    if ours != theirs:
        raise Unsupported(
            "the model computes its gradients in a way that tracing loses, as under torch.no_grad"
        )
    # A branch on a value's type goes the other way for a proxy, and may hide a hook.
    if unseen := called - replayed - _OF_FORM:
        raise Unsupported(f"the model uses '{min(unseen)}' in a way that tracing does not see")
    for node in graph.nodes:
        node.target = _IN_PLACE.get(node.target, node.target)
    return traced


class _Proxy(fx.Proxy):
    """PyTorch's own proxy takes ``a += b`` for ``a = a + b``, and ignores ``a.data = b``."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("tracer", "node"):
            self.tracer.lost.append(f"assigns to a tensor's '{name}'")  # type: ignore[attr-defined]
        super().__setattr__(name, value)


def _recorded(function: Callable[[Any, Any], Any]) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda a, b: a.tracer.create_proxy("call_function", function, (a, b), {})


for _function in _IN_PLACE:
    setattr(_Proxy, f"__{_function.__name__}__", _recorded(_function))


class _Tracer(fx.Tracer):
    def __init__(self, watched: dict[int, str], buffers: bool) -> None:
        super().__init__()
        self._watched, self.proxy_buffer_attributes = watched, buffers
        self.lost: list[str] = []

    def record(self, root: nn.Module) -> tuple[fx.Graph, dict[fx.Node, Tensor]]:
        known = set(attributes(root))
        with _traceable_len(root), _EagerReads(self._watched, self._read):
            graph = self.trace(root)
        read = graph.find_nodes(op="get_attr")
        tensors = {node: operator.attrgetter(str(node.target))(root) for node in read}
        if not all(isinstance(each, Tensor) for each in tensors.values()):
            raise Unsupported("the model passes a layer to an operator")
        for name in attributes(root).keys() - known:
            if name.startswith("_tensor_constant"):
                delattr(root, name)
        return graph, tensors

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def to_bool(self, obj: fx.Proxy) -> bool:
        # The model may catch the error that follows.
        self.lost.append("branches on a tensor")
        raise Unsupported("the model branches on a tensor or its shape")

    def _read(self, name: str) -> None:
        self.lost.append(f"reads '{name}' in a way that tracing would take for a constant")


class _EagerReads(Reads):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traced = any(isinstance(each, fx.Proxy) for each in held_by(args, kwargs))
        if traced:
            return func(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)


def _text(graph: fx.Graph, tensors: dict[fx.Node, Tensor]) -> list[object]:
    own = set(graph.nodes)
    nodes = [(node.format_node(), own.issuperset(node.all_input_nodes)) for node in graph.nodes]
    return [nodes, [tensor_bytes(t) for t in tensors.values() if not isinstance(t, nn.Parameter)]]


def _replay(traced: Traced, inputs: tuple[Tensor, ...]) -> Any:
    """Run the graph plainly, to find its shapes and any change in place that is seen elsewhere."""
    values: dict[fx.Node, Any] = {}
    versions: dict[fx.Node, list[int]] = {}
    fixed = [*traced.root.parameters(), *traced.tensors.values()]
    at_first, given = _versions(fixed), list(inputs)

    def read(node: fx.Node) -> Any:
        if _versions(values[node]) != versions[node]:
            raise Unsupported("the model changes a tensor in place, and then reads it again")
        return values[node]

    for node in traced.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), read)
        if node.op == "placeholder":
            value = given.pop(0) if given else args[0]
        elif node.op in ("get_attr", "output"):
            value = args[0] if args else traced.tensors[node]
        else:
            value = function_of(node, traced.root)(*args, **kwargs)
            _check_values(node, args, kwargs, value, traced.root)
        values[node], versions[node] = value, _versions(value)
        if isinstance(value, Tensor) and node.op != "output":
            traced.shapes[node] = tuple(value.shape[1:]) if value.shape[:1] == (SAMPLES,) else ()
    if _versions(fixed) != at_first:
        raise Unsupported("the model changes its weights or its buffers in place")
    first = traced.graph.find_nodes(op="placeholder")
    traced.changes_input = any(_versions(values[node]) != versions[node] for node in first)
    return value


def _versions(tree: Any) -> list[int]:
    """A tensor shares this count of changes with all its views."""
    return [tensor._version for tensor in tensors_in(tree)]


def _check_values(node: fx.Node, args: Any, kwargs: Any, value: Any, root: nn.Module) -> None:
    """Clients share one set of shapes and plain values, so none may follow a tensor's values."""
    name, tensors = name_of(node), tensors_in((args, kwargs))
    if node.op == "call_module":
        layer = root.get_submodule(name)
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and len(tensors[0]) == 1:
            raise Unsupported(f"the model's layer '{name}' does not take the samples first")
    elif name == "getitem" and not isinstance(args[0], Tensor):
        tensors = tensors_in(args[1])
    sliced = any(
        isinstance(each, slice) and tensors_in((each.start, each.stop, each.step))
        for each in held_by(args)
    )
    masked = name == "getitem" and any(t.dtype in (torch.bool, torch.uint8) for t in tensors[1:])
    sized = any(not t.ndim and not t.is_floating_point() for t in tensors)
    plain = tensors and not tensors_in(value) and name not in OF_SHAPES
    ranged = tensors and name in ("arange", "linspace")
    if sliced or masked or sized or plain or ranged:
        raise Unsupported(
            f"the model takes a shape or a number from a tensor's values, in '{name}'"
        )


def function_of(node: Any, root: nn.Module) -> Callable[..., Any]:
    if node.op == "call_method":
        return lambda value, *args, **kwargs: getattr(value, node.target)(*args, **kwargs)
    return root.get_submodule(node.target) if node.op == "call_module" else node.target


class _Calls(TorchFunctionMode):
    """Notes what is done to tensors that need a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(tensor.requires_grad for tensor in tensors_in((args, kwargs))):
            name = getattr(func, "__name__", "")
            self.names.add(func.__self__.__name__ if name in ("__get__", "__set__") else name)
        return func(*args, **kwargs or {})


def _autograd_graph(
    network: nn.Module, run: Callable[..., Any], inputs: list[Tensor]
) -> tuple[list[Any], set[str]]:
    """When all weights and inputs need a gradient: the backward functions' links, and the calls."""
    for tensor in network.parameters():
        tensor.requires_grad_(tensor.is_floating_point())
    inputs = [x.detach().requires_grad_(x.is_floating_point()).clone() for x in inputs]
    with KeyedDropout(Noise(Key(), inputs[0].device), attention=True), _Calls() as calls:
        output = run(*inputs)
    found: list[Any] = [tensor.grad_fn for tensor in tensors_in(output)]
    places, links = {each: n for n, each in enumerate(found)}, []
    for function in found:
        following = [each for each, _ in function.next_functions] if function else []
        for each in following:
            if each not in places:
                places[each] = len(found)
                found.append(each)
        links.append((function and function.name(), [places[each] for each in following]))
    return links, calls.names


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
