"""This machine's cores: the caller and its worker processes, each on one thread.

Forked workers share the data and the user's classes with the caller, and start at once. Where
forking is absent or unsafe, workers are spawned and sent a copy. Jobs cross a private pipe between
a process and its own children. States and messages go as the codec's bytes.
"""

import ctypes
import gc
import multiprocessing
import os
import pickle
import platform
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle  # type: ignore[import-untyped]
import torch

from fedloom.engine.parcel import Parcel, by_reference
from fedloom.engine.world import World
from fedloom.errors import InputError, RunError
from fedloom.runtimes.packing import for_this_machine

T = TypeVar("T")
ForkingPickler.register(Parcel, by_reference)


class LocalRuntime:
    def __init__(self, world: World) -> None:
        self._world, self.device = world, world.device.type
        self._children: list[tuple[BaseProcess, Connection]] = []
        self.workers, self._spawned = 1, False

    def map(self, jobs: Sequence[Callable[[World], T]]) -> list[T]:
        pipes = [pipe for _, pipe in self._children[: len(jobs) - 1]]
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
        if workers == 1 or (may_fork() and self._fork(workers - 1)):
            self.workers = workers
            return
        self.close()
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            problem = self._spawn(workers - 1, Path(folder))
        if problem:
            self.close()
            note(f"One worker is used, because the run cannot be sent to others: {problem}")
        else:
            self.workers, self._spawned = workers, True

    def _fork(self, count: int) -> bool:
        with warnings.catch_warnings(), noticing_death():
            # The workers touch nothing that the progress bar's thread may have locked.
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            return all(self._start("fork", self._world).recv() for _ in range(count))

    def _spawn(self, count: int, folder: Path) -> str | None:
        """Gives the reason if the workers cannot have the run."""
        try:
            packed = for_this_machine(self._world, cloudpickle, folder)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        # Otherwise each worker would run the user's script again, to find its classes.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            pipes = [self._start("spawn", None) for _ in range(count)]
        finally:
            sys.modules["__main__"] = main
        with noticing_death():
            for pipe in pipes:
                pipe.send_bytes(packed)
            return next(filter(None, [pipe.recv() for pipe in pipes]), None)

    def _start(self, way: str, world: World | None) -> Connection:
        context: Any = multiprocessing.get_context(way)
        ours, theirs = context.Pipe()
        child = context.Process(target=_serve, args=(world, theirs), daemon=True)
        child.start()
        theirs.close()
        self._children.append((child, ours))
        return self._children[-1][1]

    def close(self) -> None:
        for child, pipe in self._children:
            child.kill()
            child.join()
            pipe.close()
        self._children = []


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count(asked: int | None) -> int:
    if asked is not None and not 1 <= asked <= 1024:
        raise InputError(f"--workers: give a number from 1 to 1024, not {asked}")
    return asked or available_cores()


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Sums round differently on different numbers of threads, so results always come from one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _deterministic_gpu() if device.type == "cuda" else nullcontext():
            yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _deterministic_gpu() -> Iterator[None]:
    """An operator with no deterministic form still runs, and PyTorch warns of it."""
    # cuBLAS repeats its results only with a fixed workspace.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    asked = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=lenient or not asked)
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield
    finally:
        torch.use_deterministic_algorithms(asked, warn_only=lenient)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)


@contextmanager
def local_runtime(
    world: World, workers: int, note: Callable[[str], None]
) -> Iterator[LocalRuntime]:
    """A GPU is driven by one worker. A daemon process may not have children."""
    keep_freed_memory()
    runtime = LocalRuntime(world)
    # A full collection would walk all of PyTorch's objects, and copy their pages in every worker.
    gc.freeze()
    try:
        if world.device.type == "cpu" and not multiprocessing.current_process().daemon:
            runtime.grow(workers, note)
        yield runtime
    finally:
        gc.unfreeze()
        runtime.close()


def may_fork() -> bool:
    """Windows cannot fork, and neither macOS's libraries nor CUDA survive it."""
    return sys.platform == "linux" and not torch.cuda.is_initialized()


@contextmanager
def noticing_death() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise RunError(
            "A worker was killed, perhaps for want of memory. Run again to resume from the last "
            "checkpoint, with fewer --workers if it recurs."
        ) from None


def _serve(world: World | None, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=die_with_parent, daemon=True).start()
    if world is not None:
        pipe.send(can_differentiate())
    else:
        torch.set_num_threads(1)
        keep_freed_memory()
        try:
            world = pickle.loads(pipe.recv_bytes())
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {error}")
            return
        gc.freeze()
        pipe.send(None)
    while True:
        job = pipe.recv()
        pipe.send(attempted(job, world))
        del job


def attempted(job: Callable[[Any], T], given: object) -> tuple[T | None, Exception | None]:
    """A job's result, or its error in a form that can leave the worker."""
    try:
        return job(given), None
    except (InputError, RunError) as error:
        return None, error
    except Exception:
        return None, RuntimeError(f"in a worker:\n{traceback.format_exc()}")


def die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)


def can_differentiate() -> bool:
    """Autograd refuses to work after a fork once it has started threads for a GPU."""
    try:
        torch.ones((), requires_grad=True).backward()
    except RuntimeError:
        return False
    return True
