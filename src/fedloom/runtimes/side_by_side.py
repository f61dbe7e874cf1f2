"""Whole jobs in forked processes, one to a core. They are heard as if they ran one by one."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from fedloom.runtimes.children import Children, attempted, may_have_children, noticing_death

T = TypeVar("T")
Tell = Callable[[Any], None]


def side_by_side(jobs: Sequence[Callable[[Tell], T]], workers: int, hear: Tell) -> list[T] | None:
    """What a job tells reaches ``hear`` once all earlier jobs have ended, and so does its error.

    Returns ``None``, with nothing done, if forked processes cannot train here.
    """
    with closing(Children()) as children:
        if not (may_have_children() and children.fork(workers, partial(_serve, jobs))):
            return None
        return list(_in_order(len(jobs), children.pipes, hear))


def _in_order(count: int, pipes: list[Connection], hear: Tell) -> Iterator[Any]:
    told: list[deque[tuple[bool, Any]]] = [deque() for _ in range(count)]
    waiting, at_work = deque(range(count)), dict[Any, int]()
    for own in told:
        while not (own and own[0][0]):
            if own:
                hear(own.popleft()[1])
                continue
            with noticing_death():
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
    while True:
        job = jobs[pipe.recv()]
        pipe.send((True, attempted(job, lambda news: pipe.send((False, news)))))
