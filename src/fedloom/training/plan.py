"""Which trainer executes a kind of request, and why."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, get_args

import torch

from fedloom.training.order import Order
from fedloom.training.requests import Fit, Trained

Backend = Literal["reference", "vectorised", "compiled"]


class Plan(NamedTuple):
    backend: Backend
    width: int
    """The most clients that train at once."""
    reason: str
    """Why no faster trainer is used. It completes a sentence that ends in "because"."""
    fit: Callable[[Sequence[Order[Fit]]], list[Trained]]


def summary_of(used: Mapping[str, str]) -> dict[str, object]:
    """A run's ``trainer`` and ``plan``, from `Trainer.used`. The plan is the slowest that ran."""
    kinds = {"reference" if backend == "reference" else "stacked" for backend in used}
    slowest = next((backend for backend in get_args(Backend) if backend in used), None)
    asked = 'train.trainer is "reference"' if slowest == "reference" else ""
    return {
        "trainer": " and ".join(sorted(kinds)) or "none",
        "plan": slowest and {"backend": slowest, "reason": used[slowest] or asked},
    }


class Unsupported(Exception):
    """A fast path is not sure of a model or a request. The message is a plan's reason."""


@contextmanager
def or_unsupported(what: str) -> Iterator[None]:
    """For planning alone. If a fault is the user's own, the reference trainer raises it plainly."""
    try:
        yield
    except (Unsupported, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = (str(error).strip().splitlines() or [repr(error)])[0]
        raise Unsupported(f"{what} ({cause[:160]})") from error
