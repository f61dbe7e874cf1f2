import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedloom
from fedloom import InputError
from fedloom.data.dataset import Dataset, Split
from fedloom.data.schema import Schema
from fedloom.data.stratify import stratified_split
from fedloom.experiment.clients import split_data
from fedloom.keys import Key
from fedloom.partitions.clients import make_clients
from fedloom.partitions.settings import PartitionSettings
from fedloom.partitions.skew import measure_skew


def split(samples=1000, seed=0, **settings):
    train = Split(np.zeros((samples, 1)), np.arange(samples) % 10)
    dataset = Dataset(train, train, None, Schema(classes=tuple("0123456789")))
    clients = make_clients(dataset, PartitionSettings(**settings), Key()(seed), None)
    return clients, clients.class_counts(dataset)


@given(
    st.sampled_from(["iid", "dirichlet", "classes", "shards", "quantity"]),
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


def test_overlapping_clients_draw_the_same_rows_whenever_and_in_any_population():
    few, counts = split(kind="overlap", clients=600, samples_per_client=50)
    many, _ = split(kind="overlap", clients=700, samples_per_client=50)
    backwards = {name: many.train[name] for name in reversed(few.names)}
    for name, rows in few.train.items():
        assert len(set(rows)) == 50 == few.size(name) and np.array_equal(rows, backwards[name])
    assert len({tuple(rows) for rows in backwards.values()}) == 600
    assert np.abs(counts.sum(0) - 3000).max() < 200


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"samples_per_client": 1001}, "more than the 1000 samples"),
        ({"local_test": 0.2}, "each other's held-out samples"),
        ({"clients": 1_000_001}, "limit is 1,000,000"),
    ],
)
def test_an_impossible_overlap_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        split(kind="overlap", **settings)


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


def test_quantity_skews_sizes_and_not_labels():
    counts = split(20_000, kind="quantity", clients=10, alpha=0.5, min_samples=200)[1]
    assert counts.sum(1).max() > 10 * counts.sum(1).min() >= 2000
    assert np.abs(counts / counts.sum(1, keepdims=True) - 0.1).max() < 0.08


def arrays(samples=120, **more):
    rng = np.random.default_rng(0)
    return {"features": rng.normal(size=(samples, 3)), "labels": np.arange(samples) % 3} | more


def test_groups_become_named_clients_with_test_samples_of_their_own(tmp_path):
    data = arrays(groups=np.repeat(["site10", "Lyon", "lyon ", "Lyon", "site2", "Oslo"], 20))
    experiment = {
        "rounds": 1,
        "partition": {"kind": "group", "exclude": ["oslo"]},
        "method": {"name": "hierfavg"},
        "topology": {"edges": {"west": ["LYON"], "rest": ["site2", "site10"]}},
    }
    run = fedloom.run(experiment, tmp_path, data=data, progress=False)
    assert dict(zip(run.details["clients"], run.details["sizes"], strict=True)) == {
        "Lyon": pytest.approx(48, abs=2),
        "site2": pytest.approx(16, abs=1),
        "site10": pytest.approx(16, abs=1),
    }
    assert run.summary["local_accuracy_source"] == "group test samples"
    assert list(run.details["client_accuracy"]) == ["Lyon", "site2", "site10"]


@pytest.mark.parametrize("kind", ["iid", "dirichlet", "group"])
def test_rows_that_are_kept_together_never_straddle_a_held_out_share(kind):
    rng = np.random.default_rng(0)
    patients = rng.integers(0, 100, 400)
    sites = np.where(rng.random(400) < 0.05, 3, patients % 3)
    partition = {"kind": kind, "clients": 4, "local_test": 0.2, "validation": 0.2}
    data = arrays(400, together=patients, groups=sites)
    dataset, clients = split_data(fedloom.Experiment(partition=partition), data)
    sides = [set(dataset.test.together)]
    for shares in (clients.local_test, clients.validation, clients.train):
        sides.append(set(dataset.train.together[np.concatenate(list(shares.values()))]))
    assert sum(map(len, sides)) == len(set(patients))
    assert len(dataset.test) == pytest.approx(80, abs=5)


def test_a_partitions_lists_give_the_same_clients_again(tmp_path):
    experiment = {"partition": {"kind": "dirichlet", "clients": 5}, "data": {"train_limit": 70}}
    drawn = fedloom.partition(experiment, tmp_path / "a", data=arrays())
    lists = json.loads((tmp_path / "a" / "clients.json").read_text())
    expected = [np.bincount(np.array(rows) % 3, minlength=3).tolist() for rows in lists.values()]
    assert drawn.summary["class_counts"] == expected
    experiment["partition"] = {"kind": "file", "file": str(tmp_path / "a" / "clients.json")}
    assert fedloom.partition(experiment, tmp_path / "b", data=arrays()).summary == drawn.summary
    assert (tmp_path / "b" / "split.png").read_bytes().startswith(b"\x89PNG")


def test_a_client_with_no_data_is_skipped_and_counted(tmp_path):
    np.savez(tmp_path / "lists.npz", a=np.arange(60), b=np.array([]), c=np.arange(50, 120))
    experiment = {"rounds": 1, "partition": {"kind": "file", "file": str(tmp_path / "lists.npz")}}
    run = fedloom.run(experiment, tmp_path / "run", data=arrays(), progress=False)
    assert (run.details["clients"], run.summary["empty_clients"]) == (["a", "c"], 1)
    assert "1 clients have no data" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[0, 120]]", "client '0' lists 120, but the training rows are 0 to 119"),
        ('{"a": [-1]}', "client 'a' lists -1"),
        ('{"a": [0.5]}', "lists 0.5"),
        ('{"a": [0], "A": [1]}', "listed twice"),
        ("[0, 1]", "needs a list of row numbers"),
        ("0,1\n", "neither JSON"),
    ],
)
def test_bad_index_lists_are_refused(tmp_path, text, cause):
    (tmp_path / "lists.json").write_text(text)
    experiment = {"partition": {"kind": "file", "file": str(tmp_path / "lists.json")}}
    with pytest.raises(InputError, match=cause):
        fedloom.partition(experiment, tmp_path / "out", data=arrays())


def test_skew_is_measured_against_chance():
    counts = np.array([[3000, 0], [0, 1000]])
    skew = measure_skew(counts, counts.sum(1), np.random.default_rng(0))
    assert (skew["label_distance"], skew["size_gini"], skew["classes_per_client"]) == (0.5, 0.25, 1)
    assert 0 < skew["label_distance_by_chance"] < 0.02


def test_partition_never_writes_over_other_files(tmp_path):
    (tmp_path / "summary.json").write_text("{}")
    with pytest.raises(InputError, match="holds other files"):
        fedloom.partition({}, tmp_path, data=arrays())
