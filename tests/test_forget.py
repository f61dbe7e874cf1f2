import shutil

import numpy as np
import pytest
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from support import SMALL, ledger_of, run_small

import fedloom
from fedloom import InputError
from fedloom.experiment.folder import RunFolder

SITES = np.array(["Bergen", "Graz", "Lyon", "Oslo", "Porto", "Turku"])
QUIET = {"progress": False, "workers": 1}


def write_data(path, lyon="real", splits=("train", "test")):
    """Lyon's training and test samples are real, random, or deleted."""
    digits = load_digits()
    x, y = (15 * digits.images[:420]).astype(np.uint8), digits.target[:420].copy()
    sites = np.repeat(SITES, 70)
    theirs, rng = sites == "Lyon", np.random.default_rng(1)
    if lyon == "random":
        x[theirs], y[theirs] = rng.integers(256, size=x[theirs].shape), rng.integers(10, size=70)
    kept, test = ~theirs | (lyon != "deleted"), np.arange(420) % 70 >= 50
    arrays = {
        f"{split}_{key}": values[rows & kept]
        for split, rows in (("train", ~test), ("test", test))
        if split in splits
        for key, values in (("images", x), ("labels", y), ("groups", sites))
    }
    np.savez(path, **arrays)
    return path


def trained(folder, method, lyon="real", splits=("train", "test"), **more):
    folder.mkdir(exist_ok=True)
    settings = {
        "data": {"source": str(write_data(folder / "data.npz", lyon, splits))},
        "partition": {"kind": "group"},
        "method.name": method,
        "rounds": 5,
        "train.lr": 0.02,
    }
    return run_small(folder / "run", settings | more)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("method", "mode"),
    [
        ("fedfbd", "exact"),
        ("fedfbd-sealed", "exact"),
        ("fedavg", "retrain"),
        ("gossip", "retrain"),
        ("hierfavg", "retrain"),
    ],
)
def test_the_new_folder_is_the_same_whatever_the_client_held(tmp_path, method, mode):
    sources, results = [], []
    for lyon in "real", "random":
        source = trained(tmp_path / lyon, method, lyon)
        before = contents(source.path)
        run = fedloom.forget(source, tmp_path / lyon / "new", client="lyon", mode=mode, **QUIET)
        assert contents(source.path) == before
        sources.append(source.summary["fingerprint"])
        files = contents(run.path)
        # The pieces of a pack are in no fixed order.
        kept = {
            p: sorted(data) for p, data in files.items() if p.suffix in (".pack", ".safetensors")
        }
        digests = RunFolder(run.path).record()["digests"]
        results.append(
            (run.summary["fingerprint"], run.summary["loss"], run.details, kept, digests)
        )
        assert "still hold" in run.receipt["statement"][-1]
    assert sources[0] != sources[1] and results[0] == results[1]


def test_exact_forgetting_says_its_cost_and_the_run_goes_on(tmp_path, cli):
    source, new = trained(tmp_path, "fedfbd-sealed"), tmp_path / "new"
    status, said, _ = cli("forget", source.path, "--client", "Lyon", "--out", new)
    assert status == 0
    assert "colour 0 goes back from round 5 to round 1" in said and "colour 2 is dropped" in said
    colours = fedloom.Run(new).receipt["colours"]
    assert [each["colour"] for each in colours] == [0, 1, 3, 4, 5]
    assert not any("Lyon" in each["lineage"] for each in colours)

    shutil.rmtree(source.path)
    write_data(tmp_path / "data.npz", "deleted")
    assert len(fedloom.predict(new, np.zeros((3, 8, 8), np.uint8)).labels) == 3
    more = fedloom.run(new / "experiment.toml", new, overrides={"rounds": 8}, **QUIET)
    assert [line["round"] for line in more.metrics] == [6, 7, 8]
    assert "Lyon" not in (new / "ledger.jsonl").read_text()
    again = fedloom.forget(new, tmp_path / "again", client="Graz", **QUIET)
    assert again.receipt["earlier"] == [{"client": "Lyon", "mode": "exact"}]
    assert again.receipt["colours"][0]["lineage"] == ["Bergen"]
    with pytest.raises(InputError, match="no client 'Lyon'"):
        fedloom.forget(new, tmp_path / "twice", client="Lyon", **QUIET)


def test_replacing_takes_the_mean_of_the_other_colours_and_admits_the_leak(tmp_path):
    source = trained(tmp_path, "fedfbd")
    run = fedloom.forget(source, tmp_path / "new", client="Bergen", mode="replace", **QUIET)
    old, new = (load_file(each.path / "model.safetensors") for each in (source, run))
    mean = sum(old[f"members.{c}.head.bias"] for c in (3, 4, 5)) / 3
    for colour in range(6):
        wanted = mean if colour < 3 else old[f"members.{colour}.head.bias"]
        assert new[f"members.{colour}.head.bias"].tolist() == pytest.approx(wanted.tolist())
    statement = " ".join(run.receipt["statement"])
    assert "approximately" in statement and "remains in colours 0, 1, 2, 3, 4, 5" in statement


def test_retraining_equals_a_run_that_excludes_the_client(tmp_path):
    source = run_small(tmp_path / "run", {"partition.local_test": 0.2})
    run = fedloom.forget(source, tmp_path / "new", client=2, mode="retrain", **QUIET)
    wanted = run_small(tmp_path / "ref", {"partition.local_test": 0.2, "partition.exclude": [2]})
    for key in "fingerprint", "local_accuracy":
        assert run.summary[key] == wanted.summary[key]


def test_a_tables_categories_and_scaling_are_learnt_again_without_the_client(tmp_path):
    results = []
    for secret in "rare,900", "usual,1":
        rows = [f"{site},usual,{n},{n % 2}" for site in "AB" for n in range(20)]
        rows += [f"C,{secret},{n % 2}" for n in range(20)]
        (folder := tmp_path / secret[:4]).mkdir()
        (folder / "t.csv").write_text("\n".join(["site,kind,dose,label", *rows]))
        data = {"source": str(folder / "t.csv"), "label": "label", "group": "site"}
        source = run_small(folder / "run", {"data": data, "partition": {"kind": "group"}})
        run = fedloom.forget(source, folder / "new", client="C", mode="retrain", **QUIET)
        results.append((run.summary["fingerprint"], run.details["schema"]))
    assert results[0] == results[1]


def test_the_users_code_moves_with_the_run(tmp_path):
    (tmp_path / "nets.py").write_text(
        "from torch import nn\n"
        "def Net(input_shape, outputs):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(64, outputs))\n"
    )
    source = trained(tmp_path, "fedfbd-sealed", model={"name": f"{tmp_path}/nets.py:Net"})
    (tmp_path / "nets.py").unlink()
    new = fedloom.forget(source, tmp_path / "new", client="Oslo", **QUIET).path
    shutil.rmtree(source.path)
    new = new.rename(tmp_path / "moved")
    for restart in False, True:
        more = fedloom.run(
            new / "experiment.toml", new, overrides={"rounds": 6}, restart=restart, **QUIET
        )
        assert len(fedloom.predict(more, np.zeros((3, 8, 8), np.uint8)).labels) == 3


def test_refusals_write_nothing(tmp_path, cli):
    lone = run_small(tmp_path / "lone", {"method.name": "fedfbd", "partition.clients": 2})
    plain = run_small(tmp_path / "plain")
    only = run_small(
        tmp_path / "only", {"method.name": "fedfbd", "rounds": 1, "clients_per_round": 1}
    )
    writer = next(line["from"] for line in ledger_of(only) if line["channel"] == "write")
    for run, arguments, cause in [
        (lone, ["--client", "7"], "no client '7'"),
        (lone, ["--client", "0", "--mode", "replace"], "owns every trained colour"),
        (lone, ["--client", "0", "--mode", "wipe"], "choose exact"),
        (only, ["--client", writer], "No trained colour"),
        (plain, ["--client", "0"], "--mode retrain"),
    ]:
        status, _, errors = cli("forget", run.path, *arguments, "--out", tmp_path / "new")
        assert status == 2 and cause in errors and not (tmp_path / "new").exists()
    before = contents(tmp_path)
    for out, cause in (lone.path, "outside"), (lone.path / "a", "outside"), (plain.path, "another"):
        with pytest.raises(InputError, match=cause):
            fedloom.forget(lone, out, client=0, **QUIET)
    assert contents(tmp_path) == before


def test_computed_scaling_rules_out_exact_forgetting(tmp_path):
    x = np.random.default_rng(0).normal(size=(120, 4))
    data, settings = (
        (x, (x[:, 0] > 0).astype(int)),
        {"method.name": "fedfbd", "partition.clients": 6},
    )
    source = fedloom.run(SMALL, tmp_path / "run", overrides=settings, data=data, **QUIET)
    with pytest.raises(InputError, match="through the scaling"):
        fedloom.forget(source, tmp_path / "new", client=0, data=data, **QUIET)
    run = fedloom.forget(source, tmp_path / "new", client=0, mode="replace", data=data, **QUIET)
    assert run.details["schema"] == source.details["schema"]
    again = fedloom.forget(run, tmp_path / "again", client=1, mode="retrain", data=data, **QUIET)
    assert again.details["schema"]["mean"] != source.details["schema"]["mean"]


def test_a_drawn_test_split_carries_nothing_from_one_site_to_another(tmp_path):
    found = set()
    for lyon in "real", "random":
        source = trained(tmp_path / lyon, "fedfbd-sealed", lyon, ["train"])
        if lyon == "random":
            write_data(tmp_path / lyon / "data.npz", "deleted", ["train"])
        run = fedloom.forget(source, tmp_path / lyon / "new", client="Lyon", **QUIET)
        found.add((run.summary["fingerprint"], run.summary["loss"]))
    assert len(found) == 1 and "data has changed" in " ".join(run.receipt["statement"])


def test_changed_data_that_would_be_dealt_anew_is_refused(tmp_path):
    source = trained(tmp_path, "fedavg", partition={"kind": "iid"})
    write_data(tmp_path / "data.npz", "deleted")
    with pytest.raises(InputError, match="not what the run"):
        fedloom.forget(source, tmp_path / "new", client=0, mode="retrain", **QUIET)


def test_forgetting_the_colour_that_predicts_is_refused(tmp_path):
    source = trained(tmp_path, "fedfbd-sealed", **{"method.prediction": "colour"})
    with pytest.raises(InputError, match="colour 0 would be untrained"):
        fedloom.forget(source, tmp_path / "new", client="Bergen", **QUIET)


def test_the_receipt_counts_samples_that_other_clients_hold_too(tmp_path):
    overlapping = {"kind": "modelnet-r", "clients": 3, "classes_per_client": 10}
    source = run_small(tmp_path / "run", {"partition": overlapping})
    run = fedloom.forget(source, tmp_path / "new", client=0, mode="retrain", **QUIET)
    assert "of its samples too" in " ".join(run.receipt["statement"])
