"""This machine's cores: the caller and forked copies of it, each on one thread.

Forked workers share the data and the user's classes with the caller, and start at once. Jobs cross
a private pipe between a process and its own children. States and mail go as the codec's bytes.
"""

import ctypes
import gc
import multiprocessing
import os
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
from typing import TypeVar

import torch

from fedloom.engine.world import World
from fedloom.errors import InputError, RunError

T = TypeVar("T")


class LocalRuntime:
    def __init__(self, world: World) -> None:
        self._world, self.device = world, world.device.type
        self._children: list[tuple[BaseProcess, Connection]] = []
        self.workers = 1

    def map(self, jobs: Sequence[Callable[[World], T]]) -> list[T]:
        pipes = [pipe for _, pipe in self._children[: len(jobs) - 1]]
        with _noticing_death():
            for pipe, job in zip(pipes, jobs[1:], strict=True):
                pipe.send(job)
        results = [jobs[0](self._world)]
        for pipe in pipes:
            with _noticing_death():
                result, error = pipe.recv()
            if error is not None:
                raise error
            results.append(result)
        return results

    def grow(self, workers: int) -> None:
        context = multiprocessing.get_context("fork")
        while self.workers < workers:
            ours, theirs = context.Pipe()
            child = context.Process(target=_serve, args=(self._world, theirs), daemon=True)
            with warnings.catch_warnings():
                # The workers touch nothing that the progress bar's thread may have locked.
                warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
                child.start()
            theirs.close()
            self._children.append((child, ours))
            with _noticing_death():
                if not ours.recv():
                    return
            self.workers += 1

    def close(self) -> None:
        for child, pipe in self._children:
            child.kill()
            child.join()
            pipe.close()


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
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    try:
        with exact if device.type == "cuda" else nullcontext():
            yield
    finally:
        torch.set_num_threads(threads)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)


@contextmanager
def local_runtime(world: World, workers: int) -> Iterator[LocalRuntime]:
    """A GPU is driven by one worker, and so is a system that cannot fork."""
    keep_freed_memory()
    runtime = LocalRuntime(world)
    # A full collection would walk all of PyTorch's objects, and copy their pages in every worker.
    gc.freeze()
    try:
        forks = sys.platform != "win32" and not multiprocessing.current_process().daemon
        if world.device.type == "cpu" and forks:
            runtime.grow(workers)
        yield runtime
    finally:
        gc.unfreeze()
        runtime.close()


@contextmanager
def _noticing_death() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise RunError(
            "A worker was killed, perhaps for want of memory. Run again to resume from the last "
            "checkpoint, with fewer --workers if it recurs."
        ) from None


def _serve(world: World, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    pipe.send(_can_differentiate())
    while True:
        job = pipe.recv()
        pipe.send(attempted(job, world))
        del job


def attempted(job: Callable[[World], T], world: World) -> tuple[T | None, Exception | None]:
    """A job's result, or its error in a form that can leave the worker."""
    try:
        return job(world), None
    except (InputError, RunError) as error:
        return None, error
    except Exception:
        return None, RuntimeError(f"in a worker:\n{traceback.format_exc()}")


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)


def _can_differentiate() -> bool:
    """Autograd refuses to work after a fork once it has started threads for a GPU."""
    try:
        torch.ones((), requires_grad=True).backward()
    except RuntimeError:
        return False
    return True
