"""When to checkpoint a run, and which checkpoint to go on from."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fedloom.engine.rounds import Progress
from fedloom.engine.store import Store
from fedloom.engine.world import Pace
from fedloom.errors import RunError
from fedloom.experiment.folder import Journal, RunFolder
from fedloom.experiment.observer import Observer

_QUICK, _MOST_PATIENCE = 0.1, 12
"""A save that takes longer than these seconds puts the next off in proportion, up to a limit."""
_JOURNALS = "metrics.jsonl", "ledger.jsonl"


@dataclass
class Notebook:
    """What the runner keeps beside the engine's state."""

    scaling: list[list[float]] | None = None
    evaluation_bytes: int = 0
    left_out: int = 0
    missed: int = 0
    seconds: float = 0.0
    finished: bool = False
    """Whether the method's finishing phases have run."""
    ending: dict[str, Any] = field(default_factory=dict)
    """The settings that only they and the predictors read."""
    journals: dict[str, int] = field(default_factory=dict)


class Checkpoints:
    """Opens at the newest good checkpoint that a run of ``rounds`` rounds can go on from."""

    def __init__(
        self, folder: RunFolder, rounds: int, ending: dict[str, Any], pace: Pace, observer: Observer
    ) -> None:
        self.store = Store(folder.path / "checkpoint", pace.memory_budget)
        self.progress, self.notebook = Progress(), Notebook()
        damage = []
        for manifest in self.store.manifests():
            try:
                saved = self.store.resume(manifest)
            except OSError as error:
                damage.append(str(error))
                continue
            progress, notebook = Progress.from_data(saved["engine"]), Notebook(**saved["runner"])
            # More rounds, or another ending, go on from before the finishing phases.
            if not notebook.finished or (progress.rounds >= rounds and notebook.ending == ending):
                self.progress, self.notebook = progress, notebook
                break
        else:
            if damage:
                raise RunError(
                    f"The checkpoint cannot be read, and no earlier one is left: {damage[0]}. "
                    "Restore the folder from a copy, or start again with --restart."
                )
        if damage:
            observer.note(f"{damage[0]}. Going on from the checkpoint before it.")
        self.notebook.ending = ending
        self._folder, self._saved_at = folder, time.monotonic()
        self._pace, self._observer, self._patience = pace, observer, 1.0
        self._journals: dict[str, Journal] = {}

    def journal(self, name: str) -> Journal:
        if name not in self._journals:
            length = self.notebook.journals.get(name, 0)
            self._journals[name] = Journal(self._folder.path / name, length)
        return self._journals[name]

    def save(self) -> None:
        start = time.monotonic()
        self.notebook.journals = {name: self.journal(name).sync() for name in _JOURNALS}
        self.store.save({"engine": self.progress.as_data(), "runner": vars(self.notebook)})
        self._saved_at = time.monotonic()
        self._patience = min(max(1, (self._saved_at - start) / _QUICK), _MOST_PATIENCE)
        self._observer.saved()

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= self._pace.checkpoint_seconds * self._patience:
            self.save()

    def close(self) -> None:
        files: list[Any] = [self.store, *self._journals.values()]
        for file in files:
            # On a full disk, what cannot be flushed comes after the last checkpoint anyway.
            with suppress(OSError):
                file.close()
