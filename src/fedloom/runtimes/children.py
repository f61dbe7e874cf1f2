"""Worker processes, each at the end of a private pipe. They never outlive their parent."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, TypeVar

import torch

from fedloom.errors import InputError, RunError

T = TypeVar("T")
Serve = Callable[[Connection], None]


class Children:
    def __init__(self) -> None:
        self._processes: list[BaseProcess] = []
        self.pipes: list[Connection] = []

    def fork(self, count: int, serve: Serve) -> bool:
        """False, with none left running, if forked processes cannot train here."""
        if not may_fork():
            return False
        with warnings.catch_warnings(), noticing_death():
            # The workers touch nothing that the progress bar's thread may have locked.
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            able = all(self._start("fork", serve).recv() for _ in range(count))
        if not able:
            self.close()
        return able

    def spawn(self, serve: Serve) -> None:
        # Otherwise the worker would run the user's script again, to find its classes.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            self._start("spawn", serve)
        finally:
            sys.modules["__main__"] = main

    def close(self) -> None:
        for process, pipe in zip(self._processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._processes, self.pipes = [], []

    def _start(self, way: str, serve: Serve) -> Connection:
        context: Any = multiprocessing.get_context(way)
        ours, theirs = context.Pipe()
        process = context.Process(target=_live, args=(serve, theirs, way == "fork"), daemon=True)
        process.start()
        theirs.close()
        self._processes.append(process)
        self.pipes.append(ours)
        return self.pipes[-1]


def may_have_children() -> bool:
    return not multiprocessing.current_process().daemon


def may_fork() -> bool:
    """Windows cannot fork, and neither macOS's libraries nor CUDA survive it.

    A program asks for spawned workers by ``multiprocessing.set_start_method("spawn")``.
    """
    spawns = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return sys.platform == "linux" and not spawns and not torch.cuda.is_initialized()


@contextmanager
def noticing_death() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise RunError(
            "A worker was killed, perhaps for want of memory. Run again to resume from the last "
            "checkpoint, with fewer --workers if it recurs."
        ) from None


def attempted(job: Callable[[Any], T], given: object) -> tuple[T | None, Exception | None]:
    """A job's result, or its error in a form that can leave the worker."""
    try:
        return job(given), None
    except (InputError, RunError) as error:
        return None, error
    except Exception:
        return None, RuntimeError(f"in a worker:\n{traceback.format_exc()}")


def _live(serve: Serve, pipe: Connection, forked: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    # Besides, the parent's pool of threads does not survive a fork.
    torch.set_num_threads(1)
    if forked:
        pipe.send(can_differentiate())
    serve(pipe)


def _die_with_parent() -> None:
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
