"""Cryptographic randomness: the key stream of AES-256 in counter mode, and noise made from it."""

import math

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

CHUNK = 1 << 15
"""Words that are made at a time, so that they stay in the cache."""
_ZEROS = memoryview(bytes(4 * CHUNK))


class Keystream:
    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def bytes(self, count: int) -> bytes:
        return self._cipher.update(bytes(count))

    def words(self, count: int, buffer: NDArray[np.uint8]) -> NDArray[np.uint32]:
        """At most `CHUNK` of them, in a buffer that has 16 bytes to spare."""
        self._cipher.update_into(_ZEROS[: 4 * count], buffer.data)
        return buffer[: 4 * count].view("<u4")

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Strictly between 0 and 1, with 52 random bits."""
        return np.asarray(((np.frombuffer(self.bytes(8 * count), "<u8") >> 12) + 0.5) / 2**52)

    def normal(self, count: int) -> Tensor:
        """In float64, by Box and Muller's method."""
        radii, angles = torch.from_numpy(self.uniform(count + count % 2)).view(2, -1)
        radii, angles = radii.log_().mul_(-2).sqrt_(), angles.mul_(math.tau)
        return torch.stack([angles.cos(), angles.sin()]).mul_(radii).view(-1)[:count]

    def discrete_normal(self, count: int, deviation: float) -> NDArray[np.int64]:
        """Whole numbers, with chances in proportion to exp(-x^2 / (2 deviation^2)).

        They are drawn by rejection from a discrete Laplace distribution (Canonne et al., 2020).
        """
        scale, kept = math.floor(deviation) + 1, np.empty(0, np.int64)
        while (lacking := count - len(kept)) > 0:
            first, second, chance = self.uniform(3 * (lacking + 16)).reshape(3, -1)
            drawn = np.floor(-scale * np.log(first)) - np.floor(-scale * np.log(second))
            gap = (np.abs(drawn) - deviation**2 / scale) / deviation
            kept = np.append(kept, drawn[chance < np.exp(-(gap**2) / 2)].astype(np.int64))
        return kept[:count]
