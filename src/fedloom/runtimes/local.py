"""This machine's cores: the caller and its worker processes, each on one thread.

Forked workers share the data and the user's classes with the caller, and start at once. Where
forking is absent or unsafe, workers are spawned and sent a copy. Jobs cross a private pipe between
a process and its own children. States and messages go as the codec's bytes.
"""

import gc
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import cloudpickle  # type: ignore[import-untyped]

from fedloom.engine.parcel import Parcel, by_reference
from fedloom.engine.world import World
from fedloom.errors import InputError
from fedloom.runtimes.children import Children, attempted, may_have_children, noticing_death
from fedloom.runtimes.devices import keep_freed_memory, other_gpus, repeatable
from fedloom.runtimes.packing import for_this_machine

T = TypeVar("T")
ForkingPickler.register(Parcel, by_reference)


class LocalRuntime:
    def __init__(self, world: World) -> None:
        self._world, self.device = world, world.device.type
        self._children = Children()
        self.workers, self._spawned = 1, False

    def map(self, jobs: Sequence[Callable[[World], T]]) -> list[T]:
        pipes = self._children.pipes[: len(jobs) - 1]
        with noticing_death():
            for pipe, job in zip(pipes, jobs[1:], strict=True):
                pipe.send_bytes(cloudpickle.dumps(job)) if self._spawned else pipe.send(job)
        results = [jobs[0](self._world)]
        for pipe in pipes:
            with noticing_death():
                result, error = pipe.recv()
            if error is not None:
                raise error
            results.append(result)
        return results

    def grow(self, workers: int, note: Callable[[str], None]) -> None:
        """Each GPU has one worker."""
        others: Sequence[str | None] = [None] * workers * (self.device == "cpu")
        others = (other_gpus() if self.device == "cuda" else others)[: workers - 1]
        if others and not self._children.fork(len(others), partial(_serve, self._world)):
            with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                problem = self._spawn(others, Path(folder))
            if problem:
                self.close()
                note(f"One worker is used, because the run cannot be sent to others: {problem}")
            self._spawned = True
        self.workers = 1 + len(self._children.pipes)

    def _spawn(self, gpus: Sequence[str | None], folder: Path) -> str | None:
        """Gives the reason if the workers cannot have the run."""
        try:
            packed = for_this_machine(self._world, cloudpickle, folder)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        for gpu in gpus:
            self._children.spawn(partial(_load_and_serve, gpu))
        with noticing_death():
            for pipe in self._children.pipes:
                pipe.send_bytes(packed)
            return next(filter(None, [pipe.recv() for pipe in self._children.pipes]), None)

    def close(self) -> None:
        self._children.close()


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count(asked: int | None) -> int:
    if asked is not None and not 1 <= asked <= 1024:
        raise InputError(f"--workers: give a number from 1 to 1024, not {asked}")
    return asked or available_cores()


@contextmanager
def local_runtime(
    world: World, workers: int, note: Callable[[str], None]
) -> Iterator[LocalRuntime]:
    keep_freed_memory()
    runtime = LocalRuntime(world)
    # A full collection would walk all of PyTorch's objects, and copy their pages in every worker.
    gc.freeze()
    try:
        if may_have_children():
            runtime.grow(workers, note)
        yield runtime
    finally:
        gc.unfreeze()
        runtime.close()


def _load_and_serve(gpu: str | None, pipe: Connection) -> None:
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    keep_freed_memory()
    try:
        world = pickle.loads(pipe.recv_bytes())
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")
        return
    gc.freeze()
    pipe.send(None)
    _serve(world, pipe)


def _serve(world: World, pipe: Connection) -> None:
    with repeatable(world.device):
        while True:
            job = pipe.recv()
            pipe.send(attempted(job, world))
            del job
