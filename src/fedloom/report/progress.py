"""A run's progress on standard error: a bar in a terminal, and plain lines elsewhere."""

import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fedloom.experiment.observer import Observer
from fedloom.report.metrics import Metric
from fedloom.report.text import duration, one_line, printable
from fedloom.tasks.forms import split_form

_SECONDS_BETWEEN_LINES = 1.0


class ProgressDisplay(Observer):
    _unit = "round"

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar: Progress | None = None
        self._until: float | None = None

    def limit(self, seconds: float | None) -> None:
        self._until = seconds

    def _last_round(self, line: dict[str, Any]) -> float:
        """With a limit in simulated time, an estimate."""
        if not (self._until and (now := line["simulated_seconds"])):
            return self._rounds
        return float(min(self._rounds, line["round"] * max(1, self._until / now)))

    def start(self, done: int, rounds: int, description: str) -> None:
        self.note(description + (f", going on after {self._unit} {done}." if done else "."))
        self._open(done, rounds, transient=False)

    def round(self, line: dict[str, Any]) -> None:
        pace = (time.monotonic() - self._started) / (line["round"] - self._first)
        self._show(line, "", pace * (self._last_round(line) - line["round"]))

    def _open(self, done: int, rounds: int, transient: bool) -> None:
        self.close()
        self._first, self._rounds, self._results = done, rounds, ""
        self._started = self._printed = time.monotonic()
        if self._console.is_terminal or self._console.is_jupyter:
            columns = TextColumn(self._unit), MofNCompleteColumn(), BarColumn()
            # Redirecting the streams would tie the forked workers to the bar's lock.
            self._bar = Progress(
                *columns,
                TextColumn("{task.description}", markup=False),
                console=self._console,
                transient=transient,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._task = self._bar.add_task("", total=rounds, completed=done)
            self._bar.start()

    def _show(self, line: dict[str, Any], prefix: str, seconds_left: float) -> None:
        self._results = self._metrics(line) or self._results
        status = f"{prefix}{self._results}{duration(seconds_left)} left"
        if self._bar is None:
            self._print(line["round"], status)
        else:
            total = round(self._last_round(line))
            self._bar.update(self._task, completed=line["round"], total=total, description=status)

    def _metrics(self, line: dict[str, Any]) -> str:
        # A round's line has the local form of only the headline and the chosen metric.
        watched = [Metric(k) for k in line if f"local_{k}" in line and type(line[k]) is float]
        return "".join(f"{m.words} {m.text(line[m.key])}  " for m in watched)

    def _print(self, done: int, status: str) -> None:
        if done == self._rounds or time.monotonic() - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            self.note(f"{self._unit} {done}/{self._rounds}  {status}")

    def note(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


class ZooDisplay(ProgressDisplay):
    _unit = "shard"


class ComparisonDisplay(ProgressDisplay):
    """One bar for the present run and the time left of all; or one plain line for each run."""

    def __init__(self) -> None:
        super().__init__()
        self._told: set[str] = set()

    def plan(self, runs: int) -> None:
        self._runs, self._number, self._trained, self._began = runs, 0, 0, time.monotonic()

    def more(self, runs: int) -> None:
        self._runs += runs

    def next_run(self, label: str) -> None:
        self._number += 1
        self._left: float | None = None
        self._label = f"run {self._number}/{self._runs}  {one_line(label)}"

    def watch(self, key: str) -> None:
        self._shown = key

    def _metrics(self, line: dict[str, Any]) -> str:
        """While a method is tuned, its results on test data stay out of sight."""
        if line.get(self._shown) is None:
            return ""
        key = self._shown.removeprefix("validation_")
        form, name = split_form(key)
        metric = Metric(name, form=form)
        words = "validation " * (key != self._shown) + metric.words
        return f"{words} {metric.text(line[self._shown])}  "

    def reused(self, rounds: int) -> None:
        pass

    def start(self, done: int, rounds: int, description: str) -> None:
        self._trained += 1
        self._open(done, rounds, transient=True)

    def round(self, line: dict[str, Any]) -> None:
        share = line["round"] / self._last_round(line)
        pace = (time.monotonic() - self._began) / (self._trained - 1 + share)
        self._left = pace * (self._runs - self._number + 1 - share)
        self._show(line, f"{self._label}  ", self._left)

    def scored(self, summary: dict[str, Any]) -> None:
        if self._bar is None and self._left is not None:
            self.note(f"{self._label}  {self._metrics(summary)}{duration(self._left)} left")

    def _print(self, done: int, status: str) -> None:
        if done < self._rounds and time.monotonic() - self._printed >= 30:
            self._printed = time.monotonic()
            self.note(f"round {done}/{self._rounds} of {status}")

    def note(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            super().note(text)
