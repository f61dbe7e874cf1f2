import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom import InputError
from fedloom.data.dataset import Dataset, Schema, Split
from fedloom.data.stratify import stratified_split
from fedloom.keys import Key
from fedloom.partitions.clients import make_clients
from fedloom.partitions.settings import PartitionSettings


def split(samples=1000, seed=0, **settings):
    train = Split(np.zeros((samples, 1)), np.arange(samples) % 10)
    dataset = Dataset(train, train, None, Schema(classes=tuple("0123456789")))
    clients = make_clients(dataset, PartitionSettings(**settings), Key()(seed))
    return clients, clients.class_counts(dataset)


@given(
    st.sampled_from(["iid", "dirichlet", "classes", "shards"]),
    st.integers(5, 200),
    st.sampled_from([0, 0.25]),
    st.sampled_from([0, 0.1]),
    st.integers(0, 9),
)
def test_every_sample_goes_to_exactly_one_place(kind, count, local_test, validation, seed):
    clients, _ = split(
        kind=kind, clients=count, local_test=local_test, validation=validation, seed=seed
    )
    shares = [*clients.train.values(), *clients.validation.values(), *clients.local_test.values()]
    assert sorted(np.concatenate(shares)) == list(range(1000))
    assert clients.names == tuple(map(str, range(count)))
    assert min(map(len, shares)) >= 1


def test_a_tiny_alpha_with_many_clients_ends_with_each_at_its_minimum():
    _, counts = split(60_000, kind="dirichlet", alpha=0.001, clients=5000, min_samples=10)
    assert counts.sum(1).min() == 10
    assert counts.sum() == 60_000


def test_alpha_sets_the_skew():
    # A share of a class is Beta(alpha, 19 alpha), whose variance is known.
    for alpha in (0.3, 10):
        counts = [split(20_000, s, kind="dirichlet", alpha=alpha, clients=20)[1] for s in range(10)]
        expected = 19 / (400 * (20 * alpha + 1)) + 0.05 * 0.95 / 2000
        assert np.var(np.array(counts) / 2000) == pytest.approx(expected, rel=0.2)


def test_clients_hold_exactly_their_number_of_classes_or_shards():
    assert set((split(kind="classes", clients=7, classes_per_client=3)[1] > 0).sum(1)) == {3}
    counts = split(kind="shards", clients=10, shards_per_client=2)[1]
    assert set(counts.sum(1)) == {100}
    assert set(counts.flat) <= {0, 50, 100}


def test_a_validation_share_leaves_the_test_share_as_it_was():
    a, b = (split(local_test=0.2, validation=share)[0].local_test["3"] for share in (0, 0.1))
    assert a.tolist() == b.tolist()
    assert len(a) == 20


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"clients": 1001}, "partition.clients: 1001 clients are more than the 1000"),
        ({"kind": "dirichlet", "clients": 200, "min_samples": 6}, "partition.min_samples"),
        ({"kind": "classes", "classes_per_client": 11}, "more than the 10 classes"),
        ({"kind": "classes", "clients": 4}, "cannot cover all 10 classes"),
        ({"kind": "classes", "clients": 600}, "100 samples for its 120 holders"),
        ({"kind": "shards", "clients": 501}, "cannot fill 1002 shards"),
        ({"exclude": ["10"]}, "no client '10'"),
        ({"clients": 1, "exclude": [0]}, "no client with data is left"),
    ],
)
def test_an_impossible_split_is_refused_with_the_reason(settings, cause):
    with pytest.raises(InputError, match=cause):
        split(**settings)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.floats(0, 1))
def test_a_stratified_sample_keeps_the_shares(sizes, share):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    size = round(share * len(labels))
    chosen, rest = stratified_split(labels, size, np.random.default_rng(0))
    assert sorted([*chosen, *rest]) == list(range(len(labels)))
    expected = np.array(sizes) * size / len(labels)
    assert np.abs(np.bincount(labels[chosen], minlength=len(sizes)) - expected).max() < 2.5
