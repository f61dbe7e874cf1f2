"""Which whole-number inputs a network embeds, and whether its embeddings are large enough."""

import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedloom.data.dataset import Split, row_blocks
from fedloom.data.fields import arrays_in
from fedloom.data.samples import scale
from fedloom.data.schema import Schema
from fedloom.errors import InputError
from fedloom.keys import Key, seeded
from fedloom.models.copying import copied, held_by
from fedloom.models.signature import own_call

_MOST_ROWS = 64


class Lookup(NamedTuple):
    inputs: frozenset[str]
    """The fields that the ids come from. Plain inputs have the name ``""``."""
    ids: Tensor
    allowed: range


class _Lookups(TorchFunctionMode):
    """Follows whole-number inputs for as long as they stay whole numbers."""

    def __init__(self, x: Any) -> None:
        super().__init__()
        fields = x if isinstance(x, Mapping) else {"": x}
        # Each tensor is kept, so that its id is not used again.
        self._from = {id(t): (frozenset([name]), t) for name, t in fields.items() if _is_whole(t)}
        self.found: list[Lookup] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        followed = [
            self._from[id(each)] for each in held_by(args, kwargs) if id(each) in self._from
        ]
        names = frozenset[str]().union(*(own for own, _ in followed))
        ids, allowed = _looked_up(func, [*args, *kwargs.values()])
        if id(ids) in self._from and allowed:
            self.found.append(Lookup(self._from[id(ids)][0], ids.clone(), allowed))
        result = func(*args, **kwargs)
        if names:
            self._from |= {id(each): (names, each) for each in held_by(result) if _is_whole(each)}
        return result


def _is_whole(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32)


def _looked_up(func: Any, args: list[Any]) -> tuple[Any, range]:
    if func in (F.embedding, F.embedding_bag):
        return args[0], range(len(args[1]))
    if func is F.one_hot and len(args) > 1:
        return args[0], range(args[1])
    if func is Tensor.__getitem__ and isinstance(args[0], nn.Parameter) and args[0].ndim:
        return args[1], range(-len(args[0]), len(args[0]))
    return None, range(0)


def lookups(module: nn.Module, x: Any, call: Any = own_call) -> tuple[list[Lookup], bool]:
    """Also whether the pass came to its end. Whoever tries the network next reports a failure."""
    watcher, ended = _Lookups(x), False
    with suppress(Exception), seeded(Key()), torch.no_grad():
        network = copied(module).cpu().float().eval()
        with watcher:
            call(network, x)
        ended = True
    return watcher.found, ended


def example_ids(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """0 and 1, which fit nearly every embedding. No sample is all 0, which often means padding."""
    ids = torch.randint(2, shape, generator=generator)
    ids.view(len(ids), -1)[:, 0] = 1
    return ids


def are_whole(splits: Iterable[Split]) -> bool:
    floats = (split.inputs for split in splits if split.inputs.dtype.kind == "f")
    blocks = (inputs[rows] for inputs in floats for rows in row_blocks(inputs))
    return all((block == block.round()).all() for block in blocks)


def check_ids(module: Any, splits: Mapping[str, Split], schema: Schema) -> None:
    """``module`` is a predictor. It runs on the rows with the largest and smallest values."""
    for what, split in splits.items() if schema.keeps_types and not schema.is_text else ():
        if not are_whole([split]):
            raise InputError(f"The model takes ids, but {what} has values that are not whole")
        if not len(rows := _extreme_rows(split)):
            continue
        for lookup in lookups(module, scale(np.asarray(split.inputs[rows]), schema), operator.call)[
            0
        ]:
            for value in lookup.ids.unique().tolist()[::-1]:
                if value not in lookup.allowed:
                    field = "".join(f" in '{name}'" for name in sorted(lookup.inputs) if name)
                    raise InputError(
                        f"model: {what} holds the id {value}{field}, but the embedding has "
                        f"{lookup.allowed.stop} rows, for the ids from 0 to "
                        f"{lookup.allowed.stop - 1}. Enlarge it, or mend the ids."
                    )


def _extreme_rows(split: Split) -> Any:
    """Each column of a short sample may have an embedding of its own."""
    best: dict[tuple[str, int, int], tuple[int, int]] = {}
    for rows in row_blocks(split.inputs):
        for name, array in arrays_in(np.asarray(split.inputs[rows])).items():
            for sign in (1, -1) if not name or array.dtype.kind == "i" else ():
                values = array.reshape(len(array), -1).astype(np.int64) * sign
                values = values if values.shape[1] <= _MOST_ROWS else values.max(1, keepdims=True)
                for column, row in enumerate(values.argmax(0).tolist()):
                    key, found = (name, sign, column), (values[row, column], rows.start + row)
                    best[key] = max(best.get(key, found), found)
    return np.unique(np.array([row for _, row in best.values()], np.int64))
