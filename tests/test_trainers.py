"""The stacked trainer equals the reference, and a client's bits are its own."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from bench import OPTIMIZERS, Bench
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedloom import Forward, Gradient, Weights
from fedloom.keys import Key
from fedloom.models.catalogue import ModelSettings
from fedloom.tasks.classification import MultiLabel
from fedloom.training.order import Order
from fedloom.training.requests import TrainSettings
from fedloom.training.vectorised import trainer as stacked


class Functional(nn.Module):
    """Written as tutorials write them."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 5, 3), nn.Conv2d(5, 7, 3, padding="same")
        self.drop, self.out = nn.Dropout2d(0.3), nn.Linear(7 * 25, 3)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.a(x)), 2)
        x = self.drop(torch.sigmoid(self.b(x)))
        x = F.dropout(x.view(x.size(0), -1), 0.2, training=self.training)
        return F.log_softmax(self.out(x), dim=1)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 6, 3, 2, 1, groups=3), nn.Conv2d(3, 3, 1, 2)
        self.norm, self.gate = nn.GroupNorm(3, 9), nn.Linear(9, 9)
        self.scale, self.out = nn.Parameter(torch.ones(9)), nn.Linear(9, 3)
        self.register_buffer("shift", torch.full((1, 3, 1, 1), 0.5))

    def forward(self, x):
        x = x - self.shift
        x = F.gelu(self.norm(torch.cat([self.a(x), self.b(x)], 1)))
        x = x * self.gate(self.gate(x.mean((2, 3)))).sigmoid()[:, :, None, None]
        return self.out(F.avg_pool2d(x, 2).reshape(len(x), x.shape[1], -1).amax(2) * self.scale)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.lstm, self.out = (
            nn.Linear(3, 4),
            nn.GRU(4, 5, batch_first=True),
            nn.Linear(5, 3),
        )

    def forward(self, x):
        states, _ = self.lstm(self.mix(x.permute(0, 2, 1)))
        return self.out(states[:, -1])


class Queries(nn.Module):
    """A dense layer reads a parameter, and BatchNorm sees several rows of one sample."""

    def __init__(self):
        super().__init__()
        self.queries, self.project = nn.Parameter(torch.randn(3, 5)), nn.Linear(5, 5, False)
        self.embed, self.norm = nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5)

    def forward(self, x):
        features = self.norm(self.embed(x.view(-1, 4))).relu_().view(-1, 6, 5).mean(1)
        return features @ self.project(self.queries).T


def built_in(name, shape, **options):
    return shape, lambda: ModelSettings(name=name, **options).build(shape, 3)


NETWORKS = {
    "mlp": built_in("mlp", (7,), hidden=[9, 5]),
    "lenet5": built_in("lenet5", (1, 16, 16)),
    "cnn": built_in("cnn", (3, 9, 11), width=16, hidden=8),
    "one layer": ((7,), lambda: nn.Linear(7, 3)),
    "functional": ((3, 12, 12), Functional),
    "queries": ((6, 4), Queries),
    "branches": ((3, 8, 8), Branches),
    "recurrent": ((3, 4), Recurrent),
    "normalised": (
        (7,),
        lambda: nn.Sequential(
            *(nn.Linear(7, 11, bias=False), nn.BatchNorm1d(11), nn.Tanh(), nn.Dropout(0.4)),
            *(nn.Linear(11, 6), nn.LayerNorm(6), nn.PReLU(), nn.Linear(6, 3)),
        ),
    ),
    "batchnorm images": (
        (2, 9, 9),
        lambda: nn.Sequential(
            *(
                nn.Conv2d(2, 7, 3, bias=False),
                nn.BatchNorm2d(7),
                nn.ReLU(True),
                nn.MaxPool2d(3, 2, 1),
            ),
            *(nn.Conv2d(7, 5, 3, padding=1, padding_mode="reflect"), nn.AvgPool2d(2)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 3)),
        ),
    ),
    "signals": (
        (3, 20),
        lambda: nn.Sequential(
            *(nn.Conv1d(3, 6, 5, 2, 2, bias=False), nn.BatchNorm1d(6), nn.ReLU(), nn.MaxPool1d(2)),
            *(nn.Flatten(), nn.Linear(30, 3)),
        ),
    ),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("network", NETWORKS)
def test_ordinary_models_stack(network, optimizer):
    Bench(*NETWORKS[network]).check(OPTIMIZERS[optimizer])


@pytest.fixture(params=["mapped", "alone"])
def either_width(request, monkeypatch):
    if request.param == "alone":
        monkeypatch.setattr(stacked, "FILLS_A_CORE", 0)


def test_resnet18_stacks():
    bench = Bench(*built_in("resnet18", (3, 16, 16), width=3), sizes=(12, 8, 8, 1))
    bench.check({"epochs": 1, "lr": 0.001}, tolerance=2e-4)


def test_a_model_that_fills_a_core_runs_in_stacks_of_one(monkeypatch):
    monkeypatch.setattr(stacked, "FILLS_A_CORE", 1)
    bench = Bench(*NETWORKS["batchnorm images"])
    assert bench.trainer.width(TrainSettings()) == 1
    bench.check()


@settings(max_examples=20)
@given(
    st.sampled_from([1, 2, 3, 8, 16]),
    st.sampled_from([1, 3, 8, 16, 20]),
    st.sampled_from([1, 3]),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 2, 5]),
    st.booleans(),
)
def test_convolutions_of_any_shape_stack(inputs, outputs, kernel, stride, side, normalise):
    def build():
        convolutions = [
            nn.Conv2d(c, outputs, kernel, stride, kernel // 2) for c in (inputs, outputs)
        ]
        norm = nn.BatchNorm2d(outputs) if normalise else nn.Identity()
        tail = nn.Flatten(), nn.LazyLinear(3)
        return nn.Sequential(convolutions[0], norm, nn.ReLU(), convolutions[1], *tail)

    Bench((inputs, side, side), build, sizes=(16, 16, 12, 1, 8)).check()


def test_a_multi_label_task_stacks():
    Bench(*NETWORKS["mlp"], task=MultiLabel(3)).check()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("network", NETWORKS)
def test_a_gpu_agrees_with_the_processor(network):
    on_cpu, on_gpu = (Bench(*NETWORKS[network], device=device).fit() for device in ("cpu", "cuda"))
    for client, trained in on_gpu.items():
        torch.testing.assert_close(trained.weights, on_cpu[client].weights, rtol=1e-2, atol=2e-3)


@pytest.mark.parametrize("network", ["mlp", "lenet5", "cnn", "batchnorm images"])
def test_nan_stays_with_its_client(network):
    bench = Bench(*NETWORKS[network])
    clean = bench.fit()
    bench.data[2]._split.inputs[3] = np.nan
    spoiled = bench.fit()
    assert np.isnan(spoiled.pop(2).loss)
    for client, trained in spoiled.items():
        torch.testing.assert_close(trained.weights, clean[client].weights, rtol=0, atol=0)


def distil(model, batch, teacher, temperature):
    logits, features = model.with_features(batch.x)
    with torch.no_grad():
        target = model.using(teacher).eval()(batch.x)
    wrong = (logits.argmax(1) != batch.y).float()
    soft = F.kl_div(
        (logits / temperature).log_softmax(1), (target / temperature).softmax(1), reduction="none"
    )
    extra = (soft.sum(1) * wrong).sum() / wrong.sum().clamp(min=1)
    return F.cross_entropy(logits, batch.y) + extra + 0.01 * (features**2).mean()


@pytest.mark.parametrize("network", ["mlp", "lenet5", "batchnorm images", "normalised"])
@pytest.mark.usefixtures("either_width")
def test_a_loss_with_a_frozen_teacher_and_features_stacks(network):
    bench = Bench(*NETWORKS[network])
    bench.check(
        extras=lambda c: {
            "loss": distil,
            "given": {"teacher": bench.model.initial * (1 - c / 9), "temperature": 2.0},
        }
    )


def squashed(model, batch):
    logits = model(batch.x)
    squashes = torch.special.expit(logits) + logits.clone().sigmoid_() + F.gelu(logits) ** 3
    return F.cross_entropy(squashes, batch.y)


def test_operators_that_round_by_position_stay_free_of_neighbours():
    Bench(*NETWORKS["mlp"]).check({"lr": 0.5}, lambda c: {"loss": squashed})


def test_one_request_that_cannot_be_stacked_does_not_change_the_next():
    def loss(model, batch, hard):
        losses = F.cross_entropy(model(batch.x), batch.y, reduction="none")
        return losses[losses >= losses.median()].mean() if hard else losses.mean()

    bench = Bench(*NETWORKS["mlp"])
    runs = [
        bench.fit([0], extras=lambda c, h=h: {"loss": loss, "given": {"hard": h}})
        for h in (0, 1, 0)
    ]
    torch.testing.assert_close(runs[0][0].weights, runs[2][0].weights, rtol=0, atol=0)


def masked(model, batch):
    """Weights are frozen, and masks are drawn from scores with a straight-through gradient."""
    weights = {}
    for name, weight in model.weights.items():
        if f"score {name}" in model.weights:
            p = model.weights[f"score {name}"].sigmoid()
            weights[name] = weight * ((batch.uniform(p.shape) < p).float() + p - p.detach())
    return F.cross_entropy(model.using(weights)(batch.x), batch.y)


@pytest.mark.parametrize("network", ["mlp", "lenet5"])
@pytest.mark.usefixtures("either_width")
def test_weights_that_are_computed_from_free_parameters_and_noise_stack(network):
    bench = Bench(*NETWORKS[network])
    initial = bench.model.initial * 3
    scores = Weights({f"score {name}": weight.cos() for name, weight in initial.items()})
    trained = bench.check(
        {"lr": 1.0}, lambda c: {"loss": masked, "weights": initial | scores, "trainable": scores}
    )[0]
    torch.testing.assert_close(trained.weights.only(initial), initial, rtol=0, atol=0)
    assert not torch.equal(trained.weights["score head.bias"], scores["score head.bias"])


class Modules(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(7, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 4))
        self.adversary, self.classifier = nn.Linear(2, 3), nn.Linear(7, 3)

    def forward(self, x):
        return self.classifier(x)


def adversarial(model, batch):
    mean, spread = model.part("encoder")(batch.x).chunk(2, 1)
    z = mean + F.softplus(spread) * batch.normal(mean.shape)
    fixed = model.using(model.weights.map(torch.Tensor.detach))
    confuse = -fixed.part("adversary")(z).log_softmax(1).mean()
    return confuse + F.cross_entropy(model.part("adversary")(z.detach()), batch.y)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.usefixtures("either_width")
def test_several_modules_with_stopped_gradients_stack(optimizer):
    bench = Bench((7,), Modules)
    trained = bench.check(OPTIMIZERS[optimizer], lambda c: {"loss": adversarial})[0]
    moved = {n for n, w in bench.model.initial.items() if not torch.equal(w, trained.weights[n])}
    assert moved == set(bench.model.names_under("encoder", "adversary"))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_anchors_offsets_subsets_and_kept_optimisers_stack(optimizer):
    bench, train = Bench(*NETWORKS["lenet5"]), OPTIMIZERS[optimizer]
    initial, first = bench.model.initial, bench.fit(train=train)
    bench.check(
        train,
        lambda c: {
            "anchor": initial * 0.5,
            "pull": 0.3,
            "offset": initial * (c / 10),
            "trainable": bench.model.body,
            "optimizer": first[c].optimizer,
        },
    )


@pytest.mark.parametrize("trainer", ["stacked", "reference"])
def test_one_full_step_is_the_gradient(trainer):
    bench = Bench(*NETWORKS["lenet5"])
    initial = bench.model.initial
    trained = bench.fit([0], {"trainer": trainer, "epochs": 1, "batch_size": 99, "lr": 1.0})[0]
    [gradient] = bench.trainer.serve(
        [Order(Gradient(initial, bench.data[0]), TrainSettings(), Key())]
    )
    torch.testing.assert_close(initial - trained.weights, gradient)


def test_forward_gives_logits_or_the_heads_input():
    bench = Bench(*NETWORKS["normalised"])
    weights, data = bench.model.initial * 2, bench.data[0]
    requests = Forward(weights, data), Forward(weights, data, output="features")
    logits, features = bench.trainer.serve([Order(r, TrainSettings(), Key()) for r in requests])
    module = bench.model.build(weights)
    torch.testing.assert_close((logits, features), (module(data.x), module[:-1](data.x)))


@pytest.mark.parametrize("trainer", ["stacked", "reference"])
def test_batchnorm_trains_every_client_however_small(trainer):
    bench = Bench(*NETWORKS["normalised"], sizes=(1, 3, 9, 17, 0))
    trained = bench.fit(train={"trainer": trainer, "epochs": 1})
    assert [each.steps for each in trained.values()] == [1, 1, 1, 2, 0]
    for client in range(4):
        start = bench.model.initial * (1 + client / 50)
        assert not torch.equal(trained[client].weights["0.weight"], start["0.weight"])
        assert all(weight.isfinite().all() for weight in trained[client].weights.values())


class Odd(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.out, self.calls = quirk, nn.Linear(7, 3), 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        if self.quirk == "branches on values" and x.sum() > 0:
            x = -x
        if self.quirk == "draws":
            x = x + torch.randn_like(x)
        if self.quirk == "draws in Python" and random.random() < 0.5:
            x = -x
        if self.quirk == "counts" and self.training:
            self.seen = self.seen + 1
        if self.quirk == "counts in Python":
            self.calls = self.calls + 1
            x = x * min(1, self.calls / 3)
        if self.quirk == "limits its weights":
            self.out.weight.data.clamp_(-9, 9)
        y = self.out(x)
        if self.quirk == "limits its outputs":
            y.clamp_(-99, 99)
        if self.quirk == "changes in place":
            y.mul_(2)
        return y


@pytest.mark.parametrize(
    "quirk",
    [
        "branches on values",
        "draws",
        "draws in Python",
        "counts",
        "changes in place",
        "counts in Python",
        "limits its weights",
        "limits its outputs",
    ],
)
def test_a_model_that_cannot_be_lowered_runs_on_the_reference_with_a_reason(quirk):
    bench = Bench((7,), lambda: Odd(quirk))
    trained = bench.fit()
    assert list(bench.trainer.used) == ["reference"]
    assert "the model" in bench.trainer.used["reference"]
    torch.manual_seed(5)
    torch.testing.assert_close(bench.fit([3])[3].weights, trained[3].weights, rtol=0, atol=0)
    assert trained[3].weights["seen"] == (trained[3].steps if quirk == "counts" else 0)
