"""Many clients take each step together."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from fedloom.data.samples import Samples
from fedloom.keys import Key, seeded
from fedloom.models.model import Model
from fedloom.tasks.task import Task
from fedloom.training.bound import Call, Noise
from fedloom.training.kernels import operators
from fedloom.training.order import (
    Order,
    epochs_of,
    in_precision,
    map_tensors,
    moments_of,
    trainable_names,
)
from fedloom.training.plan import Unsupported
from fedloom.training.requests import Fit, Trained, TrainSettings
from fedloom.training.resident import stacked_inputs_on
from fedloom.training.vectorised.clipping import clipped_sum
from fedloom.training.vectorised.costs import FILLS_A_CORE
from fedloom.training.vectorised.layers import Pass, client_by_client
from fedloom.training.vectorised.losses import stacked_losses
from fedloom.training.vectorised.program import Program
from fedloom.training.vectorised.stack import Stack
from fedloom.weights import Weights

_CPU_VALUES, _GPU_VALUES = 16_000_000, 500_000_000
"""Weights and activations in one stack. Wider stacks gain nothing more."""
_GPU_BYTES_A_VALUE = 64
"""With its gradient, moments and copies, a value takes 32 bytes. Half the memory is left free."""
_READ_AHEAD = 1 << 17
"""Input values that are fetched for a client at a time."""
_CACHED = 64
"""Samples whose activations stay in the cache, in evaluation."""


class VectorisedTrainer:
    def __init__(self, model: Model, task: Task, device: torch.device) -> None:
        """Raises `Unsupported` for a model that it is not sure of."""
        self._model, self._task, self._device = model, task, device
        self._programs: dict[tuple[str, bool], Program | str] = {}
        self._apart: dict[str, bool] = {}
        if model.heavy:
            raise Unsupported(
                "the model is pretrained" if model.pretrained else "the inputs are text"
            )
        if device.type == "mps":
            raise Unsupported("mps lacks float64, in which a faster trainer is checked")
        if isinstance(model.probe(1), Mapping):
            raise Unsupported("the inputs are a dict")
        self.whole = self._program(Call(), [model.probe(1).to(device)])

    def width(self, train: TrainSettings) -> int:
        """The most clients to stack. It depends on the model and these settings alone."""
        on_cpu, batch_size = self._device.type == "cpu", train.batch_size
        reduced = train.precision != "float32"
        if on_cpu and (reduced or self.whole.costs.convolutions * batch_size >= FILLS_A_CORE):
            return 1
        # A sequence's steps write so much that a wider stack would not stay in the cache.
        if on_cpu and self.whole.has_sequences and train.kernels and train.all_kernels:
            fills = self.whole.costs.products * batch_size >= FILLS_A_CORE
            return 1 if fills else 8 if self._model.attends else 4
        # Of the frozen weights, only a convolution's are repeated for a stack, during its step.
        repeated = [tensor for tensor in self._model.frozen.values() if tensor.ndim > 2]
        weights = sum(tensor.numel() for tensor in (*self._model.initial.values(), *repeated))
        values = weights + self.whole.costs.activations * batch_size
        if on_cpu:
            return max(2, min(256, _CPU_VALUES // max(1, values)))
        memory = torch.cuda.get_device_properties(self._device).total_memory
        return max(1, min(256, min(_GPU_VALUES, memory // _GPU_BYTES_A_VALUE) // max(1, values)))

    def fit(self, orders: Sequence[Order[Fit]]) -> list[Trained]:
        """Execute requests that differ only in their tensors and their data, largest data first."""
        train = orders[0].train
        stack = Stack.of(orders, self._model, self._device)
        noises = [Noise(order.key, self._device) for order in orders]
        epochs = [epochs_of(len(order.request.data), train, self._model) for order in orders]
        for epoch, plans in enumerate(zip_longest(*epochs, fillvalue=(0, 0))):
            data = {
                row: order.request.data.shuffled(order.key("epoch", epoch))
                for row, order in enumerate(orders)
                if any(plans[row])
            }
            for rows, start, size, steps in _segments(plans, train.batch_size):
                # Kernels round differently in a stack of one, so a lone client runs beside itself.
                if len(rows) == 1 and self.width(train) > 1:
                    rows = rows * 2
                adjacent = rows == list(range(rows[0], rows[0] + len(rows)))
                part = stack.take(slice(rows[0], rows[-1] + 1) if adjacent else rows)
                shares = [data[row][start:] if start >= 0 else data[row][-size:] for row in rows]
                batches = self._batches(shares, size, steps)
                self._train(orders[0].request, part, [noises[row] for row in rows], batches)
                if not adjacent:
                    stack.put(rows, part)
        return _results(orders, stack, [sum(n + bool(last) for n, last in e) for e in epochs])

    def clipped_sum(
        self, order: Order[Fit], weights: Weights, given: Any, batch: Samples, key: Key
    ) -> Weights:
        """For DP-SGD. No layer joins clients, so no sample can reach another's gradient."""
        fit, train, names = order.request, order.train, trainable_names(order.request, self._model)
        assert order.private is not None
        if fit.loss is not None and self.whole.traced.changes_input:
            raise Unsupported("the model changes its input in place")
        values = sum(weights[name].numel() for name in names) + 8 * self.whole.costs.activations
        budget, total = (
            _CPU_VALUES if self._device.type == "cpu" else _GPU_VALUES // 4,
            dict[str, Tensor](),
        )
        own = self._model.initial.map(lambda tensor: tensor.to(self._device)) | weights
        for place, piece in enumerate(batch.batches(max(1, budget // values))):

            def repeated(tensor: Tensor, count: int = len(piece)) -> Tensor:
                return tensor.detach().expand(count, *tensor.shape)

            stacked = own.map(repeated)
            moving = stacked.only(names).map(Tensor.requires_grad_)
            noises = [Noise(key(place, row), self._device) for row in range(len(piece))]
            taped = {id(w): name for name, w in moving.items() if train.precision == "float32"}
            forward = Pass(noises, train.kernels, taped, frozen=self.whole.frozen, alike=True)
            part = Stack(train, 0.0, names, {}, {"given": map_tensors(repeated, given)})
            x, y = (each.to(self._device)[:, None] for each in (piece.x, piece.y))
            losses = self._losses(fit, part, stacked, forward, x, y)
            for name, each in clipped_sum(losses, moving, forward, order.private.clip).items():
                total[name] = total.get(name, 0) + each.double()
        return Weights(total)

    def forward(self, part: str, weights: Mapping[str, Tensor]) -> Callable[[Tensor], Tensor]:
        """A part of the network in evaluation mode, on a few samples at a time, with kernels."""
        program = self._program(Call(part, training=False), [self._model.probe(1)])
        if not (program.is_compiled and self._treats_samples_apart(part)):
            raise Unsupported("the kernels would gain nothing")
        prefix, alone = (
            f"{part}." * bool(part),
            Pass([Noise(Key(), self._device)], all_kernels=True),
        )
        own = {prefix + name: tensor[None] for name, tensor in weights.items()}
        return lambda x: torch.cat([program(alone, own, (r[None],))[0] for r in x.split(_CACHED)])

    def _treats_samples_apart(self, part: str) -> bool:
        """A batch cannot be cut into pieces where a sample's output depends on the others."""
        if part not in self._apart:
            layers = self._model.build(self._model.perturbed()).double().get_submodule(part)
            with seeded(Key()), torch.no_grad():
                x = self._model.probe(3)
                x = x.double() if x.is_floating_point() else x
                whole, some = (layers(x[:n].clone()) for n in (3, 2))
            fits = isinstance(whole, Tensor) and whole[:2].shape == some.shape
            self._apart[part] = fits and whole[:2].allclose(some, 1e-7, 1e-9)
        return self._apart[part]

    def _train(
        self, fit: Fit, part: Stack, noises: list[Noise], batches: Iterator[tuple[Tensor, Tensor]]
    ) -> None:
        taped = {} if fit.ascent else part.to_tape()
        if (fit.loss is not None or fit.ascent) and self.whole.traced.changes_input:
            raise Unsupported("the model changes its input in place")
        train = part.train
        every = train.kernels and train.all_kernels
        options: Any = {"all_kernels": every, "attends": every and self._model.attends}
        kernels = train.kernels and bool(operators.LANES)
        for x, y in batches:
            forward = Pass(noises, kernels, taped, frozen=self.whole.frozen, **options)
            losses = reported = self._losses(fit, part, part.weights, forward, x, y)
            if fit.ascent:
                uphill = part.uphill(losses, forward, fit.ascent)
                losses = self._losses(fit, part, uphill, forward, x, y)
            part.step(losses, forward, reported)

    def _losses(
        self, fit: Fit, part: Stack, weights: Weights, forward: Pass, x: Tensor, y: Tensor
    ) -> Tensor:
        """Each client's loss on its batch, at these weights."""
        run = in_precision(part.train, self._device, partial(self._run, forward, weights))
        if fit.loss is not None:
            own, given = weights.only(fit.weights), part.fixed["given"]
            return stacked_losses(fit.loss, run, forward, own, x, y, given)
        outputs = run(Call(), (x,))
        if not self._task.joins_batches:
            each: Tensor = client_by_client(self._task.loss, forward, outputs, y)
            return each
        losses = self._task.losses(outputs.flatten(0, 1), y.flatten(0, 1))
        return losses.view(forward.clients, -1).mean(1)

    def _run(self, forward: Pass, weights: Weights, call: Call, inputs: tuple[Tensor, ...]) -> Any:
        program = self._programs.get((call.part, call.training))
        if not isinstance(program, Program):
            program = self._program(call, [x[0].detach() for x in inputs])
        return program(forward, weights | call.replaced, inputs, call.features)

    def _program(self, call: Call, inputs: list[Tensor]) -> Program:
        key = call.part, call.training
        if key not in self._programs:
            try:
                with torch.autocast(self._device.type, enabled=False):
                    self._programs[key] = Program(self._model, *key, inputs)
            except Unsupported as reason:
                self._programs[key] = str(reason)
        if isinstance(program := self._programs[key], str):
            raise Unsupported(program)
        return program

    def _batches(
        self, data: list[Samples], size: int, steps: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        values = size * torch.Size(self._model.shape).numel()
        ahead = size * max(1, _READ_AHEAD // values)
        for start in range(0, steps * size, ahead):
            block = [samples[start : min(start + ahead, steps * size)] for samples in data]
            x = stacked_inputs_on(self._device, block)
            y = torch.stack([samples.y for samples in block]).to(self._device)
            yield from zip(x.split(size, 1), y.split(size, 1), strict=True)


def _segments(
    plans: Sequence[tuple[int, int]], batch_size: int
) -> Iterator[tuple[list[int], int, int, int]]:
    """An epoch as runs of steps: the clients, the first sample, the batch size, the step count.

    Clients leave the stack as their full batches run out. Last batches (first sample -1) are never
    padded: those of one size run together.
    """
    done = 0
    for full in sorted({full for full, _ in plans if full}):
        rows = [row for row, plan in enumerate(plans) if plan[0] >= full]
        yield rows, done * batch_size, batch_size, full - done
        done = full
    by_size = defaultdict(list)
    for row, (_, last) in enumerate(plans):
        if last:
            by_size[last].append(row)
    for size, rows in by_size.items():
        yield rows, -1, size, 1


def _results(orders: Sequence[Order[Fit]], stack: Stack, steps: list[int]) -> list[Trained]:
    def by_client(weights: Weights) -> list[Weights]:
        rows = [tensor.cpu().contiguous().unbind() for tensor in weights.values()]
        return [Weights(zip(weights, own, strict=True)) for own in zip(*rows, strict=True)]

    weights = by_client(Weights({name: stack.weights[name] for name in orders[0].request.weights}))
    moments = {name: by_client(stack.changing[name]) for name in moments_of(stack.train)}
    counts, losses = stack.changing["steps"].tolist(), stack.changing["loss"].tolist()
    return [
        Trained(
            weights[row],
            {"steps": int(counts[row])} | {name: each[row] for name, each in moments.items()},
            steps[row],
            losses[row] / max(1, steps[row]),
        )
        for row in range(len(orders))
    ]
