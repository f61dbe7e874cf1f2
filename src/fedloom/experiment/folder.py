"""The run folder: its files, its lock and its format."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedloom.errors import InputError
from fedloom.files import write_json
from fedloom.keys import Key

FORMAT = 1
RESULTS = ("summary.json", "details.json", "model.safetensors", "report.html", "figures")
"""What a finished run has, and an unfinished one has not."""
_PROGRESS = (
    "checkpoint",
    "metrics.jsonl",
    "ledger.jsonl",
    "experiment.toml",
    "start.safetensors",
    "code",
)
_RECORD, _LOCK, _SECRET = "run.json", ".lock", ".secret-key"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def record(self) -> dict[str, Any] | None:
        """The format, the library versions and the identity of the run, if there is one."""
        if not (self.path / _RECORD).is_file():
            return None
        record: dict[str, Any] = self.read_json(_RECORD)
        if not isinstance(record, dict) or "fedloom_format" not in record:
            return None
        if record["fedloom_format"] > FORMAT:
            raise InputError(
                f"{self.path} has format {record['fedloom_format']}, and this fedloom reads up to "
                f"{FORMAT}. Upgrade fedloom."
            )
        return record

    def read_json(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except ValueError:
            raise InputError(f"{self.path / name} is damaged. Choose another --out.") from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Refuses a folder that holds other things, or that another process is writing."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if any(not p.name.startswith(".") for p in self.path.iterdir()) and not self.record():
                raise InputError(
                    f"{self.path} holds files that are not a fedloom run. Choose a new or empty "
                    "folder for --out."
                )
            # The wait lets the workers of a killed run, which share its lock, notice and exit.
            lock = FileLock(self.path / _LOCK).acquire(timeout=1)
        except Timeout:
            raise InputError(
                f"Another run is writing to {self.path}. Wait for it, or choose another --out."
            ) from None
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"--out: {self.path} cannot be a folder: {error.strerror}") from None
        with lock:
            yield

    def start(self, record: dict[str, Any]) -> dict[str, Any]:
        """Begin a new run. Files that fedloom did not write are left alone."""
        if (self.path / _RECORD).exists():
            # Noise that two runs share could be cancelled by subtracting their models.
            self.remove(*RESULTS, *_PROGRESS, _SECRET)
        versions = {name: version(name) for name in ("fedloom", "torch", "numpy", "safetensors")}
        record = {"fedloom_format": FORMAT, "versions": versions} | record
        write_json(self.path / _RECORD, record)
        return record

    def secret(self) -> Key:
        """The key of all secret noise. It is kept so that a resumed run draws the same."""
        path = self.path / _SECRET
        if not path.exists() or not path.stat().st_size:
            path.touch(mode=0o600)
            path.write_bytes(secrets.token_bytes(32))
        return Key(path.read_bytes())

    def remove(self, *names: str) -> None:
        for path in (self.path / name for name in names):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


class Journal:
    """A file of lines that grows with the run. A checkpoint records its length."""

    def __init__(self, path: Path, length: int) -> None:
        """Lines past ``length`` came after the checkpoint, and will be written again."""
        self._file = path.open("ab")
        self._file.truncate(min(length, self._file.tell()))
        self._file.seek(0, os.SEEK_END)

    def write(self, line: str) -> None:
        self._file.write(line.encode() + b"\n")

    def flush(self) -> None:
        self._file.flush()

    def sync(self) -> int:
        self._file.flush()
        os.fsync(self._file.fileno())
        return self._file.tell()

    def close(self) -> None:
        self._file.close()
