"""Slow conversions, done once and kept in the data folder."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedloom.data.cache import data_folder, stamp
from fedloom.data.catalogue.archives import reading
from fedloom.data.dataset import Array
from fedloom.data.npz import read_npz
from fedloom.errors import InputError

VERSION = 1
"""Goes up whenever a conversion's result changes."""


def converted(
    dataset: str, path: Path, convert: Callable[[Path], dict[str, Array]]
) -> dict[str, Array]:
    """What ``convert`` makes of the file. Where that cannot be kept, it is made every time."""
    kept = data_folder() / "converted" / f"{dataset}-v{VERSION}-{stamp([path])[:16]}.npz"
    with ExitStack() as stack:
        with suppress(OSError):
            if not kept.exists():
                kept.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(kept.with_suffix(".lock")))
        # A copy that is missing or damaged is made again.
        with suppress(InputError):
            return read_npz(kept)
        print(f"Converting {path}", file=sys.stderr)
        with reading(path):
            arrays = convert(path)
        try:
            _keep(arrays, kept)
        except OSError as error:
            print(f"The result cannot be kept in {kept.parent}: {error.strerror}", file=sys.stderr)
        return arrays


def _keep(arrays: dict[str, Array], kept: Path) -> None:
    draft = kept.with_suffix(f".{os.getpid()}.draft")
    try:
        with draft.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
        draft.replace(kept)
    finally:
        draft.unlink(missing_ok=True)
