"""A run's progress: a bar in a terminal or a notebook, and else plain lines."""

import html
import time
from importlib import import_module
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fedloom.experiment.observer import Observer
from fedloom.report.metrics import Metric
from fedloom.report.text import duration, one_line, printable
from fedloom.tasks.forms import split_form

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_FRAMES = 1.0, 0.2


class _TerminalBar:
    def __init__(self, console: Console, unit: str, transient: bool) -> None:
        columns = TextColumn(unit), MofNCompleteColumn(), BarColumn()
        # Redirecting the streams would tie the forked workers to the bar's lock.
        self._progress = Progress(
            *columns,
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=transient,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("")

    def update(self, done: int, total: int, status: str) -> None:
        self._progress.update(self._task, completed=done, total=total, description=status)
        self._progress.start()

    def stop(self) -> None:
        self._progress.stop()


class _NotebookBar:
    """One output that is rewritten in place. Rich's bar would need ipywidgets."""

    def __init__(self, unit: str) -> None:
        self._unit, self._drawn = unit, 0.0
        self._output = import_module("IPython.display").display({}, raw=True, display_id=True)

    def update(self, done: int, total: int, status: str) -> None:
        text = printable(f"{self._unit} {done}/{total}  {status}")
        bar = f'<progress value="{done}" max="{total}"></progress> {html.escape(text)}'
        self._latest = {"text/plain": text, "text/html": bar}
        if time.monotonic() - self._drawn >= _SECONDS_BETWEEN_FRAMES:
            self.stop()

    def stop(self) -> None:
        self._drawn = time.monotonic()
        self._output.update(self._latest, raw=True)


class ProgressDisplay(Observer):
    _unit = "round"

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar: _TerminalBar | _NotebookBar | None = None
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
        self._first, self._rounds, self._results = done, rounds, ""
        self._started = self._printed = time.monotonic()
        if self._console.is_jupyter:
            self._bar = self._bar or _NotebookBar(self._unit)
        elif self._console.is_terminal:
            self.close()
            self._bar = _TerminalBar(self._console, self._unit, transient)
        if self._bar is not None:
            self._bar.update(done, rounds, "")

    def _show(self, line: dict[str, Any], prefix: str, seconds_left: float) -> None:
        self._results = self._metrics(line) or self._results
        status = f"{prefix}{self._results}{duration(seconds_left)} left"
        if self._bar is None:
            self._print(line["round"], status)
        else:
            self._bar.update(line["round"], round(self._last_round(line)), status)

    def _metrics(self, line: dict[str, Any]) -> str:
        # A round's line has the local form of only the headline and the chosen metric.
        watched = [Metric(k) for k in line if f"local_{k}" in line and type(line[k]) is float]
        return "".join(f"{m.words} {m.text(line[m.key])}  " for m in watched)

    def _print(self, done: int, status: str) -> None:
        if done == self._rounds or time.monotonic() - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            self.note(f"{self._unit} {done}/{self._rounds}  {status}")

    def note(self, text: str) -> None:
        if self._console.is_jupyter:
            print(printable(text), flush=True)
        else:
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
