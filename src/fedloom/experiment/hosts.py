"""Where a command's runs take place: this machine, or a Ray cluster."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedloom.data.prepare import NONE_HELD_OUT
from fedloom.engine.ledger import Ledger
from fedloom.engine.runtime import Runtime
from fedloom.engine.world import World
from fedloom.errors import InputError
from fedloom.evaluation.evaluator import Evaluator
from fedloom.experiment.assemble import Assembly, Given, assemble
from fedloom.experiment.clients import split_data
from fedloom.experiment.description.profiles import Profiles, local_profiles
from fedloom.experiment.observer import Observer
from fedloom.experiment.settings import Experiment
from fedloom.runtimes.devices import check_device
from fedloom.runtimes.local import local_runtime, worker_count
from fedloom.runtimes.ray import RayRuntime


@dataclass(frozen=True)
class Launch:
    """A run that is about to start or to go on."""

    experiment: Experiment
    world: World
    out: Path
    ledger: Ledger
    observer: Observer


class Host:
    """This machine."""

    is_local = True

    def __init__(self, workers: int | None = None, device: str = "auto") -> None:
        self.workers, self.device = worker_count(workers), check_device(device)

    def assemble(self, experiment: Experiment, given: Given) -> Assembly:
        return assemble(experiment, given, self.device)

    def going_on(self, experiment: Experiment, out: Path, observer: Observer) -> Experiment:
        """The settings with which the run in ``out`` goes on, if its sites have changed."""
        return experiment

    def take_over(self, record: Mapping[str, Any]) -> list[str]:
        """Prepare for a new run with this one's clients. Returns those that are out of reach."""
        if "sites" in record["digests"]:
            raise InputError(
                "This run was on real sites. Give --runtime flower, and the coordinator's folder "
                "as --address."
            )
        return []

    def profiles(
        self, experiment: Experiment, given: Given, minimum: int, out: Path, observer: Observer
    ) -> Profiles:
        """The clients' columns, with the counts under ``minimum`` hidden."""
        dataset, clients = split_data(experiment, given.data, given.choice(experiment))
        for note in (note for note in dataset.notes if note != NONE_HELD_OUT):
            observer.note(note)
        return local_profiles(experiment, dataset, clients, minimum)

    def runtime(
        self, world: World, most: int, observer: Observer
    ) -> AbstractContextManager[Runtime]:
        """``most`` is the number of workers that can be kept busy."""
        return local_runtime(world, min(self.workers, most), observer.note)

    @contextmanager
    def engaged(self, launch: Launch) -> Iterator[tuple[Runtime, Evaluator]]:
        world = launch.world
        with self.runtime(world, len(world.clients.names), launch.observer) as runtime:
            yield runtime, Evaluator(world, runtime, launch.experiment.evaluate)

    def describe(self, runtime: Runtime) -> str:
        return counted(runtime.workers, "worker" if runtime.device == "cpu" else "GPU")

    def close(self) -> None:
        pass


class RayHost(Host):
    """Clients' steps and evaluation run on the cluster, and the rest in this process."""

    is_local = False

    def __init__(self, address: str, workers: int | None, device: str) -> None:
        super().__init__(workers, device)
        self._cluster = RayRuntime(address, workers, self.device)

    def assemble(self, experiment: Experiment, given: Given) -> Assembly:
        return assemble(experiment, given, "cpu")

    def runtime(
        self, world: World, most: int, observer: Observer
    ) -> AbstractContextManager[Runtime]:
        self._cluster.load(world, most, observer.note)
        return nullcontext(self._cluster)

    def describe(self, runtime: Runtime) -> str:
        return counted(runtime.workers, "Ray worker") + " with GPUs" * (runtime.device == "cuda")

    def close(self) -> None:
        self._cluster.close()


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
