"""NumPy's files of arrays. Nothing in them is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from fedloom.data.cache import gathered, stamp
from fedloom.data.dataset import Array
from fedloom.data.limits import MAX_ARRAY_BYTES, check_size
from fedloom.errors import InputError

_DAMAGE = EOFError, ValueError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error
_BLOCK_BYTES = 1 << 22
MAX_EXPANSION = 200
"""An archive that holds over 1 GiB may hold this many times its own size. Images reach about 5."""


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.infolist() if m.filename.endswith(".npy")]
            members = [m for m in members if not Path(m.filename).name.startswith(".")]
            total = sum(member.file_size for member in members)
            check_size(str(path), total, MAX_ARRAY_BYTES)
            if total > max(1 << 30, MAX_EXPANSION * path.stat().st_size):
                raise InputError(
                    f"{path} would unpack to {total / 2**30:,.1f} GiB, over the limit of "
                    f"{MAX_EXPANSION} times its size. If it is sound, save it uncompressed."
                )
            arrays = {}
            for member in members:
                key = member.filename.removesuffix(".npy")
                with archive.open(member) as file:
                    arrays[key] = _read(
                        file, member.file_size, f"{path}: {key}", stamp([path]) + key
                    )
            return arrays
    except (OSError, RuntimeError, *_DAMAGE) as error:
        raise InputError(f"{path} is damaged, or is not an .npz file: {error}") from None


def read_npy(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            return _read(file, path.stat().st_size, str(path), stamp([path]))
    except (OSError, *_DAMAGE) as error:
        raise InputError(f"{path} is damaged, or is not an .npy file: {error}") from None


def _read(file: IO[bytes], size: int, what: str, identity: str) -> Array:
    npy: Any = np.lib.format
    header = (
        npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    )
    shape, fortran, dtype = header(file)
    if dtype.hasobject:
        raise InputError(
            f"{what} holds pickled Python objects, which are never loaded because they can run "
            "code. Save it as numbers, or as text with .astype(str)."
        )
    rows, *rest = (shape[::-1] if fortran else shape) or (1,)
    row_bytes = math.prod(rest) * dtype.itemsize
    check_size(what, rows * row_bytes, MAX_ARRAY_BYTES)
    if rows * row_bytes > size - file.tell():
        raise InputError(f"{what} ends in row {(size - file.tell()) // row_bytes} of {rows}")

    def blocks() -> Iterator[Array]:
        step = max(1, _BLOCK_BYTES // max(1, row_bytes))
        for start in range(0, rows, step):
            count = min(step, rows - start)
            try:
                block = np.frombuffer(file.read(count * row_bytes), dtype).reshape(count, *rest)
            except _DAMAGE as error:
                raise InputError(
                    f"{what} is damaged in or before row {start + count - 1}: {error}"
                ) from None
            yield block

    if not rows * row_bytes:
        return np.empty(shape, dtype)
    array = gathered(what, (rows, *rest), dtype.newbyteorder("="), blocks, identity)
    return array.T if fortran else array.reshape(shape)
