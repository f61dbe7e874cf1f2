"""Whole jobs in forked processes, one to a core. They are heard as if they ran one by one."""

import multiprocessing
import signal
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

from fedloom.runtimes import local

T = TypeVar("T")
Tell = Callable[[Any], None]


def may_run_side_by_side() -> bool:
    return local.may_fork() and not multiprocessing.current_process().daemon


def side_by_side(jobs: Sequence[Callable[[Tell], T]], workers: int, hear: Tell) -> list[T] | None:
    """What a job tells reaches ``hear`` once all earlier jobs have ended, and so does its error.

    Returns ``None``, with nothing done, if forked processes cannot train here.
    """
    context, children = multiprocessing.get_context("fork"), []
    try:
        with warnings.catch_warnings(), local.noticing_death():
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            for _ in range(workers):
                ours, theirs = context.Pipe()
                child = context.Process(target=_serve, args=(jobs, theirs), daemon=True)
                child.start()
                theirs.close()
                children.append((child, ours))
            if not all(pipe.recv() for _, pipe in children):
                return None
        return list(_in_order(len(jobs), [pipe for _, pipe in children], hear))
    finally:
        for child, pipe in children:
            child.kill()
            child.join()
            pipe.close()


def _in_order(count: int, pipes: list[Connection], hear: Tell) -> Iterator[Any]:
    told: list[deque[tuple[bool, Any]]] = [deque() for _ in range(count)]
    waiting, at_work = deque(range(count)), dict[Any, int]()
    for own in told:
        while not (own and own[0][0]):
            if own:
                hear(own.popleft()[1])
                continue
            with local.noticing_death():
                for pipe in [each for each in pipes if each not in at_work][: len(waiting)]:
                    pipe.send(at_work.setdefault(pipe, waiting.popleft()))
                for ready in list[Any](wait(list(at_work))):
                    ended, _ = message = ready.recv()
                    told[at_work.pop(ready) if ended else at_work[ready]].append(message)
        result, error = own.popleft()[1]
        if error is not None:
            raise error
        yield result


def _serve(jobs: Sequence[Callable[[Tell], Any]], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=local.die_with_parent, daemon=True).start()
    # The parent's pool of threads does not survive a fork.
    torch.set_num_threads(1)
    pipe.send(local.can_differentiate())
    while True:
        job = jobs[pipe.recv()]
        pipe.send((True, local.attempted(job, lambda news: pipe.send((False, news)))))
