"""NumPy archives with MedMNIST's keys."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from fedloom.data.dataset import Array
from fedloom.data.limits import check_size
from fedloom.errors import InputError


def read_npz(path: Path) -> dict[str, Array]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                check_size(f"{path}: {member.filename}", member.file_size)
                with archive.open(member) as file:
                    key = member.filename.removesuffix(".npy")
                    arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read as an .npz file of plain arrays: {error}"
        ) from None
    return arrays
