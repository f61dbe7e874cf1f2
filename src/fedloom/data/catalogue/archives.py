"""Reading from archives, within limits. A member's name never becomes a path."""

import lzma
import sqlite3
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedloom.errors import InputError

MAX_UNPACKED_BYTES = 1 << 30
"""For all that is read from one archive into memory."""

_DAMAGE = (
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    lzma.LZMAError,
    sqlite3.Error,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to parse into a message that names the file."""
    try:
        yield
    except _DAMAGE as error:
        raise InputError(
            f"{path} is damaged, or is not the publisher's file: {error}. "
            "Move it away, and it will be fetched again."
        ) from None


def check_unpacked(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes")


def tar_members(path: Path, names: list[str]) -> dict[str, bytes]:
    """The content of the named files, in whichever of the archive's folders they are."""
    found, size = {}, 0
    with tarfile.open(path, "r|gz") as archive:
        for member in archive:
            check_unpacked(size := size + tarfile.BLOCKSIZE + member.size)
            name = member.name.rpartition("/")[2]
            if name in names and member.isfile() and (file := archive.extractfile(member)):
                found[name] = file.read()
    if missing := [name for name in names if name not in found]:
        raise ValueError(f"it has no {missing[0]}")
    return found
