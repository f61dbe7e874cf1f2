"""Networks that are one chain of layers with kernels train as the reference trains them."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from bench import OPTIMIZERS, Bench
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedloom.data.schema import Schema
from fedloom.tasks.classification import MultiLabel
from fedloom.training.compiled import feeding, layers, layout, trainer
from fedloom.training.kernels.operators import LANES

pytestmark = pytest.mark.skipif(not LANES, reason="needs AVX2 or AVX-512")


def check(bench, train=None, lanes=LANES, chained=True, **options):
    """Short blocks make each epoch take several."""
    with pytest.MonkeyPatch.context() as patch:
        for module in feeding, layers, layout, trainer:
            patch.setattr(module, "LANES", lanes)
        patch.setattr("fedloom.training.kernels.operators.LANES", lanes)
        patch.setattr(trainer, "_READ_AHEAD", 60)
        trained = bench.check(train, **options)
    assert bool(bench.trainer._compiled) == chained
    return trained


def dense(sizes, bias=True, p=0.0):
    layers = [(nn.Linear(*pair, bias), nn.ReLU(), nn.Dropout(p)) for pair in pairwise((*sizes, 3))]
    return [layer for three in layers for layer in three][:-2]


@settings(max_examples=12)
@given(
    st.lists(st.integers(1, 90), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([0.0, 0.3]),
    st.integers(1, 20),
    st.sampled_from([{}, *OPTIMIZERS.values()]),
    st.sampled_from([8, 16]),
    st.sampled_from([None, MultiLabel(3)]),
)
def test_dense_layers_of_any_shape(sizes, bias, p, batch, optimizer, lanes, task):
    bench = Bench((sizes[0],), lambda: nn.Sequential(*dense(sizes, bias, p)), task)
    check(bench, optimizer | {"batch_size": batch}, lanes)


@settings(max_examples=10)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 17)),
    st.tuples(st.integers(1, 5), st.integers(1, 5)),
    st.tuples(st.integers(9, 13), st.integers(9, 21)),
    st.integers(0, 2),
    st.integers(1, 2),
    st.sampled_from([(), (nn.ReLU(),), (nn.MaxPool2d(2), nn.ReLU())]),
    st.sampled_from([nn.Identity(), nn.Dropout(0.3), nn.Dropout2d(0.3)]),
    st.sampled_from([3, 10, 16, 19]),
    st.sampled_from([8, 16]),
)
def test_convolutions_of_any_shape(widths, kernel, sides, pad, stride, ending, drop, batch, lanes):
    def build():
        first = nn.Conv2d(*widths[:2], kernel, stride, pad, bias=bool(pad)), *ending, drop
        second = nn.Conv2d(*widths[1:], 3, padding=2), nn.ReLU(), nn.MaxPool2d(2)
        return nn.Sequential(*first, *second, nn.Flatten(), nn.LazyLinear(3))

    check(Bench((widths[0], *sides), build), {"batch_size": batch, "lr": 0.005}, lanes)


@pytest.mark.parametrize(
    ("stored", "augment"),
    [
        (lambda x: x.astype(np.uint8), ()),
        (lambda x: x.astype(np.uint8), ("flip",)),
        (lambda x: x.astype(np.float32), ()),
        (lambda x: x.astype(np.int8), ()),
        (lambda x: x.astype(">f4"), ()),
        (lambda x: np.asfortranarray(x, np.float32), ()),
    ],
)
def test_samples_are_scaled_alike_however_they_are_stored(stored, augment):
    bench, rng = small_cnn(), np.random.default_rng(0)
    schema = Schema(classes=tuple("abc"), mean=(100, 140), std=(70, 90))
    for n, samples in enumerate(bench.data):
        altered = samples.altered(stored(rng.integers(0, 256, samples.raw.shape)))
        bench.data[n] = replace(altered, _schema=schema, _augment=augment)
    check(bench)


def test_tiled_convolutions():
    def build():
        wide = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 18, 3, padding=1), nn.ReLU()
        return nn.Sequential(*wide, nn.MaxPool2d(2), nn.Flatten(), nn.LazyLinear(3))

    check(Bench((1, 12, 15), build), {"batch_size": 10, "lr": 0.005})


def small_cnn():
    front = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return Bench((2, 8, 8), lambda: nn.Sequential(*front, *dense([36, 7])))


@pytest.mark.parametrize("optimizer", [{}, *OPTIMIZERS.values()])
def test_a_request_leaves_nothing_behind_for_the_next(optimizer):
    bench = small_cnn()
    initial, first = bench.model.initial, check(bench, optimizer)
    for extras in (
        lambda c: {"trainable": ["0.bias", "7.weight"]},
        lambda c: {"trainable": ["4.bias"], "optimizer": first[c].optimizer},
        lambda c: {"anchor": initial * 2, "pull": 0.5, "offset": initial.only(["0.weight"])},
        lambda c: {"weights": initial.only(["7.weight", "7.bias"]) * 3},
    ):
        check(bench, optimizer, extras=extras)
    for client, again in bench.fit(None, optimizer).items():
        torch.testing.assert_close(vars(again), vars(first[client]), rtol=0, atol=0)


def tied():
    layer = nn.Linear(5, 5)
    return layer, nn.ReLU(), layer, nn.Linear(5, 3)


@pytest.mark.parametrize(
    "layers",
    [
        tied,
        lambda: (nn.Linear(5, 4), nn.Softplus(), nn.Linear(4, 3)),
        lambda: (nn.Linear(5, 3), nn.Softmax(1)),
        lambda: (nn.Dropout(0.2), nn.Linear(5, 3)),
    ],
)
def test_what_is_nearly_a_chain_is_stacked(layers):
    check(Bench((5,), lambda: nn.Sequential(*layers())), chained=False)


@pytest.mark.parametrize("trainer", ["stacked", "reference"])
def test_bfloat16_keeps_float32_weights_and_takes_nearly_the_same_steps(trainer):
    bench = small_cnn()
    exact, reduced = (
        bench.fit([0], {"trainer": trainer, "precision": precision})[0].weights
        - bench.model.initial
        for precision in ("float32", "bfloat16")
    )
    assert {tensor.dtype for tensor in reduced.values()} == {torch.float32}
    assert 1e-4 < (reduced - exact)["7.weight"].norm() / exact["7.weight"].norm() < 0.05
