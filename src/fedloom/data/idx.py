"""A folder of IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from fedloom.data.dataset import Array
from fedloom.data.limits import check_size
from fedloom.errors import InputError

_NAME = re.compile(r"(?:^|[-_])(train|t10k|test)[-_](images|labels)[-_.]idx\d-ubyte(\.gz)?$", re.I)
_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def idx_files(folder: Path) -> dict[str, Path]:
    """The folder's IDX files, under MedMNIST's keys. An unpacked file wins over its archive."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and (match := _NAME.search(path.name)) and path.is_file():
            key = f"{match[1]}_{match[2]}".lower().replace("t10k", "test")
            other = found.setdefault(key, path)
            if other.name not in (path.name, path.name.removesuffix(match[3] or "")):
                raise InputError(
                    f"{folder} holds both {other.name} and {path.name}. "
                    "Keep each data set in a folder of its own."
                )
    return found


def read_idx(path: Path) -> Array:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            zeros, code, dimensions = struct.unpack(">HBB", file.read(4))
            if zeros or code not in _TYPES or not dimensions:
                raise ValueError("it does not start as an IDX file does")
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            dtype = np.dtype(_TYPES[code])
            check_size(str(path), math.prod(shape) * dtype.itemsize)
            array = np.empty(shape, dtype)
            buffer = array.reshape(-1).view(np.uint8)
            starts = range(0, array.nbytes, 1 << 20)
            size = sum(file.readinto(buffer[start : start + (1 << 20)].data) for start in starts)
            if size < array.nbytes:
                row = size * shape[0] // array.nbytes
                raise ValueError(f"it ends in row {row} of {shape[0]}")
            # Reading to the end also makes gzip verify its checksum.
            if file.read(1):
                raise ValueError(f"it holds more than the {shape[0]} rows that it declares")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}. Fetch the file again.") from None
    return array.astype(dtype.newbyteorder("="), copy=False)
