"""A party's audit log. It only grows, and each line's hash covers all the lines before it."""

import hashlib
import json
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedloom.errors import InputError
from fedloom.files import write_atomically

FORMAT, MARK, NAME, HEAD = 1, "fedloom_log_format", "log.jsonl", "log.head"
Entry = dict[str, Any]
_LONGEST_LINE = 1 << 18


@dataclass(frozen=True)
class Log:
    entries: list[Entry]
    """Oldest first. Each has a ``time``, an ``event`` and a ``hash``."""
    fault: str | None
    """What shows that the log was changed, if anything does."""

    def traffic(self, run: str | None = None) -> dict[str, int]:
        """The sizes of the requests (``down``) and of the replies (``up``), of one run or all."""
        own = [each for each in self.entries if run in (None, each.get("run"))]
        return {way: sum(each.get(way, 0) for each in own) for way in ("down", "up")}


class Logbook:
    def __init__(self, folder: Path) -> None:
        self._path, self._head = folder / NAME, folder / HEAD

    def add(self, event: str, **fields: Any) -> Entry:
        """When this returns, the line is on disk."""
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        with self._locked(), self._path.open("a+b") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_LINE))
            *lines, torn = (tail := file.read()).split(b"\n")
            # A line that a crash cut short was never acted on.
            file.truncate(start + len(tail) - len(torn))
            # The chain goes on from the head, so that lines cut from the end stay missing.
            before = self._head.read_text("ascii", "replace") if self._head.exists() else ""
            before = (_following(lines[-1], before) if lines else None) or before
            entry: Entry = (
                ({} if lines else {MARK: FORMAT}) | {"time": time, "event": event} | fields
            )
            line, digest = _line(entry, before)
            file.write(line + b"\n")
            file.flush()
            os.fsync(file.fileno())
            write_atomically(self._head, digest)
        return entry

    def read(self) -> Log:
        with self._locked():
            lines = self._path.read_bytes().split(b"\n")[:-1] if self._path.exists() else []
            head = self._head.read_text("ascii", "replace") if self._head.exists() else ""
        entries = [_parsed(line) for line in lines]
        if entries and isinstance(own := entries[0].get(MARK), int) and own > FORMAT:
            raise InputError(f"{self._path} was written by a later fedloom. Upgrade fedloom.")
        hashes = ["", *(str(entry.get("hash")) for entry in entries)]
        broken = (n + 1 for n, line in enumerate(lines) if not _following(line, hashes[n]))
        fault = None
        if number := next(broken, None):
            fault = f"Line {number:,} of {self._path} was changed, or lines before it were removed."
        elif head not in hashes[-2:]:
            fault = f"{self._path} does not end where {HEAD} says: lines were removed or added."
        return Log([each for each in entries if each.keys() >= {"time", "event"}], fault)

    def _locked(self) -> FileLock:
        return FileLock(self._path.with_name(".log.lock"))


def _line(entry: Entry, before: str) -> tuple[bytes, str]:
    digest = hashlib.sha256((before + json.dumps(entry)).encode()).hexdigest()
    return json.dumps(entry | {"hash": digest}).encode(), digest


def _parsed(line: bytes) -> Entry:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        return {}


def _following(line: bytes, before: str) -> str | None:
    """The line's hash, if it is the sound successor of the line whose hash is ``before``."""
    wanted, digest = _line({k: v for k, v in _parsed(line).items() if k != "hash"}, before)
    return digest if line == wanted else None
