"""Executes requests, each on the fastest trainer that is sure of it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.keys import Key, seeded
from fedloom.models.model import Model
from fedloom.models.state import generator_states, other_state
from fedloom.tasks.task import Task
from fedloom.training.compiled.clipping import MOST_AT_ONCE, CompiledClipping
from fedloom.training.compiled.layout import Layout
from fedloom.training.compiled.trainer import CompiledTrainer
from fedloom.training.kernels.operators import LANES, suits
from fedloom.training.order import Order, tensors_of
from fedloom.training.plan import Plan, Unsupported, or_unsupported
from fedloom.training.private import ClippedSum, PrivateTrainer
from fedloom.training.reference import ReferenceTrainer
from fedloom.training.requests import Fit, Forward, Gradient, Trained, TrainSettings
from fedloom.training.vectorised.recognition import check_module
from fedloom.training.vectorised.trainer import VectorisedTrainer

_MOST_PLANS, _DRY_SAMPLES = 64, 128


class Trainer:
    def __init__(self, model: Model, task: Task, device: torch.device) -> None:
        self._model, self._task, self._device = self._parts = model, task, device
        self._plans: dict[Hashable, Plan] = {}
        self._compiled: dict[int, CompiledTrainer] = {}
        self._clipping: CompiledClipping | None = None
        self.used: dict[str, str] = {}
        """The backends that have run, each with the reason why no faster one did."""

    @cached_property
    def _reference(self) -> ReferenceTrainer:
        return ReferenceTrainer(*self._parts)

    @cached_property
    def _private(self) -> PrivateTrainer:
        return PrivateTrainer(*self._parts)

    @cached_property
    def _vectorised(self) -> VectorisedTrainer | str:
        try:
            return VectorisedTrainer(*self._parts)
        except Unsupported as reason:
            return str(reason)

    def width(self, train: TrainSettings) -> int:
        """How many clients are best trained at once."""
        if train.trainer == "reference" or isinstance(self._vectorised, str):
            return 1
        return self._vectorised.width(train)

    def plan(self, order: Order[Fit]) -> Plan:
        """Chosen once for each kind of request, whatever its values and whoever else trains."""
        kind = _signature(replace(order, train=order.train.model_copy(update={"lr": 1.0})))
        if kind not in self._plans:
            if len(self._plans) == _MOST_PLANS:
                self._plans.clear()
            try:
                self._plans[kind] = self._fastest(order)
            except Unsupported as reason:
                self._plans[kind] = self._plain(order, str(reason))
        return self._plans[kind]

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
            plan = self.plan(orders[places[0]])
            for stack in stacks_of(places, plan.width):
                trained = self._fit(plan, [orders[place] for place in stack])
                for place, answer in zip(stack, trained, strict=True):
                    answers[place] = answer
        return answers

    def _fastest(self, order: Order[Fit]) -> Plan:
        fit, train, start = order.request, order.train, self._model.start
        if train.trainer == "reference":
            return self._plain(order, "")
        if isinstance(vectorised := self._vectorised, str):
            raise Unsupported(vectorised)
        if train.micro_batch_size:
            raise Unsupported("train.micro_batch_size is set")
        if self._model.attends and (order.private or not (train.kernels and train.all_kernels)):
            raise Unsupported(
                "attention's dropout is vectorised only with all kernels and no DP-SGD"
            )
        shapes = start | fit.weights | start
        for name, tensor in (pair for tree in tensors_of(fit).values() for pair in tree.items()):
            like = shapes.get(name, tensor)
            if (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
                raise Unsupported(
                    f"the request's '{name}' differs in shape or type from the weight"
                )
        width, reason = vectorised.width(train), self._against_compiling(order)
        terms = vectorised.whole.traced, self._model.initial, train.all_kernels, bool(order.private)
        layout = None if reason else Layout(*terms)
        compiles = layout and layout.suits(MOST_AT_ONCE if order.private else train.batch_size)
        # The costs are those of one plain pass. A method's own loss may make any others.
        known = self._device.type == "cpu" and fit.loss is None and not order.private
        slower = vectorised.whole.costs.favour_reference(train.batch_size, bool(compiles))
        if slower and known and train.kernels and train.all_kernels:
            raise Unsupported("this model's steps are too large to gain from training as a batch")
        if layout and compiles:
            return Plan("compiled", width, "", _in_turn(self._compiled_fit(order, layout)))
        # Where a step fills a core, only an unusual request is worth a dry run.
        if len(fit.data) and (reason or width > 1):
            rows = np.arange(min(train.batch_size, _DRY_SAMPLES)) % len(fit.data)
            once = train.model_copy(update={"epochs": 1, "steps": None})
            with seeded(Key()), or_unsupported("the loss cannot be vectorised"):
                before = generator_states()
                vectorised.fit([Order(replace(fit, data=fit.data[rows]), once, Key())])
                if fit.loss is None and generator_states() != before:
                    raise Unsupported("the task's loss draws random numbers")
        reason = reason or "the model is not one sequence of layers with kernels at this batch size"
        private = partial(self._private_fit, vectorised.clipped_sum)
        return Plan(
            "vectorised", width, reason, _in_turn(private) if order.private else vectorised.fit
        )

    def _plain(self, order: Order[Fit], reason: str) -> Plan:
        fit = partial(self._private_fit, None) if order.private else self._reference.fit
        return Plan("reference", 1, reason, _in_turn(fit))

    def _compiled_fit(self, order: Order[Fit], layout: Layout) -> Callable[[Order[Fit]], Trained]:
        parts, size = (self._model, self._task, layout), order.train.batch_size
        if order.private:
            self._clipping = self._clipping or CompiledClipping(*parts)
            return partial(self._private_fit, self._clipping.clipped_sum)
        if size not in self._compiled:
            self._compiled[size] = CompiledTrainer(*parts, size)
        return self._compiled[size].fit

    def _private_fit(self, clipped_sum: ClippedSum | None, order: Order[Fit]) -> Trained:
        return self._private.fit_with(order, clipped_sum)

    def _against_compiling(self, order: Order[Fit]) -> str:
        fit, train, model = order.request, order.train, self._model
        labels = fit.data[:0].y
        wanted = {"softmax": (0,), "sigmoid": (0, model.outputs)}.get(self._task.kernel or "")
        whole = self._task.kernel == "sigmoid" or labels.dtype == torch.int64
        known = all(name in model.initial for tree in tensors_of(fit).values() for name in tree)
        conditions = {
            "train.kernels is false": train.kernels,
            "the kernels do not clip gradients": order.private or not train.clip_norm,
            "the kernels take one gradient in a step": not fit.ascent,
            "the kernels are for float32 on a CPU": train.precision == "float32"
            and self._device.type == "cpu",
            "the kernels have only the two cross-entropies": fit.loss is None and wanted,
            "the samples are not the usual ones": whole
            and (labels.shape, fit.data[:0].x.shape[1:]) == (wanted, model.shape),
            "the request has weights that are frozen, or that the model lacks": known,
            "the kernels are for Linux on x86-64, with AVX2 or AVX-512": LANES,
        }
        return next((reason for reason, holds in conditions.items() if not holds), "")

    def _fit(self, plan: Plan, orders: list[Order[Fit]]) -> list[Trained]:
        try:
            trained = plan.fit(orders)
        except Unsupported as reason:
            # A loss may branch, and call a part of the model that the dry run did not reach.
            plan = self._plain(orders[0], str(reason))
            trained = plan.fit(orders)
        self.used[plan.backend] = plan.reason
        return trained

    @contextmanager
    def quickened(self, predictor: nn.Module) -> Iterator[None]:
        """For scoring: the copies of the run's network within a predictor use the kernels."""
        changed: list[nn.Module] = []
        inner: set[nn.Module] = set()
        for module in predictor.modules() if self._convolutional else ():
            paths = () if module in inner else self._convolutional.get(type(module), ())
            part = next((path for path in paths if self._is_copy(module, path)), None)
            if part is not None and not isinstance(self._vectorised, str):
                inner.update(module.modules())
                # A part that does not take the samples themselves cannot be traced on them.
                with suppress(Unsupported):
                    check_module(module)
                    vars(module)["forward"] = self._vectorised.forward(part, module.state_dict())
                    changed.append(module)
        try:
            yield
        finally:
            for module in changed:
                del vars(module)["forward"]

    @cached_property
    def _convolutional(self) -> dict[type, dict[str, object]]:
        """By class and path, the builds of the network and its top-level parts with kernels."""
        found: dict[type, dict[str, object]] = {}
        able = self._device.type == "cpu" and not self._model.pretrained
        for path, layer in self._model.layers().items() if able else ():
            if "." not in path and any(map(suits, list(layer.modules())[1:])):
                found.setdefault(type(layer), {})[path] = _build_of(layer)
        return found

    def _is_copy(self, module: nn.Module, path: str) -> bool:
        return _build_of(module) == self._convolutional[type(module)][path]


def _in_turn(
    fit: Callable[[Order[Fit]], Trained],
) -> Callable[[Sequence[Order[Fit]]], list[Trained]]:
    return lambda orders: list(map(fit, orders))


def _build_of(module: nn.Module) -> object:
    """All that decides what a module computes, apart from the values in its state dict."""
    saved = module.state_dict()
    layers = [(path, type(each), each.training) for path, each in module.named_modules()]
    return layers, _structure(saved), other_state(module, saved)


def even_pieces(items: list[Any], count: int) -> list[list[Any]]:
    """Consecutive pieces, as equal as can be, and none empty."""
    count = min(count, len(items))
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]


def stacks_of(items: list[Any], width: int) -> list[list[Any]]:
    """Pieces of about ``width`` items. One too many is better than a lone item, which is padded."""
    count = -(-len(items) // width)
    return even_pieces(items, count if width == 1 else max(1, min(count, len(items) // 2)))


def _signature(order: Order[Fit]) -> Hashable:
    fit = order.request
    trainable = None if fit.trainable is None else frozenset(fit.trainable)
    trees = _structure((tensors_of(fit), fit.given))
    rule = fit.loss, fit.pull, fit.ascent, bool(order.private)
    return order.train, rule, trainable, trees, fit.data.form, bool(fit.data)


def _structure(tree: Any) -> Hashable:
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype
    if isinstance(tree, Mapping):
        return tuple((key, _structure(value)) for key, value in tree.items())
    if isinstance(tree, list | tuple):
        return tuple(map(_structure, tree))
    return tree if isinstance(tree, Hashable) else id(tree)
