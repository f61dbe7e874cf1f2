"""Keyed randomness: a draw depends on what it is for, never on what was drawn before it."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

_HAS_MPS = torch.backends.mps.is_available()


@dataclass(frozen=True)
class Key:
    """A source of generators. ``key("shuffle", 3)`` derives an independent key."""

    digest: bytes = field(default=b"", repr=False)

    def __call__(self, *purpose: str | int) -> "Key":
        path = "".join(f"{len(text)}:{text}" for text in map(str, purpose))
        return Key(hashlib.blake2b(path.encode(), key=self.digest, digest_size=32).digest())

    @property
    def seed(self) -> int:
        return int.from_bytes(self.digest[:8], "little") >> 1

    def uniform(self) -> float:
        """One number on [0, 1)."""
        return (self.seed >> 10) / 2**53

    def numpy(self) -> np.random.Generator:
        """A generator that uses all 256 bits of the key. Secret noise must come from this one."""
        return np.random.default_rng(int.from_bytes(self.digest, "little"))

    def torch(self) -> "torch.Generator":
        """A CPU generator. PyTorch keeps only 32 bits of its seed."""
        return torch.Generator().manual_seed(self.seed)


def seed_globals(key: Key) -> None:
    torch.default_generator.manual_seed(key.seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(key.seed)
    if _HAS_MPS:
        torch.mps.manual_seed(key.seed)
    random.seed(key.seed)
    np.random.seed(key.seed % 2**32)


@contextmanager
def seeded(key: Key) -> Iterator[None]:
    """Key the global generators for code that we do not control, and put them back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        seed_globals(key)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
