"""Tensors that travel in a smaller form, and arrive as plain ones."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Packed:
    """Whole numbers below 2**bits, which travel in that many bits each and arrive as int32."""

    values: Tensor
    bits: int

    def __post_init__(self) -> None:
        values = self.values
        if values.is_floating_point() or not 1 <= self.bits <= 31:
            raise ValueError("Packed takes whole numbers, in 1 to 31 bits")
        if values.numel() and not 0 <= int(values.min()) <= int(values.max()) < 1 << self.bits:
            raise ValueError(f"these values do not fit in {self.bits} bits")


@dataclass(frozen=True, eq=False)
class Compressed:
    """``pieces`` are what travels."""

    kind: ClassVar[str]
    shape: tuple[int, ...]
    pieces: tuple[Any, ...]

    @staticmethod
    def restore(shape: tuple[int, ...], *pieces: Any) -> Tensor:
        raise NotImplementedError


class Sparse(Compressed):
    """Some values and their places: packed indices or a bitmap, whichever is smaller."""

    kind = "sparse"

    @classmethod
    def of(cls, tensor: Tensor, chosen: Tensor) -> "Sparse":
        indices, bits = chosen.nonzero()[:, 0], max(1, (tensor.numel() - 1).bit_length())
        places = Packed(indices, bits) if len(indices) * bits < tensor.numel() else chosen
        return cls(tuple(tensor.shape), (tensor.flatten()[indices], places))

    @staticmethod
    def restore(shape: tuple[int, ...], *pieces: Any) -> Tensor:
        values, places = pieces
        dense: Tensor = values.new_zeros(math.prod(shape))
        dense[places] = values
        return dense.view(shape)


class Signs(Compressed):
    """A bit for each value, and the mean of their sizes."""

    kind = "signs"

    @classmethod
    def of(cls, tensor: Tensor) -> Any:
        return cls(tuple(tensor.shape), (tensor.abs().mean(), tensor.flatten() >= 0))

    @staticmethod
    def restore(shape: tuple[int, ...], *pieces: Any) -> Tensor:
        scale, positive = pieces
        return torch.where(positive, scale, -scale).view(shape)


KINDS = {kind.kind: kind for kind in (Sparse, Signs)}
