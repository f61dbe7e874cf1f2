"""How a run tells of its progress."""

from typing import Any


class Observer:
    """Hears of a run's progress. This one stays silent."""

    def plan(self, runs: int) -> None:
        """A comparison of this many runs begins."""

    def more(self, runs: int) -> None:
        """The comparison needs this many runs beyond its plan."""

    def next_run(self, label: str) -> None:
        """One of a comparison's runs begins, or is found to be finished."""

    def watch(self, key: str) -> None:
        """The next run is judged by this key of its rounds' lines."""

    def scored(self, summary: dict[str, Any]) -> None:
        """A comparison's run has its result, after any finishing steps."""

    def reused(self, rounds: int) -> None:
        self.note(f"This run has finished its {rounds} rounds. Nothing is left to do.")

    def limit(self, seconds: float | None) -> None:
        """The run that starts next ends after so many simulated seconds, if not sooner."""

    def start(self, done: int, rounds: int, description: str) -> None:
        pass

    def round(self, line: dict[str, Any]) -> None:
        pass

    def note(self, text: str) -> None:
        pass

    def saved(self) -> None:
        """A checkpoint has been written."""
