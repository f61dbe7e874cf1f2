"""Whether a traced network is one sequence of layers with kernels, and if so those layers."""

import math
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from fedloom.training.compiled.layers import Convolution, Dense, Dropout, Layer, Transposition
from fedloom.training.compiled.normalised import Activated, GroupNorm, RowNorm
from fedloom.training.dropout import DROPOUT_FUNCTIONS, DROPOUT_LAYERS
from fedloom.training.kernels.convolution import Shape
from fedloom.training.kernels.operators import LANES, pays, shape_of
from fedloom.training.kernels.stacked import groups_of
from fedloom.training.vectorised.activations import activation_of
from fedloom.training.vectorised.rewrites import RELUS, compiled_chains, feeds_group_norm, kind_of
from fedloom.training.vectorised.tracing import Traced

_RESHAPES = nn.Flatten, torch.flatten, "flatten", torch.reshape, "reshape", "view"
_NOTHING = nn.Identity, "contiguous"
_PASSING = (*_RESHAPES, *_NOTHING, *DROPOUT_LAYERS, *DROPOUT_FUNCTIONS)
_LARGEST_BATCH = 128
"""Above this, a library's dense layers are quicker."""
Maker = Callable[[Layer | None, int], Layer]


class Layout:
    def __init__(
        self, traced: Traced, changing: Container[str], all_kernels: bool, private: bool
    ) -> None:
        """``changing`` are the names that are not frozen. ``private`` is for DP-SGD."""
        self._private = private
        self._all, self._own = all_kernels, {i: n for i, n in traced.names.items() if n in changing}
        graph, self._root, self._shapes = traced.graph, traced.root, traced.shapes
        self._by_id = {id(t): traced.names[id(t)] for t in self._root.parameters()}
        chains = compiled_chains(graph, self._root)
        self._fused = {chain[0]: (chain, ending) for chain, ending in chains}
        self._makers: list[Maker] = []
        self._convolutions: list[Shape] = []
        self._names: list[str] = []
        self._samples_last = self._rectified = False
        nodes = [node for node in graph.nodes if node in self._shapes]
        [output] = graph.output_node().args
        straight = all(b.args[:1] == (a,) for a, b in pairwise(nodes))
        by_sample = all(shape and math.prod(shape) for shape in self._shapes.values())
        plain = straight and by_sample and nodes[-1] is output and not traced.changes_input
        self._is_sequence = bool(LANES) and plain and self._read(nodes[1:])

    def suits(self, batch_size: int) -> bool:
        fast = all(pays(shape, batch_size, True) for shape in self._convolutions)
        return self._is_sequence and fast and batch_size <= _LARGEST_BATCH

    def layers(self, batch_size: int) -> list[Layer]:
        layers: list[Layer] = []
        for make in self._makers:
            layers.append(make(layers[-1] if layers else None, batch_size))
        return layers

    def _read(self, nodes: list[Any]) -> bool:
        while nodes:
            if not (count := self._take(nodes)):
                return False
            nodes = nodes[count:]
        ends_plainly = bool(self._names) and not self._samples_last and not self._rectified
        return ends_plainly and sorted(self._names) == sorted(self._by_id.values())

    def _take(self, nodes: list[Any]) -> int:
        """Add the layer that these nodes begin with. Returns how many it covers, or 0 for none."""
        node, kind = nodes[0], kind_of(nodes[0], self._root)
        before, after = self._shapes[node.args[0]], self._shapes[node]
        layer: Any = self._root.get_submodule(node.target) if node.op == "call_module" else None
        if kind in (nn.Conv2d, nn.Linear):
            if any(t is not None and id(t) not in self._by_id for t in (layer.weight, layer.bias)):
                return 0
            if layer.bias is not None and layer.bias.shape != layer.weight.shape[:1]:
                return 0
            names = self._by_id[id(layer.weight)], self._by_id.get(id(layer.bias))
            self._names += filter(None, names)
        if kind is nn.Conv2d and node in self._fused and len(before) == 3 and not self._rectified:
            chain, ending = self._fused[node]
            stays = feeds_group_norm(chain[-1], self._root)
            shape = replace(shape_of(layer, ending, before[1:], stays), direct=self._private)
            self._convolutions.append(shape)
            self._turn(before, to_last=True)
            self._makers.append(partial(Convolution, names=names, s=shape))
            fits = before[0] == shape.inputs
            return len(chain) * (fits and self._shapes[chain[-1]] == (shape.outputs, *shape.result))
        if kind is nn.Linear and layer.weight.shape == (*after, *before):
            # The next dense layer undoes a fused ReLU's gradient, so none other may come between.
            kinds = [kind_of(each, self._root) for each in nodes[1:]]
            reader = next((each for each in kinds[1:] if each not in _PASSING), None)
            relu = self._rectified = reader is nn.Linear and kinds[0] in RELUS
            self._turn(before, to_last=False)
            self._makers.append(partial(Dense, names=names, sizes=(*before, *after), relu=relu))
            return 1 + relu
        if (axes := DROPOUT_LAYERS.get(kind, DROPOUT_FUNCTIONS.get(kind))) is not None:
            options = dict(zip(("p", "training"), node.args[1:], strict=False)) | node.kwargs
            options = {"p": 0.5, "training": True} | (options if layer is None else vars(layer))
            p, training = options["p"], options["training"]
            if not (self._makers and isinstance(p, int | float) and isinstance(training, int)):
                return 0
            if training and p:
                self._makers.append(lambda layer, _: Dropout(layer, before, axes, p))  # type: ignore[arg-type]
            return 1
        reshapes = kind in _RESHAPES and math.prod(before) == math.prod(after)
        if reshapes or kind in _NOTHING:
            return 1
        return self._take_further(node, layer, before) if self._all and not self._rectified else 0

    def _take_further(self, node: Any, layer: Any, shape: tuple[int, ...]) -> int:
        """An activation function or a normalisation."""
        if function := activation_of(node, self._root):
            self._makers.append(partial(Activated, kind=function, values=math.prod(shape)))
            return int(len(self._makers) > 1)
        kind, running = type(layer), list[Any]()
        if kind is nn.BatchNorm1d and kind_of(node, self._root):
            running = [self._own.get(id(t)) for t in (layer.running_mean, layer.running_var)]
        elif kind not in (nn.LayerNorm, nn.GroupNorm) or node.args[1:] or node.kwargs:
            return 0
        names: Any = *(self._by_id.get(id(t)) for t in (layer.weight, layer.bias)), *running
        if None in names or not isinstance(layer.eps, float):
            return 0
        self._names += names[:2]
        if kind is nn.GroupNorm:
            if node not in self._fused:
                return 0
            chain, ending = self._fused[node]
            if not (groups := groups_of(layer, ending, shape)):
                return 0
            self._turn(shape, to_last=True)
            self._makers.append(partial(GroupNorm, names=names, s=groups))
            return len(chain)
        sizes = {t.shape for t in layer.state_dict().values() if t.is_floating_point()}
        if len(shape) != 1 or sizes != {shape} or self._private:
            return 0
        self._turn(shape, to_last=False)
        momentum = layer.momentum if running and layer.training else None
        self._makers.append(
            partial(RowNorm, names=names, features=shape[0], eps=layer.eps, momentum=momentum)
        )
        return 1

    def _turn(self, shape: tuple[int, ...], to_last: bool) -> None:
        if self._samples_last != to_last:
            self._samples_last = to_last
            self._makers.append(partial(Transposition, features=math.prod(shape), to_last=to_last))
