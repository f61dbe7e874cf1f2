"""Each round's numbers for TensorBoard."""

import time
from importlib import import_module
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from fedloom.experiment.observer import Observer


def log_to_tensorboard(observer: Observer, folder: Path) -> Observer:
    """An observer that tells ``observer`` everything, and logs to ``folder / "tensorboard"``."""
    return _Logger(observer, folder / "tensorboard")


class _Logger(Observer):
    """The usual writer keeps a thread and an open file, which forked workers would inherit and a
    failed run would leave behind. This one appends the same records, and holds nothing open."""

    def __init__(self, observer: Observer, folder: Path) -> None:
        self._observer, self._folder = observer, folder
        try:
            self._event = import_module("tensorboard.compat.proto.event_pb2").Event
            self._records = import_module("tensorboard.summary.writer.record_writer").RecordWriter
        except ImportError:
            raise InputError(
                "Logging to TensorBoard needs the extra `track`. In fedloom's folder, run: "
                "pip install '.[track]'"
            ) from None

    def plan(self, runs: int) -> None:
        self._observer.plan(runs)

    def next_run(self, label: str) -> None:
        self._observer.next_run(label)

    def reused(self, rounds: int) -> None:
        self._observer.reused(rounds)

    def start(self, done: int, rounds: int, description: str) -> None:
        self._observer.start(done, rounds, description)
        self._folder.mkdir(parents=True, exist_ok=True)
        # A killed run may have left half a record, so each launch has a file of its own.
        self._file = self._folder / f"events.out.tfevents.{time.time_ns()}.fedloom"
        self._append(file_version="brain.Event:2")
        # Readers drop what was logged from this step on: rounds that came after the checkpoint.
        self._append(step=done + 1, session_log={"status": "START"})

    def round(self, line: dict[str, Any]) -> None:
        self._observer.round(line)
        values = [
            {"tag": key, "simple_value": value}
            for key, value in line.items()
            if key != "round" and isinstance(value, int | float)
        ]
        self._append(step=line["round"], summary={"value": values})

    def note(self, text: str) -> None:
        self._observer.note(text)

    def saved(self) -> None:
        self._observer.saved()

    def _append(self, **fields: Any) -> None:
        event = self._event(wall_time=time.time(), **fields)
        with self._file.open("ab") as file:
            self._records(file).write(event.SerializeToString())
