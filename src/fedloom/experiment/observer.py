"""How a run tells of its progress."""

from typing import Any


class Observer:
    """Hears of a run's progress. This one stays silent."""

    def start(self, done: int, rounds: int, description: str) -> None:
        pass

    def round(self, line: dict[str, Any]) -> None:
        pass

    def note(self, text: str) -> None:
        pass

    def saved(self) -> None:
        """A checkpoint has been written."""
