"""Seeded random modules, with the surgery that users apply, and a plain PyTorch round of each."""

import math
import random
import warnings
from collections import Counter
from contextlib import suppress

import torch
import torch.nn.functional as F
from bench import Bench
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from fedloom import Fit, InputError
from fedloom.keys import Key, seeded
from fedloom.models.review import review
from fedloom.tasks.classification import MultiLabel
from fedloom.training.bound import Noise
from fedloom.training.dropout import KeyedDropout
from fedloom.training.order import Order, epochs_of
from fedloom.training.requests import TrainSettings


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def without_gradient(self, x):
    with torch.no_grad():
        return self.inner(x)


def added_in_place(self, x):
    y = self.inner(x) * 1
    alias = y.view(y.shape)
    y += self.gain
    return y * alias


def residual(self, x):
    y = self.inner(x) * 1
    y += torch.tanh(y.detach())
    return y


def clipped_weights(self, x):
    for weight in self.inner.parameters():
        weight.data.clamp_(-0.25, 0.25)
    return self.inner(x)


def assigned(self, x):
    self.gain.data = self.gain.clamp(max=0.9).detach()
    return self.inner(x) * self.gain


def running_level(self, x):
    y = self.inner(x)
    if self.training:
        self.level.mul_(0.9).add_(0.1 * y.detach().mean())
    return y - self.level.clone()


def counting(self, x):
    self.calls[0] += 1
    return self.inner(x) * (0.5 if self.calls[0] > 4 else 1)


def evaluating(self, x):
    self.inner.eval()
    return self.inner(x)


def hooked(self, x):
    y = self.inner(x)
    if torch.is_tensor(y) and y.requires_grad:
        y.register_hook(lambda gradient: gradient * 0.3)
    return y


def storing(self, x):
    self.features = self.inner(x)
    return self.features


FORWARDS = [
    *(without_gradient, added_in_place, residual, clipped_weights, assigned, running_level),
    *(counting, evaluating, hooked, storing),
    lambda self, x: self.inner(x) * self.gain,
    lambda self, x: self.inner(x).detach() * self.gain,
    lambda self, x: Reversed.apply(self.inner(x)),
    lambda self, x: self.inner(x) * (self.level + 1),
    lambda self, x: self.inner(x) * float(self.level + 1),
    lambda self, x: self.inner(x) + sum(p.square().mean() for p in self.inner.parameters()),
    lambda self, x: self.inner(x) / (1 + x.abs().max().item()),
    lambda self, x: self.inner(x) + x[x > 0].sum() / 100,
    lambda self, x: self.inner(-x if x.mean() > 0 else x),
    lambda self, x: self.inner(x - x.mean(0, keepdim=True)),
    lambda self, x: self.inner(x).clamp(-0.3, 0.4),
    lambda self, x: checkpoint(self.inner, x, use_reentrant=False),
]


def wrapped(layer, forward):
    module = type("Wrapped", (nn.Module,), {"forward": forward})()
    module.inner, module.gain, module.calls = layer, nn.Parameter(torch.ones(1)), [0]
    module.register_buffer("level", torch.zeros(()))
    return module


def replaced(name, change):
    def surgery(layer, rng):
        if (tensor := getattr(layer, name)) is not None:
            setattr(layer, name, nn.Parameter(change(tensor.detach()).clone()))

    return surgery


def pruned(layer, rng):
    prune.l1_unstructured(layer, "weight", 0.3)
    if rng.random() < 0.6:
        prune.remove(layer, "weight")


def to_buffer(layer, rng):
    name = rng.choice(["weight", "bias"])
    if (tensor := getattr(layer, name)) is not None:
        delattr(layer, name)
        own = tensor.detach()
        layer.register_buffer(name, own) if rng.random() < 0.5 else setattr(layer, name, own)


def masked_gradient(layer, rng):
    mask = torch.rand(layer.weight.shape) < 0.5
    layer.weight.register_hook(lambda gradient: gradient * mask)


def misdescribed(layer, rng):
    for name in ("in_features", "out_features", "in_channels", "out_channels", "num_features"):
        if hasattr(layer, name):
            setattr(layer, name, rng.choice([1, 3, 40]))
    if isinstance(layer, nn.Conv2d):
        layer.kernel_size, layer.stride = (7, 7), rng.choice([layer.stride, layer.stride[0]])


def own_forward(layer, rng):
    plain = type(layer).forward
    layer.forward = lambda x: plain(layer, x) * 0.5


def scaled_by_hook(layer, rng):
    layer.extra = nn.Parameter(torch.ones(()))
    layer.register_forward_hook(lambda _, x, y: y * layer.extra)


def untracked(layer, rng):
    layer.track_running_stats = False


SURGERIES = [
    *(pruned, pruned, to_buffer, masked_gradient, misdescribed, own_forward, scaled_by_hook),
    untracked,
    replaced("bias", lambda bias: bias[:1]),
    replaced("bias", lambda bias: bias[0]),
    replaced("bias", lambda bias: bias[None]),
    replaced("weight", torch.zeros_like),
    replaced("weight", lambda weight: weight),
    lambda layer, rng: setattr(layer, "bias", None),
    lambda layer, rng: setattr(layer, "spare", nn.Parameter(torch.ones(len(layer.weight)))),
    lambda layer, rng: setattr(layer, "momentum", rng.choice([None, 0.5])),
    lambda layer, rng: layer.requires_grad_(False),
    lambda layer, rng: layer.weight.requires_grad_(False),
    lambda layer, rng: setattr(layer.weight, "data", layer.weight.data.t().contiguous().t()),
    lambda layer, rng: nn.utils.weight_norm(layer),
    lambda layer, rng: nn.utils.spectral_norm(layer),
    lambda layer, rng: parametrizations.weight_norm(layer),
    lambda layer, rng: layer.register_forward_pre_hook(lambda _, x: (x[0] * 0.5,)),
    lambda layer, rng: layer.register_full_backward_pre_hook(lambda _, g: (g[0] * 0.5,)),
]


def plain_layers(rng, shape):
    """Half of the networks have only layers with kernels, so that surgery meets the kernels."""
    usual, layers, width = rng.random() < 0.5, [], shape[0]
    activations = [nn.Tanh(), nn.GELU(), nn.ReLU(True), nn.LeakyReLU(0.1, True), nn.PReLU()]
    for _ in range(rng.randint(1, 2) if len(shape) > 1 else 0):
        axes, outputs = len(shape) - 1, rng.choice([2, 5, 16])
        kind, size = getattr(nn, f"Conv{axes}d"), rng.choice([1, 3, 3])
        stride, bias = rng.choice([1, 1, 2]), rng.random() < 0.7
        layer = kind(width, outputs, size, stride, size // 2, bias=bias)
        if rng.random() < 0.2:
            # As for grey images: the layer says one thing, and its weight another.
            layer, weight = kind(3, 4, 5, stride, size // 2, bias=False), layer.weight
            layer.weight = weight
        layers.append(layer)
        if not usual:
            norms = [getattr(nn, f"BatchNorm{axes}d")(outputs), nn.GroupNorm(1, outputs)]
            layers += rng.choice([[], norms[:1], norms[:1], norms[1:]])
        layers.append(nn.ReLU() if usual else rng.choice(activations))
        layers += [getattr(nn, f"MaxPool{axes}d")(2)] * (rng.random() < 0.5 and len(layers) < 4)
        width = outputs
    layers.append(nn.Flatten())
    width = nn.Sequential(*layers).eval()(torch.zeros(2, *shape)).shape[1]
    for _ in range(rng.randint(0, 2)):
        outputs = rng.choice([1, 7, 32])
        kind = nn.Linear if rng.random() < 0.9 else Doubled
        layers.append(kind(width, outputs, rng.random() < 0.7))
        if not usual and outputs > 1:
            layers += rng.choice([[], [nn.BatchNorm1d(outputs)], [nn.LayerNorm(outputs)]])
        layers.append(nn.ReLU() if usual else rng.choice(activations))
        layers += [nn.Dropout(0.2)] * (rng.random() < 0.3)
        width = outputs
    if rng.random() < 0.1:
        first, second = nn.Linear(width, width), nn.Linear(width, width)
        second.weight = first.weight
        layers += [first, nn.ReLU(), rng.choice([first, second])] * (width < 100)
    return [*layers, nn.Linear(width, 3)]


def random_module(seed):
    """The same module for the same seed, and the shape of its samples."""
    rng = random.Random(seed)
    shape = rng.choice([(7,), (64,), (2, 12), (1, 8, 8), (3, 8, 9), (1, 12, 12)])
    with seeded(Key()(seed)):
        layers = plain_layers(rng, shape)
        weighted = [n for n, each in enumerate(layers) if isinstance(each, _WEIGHTED)]
        for n in rng.sample(weighted, min(len(weighted), rng.choice([0, 1, 1, 1, 2]))):
            if rng.random() < 0.35:
                layers[n] = wrapped(layers[n], rng.choice(FORWARDS))
            else:
                # Not every surgery suits every layer.
                with suppress(RuntimeError, IndexError, AttributeError, KeyError, TypeError):
                    rng.choice(SURGERIES)(layers[n], rng)
        if rng.random() < 0.2:
            for tensor in layers[-1].parameters():
                nn.init.zeros_(tensor)
    return nn.Sequential(*layers).train(), shape


_WEIGHTED = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm),
)


def plain_round(module, bench, order):
    """A client's training as anyone would write it, on the same batches and dropout masks."""
    train, data, dtype = order.train, order.request.data, next(module.parameters()).dtype
    own = dict(module.named_parameters()) | dict(module.named_buffers())
    with torch.no_grad():
        for name, tensor in order.request.weights.items():
            own[name].copy_(tensor)
    options = {"lr": train.lr, "weight_decay": train.weight_decay}
    if train.optimizer == "sgd":
        optimizer = torch.optim.SGD(module.parameters(), momentum=train.momentum, **options)
    else:
        optimizer = torch.optim.Adam(module.parameters(), **options)
    full, last = epochs_of(len(data), train, bench.model)[0]
    sizes, noise = [train.batch_size] * full + [last] * bool(last), Noise(order.key, data.x.device)
    for epoch in range(train.epochs):
        samples = data.shuffled(order.key("epoch", epoch))
        for x, y in zip(samples.x.to(dtype).split(sizes), samples.y.split(sizes), strict=True):
            optimizer.zero_grad()
            with KeyedDropout(noise, bench.model.attends):
                logits = module(x.clone())
            if y.ndim == 1:
                F.cross_entropy(logits, y).backward()
            else:
                F.binary_cross_entropy_with_logits(logits, y.to(dtype)).backward()
            optimizer.step()
    own = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: own[name].detach().double() for name in order.request.weights}


def works_in_pytorch(seed):
    module, shape = random_module(seed)
    try:
        for samples in (2, 1):
            assert module.eval()(torch.randn(samples, *shape)).shape == (samples, 3)
        module.train()(torch.randn(2, *shape)).sum().backward()
    except (RuntimeError, AssertionError, IndexError, ValueError):
        return False
    return True


def compare(seed):
    """Returns the trainer that was used, or "refused" for a module that has to be."""
    rng, (module, shape) = random.Random(-seed), random_module(seed)
    task = MultiLabel(3) if rng.random() < 0.15 else None
    try:
        bench = Bench(shape, lambda: module, task, sizes=(rng.randint(12, 25), 10, 3))
        review(module, bench.model)
    except InputError as error:
        assert "shares its memory" in str(error) or not works_in_pytorch(seed)
        return "refused"
    if not bench.model.parameters:
        return "refused"
    extras = [{}, {}, {"momentum": 0.9, "weight_decay": 0.01}, {"optimizer": "adam", "lr": 0.002}]
    options = {"lr": 0.05, "batch_size": rng.choice([4, 10, 16]), "epochs": 2}
    train = TrainSettings(**options | rng.choice(extras), kernels=rng.random() < 0.9)
    starts = bench.model.initial, bench.model.perturbed(), bench.model.initial * 0.9
    orders = [
        Order(Fit(start, data), train, Key()(seed, n))
        for n, (start, data) in enumerate(zip(starts, bench.data, strict=True))
    ]
    for order, trained in zip(orders, bench.trainer.serve(orders), strict=True):
        plain = plain_round(random_module(seed)[0], bench, order)
        moved = _distance(plain, order.request.weights)
        if math.isnan(moved):
            assert math.isnan(_distance(trained.weights, order.request.weights))
        elif not (gap := _distance(plain, trained.weights)) <= 1e-3 * moved + 1e-6:
            # Adam and BatchNorm can magnify rounding. Then PyTorch differs from itself as well.
            rounding = max(_sensitivity(seed, bench, order, plain, n) for n in range(6))
            exact = plain_round(random_module(seed)[0].double(), bench, order)
            rounding = max(rounding, _distance(plain, exact) / 5)
            assert gap <= 5 * rounding, f"{gap=:.2g}, {moved=:.2g}, {rounding=:.2g}"
    return bench.trainer.plan(orders[0]).backend


def _sensitivity(seed, bench, order, plain, attempt):
    """How far PyTorch's result moves when its start is changed in the last digits."""
    generator = Key()(attempt).torch()
    start = order.request.weights.map(
        lambda w: w + (w.abs() + 0.1) * 3e-7 * torch.randn(w.shape, generator=generator)
    )
    nudged = Order(Fit(start, order.request.data), order.train, order.key)
    return _distance(plain, plain_round(random_module(seed)[0], bench, nudged))


def _distance(a, b):
    return float(sum((a[name] - b[name]).square().sum() for name in a).sqrt())


def compare_all(seeds):
    """How many modules each trainer took. Raises an error that names every seed that differs."""
    used, failed = Counter(), {}
    for seed in seeds:
        try:
            with warnings.catch_warnings(action="ignore"):
                used[compare(seed)] += 1
        except Exception as error:
            failed[seed] = f"{type(error).__name__}: {error}"
    assert not failed, failed
    return used
