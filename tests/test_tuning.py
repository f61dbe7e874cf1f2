import itertools
import math

import pytest
from support import SMALL, SMALL_FILE

import fedloom
from fedloom import InputError
from fedloom.report import page
from fedloom.studies.spaces import Range, continuations
from fedloom.studies.tuning import Tuning


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr(page, "write_report", lambda folder, style: None)


def compare(out, methods, settings, **options):
    options = {"seeds": 1, "workers": 1, "progress": False} | options
    return fedloom.compare(SMALL | {"rounds": 1} | settings, out, methods=methods, **options)


@pytest.mark.parametrize(
    ("values", "following"),
    [
        ([0.03, 0.06, 0.12], 0.24),
        ([0.12, 0.06, 0.03], 0.015),
        ([0.01, 0.03, 0.1], 0.3),
        ([0.1, 0.03, 0.01], 0.003),
        ([0.001, 0.1], 10.0),
        ([0.1, 0.2, 0.3], 0.4),
        ([0.3, 0.2, 0.1], 0.05),
        ([0.0, 0.1], 0.2),
        ([16, 32, 64], 128),
        ([64, 32, 16], 8),
        ([1, 5], 10),
        ([1, 2, 3], 4),
        ([10, 3, 1], 0.3),
        ([-1.0, -2.0], -4.0),
    ],
)
def test_a_list_goes_on_in_its_own_pattern(values, following):
    assert next(continuations(values)) == following


def tuned(spaces, score, allows=lambda each: True, further=4, higher=True):
    tuning = Tuning(spaces, lambda each: score(*each.values()), allows, higher)
    for values in itertools.product(*spaces.values()):
        tuning.trial(dict(zip(spaces, values, strict=True)))
    while further and (candidate := tuning.further()):
        tuning.trial(candidate)
        further -= 1
    return tuning


@pytest.mark.parametrize("higher", [True, False])
@pytest.mark.parametrize(("peak", "trials"), [(1, 6), (0.03, 3), (0.003, 5)])
def test_a_list_is_extended_until_its_best_value_is_inside(peak, trials, higher):
    def score(lr):
        return abs(math.log(lr / peak)) * (-1 if higher else 1)

    tuning = tuned({"train.lr": [0.01, 0.03, 0.1]}, score, higher=higher)
    assert (tuning.best, len(tuning.tried), tuning.at_an_end()) == ({"train.lr": peak}, trials, [])


def test_a_lucky_score_among_collapsed_runs_does_not_hide_the_lower_rates():
    scores = {0.01: 0.4, 0.03: 0.7, 0.1: 0.1, 0.3: 0.101, 1: 0.1}

    def score(candidate):
        tuning.unstable += [candidate] * (candidate["train.lr"] >= 0.1)
        return scores[candidate["train.lr"]]

    tuning = Tuning({"train.lr": [0.1, 0.3, 1]}, score, lambda each: True, True)
    for lr in 0.1, 0.3, 1:
        tuning.trial({"train.lr": lr})
    while candidate := tuning.further():
        tuning.trial(candidate)
    assert (tuning.best, len(tuning.tried)) == ({"train.lr": 0.03}, 5)


def test_each_of_several_lists_is_extended_and_a_spent_budget_is_told():
    spaces = {"a": [1.0, 2.0], "b": [1.0, 2.0]}
    tuning = tuned(spaces, lambda a, b: -abs(a - 4) - abs(b - 0.5), further=6)
    assert (tuning.best, tuning.at_an_end()) == ({"a": 4, "b": 0.5}, [])
    assert tuned({"a": [1.0, 2.0]}, lambda a: a).at_an_end() == ["a"]


def test_what_has_no_beyond_is_neither_extended_nor_warned_of():
    for spaces, score, allows in (
        ({"mu": [0.0, 0.1]}, lambda mu: -mu, lambda each: True),
        ({"share": [0.5, 1.0]}, lambda share: share, lambda each: each["share"] <= 1),
        ({"rounds": [1, 2]}, lambda rounds: rounds, lambda each: True),
        ({"flag": [False, True]}, lambda flag: flag, lambda each: True),
        ({"flat": [1.0, 2.0, 4.0]}, lambda flat: 0.5, lambda each: True),
    ):
        tuning = tuned(spaces, score, allows)
        assert (len(tuning.tried), tuning.at_an_end()) == (len(*spaces.values()), [])


def test_a_momentum_nears_one_and_rates_leave_divergence_and_chance():
    tuning = tuned({"beta": [0.9, 0.99]}, lambda b: b, lambda each: each["beta"] < 1, further=1)
    assert tuning.best == {"beta": 0.999}
    tuning = tuned({"train.lr": [10.0, 100.0]}, lambda lr: lr if lr < 0.5 else None)
    assert (tuning.best, tuning.at_an_end()) == ({"train.lr": 0.1}, [])
    tuning = tuned({"train.lr": [1e-4, 1e-3]}, lambda lr: 0.9 if lr == 0.1 else 0.1)
    assert (tuning.best, tuning.at_an_end()) == ({"train.lr": 0.1}, [])


def test_optuna_finds_a_peak_avoids_divergence_and_repeats_itself():
    pytest.importorskip("optuna")

    def search():
        spaces = {"lr": Range(low=1e-5, high=10.0, log=True), "n": Range(low=1, high=9)}
        spaces["kind"] = ["a", ["b"]]

        def score(each):
            return None if each["lr"] > 0.5 else -abs(math.log10(each["lr"]) + 2)

        tuning = Tuning(spaces, score, lambda each: True, True)
        tuning.search(30, 0)
        return tuning

    first = search()
    assert len(first.tried) == 30
    assert 0.005 < first.best["lr"] < 0.02
    assert {type(each["n"]) for each, _ in first.tried} == {int}
    assert first.tried == search().tried


def test_a_comparison_extends_for_all_methods_and_shows_the_tuned_metric(tmp_path, capsys):
    settings = {"tune": {"train.lr": [1e-3, 1e-2]}, "tune_extend": 1, "tune_seed": 7}
    summary = compare(tmp_path, ["fedavg", "fedavg-finetune"], settings, progress=True).summary
    for name, method in summary["methods"].items():
        assert [each["settings"]["train.lr"] for each in method["trials"]] == [1e-3, 1e-2, 0.1]
        assert method["tuned_at_an_end"] == ["train.lr"]
        assert any(f"{name}: the best train.lr, 0.1, is at an end" in n for n in summary["notes"])
        seeds = sorted(path.name[:6] for path in (tmp_path / "runs" / name).iterdir())
        assert seeds == ["seed-0", *["seed-7"] * 3]
    score = summary["methods"]["fedavg-finetune"]["trials"][2]["validation"]
    shown = f"fedavg-finetune, seed 7, tuning train.lr=0.1  validation accuracy {score:.1%}"
    assert shown in capsys.readouterr().err


def test_a_range_from_a_file_is_searched_with_the_same_budget_for_all(tmp_path):
    pytest.importorskip("optuna")
    file = tmp_path / "e.toml"
    ranged = '\n[tune]\n"train.lr" = { low = 0.01, high = 1.0, log = true }\n'
    file.write_text(f"tune_budget = 2\n{SMALL_FILE}{ranged}")
    options = {"methods": ["fedavg", "fednova"], "seeds": 1, "workers": 1, "progress": False}
    methods = fedloom.compare(file, tmp_path / "out", **options).summary["methods"].values()
    rates = [[each["settings"]["train.lr"] for each in method["trials"]] for method in methods]
    assert rates[0] == rates[1]
    assert [0.01 <= rate <= 1 for rate in set(rates[0])] == [True, True]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tune": {"train.lr": {"low": 1, "high": 0.1}}}, "tune.train.lr.high: should be above"),
        ({"tune": {"train.lr": {"low": 0, "high": 1, "log": True}}}, "low: should be above 0"),
        ({"tune": {"train.lr": {"low": 0.1}}}, "tune.train.lr.high: this key is required"),
        ({"tune": {"train.lr": {"low": -1.0, "high": 1.0}}}, "train.lr: should be greater"),
        ({"tune": {"train.lr": {"low": 0.1, "high": 1}}, "tune_sampler": "grid"}, "needs lists"),
        ({"variants": {"fedavg": {"tune_extend": 9}}}, "all methods share this"),
    ],
)
def test_a_bad_search_is_refused_before_any_run(tmp_path, settings, cause):
    pytest.importorskip("optuna")
    with pytest.raises(InputError, match=cause):
        compare(tmp_path / "out", ["fedavg"], settings)
    assert not (tmp_path / "out").exists()


def test_a_range_without_optuna_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("fedloom.errors.find_spec", lambda name: None)
    with pytest.raises(InputError, match='pip install "optuna'):
        compare(tmp_path, ["fedavg"], {"tune": {"train.lr": {"low": 0.1, "high": 1.0}}})


def test_a_run_that_is_the_same_in_several_cells_trains_once(tmp_path):
    cells = compare(tmp_path, ["fedavg", "fedprox"], {}, grid={"method.mu": [0.1, 1.0]}).cells()
    folders = {
        name: {
            (cell.path / cell.summary["methods"][name]["runs"][0]).resolve() for _, cell in cells
        }
        for name in ("fedavg", "fedprox")
    }
    assert [len(each) for each in folders.values()] == [1, 2]
    assert {path.parent for path in tmp_path.rglob("run.json")} == set.union(*folders.values())


def test_cells_with_other_links_keep_their_own_transfer_times(tmp_path):
    links = {"links": {"client_up": 1, "client_down": 1}}
    for _, cell in compare(tmp_path, ["fedavg"], links, grid={"links.client_up": [1, 9]}).cells():
        method = cell.summary["methods"]["fedavg"]
        stored = fedloom.Run(cell.path / method["runs"][0]).summary["transfer_seconds"]["total"]
        assert method["transfer_seconds"] == [stored]
