import importlib
import json
import multiprocessing
import os
import shutil
import time
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats
from support import SMALL, SMALL_FILE, small

import fedloom
from fedloom import InputError, usercode
from fedloom.data import loading
from fedloom.experiment.assemble import Given
from fedloom.experiment.file import read_experiment
from fedloom.experiment.hosts import Host
from fedloom.experiment.observer import Observer
from fedloom.methods import FedProx
from fedloom.report import page
from fedloom.runtimes.side_by_side import side_by_side
from fedloom.studies import compare as comparing
from fedloom.studies.intervals import paired_difference
from fedloom.studies.papers import STUDIES
from fedloom.studies.runs import Runner
from fedloom.studies.significance import p_value
from fedloom.studies.study import Claim, Saving

EXAMPLE = Path(__file__).parents[1] / "examples" / "smooth.py"


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr(page, "write_report", lambda folder, style: None)


def compare(out, methods, seeds=2, settings=None, **options):
    experiment = SMALL | (settings or {})
    return fedloom.compare(
        experiment, out, methods=methods, seeds=seeds, workers=1, progress=False, **options
    ).summary


def finished(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("runs/*/*/summary.json")}


@given(st.integers(2, 12), st.integers(0, 99))
def test_intervals_agree_with_scipy(count, seed):
    a, b = np.random.default_rng(seed).random((2, count))
    ours, theirs = paired_difference(a, b), stats.ttest_rel(a, b)
    assert (ours["low"], ours["high"]) == approx(tuple(theirs.confidence_interval()))
    assert p_value(a - b) == approx(theirs.pvalue)


def test_a_method_compared_with_itself_differs_by_exactly_zero(tmp_path):
    summary = compare(tmp_path, ["fedavg", "fedavg"], 3)
    first, again = summary["methods"].values()
    assert len(set(first["accuracy"])) > 1
    assert not set(first["runs"]) & set(again["runs"])
    assert again["accuracy_difference"] == {"mean": 0, "low": 0, "high": 0, "seeds": 3}
    assert summary["differences"] == {}
    assert "fedavg (2) has exactly the result of fedavg" in summary["verdict"][-1]


def test_methods_share_splits_and_starting_weights(tmp_path):
    settings = {"partition": {"kind": "dirichlet"}, "method": {"name": "fedprox", "mu": 0.5}}
    summary = compare(
        tmp_path, ["fedavg", "fedprox", "local"], settings=settings | {"failure_rate": 0.1}
    )

    def start(name, seed):
        run = fedloom.Run(tmp_path / summary["methods"][name]["runs"][seed])
        return run.details["class_counts"], (run.path / "start.safetensors").read_bytes()

    assert start("fedavg", 1) == start("fedprox", 1) == start("local", 1)
    assert all(a != b for a, b in zip(start("fedavg", 0), start("fedavg", 1), strict=True))
    assert summary["differences"]["method.mu"] == {"fedavg": None, "fedprox": 0.5, "local": None}
    assert set(summary["differences"]) == {"method.name", "method.mu", "failure_rate"}
    assert "local sends nothing, so it runs without failure_rate." in summary["notes"]


def test_one_seed_is_called_one_seed(tmp_path):
    summary = compare(tmp_path, ["fedavg", "local"], 1)
    assert summary["methods"]["local"]["accuracy_difference"]["low"] is None
    assert "With one seed, no difference can be told from noise" in summary["verdict"][-2]


def test_a_diverged_run_does_not_sink_the_rest(tmp_path):
    variants = {"wild": {"train": {"lr": 1e30}}}
    summary = compare(tmp_path, ["fedavg", "wild", "central"], settings={"variants": variants})
    wild, central = summary["methods"]["wild"], summary["methods"]["central"]
    assert (wild["accuracy"], wild["finding"]) == ([None, None], "no result")
    assert "diverged in round 1" in wild["failed"]["0"]
    assert central["accuracy_difference"]["seeds"] == 2
    assert "wild diverged with 2 of 2 seeds" in summary["verdict"][-1]


TUNED = {
    "variants": {
        "prox": {
            "method": {"name": "fedprox"},
            "tune": {"train.lr": [0.0, 0.5, 1e30], "method.mu": [0.0, 0.1]},
        }
    }
}


def test_every_method_is_tuned_with_the_same_budget(tmp_path):
    methods = compare(tmp_path, ["fedavg", "prox"], settings=TUNED)["methods"]
    assert [sum(t["seeds"] for t in m["trials"]) for m in methods.values()] == [6, 6]
    assert [m["tuned"]["train.lr"] for m in methods.values()] == [0.5, 0.5]
    assert methods["fedavg"]["trials"][2]["validation"] is None
    less = TUNED | {"tune_budget": 2, "tune_extend": 0}
    capped = compare(tmp_path, ["fedavg", "prox"], settings=less)["methods"]
    assert [len(m["trials"]) for m in capped.values()] == [2, 2]


def test_tuning_never_looks_at_test_data(tmp_path):
    data = small().world.dataset
    settings = {"tune": {"train.lr": [0.0, 0.1, 0.5]}}
    honest = compare(tmp_path, ["fedavg"], 1, settings, data=data)["methods"]["fedavg"]
    data.test.labels[:] = (data.test.labels + 1) % 10
    misled = compare(tmp_path, ["fedavg"], 1, settings, data=data)["methods"]["fedavg"]
    assert (misled["trials"], misled["tuned"]) == (honest["trials"], honest["tuned"])
    assert misled["accuracy"][0] < honest["accuracy"][0] / 2


def test_finished_runs_are_reused_until_the_users_code_changes(tmp_path):
    mine, out = Path(shutil.copy(EXAMPLE, tmp_path)), tmp_path / "out"
    methods = ["fedavg", f"{mine}:Smooth"]
    compare(out, methods, 1)
    before = finished(out)
    summary = compare(out, methods, 2)
    assert before.items() < finished(out).items()
    assert len(before := finished(out)) == 4
    mine.write_text(mine.read_text().replace("1 + client", "2 + client"))
    changed = compare(out, methods, 2)
    assert before.items() < finished(out).items()
    assert changed["methods"]["fedavg"]["runs"] == summary["methods"]["fedavg"]["runs"]
    assert not set(changed["methods"]["Smooth"]["runs"]) & set(summary["methods"]["Smooth"]["runs"])


def test_a_grid_repeats_the_comparison(cli, tmp_path):
    (tmp_path / "e.toml").write_text(SMALL_FILE)
    options = "--methods", "fedavg,local", "--seeds", 1, "--grid", "partition.kind=iid,shards"
    status, output, _ = cli("compare", tmp_path / "e.toml", "--out", tmp_path / "out", *options)
    assert (status, output.count("Best single model: fedavg")) == (0, 2)
    cells = json.loads((tmp_path / "out" / "summary.json").read_text())["grid"]
    assert [cell["folder"] for cell in cells] == ["partition.kind=iid", "partition.kind=shards"]


@pytest.mark.parametrize(
    ("methods", "settings", "cause"),
    [
        (["fedavg", "fedprx"], {}, "Did you mean 'fedprox'"),
        (["fedavg", "fedbn"], {}, "fedbn: model.name"),
        (["a"], {"variants": {"a": {"train": {"lrr": 1}}}}, "variants.a.train.lrr: unknown key"),
        (["a"], {"variants": {"a": {"seed": 3}}}, "variants.a.seed"),
        (["fedavg"], {"tune": {"train.lr": 0.1}}, "tune.train.lr: give a list"),
        (["fedavg"], {"tune": {"train.lr": [0.1, -1]}}, "train.lr: should be greater"),
        (["fedavg"], {"tune": {"seed": [1, 2]}}, "cannot be tuned"),
        (["fedavg"], {"tune": {"partition": [{"clients": 2}]}}, "cannot be tuned"),
        (["hier-topk"], {"compression": {"kind": "none"}}, "needs compression"),
    ],
)
def test_a_bad_comparison_is_refused_before_any_run(tmp_path, methods, settings, cause):
    with pytest.raises(InputError, match=cause):
        compare(tmp_path / "out", methods, settings=settings)
    assert not (tmp_path / "out").exists()


def test_the_guides_method_is_short_and_conforms():
    text = EXAMPLE.read_text()
    assert len(text.splitlines()) < 40
    assert text in (EXAMPLE.parents[1] / "docs" / "guides" / "own-method.md").read_text()
    fedloom.check_method(usercode.load("method.name", f"{EXAMPLE}:Smooth")())


@pytest.mark.parametrize(
    ("ours", "margin", "verdict"),
    [
        ([0.60, 0.61, 0.62], 0, "holds"),
        ([0.60, 0.61, 0.62], 0.2, "does not hold"),
        ([0.60, 0.45, 0.62], 0, "inconclusive"),
        ([0.90, None, None], 0, "inconclusive"),
    ],
)
def test_a_claims_verdict_comes_from_its_interval(ours, margin, verdict):
    methods = {"a": {"accuracy": ours}, "b": {"accuracy": [0.5] * 3}}
    assert Claim("", "", "a", "b", margin=margin).judge(methods)["verdict"] == verdict


@pytest.mark.parametrize(("scale", "part"), [("cpu", "global-0.5"), ("paper", "personal-0.1")])
@pytest.mark.slow
def test_the_baselines_study_runs_shortened_on_local_data(cli, tmp_path, scale, part):
    shorter = (
        "rounds=1",
        "tune_budget=1",
        "train.epochs=1",
        "data.train_limit=400",
        "data.test_limit=50",
    )
    options = ["--scale", scale, "--only", part, "--seeds", 1, "--data", "digits", "--workers", 1]
    options += [word for each in shorter for word in ("--set", each)]
    status, output, errors = cli("reproduce", "baselines", "--out", tmp_path, *options)
    assert status == 0, errors
    assert output.count("inconclusive") == len(STUDIES["baselines"].parts[part].claims)
    assert "This is not the study as it is defined" in output
    summary = json.loads((tmp_path / f"{part}-{scale}" / "summary.json").read_text())
    run = fedloom.Run(tmp_path / f"{part}-{scale}" / summary["methods"]["fedavg"]["runs"][0])
    assert run.summary["clients"] == {"cpu": 20, "paper": 10}[scale]


def test_a_saving_is_judged_in_its_own_direction_and_shows_both():
    methods = {
        "a": {"bytes_up": [1, 2], "bytes": [50, 50]},
        "b": {"bytes_up": [500] * 2, "bytes": [1000] * 2},
    }
    up, both = (
        Saving("", "", "a", "b", 225, both_ways).judge(methods) for both_ways in (False, True)
    )
    assert (up["verdict"], both["verdict"]) == ("holds", "does not hold")
    assert up["ours"] == "250.0x up, 20.0x both ways"
    peers = {name: figures | {"bytes_up": [0, 0]} for name, figures in methods.items()}
    assert Saving("", "", "a", "b", 1, True).judge(peers)["ours"] == "20.0x both ways"


@pytest.mark.parametrize(("scale", "part"), [("paper", "wisdm"), ("cpu", "ablations")])
@pytest.mark.slow
def test_the_hfedsn_study_runs_shortened_on_local_data(tmp_path, scale, part):
    windows = np.random.default_rng(0).normal(size=(100, 8, 6))
    np.savez(
        tmp_path / "watch.npz",
        features=windows,
        labels=np.arange(100) % 2,
        groups=np.arange(100) // 20,
    )
    shorter = {"rounds": 1, "tune_budget": 1, "model.width": 2, "data.train_limit": 100}
    files = {"wisdm": tmp_path / "watch.npz", "mnist": "digits"}
    options = {"only": [part], "seeds": 1, "overrides": shorter, "workers": 1, "progress": False}
    summary = fedloom.reproduce("hfedsn", tmp_path / "out", scale=scale, data=files, **options)[
        part
    ].summary
    assert tuple(summary["methods"]) == STUDIES["hfedsn"].parts[part].methods
    assert {claim["difference"]["seeds"] for claim in summary["claims"]} == {1}
    assert summary["methods"]["hfedsn"]["transfer_seconds"][0] > 0


def test_a_key_from_the_grid_or_the_command_line_is_not_tuned_away(tmp_path):
    settings = {"tune": {"train.lr": [0.1, 0.5]}}
    cells = fedloom.compare(
        SMALL | settings, tmp_path, methods=["fedavg"], seeds=1, grid={"train.lr": [0.0, 0.3]}
    ).cells()
    still, moved = (cell.summary["methods"]["fedavg"] for _, cell in cells)
    assert still["tuned"] == moved["tuned"] == {}
    assert still["accuracy"] != moved["accuracy"]


def settings_of(folder, summary, name):
    [run] = summary["methods"][name]["runs"]
    return tomllib.loads((folder / run / "experiment.toml").read_text())["method"]


def test_a_methods_key_reaches_the_methods_and_variants_that_have_it(tmp_path):
    variants = {
        "proto": {"method": {"name": "fedproto"}},
        "fixed": {"method": {"name": "fedproto", "strength": 9.0}},
    }
    experiment, grid = SMALL | {"rounds": 1, "variants": variants}, {"method.strength": [0.5, 2.0]}
    cells = fedloom.compare(
        experiment, tmp_path, methods=["fedavg", *variants], seeds=1, grid=grid, workers=1
    ).cells()
    for (_, cell), strength in zip(cells, grid["method.strength"], strict=True):
        used = [settings_of(cell.path, cell.summary, name) for name in cell.summary["methods"]]
        assert [each.get("strength") for each in used] == [None, strength, 9]
        assert "method.strength is applied to proto only." in cell.summary["notes"]
        assert "fixed keeps its own method.strength." in cell.summary["notes"]
    for methods, key, cause in (
        (["fedavg", "fixed"], "method.strength", "It is set by fixed already"),
        (["fedavg", "proto"], "method.strenght", "Did you mean 'method.strength'"),
        (["fedavg"], "method.mu", "None has this setting"),
    ):
        with pytest.raises(InputError, match=f"would reach none.*{cause}"):
            compare(tmp_path, methods, settings=experiment, grid={key: [1]})


class Scaled(fedloom.FedAvg):
    mu: float = 1.0

    def descend(self, state, change):
        return change * self.mu


def test_a_key_of_the_files_own_method_stays_with_it(tmp_path):
    settings = {"rounds": 1, "method": {"name": "fedprox"}}
    summary = compare(tmp_path, ["fedprox", Scaled()], 1, settings, overrides={"method.mu": 0.3})
    assert [settings_of(tmp_path, summary, n)["mu"] for n in summary["methods"]] == [0.3, 1]


def test_methods_can_be_objects_and_classes(tmp_path):
    methods = ["fedavg", Scaled, Scaled(mu=0.0), FedProx(mu=0.0)]
    summary = compare(tmp_path, methods, 1, {"rounds": 1})
    assert list(summary["methods"]) == ["fedavg", "Scaled", "Scaled (2)", "fedprox"]
    plain, same, still, prox = (each["per_class_accuracy"] for each in summary["methods"].values())
    assert plain == same == prox != still
    summary = compare(tmp_path, [Scaled()], 1, {"rounds": 1}, overrides={"method.mu": 0})
    assert summary["methods"]["Scaled"]["per_class_accuracy"] == still
    with pytest.raises(InputError, match=r"methods: give a fedloom\.Method"):
        compare(tmp_path, ["fedavg", 3])


def test_lists_are_lent_key_by_key_and_a_changed_split_is_told(tmp_path):
    variants = {
        "a": {"tune": {"train.lr": [0.1, 0.5]}},
        "b": {"tune": {"train.epochs": [1]}, "partition": {"clients": 2}},
    }
    summary = compare(tmp_path, ["a", "b"], 1, {"variants": variants, "tune_extend": 0})
    assert [len(method["trials"]) for method in summary["methods"].values()] == [2, 2]
    assert any(note.startswith("b sets partition.clients") for note in summary["notes"])


def test_a_neighbour_that_the_caller_has_imported_counts_as_the_users_code(tmp_path, monkeypatch):
    (tmp_path / "my_sizes.py").write_text("WIDTH = 1")
    (tmp_path / "mine.py").write_text("from my_sizes import WIDTH")
    monkeypatch.syspath_prepend(tmp_path)
    callers = importlib.import_module("my_sizes")
    (tmp_path / "my_sizes.py").write_text("WIDTH = 22")
    assert usercode.load("", f"{tmp_path}/mine.py:WIDTH") == 22
    assert b"WIDTH = 22" in usercode.sources("", f"{tmp_path}/mine.py:WIDTH").values()
    assert importlib.import_module("my_sizes") is callers


def test_a_comparison_in_which_every_run_diverges_fails(cli, tmp_path):
    (tmp_path / "e.toml").write_text(SMALL_FILE)
    options = "--methods", "fedavg", "--seeds", 1, "--set", "train.lr=1e30"
    assert cli("compare", tmp_path / "e.toml", "--out", tmp_path / "out", *options)[0] == 1


class Listener(Observer):
    def __init__(self):
        self.heard, self.workers = [], set()
        self.next_run = self.note = self.heard.append

    def start(self, done, rounds, description):
        self.workers.add(description.rpartition(" on ")[2])

    def round(self, line):
        self.heard.append(line | {"seconds": None})


def heard_and_found(out, workers, settings):
    experiment, listener = read_experiment(SMALL | settings), Listener()
    runner, methods = Runner(Given(), listener, Host(workers)), ["fedavg", "fedprox", "scaffold"]
    found = comparing.compare(experiment, out, [*methods, "local"], 2, {}, runner).summary
    runs = [fedloom.Run(path.parent) for path in sorted(finished(out))]
    prints = [(run.path.name, run.summary["fingerprint"]) for run in runs]
    return listener, prints, {name: own["tuned"] for name, own in found["methods"].items()}


@pytest.mark.slow
def test_small_runs_go_side_by_side_with_the_same_results_and_progress(tmp_path):
    settings = {"tune": {"train.lr": [0.05, 0.2]}, "tune_extend": 1}
    (alone, *expected), (apart, *found) = (
        heard_and_found(tmp_path / str(workers), workers, settings) for workers in (1, 2)
    )
    assert found == expected and apart.heard == alone.heard
    assert apart.workers == {"1 worker"}


def test_side_by_side_jobs_are_heard_in_order_up_to_the_first_error():
    def job(number, tell):
        time.sleep(0.2 * (number == 0))
        tell(number)
        if number >= 3:
            raise InputError(f"job {number}")
        return os.getpid()

    jobs, heard = [partial(job, number) for number in range(6)], []
    assert len({os.getpid(), *side_by_side(jobs[:3], 2, lambda _: None)}) == 3
    with pytest.raises(InputError, match="job 3"):
        side_by_side(jobs, 2, heard.append)
    assert heard == [0, 1, 2, 3]
    with pytest.raises(fedloom.RunError, match="worker was killed"):
        side_by_side([lambda _: os._exit(1)], 2, heard.append)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("method", ["fedavg", "local"])
def test_a_large_test_set_is_sampled_for_the_curves_and_never_for_the_results(tmp_path, method):
    x = np.random.default_rng(0).standard_normal((3101, 4), np.float32)
    y = (x[:, 0] + x[:, 1] > 0).astype(int)
    data = {"train": (x[:100], y[:100]), "test": (x[100:], y[100:])}
    experiment = {"rounds": 3, "partition": {"clients": 2}, "method": {"name": method}}
    whole = fedloom.run(experiment, tmp_path / "run", data=data, workers=1)
    found = fedloom.compare(
        experiment, tmp_path / "c", methods=[method], seeds=1, data=data, workers=1
    )
    [folder] = (tmp_path / "c").glob("runs/*/*")
    sampled = fedloom.Run(folder)
    assert "1,000 of the test samples" in str(found.summary["notes"])
    for key in "accuracy", "loss", "fingerprint":
        assert sampled.summary[key] == whole.summary[key]
    for ours, theirs in zip(sampled.metrics[:2], whole.metrics, strict=False):
        assert 2000 * ours["accuracy"] == pytest.approx(round(2000 * ours["accuracy"]))
        assert 0 < abs(ours["accuracy"] - theirs["accuracy"]) < 0.05
    assert sampled.metrics[2]["accuracy"] == whole.metrics[2]["accuracy"]


def test_a_comparison_reads_its_arrays_once_and_the_next_one_reads_them_again(
    tmp_path, monkeypatch
):
    file, reads, read = tmp_path / "data.npz", [], loading.read_npz
    np.savez(file, train_features=np.eye(40), train_labels=np.arange(40) % 2)
    monkeypatch.setattr(loading, "read_npz", lambda path: (reads.append(path), read(path))[1])
    experiment = {"rounds": 1, "data": {"source": str(file)}, "partition": {"clients": 2}}
    for count in 1, 2:
        fedloom.compare(experiment, tmp_path / "c", methods=["fedavg", "local"], seeds=2, workers=1)
        assert len(reads) == count
