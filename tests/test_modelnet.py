import json

import numpy as np
import pytest
from support import on_paper, points, run_small, small

import fedloom
from fedloom import InputError, Weights
from fedloom.engine.parcel import Parcel
from fedloom.experiment.partition import measures
from fedloom.methods import IFCA, FedGraph

RNG = np.random.default_rng(0)
COARSE = np.repeat(np.arange(6), [2, 3, 4, 4, 5, 6])
MEANS = 3 * RNG.normal(size=(6, 16))[COARSE] + 0.5 * RNG.normal(size=(24, 16))
LABELS = np.arange(960) % 24
DATA = {
    f"{split}_{key}": values
    for split in ("train", "test")
    for key, values in (
        ("features", MEANS[LABELS] + RNG.normal(size=(960, 16))),
        ("labels", LABELS),
    )
} | {"fine_to_coarse": COARSE}


def settings(kind, **partition):
    own = {
        "kind": f"modelnet-{kind}",
        "clients": 300,
        "classes_per_client": 6,
        "pooled_clusters": 1,
    }
    return {"data": {}, "partition": own | partition, "embedding": {"backbone": "inputs"}}


def held(kind, **partition):
    world = small(settings(kind, **partition), data=DATA).world
    return world.clients.class_counts(world.dataset), world.clients


def test_d_takes_a_class_from_each_cluster_and_s_from_few():
    for kind, allowed in ("d", {6}), ("s", {1, 2, 3}):
        counts, _ = held(kind)
        assert set((counts > 0).sum(1)) == {6}
        assert set(measures.superclasses(counts > 0, COARSE)) <= allowed


def test_the_dial_runs_from_s_through_r_to_d():
    dialled = [held("dial", dial=dial)[0] > 0 for dial in (-1, -0.6, 0, 0.8, 1)]
    found = [measures.diversity(each.astype(float), MEANS).mean() for each in dialled]
    assert found == sorted(found)
    assert all((a == (held(k)[0] > 0)).all() for a, k in zip(dialled[::2], "srd", strict=True))


@pytest.mark.parametrize("kind", "ds")
def test_even_splits_use_every_class_about_equally(kind):
    plain, even = ((held(kind, even=even, pooled_clusters=2)[0] > 0) for even in (False, True))
    assert np.ptp(even.sum(0)) <= 8 < 30 < np.ptp(plain.sum(0))
    ours, random = (
        measures.diversity(h.astype(float), MEANS).mean() for h in (even, held("r")[0] > 0)
    )
    assert (ours > random) == (kind == "d")


def test_samples_that_are_set_aside_are_trained_on_by_nobody():
    shares = {"clients": 12, "local_test": 0.2, "validation": 0.1}
    leaky, world = (
        small(settings("r", set_aside=aside, **shares), data=DATA).world for aside in (False, True)
    )
    assert "trained on by other" in "".join(leaky.notes) and "other" not in "".join(world.notes)
    splits = world.clients.train, world.clients.validation, world.clients.local_test
    rows = [np.unique(np.concatenate(list(each.values()))) for each in splits]
    assert len(np.unique(np.concatenate(rows))) == sum(map(len, rows))
    counts = np.array([np.bincount(LABELS[each["3"]], minlength=24) for each in splits])
    assert {tuple(each) for each in counts.T} == {(0, 0, 0), (28, 4, 8)}
    with pytest.raises(InputError, match="for ModelNet's kinds"):
        small({"partition.set_aside": True})


def test_rows_come_from_the_seed_and_can_be_disjoint():
    counts, clients = held("r", samples_per_class=7, test_per_class=3)
    assert set(counts.ravel()) == {0, 7} and (clients.train["5"] == clients.train["5"]).all()
    assert set(LABELS[clients.group_test["5"]]) == set(LABELS[clients.train["5"]])
    rows = np.concatenate(list(held("d", clients=20, disjoint=True)[1].train.values()))
    assert len(set(rows)) == len(rows) > 300


@pytest.mark.parametrize(
    ("partition", "cause"),
    [
        ({"classes_per_client": 25}, "more than the 24 classes. Lower it"),
        ({"samples_per_class": 41}, "only 40 training samples. Lower it"),
        ({"disjoint": True}, "for its .* holders. Lower"),
        ({"dial": 0.5}, "modelnet-dial"),
        ({"planted": 2, "plant": "rotations"}, "square images"),
    ],
)
def test_an_impossible_split_names_the_remedy(partition, cause):
    with pytest.raises(InputError, match=cause):
        held("d", **partition)


def test_the_measures_on_paper():
    means = np.array([[1.0, 0], [0, 1], [-1, 0]])
    own = measures.membership(np.array([[0, 1], [0, 2], [0, 1]]), 3)
    assert measures.diversity(own, means).tolist() == [1, 2, 1]
    assert measures.variance(own, means).tolist() == [2, 4, 2]
    assert measures.overlaps(own).tolist() == [0, 2, 1]
    assert measures.mean_overlap(own.sum(0), 3) == pytest.approx(4 / 3)
    assert measures.coverage(own.sum(0), means) == pytest.approx(
        means[[0, 1, 0, 2, 0, 1]].var(0).sum()
    )
    assert measures.jaccard(own[:2], own[1:]) == pytest.approx([1 / 3, 1 / 3])


def test_partition_measures_the_splits_and_exports_them(tmp_path):
    split = fedloom.partition(settings("s"), tmp_path / "split", data=DATA)
    found = split.summary["modelnet"]
    assert found["ordered"] == {"diversity": True, "variance": True, "superclasses": True}
    for gap in found["null"]["gaps"].values():
        assert abs(gap["mean"]) < gap["real"] / 10 and gap["p"] < 0.05
    r, oracles = found["variants"]["R"], found["oracles"]
    assert r["redundancy"]["mean"] == pytest.approx(oracles["overlap"], rel=0.01)
    assert np.std(r["occurrence"]) == pytest.approx(oracles["occurrence_deviation"], rel=0.4)
    counts = np.array(split.summary["class_counts"])
    assert found["variants"]["S"]["occurrence"] == (counts > 0).sum(0).tolist()
    listed = {"kind": "file", "file": str(split.path / "clients.json")}
    world = small({"data": {}, "partition": listed}, data=DATA).world
    assert (world.clients.class_counts(world.dataset) == counts).all()
    assert len(json.loads((split.path / "tests.json").read_text())) == 300


def test_local_accuracy_of_overlapping_clients_is_on_their_own_test_rows(tmp_path):
    own = settings("d", clients=12, test_per_class=30) | {"rounds": 1}
    run, world = run_small(tmp_path, own, data=DATA), small(own, data=DATA).world
    right = np.array(fedloom.predict(run, DATA["test_features"]).labels).astype(int) == LABELS
    wanted = {name: right[rows].mean() for name, rows in world.clients.group_test.items()}
    assert run.details["client_accuracy"] == pytest.approx(wanted)


@pytest.mark.parametrize("plant", ["labels", "rotations"])
def test_planted_groups_see_the_same_samples_differently(plant):
    plain = small({"partition.local_test": 0.2}).world
    world = small({"partition.planted": 4, "partition.plant": plant}).world
    for name, group in world.clients.planted.items():
        for shares in "train", "local_test":
            a, b = (w.samples(getattr(w.clients, shares), name) for w in (plain, world))
            turns = group * (plant == "rotations")
            assert (a.x.rot90(turns, (2, 3)) == b.x).all()
            assert set((a.y == b.y).tolist()) == {plant == "rotations" or group == 0}
            assert len(set(zip(a.y.tolist(), b.y.tolist(), strict=True))) == len(set(a.y.tolist()))
    assert sorted(world.clients.planted.values()) == [0, 1, 2, 3]


def test_a_round_of_fedgraph_on_paper():
    engine = on_paper(FedGraph(), [[2.0], [4.0], [20.0], [24.0]])
    engine.round()
    assert points(engine) == pytest.approx([1.5, 1.5, 11, 11])


def test_ifca_trains_each_model_on_the_clients_that_chose_it():
    engine = on_paper(IFCA(), [[2.0], [4.0, 4.0, 4.0], [8.0]])
    models = [Weights(w=engine.world.model.initial["w"] + start) for start in (0, 10)]
    engine.progress.states["server"] = Parcel(
        {"parts": {}, "method": {"models": models, "choices": {}}}
    )
    engine.round()
    assert points(engine) == pytest.approx([1.75, 1.75, 9])


def test_fedgraph_recovers_planted_groups(tmp_path):
    planted = {"partition": {"clients": 12, "planted": 3}, "data.train_limit": 1200, "rounds": 4}
    run = run_small(tmp_path, planted | {"method.name": "fedgraph", "train.lr": 0.3})
    assert run.summary["group_recovery"] == 1 and run.summary["groups_found"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("part", ["measures", "sensitivity", "zoo", "private", "even"])
def test_a_part_of_the_study_runs_on_small_data(tmp_path, part):
    rng, labels = np.random.default_rng(0), np.arange(1440) % 36
    centres = (3 * rng.normal(size=(9, 16)))[np.arange(36) // 4] + rng.normal(size=(36, 16))
    x = centres[labels] + rng.normal(size=(1440, 16))
    arrays = {"train_features": x, "train_labels": labels}
    np.savez(tmp_path / "x.npz", **arrays, test_features=x[:144] + 0.1, test_labels=labels[:144])
    schema = {"classes": list(map(str, range(36))), "mean": [0], "std": [3]}
    overrides = {"embedding": {"backbone": "inputs"}, "data.schema": schema}
    # The survey trains nothing, and its permutation test has no power with a dozen clients.
    clients = 200 if part == "measures" else 12
    overrides |= {"partition.clients": clients, "partition.classes_per_client": 4}
    options = {"data": tmp_path / "x.npz", "overrides": overrides, "workers": 1}
    [found] = fedloom.reproduce("modelnet", tmp_path / "out", only=[part], **options).values()
    verdicts = {claim["text"]: claim["verdict"] for claim in found.summary["claims"]}
    claim, verdict = {
        "measures": ("Permuted embeddings remove the gap D-R", "holds"),
        "sensitivity": ("In D with even, no class is at over 20% of the clients", "holds"),
        "zoo": ("Models are nearer if clients share classes", "holds"),
        "private": ("Shuffled ids hide a client's classes", "does not hold"),
        "even": ("class-lda beats local-lda by 3 points", "does not hold"),
    }[part]
    assert verdicts[claim] == verdict
    assert claim.replace("'", "&#39;") in (found.path / "report.html").read_text(encoding="utf-8")
