"""What a tracking service must be able to do."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from fedloom.errors import lacks_extra

Numbers = Mapping[str, float]
PROJECT = "fedloom"
"""Where a service files the runs, unless its own settings name another place."""


@dataclass(frozen=True)
class Subject:
    """The run that is tracked."""

    folder: Path
    id: str
    """It stays when the run goes on or moves, and a restart draws another."""
    name: str
    group: str
    """The name of the command's folder, which the runs of a comparison share."""
    settings: Mapping[str, Any]
    """By dotted key."""


class Tracker:
    """Making one imports its library and reaches its service. It follows one run at a time."""

    service: ClassVar[str]
    extra: ClassVar[str]

    def open(self, run: Subject) -> int:
        """Begin the run's log, or go on with it. Returns the last round that it holds."""
        raise NotImplementedError

    def log(self, rounds: Mapping[int, Numbers]) -> None:
        raise NotImplementedError

    def close(self, rounds: int, results: Numbers | None) -> None:
        """A run that did not finish has no results."""
        raise NotImplementedError

    @property
    def place(self) -> str:
        """Where the open log is."""
        raise NotImplementedError

    def library(self, module: str) -> Any:
        try:
            return import_module(module)
        except ImportError:
            raise lacks_extra(f"Logging to {self.service}", self.extra) from None
