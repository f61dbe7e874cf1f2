"""The files in which a site keeps its states of a run, and its latest reply."""

import hashlib
import re
from pathlib import Path

from fedloom.files import write_atomically

_CHECKED = b"fedloom sha256 "
"""Starts a state's or a reply's file, before its checksum. The oldest files have neither."""
_STATES = re.compile(r"([0-9]+)-[0-9a-f]+(\.reply)?")


def write_checked(path: Path, data: bytes) -> None:
    write_atomically(path, _CHECKED + hashlib.sha256(data).digest() + data)


def read_checked(path: Path) -> bytes | None:
    """``None`` if the file is missing or damaged."""
    content = path.read_bytes() if path.is_file() else b""
    if not content.startswith(_CHECKED):
        return content or None
    checksum, data = content[len(_CHECKED) :][:32], content[len(_CHECKED) + 32 :]
    return data if hashlib.sha256(data).digest() == checksum else None


def prune(folder: Path, keep_from: int) -> None:
    """Delete the replies, and the states of earlier rounds."""
    for file in list(folder.iterdir()):
        if (own := _STATES.fullmatch(file.name)) and (own[2] or int(own[1]) < keep_from):
            file.unlink()
