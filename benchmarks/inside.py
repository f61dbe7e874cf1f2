"""Times rounds from inside this process, and stops before the last evaluation."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedloom.experiment.assemble import Assembly
from fedloom.experiment.hosts import Host
from fedloom.experiment.observer import Observer
from fedloom.experiment.runner import execute


class _Enough(Exception):
    pass


class _Stopwatch(Observer):
    def __init__(self, rounds: int) -> None:
        self.seconds: list[float] = []
        self._rounds = rounds

    def round(self, line: dict[str, Any]) -> None:
        self.seconds.append(line["seconds"])
        if len(self.seconds) == self._rounds:
            raise _Enough


def round_seconds(assembly: Assembly, workers: int) -> list[float]:
    """Of all rounds but the last, with checkpoints."""
    stopwatch = _Stopwatch(assembly.experiment.rounds - 1)
    with tempfile.TemporaryDirectory() as folder, suppress(_Enough):
        execute(assembly, Path(folder), stopwatch, Host(workers, "cpu"))
    return stopwatch.seconds
