"""A request, with all that the trainers need to serve it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fedloom.keys import Key
from fedloom.models.model import Model
from fedloom.training.requests import Fit, Forward, Gradient, TrainSettings
from fedloom.weights import Weights

R = TypeVar("R", Fit, Forward, Gradient)
FORWARD_SHARE = 1 / 3
"""A backward pass takes about twice the arithmetic of a forward one."""


class Sampling(NamedTuple):
    """The terms of DP-SGD."""

    rate: float
    steps: int
    clip: float
    noise: float
    """As a multiple of clip."""


@dataclass(frozen=True)
class Order(Generic[R]):
    request: R
    train: TrainSettings
    key: Key
    private: Sampling | None = None


def trainable_names(request: Fit | Gradient, model: Model) -> tuple[str, ...]:
    initial, frozen = model.initial, model.frozen
    movable = [
        n for n in request.weights if n in model.parameters or not (n in initial or n in frozen)
    ]
    if request.trainable is None:
        return tuple(movable)
    if unknown := [
        name for name in request.trainable if name not in request.weights and name not in frozen
    ]:
        raise KeyError(f"trainable names {unknown} are not among the request's weights")
    return tuple(name for name in movable if name in request.trainable)


def tensors_of(fit: Fit) -> dict[str, Mapping[str, Tensor]]:
    """All that a request holds by the names of weights."""
    moments = {name: (fit.optimizer or {}).get(name, {}) for name in ("first", "second")}
    return {"weights": fit.weights, "anchor": fit.anchor, "offset": fit.offset} | moments


def moments_of(train: TrainSettings) -> dict[str, str]:
    """The optimiser's moments, each with PyTorch's name for it."""
    if train.optimizer != "sgd":
        return {"first": "exp_avg", "second": "exp_avg_sq"}
    return {"first": "momentum_buffer"} if train.momentum else {}


def ascent_factor(radius: float, norm: Tensor) -> Tensor:
    """What gives a gradient of this norm the length ``radius``. A gradient of zero stays zero."""
    return radius / (norm + 1e-12)


def clip_factors(norms: Tensor, clip: float) -> Tensor:
    """A gradient that is not finite counts as zero, since a failed step would give it away."""
    return (clip / (norms + 1e-6)).clamp(max=1).nan_to_num(0)


def epochs_of(samples: int, train: TrainSettings, model: Model) -> list[tuple[int, int]]:
    """Each epoch as a number of full batches, and the size of one last batch (0 for none).

    BatchNorm cannot normalise one sample, so there a lone last sample joins the batch before it.
    """
    full, last = divmod(samples, train.batch_size)
    if last == 1 and full and model.batch_norms:
        full, last = full - 1, train.batch_size + 1
    if train.steps is None or not samples:
        return [(full, last)] * train.epochs
    whole, rest = divmod(train.steps, full + bool(last))
    return [(full, last)] * whole + [(rest, 0)] * bool(rest)


def work_of(order: Order[Any], model: Model) -> float:
    """In training passes of one sample."""
    request, train = order.request, order.train
    if not isinstance(request, Fit):
        return len(request.data) * (FORWARD_SHARE if isinstance(request, Forward) else 1)
    epochs = epochs_of(len(request.data), train, model)
    return sum(full * train.batch_size + last for full, last in epochs) * (1 + bool(request.ascent))


def map_tensors(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply ``function`` to the tensors at each place in trees of one structure."""
    if isinstance(tree, Tensor):
        return function(tree, *others)
    if isinstance(tree, Mapping):
        mapped = {k: map_tensors(function, v, *(o[k] for o in others)) for k, v in tree.items()}
        return Weights(mapped) if isinstance(tree, Weights) else mapped
    if isinstance(tree, list | tuple):
        items = [map_tensors(function, *each) for each in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def with_tensors(tree: Any, tensors: Any) -> Any:
    """``tree`` with its tensors replaced, in the order of `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


def in_precision(train: TrainSettings, device: torch.device, run: Callable[..., Any]) -> Any:
    """``run`` is the model. What it gives to the loss is in float32 either way."""

    def reduced(*arguments: Any) -> Any:
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            output = run(*arguments)
        return map_tensors(lambda t: t.float() if t.is_floating_point() else t, output)

    return run if train.precision == "float32" else reduced
