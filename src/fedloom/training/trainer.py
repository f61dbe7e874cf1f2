"""Serves requests: stacked where that is possible, and on the reference trainer otherwise."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fedloom.data.tasks import Task
from fedloom.models.model import Model, plain_attributes
from fedloom.training.kernels.operators import suits
from fedloom.training.lowering import CannotLower
from fedloom.training.order import Order
from fedloom.training.reference import ReferenceTrainer
from fedloom.training.requests import Fit, Forward, Gradient, Trained, TrainSettings
from fedloom.training.stacked import StackedTrainer


class Trainer:
    def __init__(self, model: Model, task: Task, device: torch.device) -> None:
        self._parts = model, task, device
        self.used: dict[str, str] = {}
        """The trainers that have served, each with the reason if it was not the one asked for."""

    @cached_property
    def _reference(self) -> ReferenceTrainer:
        return ReferenceTrainer(*self._parts)

    @cached_property
    def _stacked(self) -> StackedTrainer | str:
        try:
            return StackedTrainer(*self._parts)
        except Exception as error:
            return _reason("the model cannot be traced", error)

    def width(self, train: TrainSettings) -> int:
        """How many clients are best served at once."""
        if train.trainer == "reference" or isinstance(self._stacked, str):
            return 1
        return self._stacked.width(train)

    def serve(self, orders: Sequence[Order[Any]]) -> list[Any]:
        answers: list[Any] = [None] * len(orders)
        alike = defaultdict(list)
        for place, order in enumerate(orders):
            if isinstance(order.request, Fit):
                alike[_signature(order)].append(place)
            elif isinstance(order.request, Forward):
                answers[place] = self._reference.forward(order)
            elif isinstance(order.request, Gradient):
                answers[place] = self._reference.gradient(order)
            else:
                raise TypeError(
                    f"a step must yield Fit, Forward or Gradient, not {order.request!r}"
                )
        for places in alike.values():
            places.sort(key=lambda place: -len(orders[place].request.data))
            for stack in stacks_of(places, self.width(orders[places[0]].train)):
                trained = self._fit([orders[place] for place in stack])
                for place, answer in zip(stack, trained, strict=True):
                    answers[place] = answer
        return answers

    @contextmanager
    def quickened(self, predictor: nn.Module) -> Iterator[None]:
        """For scoring: the copies of the run's network within a predictor use the kernels."""
        changed: list[nn.Module] = []
        inner: set[nn.Module] = set()
        for module in predictor.modules() if self._convolutional else ():
            part = None if module in inner else self._convolutional.get(_build_of(module))
            if part is not None and not isinstance(self._stacked, str):
                inner.update(module.modules())
                # A part that does not take the samples themselves cannot be lowered on them.
                with suppress(Exception):
                    if forward := self._stacked.forward(part, module.state_dict()):
                        vars(module)["forward"] = forward
                        changed.append(module)
        try:
            yield
        finally:
            for module in changed:
                del vars(module)["forward"]

    @cached_property
    def _convolutional(self) -> dict[str, str]:
        """The paths of the network and of its top-level parts that have kernels, by their build."""
        layers = self._parts[0].layers().items() if self._parts[2].type == "cpu" else ()
        return {
            _build_of(layer): path
            for path, layer in layers
            if "." not in path and any(map(suits, list(layer.modules())[1:]))
        }

    def _fit(self, orders: list[Order[Fit]]) -> list[Trained]:
        """A failure is not remembered: which trainer serves must not depend on earlier requests."""
        if orders[0].train.trainer == "reference":
            reason = ""
        elif isinstance(self._stacked, str):
            reason = self._stacked
        else:
            try:
                trained = self._stacked.fit(orders)
                self.used["stacked"] = ""
                return trained
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                # If the fault is the loss's own, the reference raises it with a plain traceback.
                reason = _reason("the loss cannot be stacked", error)
        trained = [self._reference.fit(order) for order in orders]
        self.used["reference"] = reason
        return trained


def _build_of(module: nn.Module) -> str:
    layers = [
        (type(each), each.training, len(each._forward_hooks), len(each._forward_pre_hooks))
        for each in module.modules()
    ]
    return f"{module} {layers} {plain_attributes(module)}"


def even_pieces(items: list[Any], count: int) -> list[list[Any]]:
    """Consecutive pieces, as equal as can be, and none empty."""
    count = min(count, len(items))
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]


def stacks_of(items: list[Any], width: int) -> list[list[Any]]:
    """Pieces of about ``width`` items. One too many is better than a lone item, which is padded."""
    count = -(-len(items) // width)
    return even_pieces(items, count if width == 1 else max(1, min(count, len(items) // 2)))


def _reason(what: str, error: Exception) -> str:
    if isinstance(error, CannotLower):
        return str(error)
    return f"{what} ({str(error).strip().splitlines()[0][:160] if str(error) else repr(error)})"


def _signature(order: Order[Fit]) -> Hashable:
    fit = order.request
    trainable = None if fit.trainable is None else frozenset(fit.trainable)
    trees = _structure((fit.weights, fit.given, fit.anchor, fit.offset))
    return order.train, fit.loss, fit.pull, trainable, trees


def _structure(tree: Any) -> Hashable:
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype
    if isinstance(tree, Mapping):
        return tuple((key, _structure(value)) for key, value in tree.items())
    if isinstance(tree, list | tuple):
        return tuple(map(_structure, tree))
    return tree if isinstance(tree, Hashable) else id(tree)
