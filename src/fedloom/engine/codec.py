"""Messages and states as bytes.

A tree is dicts, lists and tuples of tensors and plain values. It is stored as safetensors: one
flat tensor for each type, and a JSON outline that says how to cut them up again.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedloom.engine.blocks import Block, Stored, blocks_in, file_of, joined
from fedloom.engine.compressed import KINDS, Compressed, Packed
from fedloom.weights import Weights

Tree = Any
_Outline = tuple[Any, ...]
_TYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    )
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_NUMBERS: dict[str, torch.dtype] = {"int": torch.int64, "float": torch.float64}


class CodecError(ValueError):
    """Bytes that `encode` did not write."""


def encode(tree: Tree, folder: Path | None = None) -> bytes:
    """The blocks that have a file in ``folder`` are named by their hashes, and left out."""
    leaves: list[Any] = []
    outline = _outline(tree, leaves, folder)
    columns = defaultdict(list)
    for leaf in map(_flat, leaves):
        columns[_NAMES[leaf.dtype]].append(leaf)
    tensors = {name: torch.cat(column) for name, column in columns.items()}
    return safetensors.torch.save(tensors | {"outline": _as_tensor(outline)})


def decode(data: bytes, most_values: float = math.inf, folder: Path | None = None) -> Tree:
    """``most_values`` bounds what packed and compressed tensors may grow into."""
    try:
        columns = safetensors.torch.load(data)
        outline = json.loads(columns.pop("outline").numpy().tobytes())
        tree = _rebuild(outline, columns, [most_values], folder)
    except Exception as error:
        raise CodecError(f"not an encoded tree: {error}") from error
    if any(len(column) for column in columns.values()):
        raise CodecError("not an encoded tree: it holds values that its outline does not name")
    return tree


def digest(tree: Tree) -> str:
    """The SHA-256 of its bytes."""
    return hashlib.sha256(encode(tree)).hexdigest()


def encoded_size(tree: Tree) -> int:
    """``len(encode(tree))``, from the shapes alone."""
    return _size(_outline(tree, [], None))


def settled(tree: Tree) -> tuple[Tree, bool]:
    """What `decode` would give for this tree, sharing its tensors; and whether it is all finite."""
    finite = True

    def visit(value: Any) -> Any:
        nonlocal finite
        if isinstance(value, Tensor):
            if value.requires_grad or not value.is_cpu:
                value = value.detach().cpu()
            # A finite sum proves that all terms are finite, and is far quicker to test.
            if value.is_floating_point() and not math.isfinite(value.sum()):
                finite = finite and bool(value.isfinite().all())
            return value.contiguous()
        if isinstance(value, Stored):
            finite = finite and all(block.finite for block in blocks_in(value))
            return value
        if isinstance(value, Mapping):
            items = {key: visit(each) for key, each in value.items()}
            return Weights(items) if isinstance(value, Weights) else items
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(visit, value))
        if isinstance(value, Packed):
            return value.values.to("cpu", torch.int32).contiguous()
        if isinstance(value, Compressed):
            return value.restore(value.shape, *visit(value.pieces))
        if isinstance(value, float):
            finite = finite and math.isfinite(value)
            return float(value)
        if value is None or isinstance(value, int | str):
            return value
        raise _foreign(value)

    return visit(tree), finite


def _foreign(value: object) -> TypeError:
    return TypeError(
        f"states and messages cannot hold a {type(value).__name__}. Use tensors, numbers, "
        "strings, and dicts, lists and tuples of them."
    )


def _outline(value: Any, leaves: list[Any], folder: Path | None) -> _Outline:
    if isinstance(value, Tensor):
        leaves.append(value)
        return (_type_name(value.dtype), *value.shape)
    if isinstance(value, Stored):
        return ("stored", *(_outline(block, leaves, folder) for block in blocks_in(value)))
    if isinstance(value, Block):
        if value.file is None or value.file.parent != folder:
            return _outline(value.tensors(), leaves, folder)
        layout = value.layout.items()
        return ("file", value.hash, *((n, _type_name(t), shape) for n, (t, shape) in layout))
    if isinstance(value, Mapping):
        if not all(type(key) in (str, int) for key in value):
            raise TypeError("the keys of states and messages must be strings or whole numbers")
        items = ((key, _outline(each, leaves, folder)) for key, each in value.items())
        return ("weights" if isinstance(value, Weights) else "dict", *items)
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return (kind, *(_outline(each, leaves, folder) for each in value))
    if isinstance(value, Packed):
        leaves.append(value)
        return ("packed", value.bits, *value.values.shape)
    if isinstance(value, Compressed):
        return (value.kind, ("plain", value.shape), _outline(value.pieces, leaves, folder))
    if value is None or isinstance(value, bool | str):
        return ("plain", value)
    if isinstance(value, int | float):
        # Numbers stay out of the outline, so that a message's size does not depend on them.
        leaves.append(value)
        return ("int" if isinstance(value, int) else "float",)
    raise _foreign(value)


def _type_name(dtype: torch.dtype) -> str:
    return "bool" if dtype == torch.bool else _NAMES[dtype]


def _flat(leaf: Any) -> Tensor:
    if isinstance(leaf, int | float):
        return torch.tensor([leaf], dtype=torch.int64 if isinstance(leaf, int) else torch.float64)
    if isinstance(leaf, Tensor) and leaf.dtype != torch.bool:
        return leaf.detach().cpu().reshape(-1)
    values, bits = (leaf.values, leaf.bits) if isinstance(leaf, Packed) else (leaf, 1)
    numbers = values.cpu().reshape(-1).int().numpy()
    planes = [np.packbits((numbers >> bit).astype(np.uint8) & 1) for bit in range(bits)]
    return torch.from_numpy(np.concatenate(planes))


def _rebuild(
    outline: list[Any], columns: dict[str, Tensor], room: list[float], folder: Path | None
) -> Tree:
    def inner(each: list[Any]) -> Tree:
        return _rebuild(each, columns, room, folder)

    def block(each: list[Any]) -> Block:
        # Without a folder, as for a site's reply, "file" is no kind that is known.
        if each[0] != "file" or folder is None:
            return Block.of(inner(each))
        layout = {n: (getattr(torch, dtype), tuple(shape)) for n, dtype, shape in each[2:]}
        return Block(layout, file_of(folder, each[1]))

    def reserve(shape: list[int]) -> int:
        room[0] -= (count := math.prod(shape))
        if count < 0 or room[0] < 0:
            raise ValueError("it would grow past the limit")
        return count

    def cut(column: str, count: int) -> Tensor:
        if not 0 <= count <= len(columns[column]):
            raise ValueError("it is shorter than its outline")
        head, columns[column] = columns[column][:count], columns[column][count:]
        return head

    def unpack(bits: int, shape: list[int]) -> Tensor:
        count = reserve(shape)
        if not 1 <= bits <= 31:
            raise ValueError("it has no such packing")
        planes = cut("uint8", bits * -(-count // 8)).view(bits, -(-count // 8)).numpy()
        numbers = np.zeros(count, np.int32)
        for bit, plane in enumerate(planes):
            numbers |= np.unpackbits(plane, count=count).astype(np.int32) << bit
        return torch.from_numpy(numbers).view(shape)

    kind, *rest = outline
    if kind in _TYPES:
        return cut(kind, math.prod(rest)).view(rest).clone()
    if kind in ("dict", "weights"):
        items = {key: inner(each) for key, each in rest}
        return Weights(items) if kind == "weights" else items
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(inner, rest))
    if kind == "stored":
        return joined(map(block, rest))
    if kind == "bool":
        return unpack(1, rest).bool()
    if kind == "packed":
        return unpack(rest[0], rest[1:])
    if kind in KINDS:
        reserve(rest[0][1])
        return KINDS[kind].restore(tuple(rest[0][1]), *inner(rest[1]))
    if kind == "plain":
        return rest[0]
    return cut(_NAMES[_NUMBERS[kind]], 1).item()


def _as_tensor(outline: _Outline) -> Tensor:
    text = json.dumps(outline, separators=(",", ":")).encode()
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


@lru_cache(maxsize=1024)
def _size(outline: _Outline) -> int:
    lengths: dict[str, int] = defaultdict(int)

    def count(kind: str, *rest: Any) -> None:
        if kind in _TYPES:
            lengths[kind] += math.prod(rest)
        elif kind in ("bool", "packed"):
            bits, *shape = rest if kind == "packed" else (1, *rest)
            lengths["uint8"] += bits * -(-math.prod(shape) // 8)
        elif kind in _NUMBERS:
            lengths[_NAMES[_NUMBERS[kind]]] += 1
        elif kind != "plain":
            for each in rest:
                count(*(each[1] if kind in ("dict", "weights") else each))

    count(*outline)
    blanks = {name: torch.empty(length, dtype=_TYPES[name]) for name, length in lengths.items()}
    return len(safetensors.torch.save(blanks | {"outline": _as_tensor(outline)}))
