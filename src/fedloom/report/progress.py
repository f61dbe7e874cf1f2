"""A run's progress on standard error: a bar in a terminal, and plain lines elsewhere."""

import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fedloom.experiment.observer import Observer
from fedloom.report.text import duration, percent, printable

_SECONDS_BETWEEN_LINES = 1.0


class ProgressDisplay(Observer):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar: Progress | None = None

    def start(self, done: int, rounds: int, description: str) -> None:
        self.close()
        self.note(description + (f", going on after round {done}." if done else "."))
        self._first, self._rounds, self._accuracy = done, rounds, ""
        self._started, self._printed = time.monotonic(), float("-inf")
        if self._console.is_terminal or self._console.is_jupyter:
            columns = TextColumn("round"), MofNCompleteColumn(), BarColumn()
            status = TextColumn("{task.description}", markup=False)
            # Redirecting the streams would tie the forked workers to the bar's lock.
            self._bar = Progress(
                *columns,
                status,
                console=self._console,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._task = self._bar.add_task("", total=rounds, completed=done)
            self._bar.start()

    def round(self, line: dict[str, Any]) -> None:
        done, now = line["round"], time.monotonic()
        if "accuracy" in line:
            self._accuracy = f"accuracy {percent(line['accuracy'])}  "
        left = (now - self._started) / (done - self._first) * (self._rounds - done)
        status = f"{self._accuracy}{duration(left)} left"
        if self._bar is not None:
            self._bar.update(self._task, completed=done, description=status)
        elif done == self._rounds or now - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = now
            self.note(f"round {done}/{self._rounds}  {status}")

    def note(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
