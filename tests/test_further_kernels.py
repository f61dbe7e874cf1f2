"""Normalisations, activations, recurrences and attention train as the reference trains them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from bench import OPTIMIZERS, Bench
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from random_modules import plain_round
from torch import nn
from torch.nn.utils import prune

from fedloom.data.dataset import Split
from fedloom.data.samples import Samples
from fedloom.data.schema import Schema
from fedloom.experiment.assemble import Given, assemble
from fedloom.experiment.file import read_experiment
from fedloom.keys import Key
from fedloom.models.unet import UNet
from fedloom.tasks.classification import MultiLabel
from fedloom.training.bound import Noise
from fedloom.training.compiled import feeding, layers, layout, normalised, trainer
from fedloom.training.dropout import KeyedDropout
from fedloom.training.kernels import operators, stacked
from fedloom.training.kernels.activations import Activation
from fedloom.training.order import Order, Sampling
from fedloom.training.requests import Fit, TrainSettings

pytestmark = pytest.mark.skipif(not operators.LANES, reason="needs AVX2 or AVX-512")
LANES = st.sampled_from([8, 16])
FUNCTIONS = {
    Activation("relu"): nn.ReLU(),
    Activation("leaky_relu", 0.2): nn.LeakyReLU(0.2),
    Activation("elu", 0.7): nn.ELU(0.7),
    Activation("gelu"): nn.GELU(),
    Activation("tanh_gelu"): nn.GELU("tanh"),
    Activation("silu"): nn.SiLU(),
    Activation("sigmoid"): nn.Sigmoid(),
    Activation("tanh"): nn.Tanh(),
}
STEADY = st.sampled_from([OPTIMIZERS["sgd"], OPTIMIZERS["momentum"]])
"""Adam would magnify the rounding in the gradient of a bias that a normalisation cancels."""


def check(bench, backend, train=None, lanes=operators.LANES, uses=(), **options):
    """``uses`` are operators of `stacked` that must have run."""
    ran = set()

    def noted(name, function):
        return lambda *terms: (ran.add(name), function(*terms))[1]

    with pytest.MonkeyPatch.context() as patch:
        for module in feeding, layers, layout, normalised, operators, trainer:
            patch.setattr(module, "LANES", lanes)
        for name in uses:
            patch.setattr(
                getattr(stacked, name), "apply", noted(name, getattr(stacked, name).apply)
            )
        bench.check({"lr": 0.005} | (train or {}), **options)
    assert backend in bench.trainer.used and ran == set(uses)


@pytest.mark.parametrize("kind", FUNCTIONS, ids=str)
def test_an_activation_and_its_slope_from_tiny_to_huge(kind):
    sizes = torch.cat([torch.logspace(-9, 4, 200), torch.linspace(0, 9, 301)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan])]).requires_grad_()
    ours, theirs = stacked.activate(kind, x), FUNCTIONS[kind](x.double())
    torch.testing.assert_close(ours, theirs.float(), rtol=1e-6, atol=4e-7, equal_nan=True)
    slopes = [torch.autograd.grad(each.sum(), x)[0][:-1] for each in (ours, theirs)]
    torch.testing.assert_close(*slopes, rtol=1e-6, atol=2e-6)
    small = x.abs() < 1e-3
    torch.testing.assert_close(ours[small], theirs[small].float(), rtol=2e-6, atol=0)


def frozen_statistics(width):
    class Steady(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(width)

        def train(self, mode=True):
            return super().train(False)

        def forward(self, x):
            return self.norm(x)

    return Steady()


@settings(max_examples=10, phases=[Phase.generate])
@given(
    st.lists(st.integers(3, 40), min_size=3, max_size=3),
    st.sampled_from([nn.BatchNorm1d, nn.LayerNorm, frozen_statistics]),
    st.sampled_from(list(FUNCTIONS.values())),
    st.permutations(range(3)),
    st.integers(8, 20),
    STEADY,
    LANES,
)
def test_a_tabular_network_in_any_order(sizes, norm, function, order, batch, optimizer, lanes):
    def build():
        block = norm(sizes[1]), function, nn.Dropout(0.2)
        middle = nn.Linear(*sizes[:2]), *(block[n] for n in order), nn.Linear(*sizes[1:])
        return nn.Sequential(norm(sizes[0]), *middle, function, nn.Linear(sizes[2], 3))

    bench = Bench((sizes[0],), build, sizes=(2 * batch + 6, batch, 7, 1, batch + 1))
    check(bench, "compiled", optimizer | {"batch_size": batch}, lanes, tolerance=1e-4)


def test_a_first_activation_and_a_first_release_run_are_not_compiled():
    def build():
        return nn.Sequential(nn.Tanh(), nn.Linear(5, 9), nn.GELU(), nn.Linear(9, 3))

    check(Bench((5,), build), "vectorised", uses=["_Activation"])
    check(Bench((5,), lambda: build()[1:]), "vectorised", {"all_kernels": False})


@pytest.mark.parametrize("function", [nn.ReLU(), nn.Tanh()], ids=str)
def test_an_activation_may_come_last(function):
    check(Bench((5,), lambda: nn.Sequential(nn.Linear(5, 3), function)), "compiled")


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.sampled_from([(4, 1), (6, 3), (16, 16), (40, 4)]),
    st.sampled_from([(8, 8), (12, 6), (10, 16)]),
    st.sampled_from([(), (nn.ReLU(),), (nn.ReLU(), nn.MaxPool2d(2)), (nn.SiLU(),)]),
    st.booleans(),
    st.sampled_from([10, 16, 19]),
    LANES,
)
def test_group_norm_after_convolutions(channels, sides, ending, residual, batch, lanes):
    width, groups = channels

    def build():
        first = nn.Conv2d(2, width, 3, padding=1), nn.GroupNorm(groups, width), *ending
        second = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(groups, width))
        second = Residual(second) if residual else second
        network = nn.Sequential(*first, second, nn.Flatten(), nn.LazyLinear(3))
        nn.init.normal_(network[1].weight)
        return network

    terms = ("vectorised", ["_GroupNorm"]) if residual else ("compiled", [])
    train = {"batch_size": batch, "lr": 0.0005}
    check(Bench((2, *sides), build), terms[0], train, lanes, terms[1], tolerance=1e-4)


class Recurrent(nn.Module):
    def __init__(self, layer, reads):
        super().__init__()
        self.layer, self.reads, self.head = layer, reads, nn.LazyLinear(3)

    def forward(self, x):
        first = self.layer.batch_first
        outputs, last = self.layer(x.transpose(1, 2) if first else x.permute(2, 0, 1))
        if self.reads == "outputs":
            return self.head(outputs[:, -1] + outputs.mean(1) if first else outputs[0])
        last = last[0] + last[1] if isinstance(self.layer, nn.LSTM) else last
        return self.head(last[-1] - last[0] / 2)


@settings(max_examples=6)
@given(
    st.sampled_from([nn.LSTM, nn.GRU]),
    st.tuples(st.integers(1, 9), st.integers(1, 70), st.integers(1, 2)),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from(["outputs", "states"]),
    st.tuples(st.integers(1, 9), st.integers(1, 13)),
    LANES,
)
def test_recurrences_of_any_shape(kind, sizes, switches, reads, lengths, lanes):
    def build():
        layer = kind(*sizes, batch_first=switches[0], bidirectional=switches[1])
        return Recurrent(layer, reads)

    bench = Bench((sizes[0], lengths[0]), build)
    check(bench, "vectorised", {"batch_size": lengths[1], "lr": 0.1}, lanes, ["Recurrence"])


class Encoder(nn.Module):
    def __init__(self, width, heads, padding=None, **options):
        super().__init__()
        self.tokens, self.first = nn.Embedding(11, width, padding), options["batch_first"]
        layer = nn.TransformerEncoderLayer(width, heads, 20, **options)
        norm = nn.LayerNorm(width) if options["norm_first"] else None
        self.layers = nn.TransformerEncoder(layer, 2, norm, enable_nested_tensor=False)
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        x = self.tokens((x.abs() * 4).clamp(max=10).long())
        x = self.layers(x if self.first else x.transpose(0, 1))
        return self.head(x.mean(1 if self.first else 0))


# Older versions of PyTorch leave attention with dropout to the reference trainer.
KEYS_ATTENTION = hasattr(torch.overrides, "redispatch_function")


@settings(max_examples=4)
@given(
    st.sampled_from([(8, 2), (12, 4), (5, 1)]),
    st.sampled_from([None, 0]),
    st.fixed_dictionaries(
        {
            "batch_first": st.booleans(),
            "norm_first": st.booleans(),
            "dropout": st.sampled_from([0.0, 0.2] if KEYS_ATTENTION else [0.0]),
            "activation": st.sampled_from(["relu", "gelu"]),
        }
    ),
    st.sampled_from([4, 7]),
    LANES,
)
def test_transformer_encoders(shape, padding, options, length, lanes):
    bench = Bench((length,), lambda: Encoder(*shape, padding, **options))
    check(bench, "vectorised", {"lr": 0.05}, lanes, ["_LayerNorm"])


def doubled(layer):
    layer.register_forward_hook(lambda _, x, y: 2 * y)


def other_feed_forward(layer):
    layer._ff_block = torch.sin


SURGERIES = {
    "a hook within": lambda m: doubled(m.layers.layers[1].linear1),
    "a replaced block": lambda m: other_feed_forward(m.layers.layers[0]),
    "no dropout within": lambda m: setattr(m.layers.layers[0], "dropout1", nn.Identity()),
    "one layer twice": lambda m: m.layers.layers.__setitem__(1, m.layers.layers[0]),
    "a frozen layer": lambda m: m.layers.layers[0].requires_grad_(False),
    "no bias": lambda m: setattr(m.layers.layers[0].self_attn, "in_proj_bias", None),
    "a wide epsilon": lambda m: setattr(m.layers.layers[0].norm2, "eps", 0.5),
    "tokens by frequency": lambda m: setattr(m.tokens, "scale_grad_by_freq", True),
    "a frozen recurrence": lambda m: m.layer.weight_hh_l0.requires_grad_(False),
    "a pruned recurrence": lambda m: prune.l1_unstructured(m.layer, "weight_hh_l0", 0.5),
    "a recurrence with dropout": lambda m: setattr(m.layer, "dropout", 1.0),
    "a tied recurrence": lambda m: setattr(m.layer, "weight_hh_l1", m.layer.weight_hh_l0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SURGERIES)
def test_a_changed_sequence_model_trains_as_in_pytorch(name):
    recurs, options = "recurrence" in name, {"batch_first": True, "norm_first": False}

    def build():
        torch.manual_seed(0)
        layer = nn.LSTM(3, 9, 2, batch_first=True)
        module = Recurrent(layer, "states") if recurs else Encoder(8, 2, dropout=0.2, **options)
        module(torch.zeros(2, *shape))
        SURGERIES[name](module)
        return module

    shape = (3, 5) if recurs else (4,)
    bench = Bench(shape, build, sizes=(16, 11))
    for client, data in enumerate(bench.data):
        train = TrainSettings(lr=0.1, batch_size=8)
        order = Order(Fit(bench.model.initial, data), train, Key()(client))
        ours = bench.trainer.serve([order])[0].weights.map(torch.Tensor.double)
        theirs = plain_round(build(), bench, order)
        torch.testing.assert_close(dict(ours), theirs, rtol=1e-3, atol=2e-5)


def test_attentions_dropout_keeps_the_right_share_and_is_pytorchs_where_asked():
    layer, x = nn.MultiheadAttention(4, 1, dropout=0.3), torch.zeros(300, 1, 4)
    with KeyedDropout(Noise(Key(), torch.device("cpu")), attention=True):
        weights, ones = layer(x, x, x)[1].detach(), F.dropout(torch.ones(90_000), 0.3)
    for each in weights * 300, ones:
        assert np.allclose([(each == 0).float().mean(), each.mean()], [0.3, 1], atol=0.01)
    options = {"batch_first": True, "norm_first": False, "dropout": 0.2}
    bench = Bench((4,), lambda: Encoder(8, 2, **options))
    for train in {"kernels": False}, {"all_kernels": False}:
        bench.trainer.used.clear()
        bench.fit([0], train)
        assert list(bench.trainer.used) == ["reference"]


def small_cnn():
    return nn.Sequential(
        *(nn.Conv2d(2, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, bias=False), nn.ReLU(), nn.Flatten(), nn.Linear(64, 9), nn.Tanh()),
        nn.Linear(9, 3),
    )


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(128, 21, bias=False), nn.ReLU(), nn.Linear(21, 3))


@pytest.mark.parametrize("build", [small_cnn, perceptron])
@pytest.mark.parametrize("task", [None, MultiLabel(3)], ids=["one label", "several"])
@pytest.mark.parametrize("moving", [None, slice(0, None, 2), slice(-2, None)], ids=str)
def test_compiled_clipping_is_that_of_one_sample_at_a_time(build, task, moving):
    """Some samples are not finite, and the batches need one piece, or two of other sizes."""
    bench = Bench((2, 8, 8), build, task, sizes=(150, 11))
    names = moving and tuple(bench.model.initial)[moving]
    for data in bench.data:
        x = data.x.numpy() * np.geomspace(0.01, 30, len(data), dtype="f").reshape(-1, 1, 1, 1)
        x[3, 0, 0, 0], x[5, 1, 4, 4] = np.nan, np.inf
        data = Samples.of(Split(x, data.y.numpy()), Schema(classes=tuple("abc")))
        fit, results = Fit(bench.model.initial, data, trainable=names), {}
        private = Sampling(clip=1.5, noise=0.01, rate=0.6, steps=3)
        for name in "stacked", "reference":
            bench.trainer.used.clear()
            order = Order(fit, TrainSettings(lr=0.3, trainer=name), Key(), private=private)
            results[name] = bench.trainer.serve([order])[0].weights
            assert list(bench.trainer.used) == ["compiled" if name == "stacked" else name]
        torch.testing.assert_close(*results.values(), rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(
    ("second", "batch", "backend"),
    [
        (nn.Conv2d(16, 16, 3, padding=1), 16, "compiled"),
        (nn.Conv2d(16, 16, 3, padding=2, dilation=2), 16, "reference"),
        (nn.ConvTranspose2d(16, 16, 3, padding=1), 16, "reference"),
        (nn.ConvTranspose2d(16, 16, 3, padding=1), 2, "vectorised"),
    ],
)
def test_a_large_step_that_kernels_do_not_cover_takes_the_reference(second, batch, backend):
    end = nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 16 * 16, 3)
    network = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), second, *end)
    data = np.zeros((40, 3, 32, 32), np.float32), np.arange(40) % 3
    world = assemble(
        read_experiment({"rounds": 1, "partition": {"clients": 2}}), Given(data, network)
    ).world
    fit = Fit(world.model.initial, world.samples(world.clients.train, world.clients.names[0]))
    new, old = (
        world.trainer.plan(Order(fit, TrainSettings(batch_size=batch, all_kernels=every), Key()))
        for every in (True, False)
    )
    assert new.backend == backend and old.backend != "reference"


def test_a_u_net_keeps_its_samples_in_the_lanes():
    def build():
        return nn.Sequential(UNet(2, 2, 16, 1), nn.Flatten(), nn.Linear(160, 3))

    bench = Bench((2, 8, 10), build, sizes=(16, 16, 9, 7))
    check(bench, "vectorised", {"batch_size": 16, "lr": 0.001}, uses=["_GroupNorm"])
