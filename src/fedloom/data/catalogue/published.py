"""What is known about a publisher's file, and the check of a copy against it."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedloom.data.cache import data_folder, stamp

REMEMBER_FROM_BYTES = 64 << 20


@dataclass(frozen=True)
class Published:
    name: str
    addresses: tuple[str, ...]
    """Tried in order."""
    checksums: tuple[str, ...]
    """As ``md5:...`` or ``sha256:...``. The publisher's comes first, then those of repackings.
    With none, the file must be a zip archive, whose members carry checksums of their own."""
    max_bytes: int = 1 << 30
    other_names: tuple[str, ...] = ()
    namesakes: tuple[str, ...] = ()
    """Checksums of other data sets' files that have the same name."""


def checksum(path: Path, like: str) -> str:
    """The file's checksum, by the algorithm that ``like`` names."""
    algorithm = like.partition(":")[0]
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return f"{algorithm}:{digest.hexdigest()}"


def remembered_checksum(path: Path, accepted: tuple[str, ...]) -> str:
    """As ``checksum``, but a large file that passed is not read again until it changes."""
    note = data_folder() / "checked" / stamp([path])
    with suppress(OSError, ValueError):
        if (found := note.read_text()) in accepted:
            return found
    found = checksum(path, accepted[0])
    if found in accepted and path.stat().st_size >= REMEMBER_FROM_BYTES:
        # A data folder may be read-only.
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(found)
    return found
