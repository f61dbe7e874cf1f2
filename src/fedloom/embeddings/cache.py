"""Embeddings by the content of the weights and of each image, so that none is computed twice."""

import hashlib
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from rich.console import Console
from rich.progress import track

from fedloom.data.cache import data_folder
from fedloom.data.dataset import Array, Rows, Split
from fedloom.embeddings.backbones import Backbone
from fedloom.errors import InputError
from fedloom.files import write_atomically

CHUNK = 256
"""Images in a file, which is the most that a stopped pass loses."""
_LARGE_CHUNK = 1024
_CPU = torch.device("cpu")
EMBEDDING_DEVICE = ContextVar("EMBEDDING_DEVICE", default=_CPU)


@contextmanager
def embedding_on(device: torch.device) -> Iterator[None]:
    """Vectors that the cache lacks are computed there meanwhile."""
    token = EMBEDDING_DEVICE.set(device)
    try:
        yield
    finally:
        EMBEDDING_DEVICE.reset(token)


def embed(backbone: Backbone, split: Split, rows: Rows, bits: int) -> Array:
    folder = data_folder() / "embeddings" / backbone.identity
    keys = [_key(np.asarray(split.inputs[rows[i : i + 1]])) for i in range(len(rows))]
    found = dict(_cached(folder, set(keys)))
    missing = list(
        {key: row for key, row in zip(keys, rows, strict=True) if key not in found}.items()
    )
    # Small images leave the time to reading the weights, which a larger batch shares.
    device = EMBEDDING_DEVICE.get()
    batch_size = 64 if backbone.size <= 64 or device != _CPU else 8
    title = f"Embedding {len(missing):,} images at {backbone.size} x {backbone.size}"
    for start in _told(range(0, len(missing), CHUNK), title):
        names, chosen = zip(*missing[start : start + CHUNK], strict=True)
        pixels = torch.from_numpy(np.asarray(split.inputs[np.array(chosen)]).astype(np.float32))
        batches = (pixels / (2**bits - 1)).split(batch_size)
        vectors = torch.cat([backbone(batch.to(device)) for batch in batches]).cpu().numpy()
        _save(folder, b"".join(names), vectors)
        found.update(zip(names, vectors, strict=True))
    return np.stack([found[key] for key in keys])


def computed_once(
    identity: str, of_rows: Callable[[slice], Array], count: int, title: str
) -> Array:
    """Vectors that depend on their batch in the last bits, so only the same chunks are reused."""
    folder = data_folder() / "embeddings" / identity[:32]
    keys = [row.to_bytes(16) for row in range(count)]
    found = dict(_cached(folder, set(keys)))
    lacking = next((row for row, key in enumerate(keys) if key not in found), count)
    for start in _told(range(lacking, count, _LARGE_CHUNK), title):
        vectors = of_rows(rows := slice(start, start + _LARGE_CHUNK))
        _save(folder, b"".join(keys[rows]), vectors)
        found.update(zip(keys[rows], vectors, strict=True))
    return np.stack([found[key] for key in keys])


def _key(image: Array) -> bytes:
    content = f"{image.shape}{image.dtype.str}".encode() + image.tobytes()
    return hashlib.sha256(content).digest()[:16]


def _cached(folder: Path, wanted: set[bytes]) -> Iterator[tuple[bytes, Array]]:
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                keys = [key.tobytes() for key in file.get_tensor("keys")]
                if places := [place for place, key in enumerate(keys) if key in wanted]:
                    vectors = file.get_tensor("vectors")[places]
                    yield from zip((keys[place] for place in places), vectors, strict=True)
        except safetensors.SafetensorError:
            path.unlink()


def _save(folder: Path, keys: bytes, vectors: Array) -> None:
    tensors = {"keys": np.frombuffer(keys, np.uint8).reshape(-1, 16), "vectors": vectors}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        name = f"{hashlib.sha256(keys).hexdigest()[:24]}.safetensors"
        write_atomically(folder / name, safetensors.numpy.save(tensors))
    except OSError as error:
        raise InputError(
            f"Embeddings cannot be kept in {folder}: {error.strerror}. "
            "Set FEDLOOM_DATA to a folder that has room."
        ) from None


def _told(starts: range, title: str) -> Iterator[int]:
    if starts and sys.stderr.isatty():
        yield from track(starts, title, console=Console(stderr=True))
        return
    began = time.monotonic()
    for done, start in enumerate(starts):
        seconds = (time.monotonic() - began) * (len(starts) - done) / max(1, done)
        left = f", {timedelta(seconds=round(seconds))} left" * bool(done)
        print(f"{title}: {start:,} done{left}", file=sys.stderr, flush=True)
        yield start
