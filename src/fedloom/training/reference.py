"""The plain trainer: one client at a time, with PyTorch's own optimisers, for any module."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.utils.rnn import pad_sequence

from fedloom.data.samples import Samples
from fedloom.errors import InputError
from fedloom.keys import seeded
from fedloom.models.model import Model
from fedloom.models.state import other_state, tensors_by_name
from fedloom.tasks.task import Task
from fedloom.training.bound import Batch, BoundModel, Call, Noise
from fedloom.training.dropout import KeyedDropout
from fedloom.training.order import (
    Order,
    ascent_factor,
    epochs_of,
    in_precision,
    map_tensors,
    moments_of,
    tensors_in,
    trainable_names,
)
from fedloom.training.requests import Fit, Forward, Gradient, Trained
from fedloom.training.resident import inputs_on
from fedloom.weights import Weights

_FORWARD_SAMPLES, _FORWARD_PIXELS, _FORWARD_LOGITS = 256, 1 << 17, 1 << 19
HEAVY_BATCH = 32


def forward_batch(task: Task, heavy: bool) -> int:
    """The samples in one pass. Masks take much for each pixel, and a language model for a token."""
    limits = _FORWARD_PIXELS // math.prod(task.extent), _FORWARD_LOGITS // (task.vocabulary or 1)
    return max(1, min(HEAVY_BATCH if heavy else _FORWARD_SAMPLES, *limits))


def joined(outputs: list[Tensor]) -> Tensor:
    """A language model's batches differ in length, and get zeros up to the longest."""
    if len({output.shape[1:] for output in outputs}) > 1:
        return pad_sequence([row for output in outputs for row in output], batch_first=True)
    return torch.cat(outputs)


class ReferenceTrainer:
    def __init__(self, model: Model, task: Task, device: torch.device) -> None:
        self._model, self._task, self._device = model, task, device
        self._draws = model.draws
        self._build()

    def _build(self) -> None:
        self._module = self._model.build(device=self._device)
        self._tensors = tensors_by_name(self._module)
        own = Weights(self._tensors).map(Tensor.detach)
        self._start = own | own.without(self._model.frozen).map(Tensor.clone)
        self._state = other_state(self._module, self._tensors)
        self._training: bool | None = None

    def fit(self, order: Order[Fit]) -> Trained:
        fit, train = order.request, order.train
        names = trainable_names(fit, self._model)
        anchor, offset, given = self._on_device((fit.anchor, fit.offset, fit.given))
        losses = []
        with self._loaded(order, names) as (weights, noise):
            moving = weights.only(names)
            optimizer = self._optimizer(order, moving)
            for samples in self._batches(order):
                batch = order, given, weights, samples, noise
                optimizer.zero_grad()
                loss = self._accumulated(*batch, backward=bool(moving))
                if moving and fit.ascent:
                    with _uphill(moving, fit.ascent):
                        self._accumulated(*batch, backward=True)
                for name, weight in moving.items():
                    if weight.grad is not None and name in anchor:
                        weight.grad.add_(weight.detach() - anchor[name], alpha=fit.pull)
                if train.clip_norm:
                    torch.nn.utils.clip_grad_norm_(moving.values(), train.clip_norm)
                for name, weight in moving.items():
                    if weight.grad is not None and name in offset:
                        weight.grad.add_(offset[name])
                optimizer.step()
                losses.append(loss)
        state: dict[str, Any] = {"steps": (fit.optimizer or {}).get("steps", 0) + len(losses)}
        for ours, theirs in moments_of(train).items():
            held = {name: optimizer.state[weight][theirs] for name, weight in moving.items()}
            state[ours] = Weights(held).map(_taken)
        mean = torch.stack(losses).mean().item() if losses else 0.0
        return Trained(weights.map(_taken), state, len(losses), mean)

    def _batches(self, order: Order[Fit]) -> Iterator[Samples]:
        data, train = order.request.data, order.train
        for epoch, (full, last) in enumerate(epochs_of(len(data), train, self._model)):
            samples = data.shuffled(order.key("epoch", epoch))
            ends = list(accumulate([train.batch_size] * full + [last], initial=0))
            spans = [slice(start, stop) for start, stop in pairwise(ends) if start < stop]
            if train.group_by_length:
                samples = samples[samples[: ends[-1]].by_length_order()]
                places = order.key("batches", epoch).numpy().permutation(len(spans))
                spans = [spans[place] for place in places]
            yield from (samples[span] for span in spans)

    def forward(self, order: Order[Forward]) -> Tensor:
        request = order.request
        call = Call(training=False, features=request.output == "features")
        with self._loaded(order, ()) as (_, noise), torch.no_grad():
            size = forward_batch(self._task, self._model.heavy)
            batches = request.data.batches(size) if request.data else [request.data]
            outputs = [self._run(noise, call, (inputs_on(self._device, each),)) for each in batches]
        return joined([each[1] if call.features else each for each in outputs]).cpu()

    def gradient(self, order: Order[Gradient]) -> Weights:
        request = order.request
        names = trainable_names(request, self._model)
        given = self._on_device(request.given)
        with self._loaded(order, names) as (weights, noise):
            size = order.train.micro_batch_size or forward_batch(self._task, self._model.heavy)
            total = self._task.weight(request.data.y)
            for samples in request.data.batches(size):
                loss = self._loss(order, given, weights, samples, noise)
                (loss * self._task.weight(samples.y) / total).backward()
        return weights.only(names).map(lambda w: _taken(w * 0 if w.grad is None else w.grad))

    @contextmanager
    def _loaded(self, order: Order[Any], names: tuple[str, ...]) -> Iterator[tuple[Weights, Noise]]:
        """Put the request's weights into the one resident module."""
        given: Mapping[str, Tensor] = order.request.weights
        # Nothing that one client leaves in the module may reach the next.
        if other_state(self._module, self._tensors) != self._state:
            self._build()
        self._training, self._attends = None, order.train.all_kernels and self._model.attends
        for name, tensor in self._tensors.items():
            if name not in self._model.frozen:
                tensor.detach().copy_(given.get(name, self._start[name]))
            elif name in given:
                tensor.data = self._start[name].clone().copy_(given[name].detach())
            else:
                tensor.data = self._start[name]
            tensor.requires_grad_(name in names).grad = None
        free = Weights(given).without(self._tensors).map(lambda t: t.to(self._device, copy=True))
        for name, tensor in free.items():
            tensor.requires_grad_(name in names)
        tensors = self._tensors | free
        with seeded(order.key("module")):
            yield Weights({name: tensors[name] for name in given}), Noise(order.key, self._device)
        # A module may have replaced a buffer instead of changing it in place.
        for name, buffer in self._module.named_buffers():
            if buffer is not self._tensors.get(name, buffer):
                if name not in self._model.frozen:
                    self._tensors[name].detach().copy_(buffer.detach())
                owner, _, attribute = name.rpartition(".")
                setattr(self._module.get_submodule(owner), attribute, self._tensors[name])

    def _optimizer(self, order: Order[Fit], moving: Weights) -> torch.optim.Optimizer:
        train, earlier = order.train, order.request.optimizer or {}
        kind: Any = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
        if train.optimizer == "sgd":
            kind = partial(torch.optim.SGD, momentum=train.momentum)
        optimizer: torch.optim.Optimizer = kind(
            [{"params": list(moving.values())}], lr=train.lr, weight_decay=train.weight_decay
        )
        for name, weight in moving.items() if moments_of(train) else ():
            optimizer.state[weight]["step"] = torch.tensor(float(earlier.get("steps", 0)))
            for ours, theirs in moments_of(train).items():
                moment = torch.zeros_like(weight)
                if name in earlier.get(ours, ()):
                    moment.copy_(earlier[ours][name])
                optimizer.state[weight][theirs] = moment
        return optimizer

    def _accumulated(
        self,
        order: Order[Fit],
        given: Any,
        weights: Weights,
        batch: Samples,
        noise: Noise,
        backward: bool,
    ) -> Tensor:
        """A batch's loss, whose gradient is left on the weights."""
        size = order.train.micro_batch_size or len(batch)
        pieces = list(batch[batch.by_length_order()].batches(size)) if len(batch) > size else []
        sizes, losses = [self._task.weight(piece.y) for piece in pieces], []
        for place, piece in enumerate(pieces or [batch]):
            loss = self._loss(order, given, weights, piece, noise)
            loss = loss * (sizes[place] / sum(sizes)) if pieces else loss
            if backward:
                loss.backward()
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    def _loss(
        self, order: Order[Any], given: Any, weights: Weights, samples: Samples, noise: Noise
    ) -> Tensor:
        request, run = order.request, partial(self._run, noise)
        model = BoundModel(weights, in_precision(order.train, self._device, run))
        batch = Batch(inputs_on(self._device, samples), samples.y.to(self._device), noise)
        if request.loss is None:
            return self._task.loss(model(batch.x), batch.y)
        loss: Tensor = request.loss(model, batch, **given)
        return loss

    def _run(self, noise: Noise, call: Call, inputs: tuple[Tensor, ...]) -> Any:
        self._set_mode(call.training)
        part = self._module.get_submodule(call.part) if call.part else self._module
        features: list[Tensor] = []
        with ExitStack() as stack:
            if call.training and (self._draws or call.part):
                stack.enter_context(KeyedDropout(noise, self._attends))
            for path in self._model.batch_norms if len(tensors_in(inputs)[0]) == 1 else ():
                stack.enter_context(self._on_running_statistics(self._module.get_submodule(path)))
            if call.features:
                head = self._module.get_submodule(head_of(self._model))
                stack.enter_context(
                    head.register_forward_pre_hook(lambda _, x: features.append(x[0]))
                )
            prefix = f"{call.part}." if call.part else ""
            replaced = {
                name.removeprefix(prefix): tensor
                for name, tensor in call.replaced.items()
                if name.startswith(prefix) and name in self._tensors
            }
            output = functional_call(part, replaced, inputs) if replaced else part(*inputs)
        return (output, features[-1]) if call.features else output

    def _set_mode(self, training: bool) -> None:
        if self._training != training:
            self._training = training
            self._module.train(training)

    @contextmanager
    def _on_running_statistics(self, layer: torch.nn.Module) -> Iterator[None]:
        """BatchNorm cannot normalise a batch of one sample."""
        was: list[bool] = []

        def before(_: Any, args: Any, kwargs: Any) -> None:
            was.append(layer.training)
            layer.training &= len(tensors_in((args, kwargs))[0]) > 1

        with (
            layer.register_forward_pre_hook(before, with_kwargs=True),
            layer.register_forward_hook(lambda *_: setattr(layer, "training", was.pop())),
        ):
            yield

    def _on_device(self, tree: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self._device, copy=True), tree)


def head_of(model: Model) -> str:
    if model.head_layer is None:
        raise InputError("model.head: the method needs features, so name the layer that reads them")
    return model.head_layer


@contextmanager
def _uphill(moving: Weights, radius: float) -> Iterator[None]:
    """For a while, move the weights this far along their gradient, which is then cleared."""
    reached = [(w, w.grad, w.detach().clone()) for w in moving.values() if w.grad is not None]
    norm = torch.nn.utils.get_total_norm([gradient for _, gradient, _ in reached])
    for weight, gradient, _ in reached:
        weight.detach().add_(gradient * ascent_factor(radius, norm))
        weight.grad = None
    yield
    for weight, _, before in reached:
        weight.detach().copy_(before)


def _taken(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
