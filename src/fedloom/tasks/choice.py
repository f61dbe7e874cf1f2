"""The ``[task]`` table, and the task that it makes of a data set's targets."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedloom import usercode
from fedloom.errors import InputError
from fedloom.keys import Key
from fedloom.settings import Settings, look_up
from fedloom.tasks.classification import MultiLabel, SingleLabel
from fedloom.tasks.forms import FORMS
from fedloom.tasks.language import LanguageModel
from fedloom.tasks.metric import Metric, by_leaf
from fedloom.tasks.regression import Regression
from fedloom.tasks.segmentation import Segmentation
from fedloom.tasks.survival import Survival
from fedloom.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "single-label": SingleLabel,
    "multi-label": MultiLabel,
    "regression": Regression,
    "survival": Survival,
    "segmentation": Segmentation,
    "language-model": LanguageModel,
}
Loss = Callable[[Tensor, Tensor], Tensor]
_TAKEN = frozenset(
    """samples loss round rounds seconds bytes stage classes targets task metric metrics notes
    clients measures confusion ranks overlap concordance calibration errors fit plan privacy
    tokens reliability by_site positive threshold
    runs failed tuned trials finding epsilon role against against_baseline exploded
    tuned_at_an_end still_improving stopped_early best_round averaged_rounds needs""".split()  # noqa: SIM905
)
"""Keys of the statistics, ``metrics.jsonl`` and the summaries, which no metric can have."""


class TaskSettings(Settings):
    kind: str | None = None
    """single-label, multi-label, regression, survival, segmentation, language-model or
    mine.py:MyTask."""
    loss: str | None = None
    """In place of the task's own: mine.py:my_loss, which gives one value for each sample."""
    metrics: tuple[str, ...] = ()
    """Beside the task's own, as in mine.py:MyMetric."""


@dataclass(frozen=True)
class Choice:
    """What the user has chosen. The data gives the rest."""

    task: Task | None = None
    loss: Loss | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)

    def made(self, reads: str | None, **of_the_data: Any) -> Task:
        task = copy.copy(self.task or TASKS[reads or "single-label"]())
        vars(task).update(of_the_data, added=dict(self.metrics))
        if self.loss is not None:
            losses = _BySample(self.loss)
            vars(task).update(losses=losses, loss=losses.mean, per_sample=True)
        return task


@dataclass(frozen=True)
class _BySample:
    function: Loss

    def __call__(self, output: Tensor, y: Tensor) -> Tensor:
        losses = self.function(output, y)
        by_pixel = y.ndim == 3 and losses.shape == y.shape
        return losses.flatten(1).mean(1) if by_pixel or losses.shape == output.shape else losses

    def mean(self, output: Tensor, y: Tensor) -> Tensor:
        return self(output, y).mean()


def chosen(
    settings: TaskSettings, task: Any = None, loss: Any = None, metrics: Sequence[Any] = ()
) -> Choice:
    """Objects from Python take the place of the settings that would name them."""
    if task is None and (kind := settings.kind):
        own = usercode.names_a_file(kind)
        task = usercode.load("task.kind", kind) if own else look_up("task.kind", kind, TASKS)
    task = _instance("task.kind", task)
    if task is not None and not (isinstance(task, Task) and task.reads in TASKS):
        raise InputError(
            f"task.kind: give a subclass of fedloom.Task, which reads {' or '.join(TASKS)} labels"
        )
    if loss is None and settings.loss:
        loss = usercode.load("task.loss", settings.loss)
    if loss is not None and not callable(loss := _instance("task.loss", loss)):
        raise InputError("task.loss: give a function of the output and the targets")
    named = {}
    for metric in metrics or [usercode.load("task.metrics", name) for name in settings.metrics]:
        metric = _instance("task.metrics", metric)
        if not all(hasattr(metric, each) for each in ("higher_is_better", "stats", "compute")):
            raise InputError("task.metrics: a metric needs higher_is_better, stats and compute")
        if (name := name_of(metric)) in named:
            raise InputError(f"task.metrics: two are called {name}. Give each a `name`.")
        named[name] = metric
    return Choice(task, loss, named)


def name_of(thing: Any) -> str:
    name = getattr(thing, "name", None)
    return name if isinstance(name, str) else getattr(thing, "__name__", type(thing).__name__)


def _instance(key: str, thing: Any) -> Any:
    with _blamed(f"{key}: {name_of(thing)}() is called with no arguments, and failed"):
        return thing() if inspect.isclass(thing) else thing


@contextmanager
def _blamed(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {type(error).__name__}: {error}") from error


def try_out(task: Task, y: Tensor) -> None:
    """Refuse a loss or a metric that would be silently wrong. ``y`` has the training targets."""
    # With other numbers of samples and outputs, a broadcast changes the shape.
    count = 7 + (task.outputs == 7)
    shape = task.example_shape
    if len(y):
        each = (y.shape[1], task.outputs) if task.vocabulary else shape
        task.check(torch.zeros(()).expand(len(y), *each), y)
    real = len(y) and not (task.standardised or task.vocabulary)
    y = y[torch.linspace(0, len(y) - 1, count).long()] if real else task.example_targets(count)
    output = torch.randn(count, *shape, generator=Key()("output").torch())
    if task.extent and getattr(task.decode(output).get("mask"), "shape", None) != y.shape:
        raise InputError(f"task.kind: decode must give a 'mask' of shape {tuple(y.shape)}")
    shapes = f"an output of shape {tuple(output.shape)} and targets of shape {tuple(y.shape)}"
    with _blamed(f"task.loss: it failed on {shapes}"):
        loss = task.loss(output.clone().requires_grad_(), y)
        if loss.ndim or not loss.requires_grad:
            raise InputError("task.loss: it must give one number, which has a gradient")
        if (task.per_sample and type(task).loss is Task.loss) or "losses" in vars(task):
            whole, half = task.losses(output, y), task.losses(output[:2], y[:2])
            if whole.shape != (len(y),) or not whole[:2].allclose(half, 1e-4, 1e-6, True):
                raise InputError(
                    f"task.loss: it must give each sample's own loss. For {shapes}, it gave shape "
                    f"{tuple(whole.shape)}. Does it take a mean, or broadcast the two?"
                )
    for name, statistic in task.statistics.items():
        if statistic.key != name:
            continue
        if name in _TAKEN or name.startswith((*FORMS, "validation_")) or not name.isidentifier():
            raise InputError(f"task.metrics: a metric cannot be called '{name}'")
        pair = task.in_units(output), task.in_units(y)
        with _blamed(f"task.metrics: {name} failed on {shapes}"):
            parts = (slice(None), slice(2), slice(2, None))
            whole, *halves = (statistic.of(*(each[rows] for each in pair)) for rows in parts)
        with _blamed(f"task.metrics: the stats of {name} must be sums, which add up over batches"):
            by_leaf(_expect_equal, whole, statistic.add(*halves))
        with _blamed(f"task.metrics: {name} failed to compute"):
            statistic.metrics(whole)


def _expect_equal(a: Any, b: Any) -> None:
    a, b = (torch.as_tensor(each).double() for each in (a, b))
    if a.shape != b.shape or not a.allclose(b, 1e-4, 1e-6, equal_nan=True):
        raise ValueError("those of two halves do not make those of the whole")
