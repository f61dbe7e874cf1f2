"""The runs of a comparison. A run's folder is named after all that decides its result."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from fedloom.errors import Diverged
from fedloom.experiment.assemble import Assembly, Given
from fedloom.experiment.follower import Follower
from fedloom.experiment.hosts import Host
from fedloom.experiment.identity import comparable
from fedloom.experiment.observer import Observer
from fedloom.experiment.results import Run
from fedloom.experiment.runner import execute
from fedloom.experiment.settings import Experiment
from fedloom.runtimes.side_by_side import Tell, side_by_side

T = TypeVar("T")
_SMALL_MODEL, _SMALL_DATA = 1 << 20, 1 << 28


@dataclass(frozen=True)
class Attempt:
    settings: dict[str, Any]
    """By dotted key, with every default filled in."""
    run: Run | None
    failure: str = ""

    def result(self, key: str) -> Any:
        return None if self.run is None else self.run.summary.get(key)


@dataclass(frozen=True)
class Place:
    """Where a comparison is written. A grid's cells keep their runs together, to share them."""

    out: Path
    top: Path
    apart: dict[str, Any]
    """The cell's settings that change a run's summary though not its training."""


@dataclass(frozen=True)
class Runner:
    given: Given
    observer: Observer
    host: Host

    def attempt(self, place: Place, name: str, experiment: Experiment, label: str) -> Attempt:
        """Run, resume or reuse. Changed settings, data or code lead to another folder."""
        assembly = self.host.assemble(experiment, self.given)
        table = assembly.experiment.table(defaults=True)
        settings = comparable(table) | {"rounds": experiment.rounds}
        identity = [name, settings, assembly.digests, _own_code(), place.apart]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
        plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40] or "method"
        folder = place.top / "runs" / plain / f"seed-{experiment.seed}-{digest}"
        self.observer.next_run(label)
        try:
            run = execute(assembly, folder, self.observer, self.host)
            if run.summary.keys().isdisjoint(("loss", assembly.experiment.evaluate.metric)):
                raise Diverged("The model's predictions are not finite.")
            self.observer.scored(run.summary)
            return Attempt(settings, Run(place.out / os.path.relpath(folder, place.out)))
        except Diverged as error:
            self.observer.note(f"{label}: {error.cause}")
            return Attempt(settings, None, error.cause)

    def each(self, jobs: Sequence[Callable[["Runner"], T]], small: bool) -> list[T]:
        """Small runs are quicker on a core each than on all cores in turn, with the same results.

        Objects from Python may note things in the caller's process, so their runs stay in it.
        """
        given, workers = self.given, self.host.workers
        plain = not (given.task or given.loss or given.metrics or given.parts)
        local = self.host.is_local and not isinstance(self.observer, Follower)
        if small and plain and local and 1 < workers <= len(jobs) / 2:
            apart = [partial(self._apart, job) for job in jobs]
            if (results := side_by_side(apart, workers, self._hear)) is not None:
                return results
        return [job(self) for job in jobs]

    def _apart(self, job: Callable[["Runner"], T], tell: Tell) -> T:
        observer = Observer()
        for name in (name for name in vars(Observer) if not name.startswith("_")):
            setattr(observer, name, lambda *terms, name=name: tell((name, terms)))
        return job(Runner(self.given, observer, Host(1, "cpu")))

    def _hear(self, news: tuple[str, tuple[Any, ...]]) -> None:
        getattr(self.observer, news[0])(*news[1])


def is_small(assembly: Assembly) -> bool:
    """Whether each core can hold a run of its own. Downloaded models bring threads of their own."""
    world, experiment = assembly.world, assembly.experiment
    inputs = world.dataset.train.inputs
    return (
        world.device.type == "cpu"
        and not (experiment.partition.is_modelnet or experiment.model.name.startswith("hf:"))
        and sum(tensor.numel() for tensor in world.model.start.values()) <= _SMALL_MODEL
        and math.prod(inputs.shape) * inputs.dtype.itemsize <= _SMALL_DATA
    )


@cache
def _own_code() -> str:
    """A researcher may edit a built-in method in place, which leaves the version as it was."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        if file.relative_to(package).parts[0] not in ("cli", "report", "studies"):
            digest.update(file.read_bytes())
    return digest.hexdigest()
