"""Whether a traced network is one chain of layers with kernels, and if so its links."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import fx, nn

from fedloom.training.dropout import SHARED_AXES
from fedloom.training.kernels.convolution import Shape
from fedloom.training.kernels.operators import LANES, pays, shape_of
from fedloom.training.layers import DROPOUTS
from fedloom.training.links import Convolution, Dense, Dropout, Link, Transposition
from fedloom.training.rewrites import RELUS, compiled_chains, kind_of

_RESHAPES = nn.Flatten, torch.flatten, "flatten", torch.reshape, "reshape", "view"
_NOTHING = nn.Identity, "contiguous"
_LARGEST_BATCH = 128
"""Above this, a library's dense layers are quicker."""
Maker = Callable[[Link | None, int], Link]


class Layout:
    """Read from a graph before its layers are fused. ``shapes`` has each tensor's, for a sample."""

    def __init__(
        self,
        graph: fx.Graph,
        root: nn.Module,
        shapes: Mapping[fx.Node, tuple[int, ...]],
        names: Mapping[int, str],
    ) -> None:
        self._root, self._shapes, self._by_id = root, shapes, names
        self._fused = {chain[0]: (chain, ending) for chain, ending in compiled_chains(graph, root)}
        self._makers: list[Maker] = []
        self._convolutions: list[Shape] = []
        self._names: list[str] = []
        self._samples_last = self._rectified = False
        nodes = [node for node in graph.nodes if node in shapes]
        [output] = graph.output_node().args
        straight = all(b.args[:1] == (a,) for a, b in pairwise(nodes))
        self._is_chain = bool(LANES) and straight and nodes[-1] is output and self._read(nodes[1:])

    def suits(self, batch_size: int) -> bool:
        fast = all(pays(shape, batch_size, True) for shape in self._convolutions)
        return self._is_chain and fast and batch_size <= _LARGEST_BATCH

    def links(self, batch_size: int) -> list[Link]:
        links: list[Link] = []
        for make in self._makers:
            links.append(make(links[-1] if links else None, batch_size))
        return links

    def _read(self, nodes: list[Any]) -> bool:
        while nodes:
            if not (count := self._take(nodes)):
                return False
            nodes = nodes[count:]
        own = [self._by_id[id(tensor)] for tensor in self._root.parameters()]
        ends_plainly = bool(self._names) and not self._samples_last and not self._rectified
        return ends_plainly and sorted(self._names) == sorted(own)

    def _take(self, nodes: list[Any]) -> int:
        """Add the link that these nodes begin with. Returns how many it covers, or 0 for none."""
        node, kind = nodes[0], kind_of(nodes[0], self._root)
        before, after = self._shapes[node.args[0]], self._shapes[node]
        layer: Any = self._root.get_submodule(node.target) if node.op == "call_module" else None
        names = () if layer is None else tuple(self._by_id[id(t)] for t in layer.parameters())
        self._names += names
        if kind is nn.Conv2d and node in self._fused and len(before) == 3 and not self._rectified:
            chain, ending = self._fused[node]
            self._convolutions.append(shape := shape_of(layer, ending, before[1:]))
            self._turn(before, to_last=True)
            self._makers.append(partial(Convolution, names=names, s=shape))
            return len(chain)
        if kind is nn.Linear and len(before) == 1:
            relu = self._rectified = bool(nodes[1:]) and kind_of(nodes[1], self._root) in RELUS
            self._turn(before, to_last=False)
            self._makers.append(partial(Dense, names=names, sizes=(*before, *after), relu=relu))
            return 1 + relu
        if (shared := DROPOUTS.get(kind, SHARED_AXES.get(kind))) is not None:
            options = dict(zip(("p", "training"), node.args[1:], strict=False)) | node.kwargs
            options = {"p": 0.5, "training": True} | (options if layer is None else vars(layer))
            if not (self._makers and isinstance(p := options["p"], int | float)):
                return 0
            if options["training"] and p:
                self._makers.append(lambda link, _: Dropout(link, before, shared, p))  # type: ignore[arg-type]
            return 1
        reshapes = kind in _RESHAPES and math.prod(before) == math.prod(after)
        return int(reshapes or kind in _NOTHING)

    def _turn(self, shape: tuple[int, ...], to_last: bool) -> None:
        if self._samples_last != to_last:
            self._samples_last = to_last
            self._makers.append(partial(Transposition, features=math.prod(shape), to_last=to_last))
