"""Fixed-point vectors, in the rings in which masks cancel.

Weights in float32 take 32 bits each. Bits take as many as their count needs. All other numbers take
256, half of them below the point, so that counts and statistics in float64 add up exactly.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedloom.engine.codec import Tree
from fedloom.engine.compressed import Packed
from fedloom.keys import Key
from fedloom.keystream import CHUNK, Keystream
from fedloom.parts.secure.layout import Leaf, Ring, filled, leaves

_LIMBS, _POINT = 8, 128
LARGEST_EXACT = 2.0**127


@dataclass(frozen=True)
class Terms:
    """What all the clients of one sum agree on."""

    layout: dict[str, Tree]
    """By channel, or by logged value."""
    scales: dict[str, float]
    """The same: what the weights are multiplied by, before they are rounded."""
    bits: int

    def size(self, ring: Ring) -> int:
        return sum(leaf.size for leaf, _ in leaves(self.layout) if leaf.ring == ring)


def scale_for(largest_sum: float, clients: int) -> float:
    """Each client's rounding may add one."""
    return (2**31 - 2 - clients) / largest_sum


def rounded(values: Tensor, scale: float, rng: np.random.Generator) -> NDArray[np.int64]:
    """Up or down by chance, so that small values are right on average."""
    scaled = np.multiply(values.numpy().ravel(), scale, dtype=np.float64)
    scaled += rng.random(len(scaled), np.float32)
    return np.asarray(np.floor(scaled, out=scaled), np.int64)


@dataclass
class Vector:
    terms: Terms
    words: NDArray[np.uint32]
    """The weights, and then the bits."""
    limbs: NDArray[np.int64]
    """A row for each exact number, with its lowest 32 bits first. Carries are made on reading."""

    @classmethod
    def of(cls, terms: Terms, payloads: Mapping[str, Tree], key: Key) -> "Vector":
        """What the client lacks is zero."""
        found: dict[Ring, list[Any]] = {"weights": [], "bits": [], "exact": []}
        rng = key.numpy()
        for name, layout in terms.layout.items():
            for leaf, value in leaves(layout, payloads.get(name)):
                if leaf.ring == "exact":
                    found["exact"] += _as_wide(value, leaf.size)
                elif value is None or leaf.ring == "bits":
                    found[leaf.ring].append(np.zeros(leaf.size) if value is None else value.ravel())
                else:
                    found["weights"].append(rounded(value, terms.scales[name], rng))
        pieces = [np.empty(0), *found["weights"], *found["bits"]]
        words = np.concatenate(pieces, dtype=np.int64, casting="unsafe").astype(np.uint32)
        limbs = np.frombuffer(b"".join(found["exact"]), "<u4").reshape(-1, _LIMBS)
        return cls(terms, words, limbs.astype(np.int64))

    @classmethod
    def arrived(cls, terms: Terms, words: tuple[Tensor, Tensor], limbs: Tensor) -> "Vector":
        return cls(terms, torch.cat(words).numpy().view(np.uint32), limbs.numpy().copy())

    def sent(self) -> tuple[tuple[Tensor, Packed], Tensor]:
        """What a running sum can add up, and the limbs, which it cannot."""
        words, cut = torch.from_numpy(self.words.view(np.int32)), self.terms.size("weights")
        bits = Packed(words[cut:] & (1 << self.terms.bits) - 1, self.terms.bits)
        return (words[:cut], bits), torch.from_numpy(self._carried().view(np.int32))

    def mask(self, keys: Mapping[bytes, bool]) -> None:
        """Adds the stream of each key that is true, and subtracts the others'."""
        streams = [(Keystream(key), np.add if adds else np.subtract) for key, adds in keys.items()]
        buffer = np.empty(4 * CHUNK + 16, np.uint8)
        for array in self.words, self.limbs.reshape(-1):
            for start in range(0, len(array), CHUNK):
                piece = array[start : start + CHUNK]
                for stream, apply in streams:
                    apply(piece, stream.words(len(piece), buffer), out=piece)

    def payloads(self) -> dict[str, Tree]:
        terms, cut, data = self.terms, self.terms.size("weights"), self._carried().tobytes()
        numbers = (data[at : at + 4 * _LIMBS] for at in range(0, len(data), 4 * _LIMBS))
        exact = [Fraction(int.from_bytes(n, "little", signed=True), 1 << _POINT) for n in numbers]
        bits = (self.words[cut:] & (1 << terms.bits) - 1).view(np.int32)
        rings = {"weights": self.words[:cut].view(np.int32), "bits": bits, "exact": exact}
        starts = dict.fromkeys(rings, 0)

        def reader(scale: float) -> Callable[[Leaf], Any]:
            def take(leaf: Leaf) -> Any:
                starts[leaf.ring] = stop = starts[leaf.ring] + leaf.size
                values: Any = rings[leaf.ring][stop - leaf.size : stop]  # type: ignore[index]
                if leaf.ring == "exact" and "float" in leaf.dtype:
                    return list(map(float, values))
                return values / scale if leaf.ring == "weights" else values

            return take

        return {n: filled(own, reader(terms.scales[n])) for n, own in terms.layout.items()}

    def _carried(self) -> NDArray[np.uint32]:
        limbs = self.limbs.copy()
        for place in range(_LIMBS - 1):
            limbs[:, place + 1] += limbs[:, place] >> 32
        return limbs.astype("<u4")


def unsigned(limbs: Tensor) -> Tensor:
    return limbs.long() & 0xFFFFFFFF


def empty_limbs(terms: Terms) -> Tensor:
    return torch.zeros(terms.size("exact"), _LIMBS, dtype=torch.int32)


def _as_wide(value: Any, size: int) -> Iterator[bytes]:
    numbers = value.flatten().tolist() if isinstance(value, Tensor) else [value or 0] * size
    for number in numbers:
        whole = number << _POINT if isinstance(number, int) else int(math.ldexp(number, _POINT))
        yield whole.to_bytes(4 * _LIMBS, "little", signed=True)
