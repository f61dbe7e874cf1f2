"""A module trains as it would in plain PyTorch, on a fast path only if that is sure of it."""

import copy
import os
import pickle
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from bench import FAST, Bench
from random_modules import Reversed, compare_all, hooked, plain_round, wrapped
from support import Notes, run_small
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from fedloom import Fit, InputError
from fedloom.keys import Key, seeded
from fedloom.models.model import Model
from fedloom.models.review import review
from fedloom.training.bound import Noise
from fedloom.training.dropout import KeyedDropout
from fedloom.training.kernels import dense
from fedloom.training.kernels.operators import LANES
from fedloom.training.order import Order
from fedloom.training.requests import TrainSettings
from fedloom.training.vectorised import trainer as vectorised

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def test_some_random_modules_train_as_in_pytorch():
    used = compare_all(range(30))
    assert used["reference"] and used["vectorised"] and used[FAST]


@pytest.mark.modules
@pytest.mark.parametrize("first", range(100, 100 + int(os.environ.get("MODULES", 400)), 50))
def test_many_random_modules_train_as_in_pytorch(first):
    assert compare_all(range(first, first + 50))["refused"] < 10


def mlp(surgery=lambda net: None):
    def build():
        net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 3))
        surgery(net)
        return net

    return (64,), build


def around(forward, inner=lambda: nn.Linear(64, 32)):
    def build():
        net = nn.Sequential(wrapped(inner(), forward), nn.Linear(32, 3))
        nn.init.zeros_(net[1].weight)
        return net

    return (64,), build


def grey():
    first = nn.Conv2d(3, 8, 3)
    first.weight = nn.Parameter(first.weight.detach().sum(1, keepdim=True))
    return nn.Sequential(first, nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 3))


def extra_parameter(net):
    net[0] = nn.Linear(64, 32, bias=False)
    net[0].temperature = nn.Parameter(torch.ones(32))


def masked_gradient(net):
    mask = torch.arange(64) % 2
    net[0].weight.register_hook(lambda gradient: gradient * mask)


def closure(net):
    net[0].gain = nn.Parameter(torch.ones(32))
    net[0].register_forward_hook(lambda _, x, y: y * net[0].gain)


def closures_in_containers(net):
    layer = net[0]
    layer.gain = nn.Parameter(torch.ones(32))
    layer.alone = lambda y: y * layer.gain
    layer.steps = [lambda y: y + layer.gain, {"last": ((lambda y: y * layer.gain,),)}]
    layer.register_forward_hook(lambda m, x, y: m.steps[1]["last"][0][0](m.steps[0](m.alone(y))))


def frozen_backbone(self, x):
    with torch.no_grad():
        return self.inner(x)


def through_a_view(self, x):
    y = self.inner(x)
    return y[:, :16].clamp_(-99, 99).mean(1, keepdim=True) + y


def evaluating(self, x):
    return self.inner.eval()(x)


def dead():
    layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU())
    nn.init.constant_(layers[0].bias, -99)
    return layers


def normalised():
    return nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32))


class FreezesInTrain(nn.Sequential):
    def train(self, mode=True):
        self[0].requires_grad_(False)
        return super().train(mode)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Linear(64, 9)
        self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))

    def forward(self, x):
        return (self.scores(x).view(-1, 3, 3) + self.mask).softmax(2).sum(1)


MODULES = {
    "pruned": (
        *mlp(lambda net: prune.remove(prune.l1_unstructured(net[0], "weight", 0.3), "weight")),
        FAST,
    ),
    "still pruned": (*mlp(lambda net: prune.l1_unstructured(net[0], "weight", 0.3)), "reference"),
    "grey": ((1, 8, 8), grey, FAST),
    "one bias": (
        *mlp(lambda net: setattr(net[0], "bias", nn.Parameter(torch.ones(1)))),
        "vectorised",
    ),
    "extra parameter": (*mlp(extra_parameter), "vectorised"),
    "no_grad": (*around(frozen_backbone), "reference"),
    "gradient hook": (*mlp(masked_gradient), "reference"),
    "weight_norm": (*mlp(lambda net: nn.utils.weight_norm(net[0])), "reference"),
    "closure": (*mlp(closure), "reference"),
    "reversed gradient": (*around(lambda self, x: Reversed.apply(self.inner(x))), "reference"),
    "idle change through a view": (*around(through_a_view), "reference"),
    "item": (*around(lambda self, x: self.inner(x) / x.max().item()), "reference"),
    "buffer arithmetic": (*around(lambda self, x: self.inner(x) + 2 * self.level), "vectorised"),
    "eval in forward": (*around(evaluating, normalised), "vectorised"),
    "BatchNorm across the batch": (
        *around(lambda self, x: self.inner(x.T[None, :32])[0].T, lambda: nn.BatchNorm1d(32)),
        "reference",
    ),
    "frozen by train()": ((64,), lambda: FreezesInTrain(*mlp()[1]()), FAST),
    "attention mask": ((64,), Masked, "vectorised"),
    "transformer layer": (
        *around(
            lambda self, x: self.inner(x.view(-1, 8, 8))[:, :4].flatten(1),
            lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True),
        ),
        "vectorised",
    ),
    "hook behind a dead unit": (*around(hooked, dead), "reference"),
    "closures in containers": (*mlp(closures_in_containers), "reference"),
    "DataParallel": ((64,), lambda: nn.DataParallel(mlp()[1]()), "reference"),
}
if hasattr(torch.jit, "script"):
    MODULES["scripted"] = (64,), lambda: torch.jit.script(mlp()[1]()), "reference"


@pytest.mark.parametrize("name", MODULES)
def test_a_module_trains_as_in_pytorch(name):
    shape, build, backend = MODULES[name]
    bench = Bench(shape, build, sizes=(20, 12))
    for trainer in ("stacked", "reference"):
        train = TrainSettings(lr=0.1, batch_size=8, epochs=2, trainer=trainer)
        starts = bench.model.initial, bench.model.perturbed()
        orders = [Order(Fit(w, d), train, Key()) for w, d in zip(starts, bench.data, strict=True)]
        for order, trained in zip(orders, bench.trainer.serve(orders), strict=True):
            with seeded(Key()("network")):
                module = build().train()
            plain = plain_round(module, bench, order)
            torch.testing.assert_close(
                dict(trained.weights), plain, check_dtype=False, rtol=0, atol=1e-5
            )
        plan = bench.trainer.plan(orders[0])
        assert plan.backend == (backend if trainer == "stacked" else "reference")
        assert bool(plan.reason) == (trainer == "stacked" and backend != "compiled")


def halved(gradient):
    return gradient / 2


def test_a_tensors_hook_survives_the_way_to_another_process():
    model = Model(mlp(lambda net: net[2].bias.register_hook(halved))[1](), (64,), 3)
    module = pickle.loads(pickle.dumps(model)).build()
    module(model.probe(2)).sum().backward()
    assert module[2].bias.grad.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_dropout_drops_the_same_units_when_it_is_run_again(reentrant):
    def build(forward):
        return lambda: nn.Sequential(
            nn.Linear(7, 9), wrapped(nn.Sequential(nn.Dropout(0.5), nn.Linear(9, 3)), forward)
        )

    bench = Bench((7,), build(lambda self, x: checkpoint(self.inner, x, use_reentrant=reentrant)))
    [trained] = bench.fit([0], {"epochs": 1, "batch_size": 99, "lr": 1.0}).values()
    module, data = bench.model.build().train(), bench.data[0].shuffled(Key()(0)("epoch", 0))
    with seeded(Key()(0)("module")):
        F.cross_entropy(module[1].inner(module[0](data.x)), data.y).backward()
    torch.testing.assert_close(
        trained.weights["0.weight"], module[0].weight - module[0].weight.grad
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("function", [F.dropout, F.dropout1d, F.dropout2d, F.dropout3d])
@pytest.mark.parametrize("axes", [2, 3, 4, 5])
def test_dropout_drops_together_what_pytorch_does(function, axes):
    def varying(mask):
        return [bool((mask != mask.narrow(axis, 0, 1)).any()) for axis in range(axes)]

    ones = torch.ones([20, *[6] * (axes - 1)])
    if function is F.dropout1d and axes > 3:
        ones, axes = ones[..., 0, 0] if axes == 5 else ones[..., 0], 3
    with seeded(Key()):
        theirs = function(ones)
    with KeyedDropout(Noise(Key(), ones.device), attention=False):
        assert varying(function(ones)) == varying(theirs)


def test_nothing_that_one_client_leaves_in_the_module_reaches_the_next():
    def remembering(self, x):
        self.calls.append(x.mean())
        return self.inner(x + sum(self.calls))

    bench = Bench((7,), lambda: wrapped(nn.Linear(7, 3), remembering))
    torch.testing.assert_close(bench.fit()[3].weights, bench.fit([3])[3].weights, rtol=0, atol=0)


def sharpness_aware(model, batch):
    def loss(weights):
        return F.cross_entropy(model.using(weights)(batch.x), batch.y)

    return loss(
        model.weights + 0.05 * type(model.weights)(torch.func.grad(loss)(dict(model.weights)))
    )


def gradient_penalty(model, batch):
    x = batch.x.clone().requires_grad_()
    logits = model(x)
    [slope] = torch.autograd.grad(logits.sum(), x, create_graph=True)
    return F.cross_entropy(logits, batch.y) + slope.square().sum()


@pytest.mark.parametrize("fills_a_core", [0, 10**9])
@pytest.mark.parametrize("loss", [sharpness_aware, gradient_penalty])
def test_a_loss_may_take_gradients(loss, fills_a_core, monkeypatch):
    monkeypatch.setattr(vectorised, "FILLS_A_CORE", fills_a_core)
    bench = Bench(*mlp())
    one_step = {"epochs": 1, "batch_size": 99, "lr": 1.0}
    trained = bench.fit([0, 1], one_step, lambda c: {"loss": loss})[0]
    assert "the loss" in bench.trainer.used["reference"]
    module, data = bench.model.build(), bench.data[0]

    class Plain:
        weights = type(trained.weights)(module.named_parameters())
        __call__ = module

        def using(self, weights):
            return lambda x: torch.func.functional_call(module, dict(weights), x)

    loss(Plain(), data).backward()
    wanted = Plain.weights.map(lambda w: w.detach() - w.grad)
    torch.testing.assert_close(trained.weights, wanted)


def test_an_error_in_training_is_not_taken_for_a_reason_to_fall_back():
    def loss(model, batch):
        assert len(batch.x) == 8, "a short batch"
        return F.cross_entropy(model(batch.x), batch.y)

    bench = Bench(*mlp())
    with pytest.raises(AssertionError, match="a short batch"):
        bench.fit(extras=lambda c: {"loss": loss})
    assert not bench.trainer.used


@pytest.mark.parametrize("model", [mlp(), ((1, 8, 8), grey)])
def test_without_kernels_none_is_called(model, monkeypatch):
    monkeypatch.setattr("fedloom.training.kernels.compiler.Kernel.raw", None)
    Bench(*model).check({"kernels": False, "momentum": 0.5})
    Bench(*model).check({"kernels": False})


def test_inputs_and_labels_must_be_as_many():
    data = Bench(*mlp(), sizes=(48,)).data[0]
    with pytest.raises(ValueError, match="2 inputs cannot go with 48 labels"):
        data.altered(inputs=data.raw[:2])
    assert len(data.altered(data.raw[:2], data.y[:2].numpy())) == 2


def test_soft_labels_train_as_in_pytorch():
    bench = Bench(*mlp())
    bench.data = [
        d.altered(labels=np.eye(3, dtype=np.float32)[d.y.numpy()] * 0.7 + 0.1) for d in bench.data
    ]
    bench.check()


@pytest.mark.skipif(not LANES, reason="needs AVX2 or AVX-512")
@pytest.mark.parametrize(
    "fault",
    [
        lambda x, w, b, y: (6, x, w, b, y),
        lambda x, w, b, y: (0, x, w, b, y),
        lambda x, w, b, y: (5, x, w, b[:1], y),
        lambda x, w, b, y: (5, x, w.T, b, y),
        lambda x, w, b, y: (5, x.half(), w, b, y),
        lambda x, w, b, y: (5, x, w, b),
    ],
)
def test_a_kernel_refuses_what_it_would_overrun(fault):
    kernel = dense.forward_kernel(LANES, 4, 3, False, 5)
    arrays = torch.ones(5, 4), torch.ones(3, 4), torch.ones(3), torch.zeros(5, 3)
    with pytest.raises(ValueError, match="cannot take"):
        kernel(*fault(*arrays))
    kernel(5, *arrays)
    assert arrays[3].unique().tolist() == [5]


ORIGINAL = mlp()[1]()
ORIGINAL[0].register_forward_hook(lambda _, x, y: y + ORIGINAL[2].bias.sum())


def tied_by_memory(net):
    net.append(nn.Linear(3, 32)).append(nn.Linear(32, 3))
    net[3].weight = nn.Parameter(net[2].weight.T)


def computed_once():
    module = wrapped(nn.Linear(64, 3), lambda self, x: x @ self.turned)
    module.turned = module.inner.weight.T
    return module


class Merging(nn.Linear):
    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.bias[:, None] if mode else self.bias[:, None]
        return super().train(mode)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: ORIGINAL, "still reads '2.bias' of the original"),
        (mlp(tied_by_memory)[1], "'3.weight' shares its memory with '2.weight'"),
        (computed_once, "computed from a parameter when the module was built"),
        (lambda: Merging(64, 3), "train.. changes 'weight'"),
        (mlp(lambda net: setattr(net, "lock", threading.Lock()))[1], "needs a copy"),
        (mlp(lambda net: net.register_buffer("a", torch.eye(2).to_sparse()))[1], "'a' cannot be"),
        (lambda: wrapped(nn.Linear(64, 3), frozen_backbone), "no gradient"),
        (mlp(lambda net: net.extend([nn.Tanh(), nn.ReLU(True)]))[1], "a training step failed"),
    ],
)
def test_what_cannot_be_trained_faithfully_is_refused_in_words(build, words):
    module = build()
    with pytest.raises(InputError, match=words):
        review(module, Model(module, (64,), 3))


def counting(self, x):
    self.calls[0] += 1
    return self.inner(x)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (mlp(lambda net: net.append(nn.Softmax(1)))[1], "ends in a softmax"),
        (mlp(lambda net: net.append(nn.Sigmoid()))[1], "ends in a sigmoid"),
        (mlp(lambda net: net.double())[1], "float64"),
        (mlp(lambda net: setattr(net, "more", [nn.Linear(2, 2)]))[1], "plain list"),
        (mlp(lambda net: net.insert(1, nn.BatchNorm1d(32).eval()))[1], "'1' was in evaluation"),
        (lambda: wrapped(nn.Linear(64, 3), counting), "changes 'calls'"),
        (mlp(lambda net: net.append(nn.LogSoftmax(1)))[1], ""),
        (mlp(lambda net: net.insert(1, nn.BatchNorm1d(32)).eval())[1], ""),
        (mlp(lambda net: nn.utils.spectral_norm(net[0]))[1], ""),
        (lambda: wrapped(nn.LSTM(64, 3), lambda self, x: self.inner(x[None])[0][0]), ""),
    ],
)
def test_what_looks_mistaken_gets_a_warning(build, words):
    module = build()
    notes = review(module, Model(module, (64,), 3))
    assert [words in note for note in notes] == [True] * bool(words)


def test_a_run_tells_the_warning_and_leaves_the_module_as_it_was(tmp_path):
    module, notes = nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.Softmax(1)), Notes()
    before = copy.deepcopy(module.state_dict())
    run = run_small(tmp_path, model=module, observer=notes)
    assert "ends in a softmax" in notes.text and "ends in a softmax" in str(run.summary["notes"])
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
