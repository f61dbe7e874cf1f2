"""When to checkpoint a run, and which checkpoint to go on from."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fedloom.engine.parcel import Parcel
from fedloom.engine.releases import ReleaseLog
from fedloom.engine.rounds import Progress
from fedloom.engine.store import Store, manifests
from fedloom.engine.world import Pace
from fedloom.errors import RunError
from fedloom.experiment.folder import JOURNALS, RunFolder
from fedloom.experiment.journal import Journal, is_whole
from fedloom.experiment.observer import Observer

_QUICK, _MOST_PATIENCE = 0.1, 12
"""A save that takes longer than these seconds puts the next off in proportion, up to a limit."""


@dataclass
class Notebook:
    """What the runner keeps beside the engine's state."""

    scaling: list[list[float]] | None = None
    evaluation_bytes: int = 0
    left_out: int = 0
    missed: int = 0
    withheld: int = 0
    """The rounds in which a masked sum was not released."""
    seconds: float = 0.0
    finished: bool = False
    """Whether the method's finishing phases have run."""
    ending: dict[str, Any] = field(default_factory=dict)
    """The settings that only they and the predictors read."""
    journals: dict[str, int] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)
    """Of the journals, up to those lengths."""
    lost: dict[str, int] = field(default_factory=dict)
    """The journals that were deleted, each with the last round that it therefore lacks."""
    releases: int = 0
    """The length of the release log, which may since have grown but never shrunk."""
    best: dict[str, float] = field(default_factory=dict)
    """With patience: the best validation ``value``, its ``round``, and evaluations ``since``."""
    stopped: bool = False
    """Whether the patience has run out, so that no round follows however many are asked for."""
    recent: list[tuple[int, Parcel]] = field(default_factory=list)
    """The evaluations that may be averaged, each with its round."""


class Checkpoints:
    """Opens at the newest good checkpoint that a run of ``rounds`` rounds can go on from."""

    def __init__(
        self,
        folder: RunFolder,
        rounds: int,
        ending: dict[str, Any],
        pace: Pace,
        observer: Observer,
        finishes: bool = True,
    ) -> None:
        """``finishes`` says whether the method has phases after its last round."""
        self.store = Store(folder.path / "checkpoint", pace.memory_budget, observer.note)
        self._folder, self._saved_at = folder, time.monotonic()
        self._pace, self._observer, self._patience = pace, observer, 1.0
        self._journals: dict[str, Journal] = {}
        self.release_log: ReleaseLog | None = None
        self.progress, self.notebook = self._newest(rounds, ending, finishes)
        self.notebook.ending = ending
        if self.notebook.finished and self.notebook.checksums:
            self.store.complete_copies()
        for name, length in self.notebook.journals.items():
            if length and not (folder.path / name).exists():
                self.notebook.lost[name] = self.progress.rounds

    def _newest(
        self, rounds: int, ending: dict[str, Any], finishes: bool
    ) -> tuple[Progress, Notebook]:
        path, damage, cut = self._folder.path, list[str](), list[str]()
        for manifest in (every := manifests(path / "checkpoint")):
            try:
                saved = self.store.resume(manifest)
            except OSError as error:
                damage.append(str(error))
                continue
            progress, notebook = Progress.from_data(saved["engine"]), Notebook(**saved["runner"])
            # More rounds, or another ending, go on from before the finishing phases.
            more = progress.rounds < rounds and not notebook.stopped
            if notebook.finished and (more or notebook.ending != ending):
                if finishes or notebook.ending != ending:
                    continue
                notebook.finished = False
            if faults := self._cut_journals(notebook):
                cut = faults
                damage += faults
                continue
            if damage:
                self._observer.note(f"{damage[0]}. Going on from the checkpoint before it.")
            return progress, notebook
        if cut:
            raise RunError(
                f"{'. '.join(cut)}. Its lost lines cannot be rebuilt, but the models are whole. "
                "Restore the file from a copy, delete it to go on without those lines, or start "
                "again with --restart."
            )
        if every or (path / "summary.json").exists():
            cause = damage[0] if damage else f"a checkpoint is missing from {path / 'checkpoint'}"
            raise RunError(
                f"No checkpoint is left to go on from: {cause}. "
                "Restore the folder from a copy, or start again with --restart."
            )
        return Progress(), Notebook()

    def _cut_journals(self, notebook: Notebook) -> list[str]:
        return [
            f"{path} is damaged"
            for name, length in notebook.journals.items()
            if (path := self._folder.path / name).exists()
            and not is_whole(path, length, notebook.checksums.get(name))
        ]

    def journal(self, name: str) -> Journal:
        if name not in self._journals:
            length = self.notebook.journals.get(name, 0)
            self._journals[name] = Journal(self._folder.path / name, length)
        return self._journals[name]

    def save(self) -> None:
        start, notebook = time.monotonic(), self.notebook
        for name in JOURNALS:
            notebook.journals[name], notebook.checksums[name] = self.journal(name).sync()
        if self.release_log:
            notebook.releases = len(self.release_log.entries)
        self.store.save({"engine": self.progress.as_data(), "runner": vars(notebook)})
        if notebook.finished:
            self.store.copy_all()
        self._saved_at = time.monotonic()
        self._patience = min(max(1, (self._saved_at - start) / _QUICK), _MOST_PATIENCE)
        self._observer.saved()

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= self._pace.checkpoint_seconds * self._patience:
            self.save()

    def seal_journals(self) -> None:
        self._folder.files.update({name: self.journal(name).sync()[1] for name in JOURNALS})

    def close(self) -> None:
        files: list[Any] = [self.store, *self._journals.values()]
        for file in files:
            # On a full disk, what cannot be flushed comes after the last checkpoint anyway.
            with suppress(OSError):
                file.close()
