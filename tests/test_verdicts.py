from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from support import SMALL

import fedloom
from fedloom.evaluation.roles import role_of
from fedloom.methods import METHODS
from fedloom.report import page
from fedloom.report.findings import rivals
from fedloom.report.metrics import Metrics
from fedloom.studies.runs import Attempt
from fedloom.studies.significance import holm, seeds_needed
from fedloom.studies.summary import Outcome, summarise

QUIET = {"workers": 1, "progress": False}


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr(page, "write_report", lambda folder, style: None)


@pytest.mark.parametrize("method", ["fedavg", "local"])
def test_a_metric_has_a_mean_a_weighted_mean_and_a_worst_over_the_clients(tmp_path, method):
    experiment = SMALL | {
        "method": {"name": method},
        "partition": {"kind": "dirichlet", "clients": 4, "local_test": 0.2, "validation": 0.2},
        "evaluate": {"metric": "weighted_local_loss"},
    }
    run = fedloom.run(experiment, tmp_path, **QUIET)
    summary, details = run.summary, run.details
    for name, worst in ("accuracy", min), ("loss", max):
        values = [details[f"client_{name}"][client] for client in details["clients"]]
        weighted = np.average(values, weights=details["sizes"])
        assert summary[f"local_{name}"] == approx(np.mean(values))
        assert summary[f"weighted_local_{name}"] == approx(weighted) != np.mean(values)
        assert summary[f"worst_client_{name}"] == worst(values)
    assert all(line["validation_weighted_local_loss"] > 0 for line in run.metrics)


ACCURACY = {"accuracy": True, "worst_class_accuracy": True, "loss": False}
RMSE = {"rmse": False, "loss": False}


def judged(methods, directions=ACCURACY, metric=None):
    """The summary of runs with these results. Each is a list by seed, or one value for all."""
    seeds = range(max(len(v) for own in methods.values() for v in own.values() if type(v) is list))
    usual = {"role": "single model", "bytes": {"total": 2e6}, "seconds": 4, "loss": 0.5}
    usual |= {"classes": [], "notes": [], "local_accuracy_source": "local_test"}

    def attempt(own, seed):
        summary = usual | {key: v[seed] if type(v) is list else v for key, v in own.items()}
        run = SimpleNamespace(summary=summary, path=Path("runs"))
        return Attempt({}, None if own.get("fails") == seed else run)

    outcomes = {n: Outcome([attempt(own, s) for s in seeds], {}, []) for n, own in methods.items()}
    scoring = {
        "task": "",
        "metric": metric or next(iter(directions)),
        "higher_is_better": directions,
    }
    return summarise(Path(), outcomes, list(seeds), scoring, [])


def scores(whole, own, worst_class, worst_client, **more):
    keys = "accuracy", "local_accuracy", "worst_class_accuracy", "worst_client_accuracy"
    noise = np.random.default_rng(round(1000 * (whole + own))).normal(0, 0.002, (4, 5))
    values = np.array([[whole], [own], [worst_class], [worst_client]]) + noise
    return dict(zip(keys, values.tolist(), strict=True)) | more


FIELD = {
    "base": scores(0.80, 0.80, 0.40, 0.50),
    "strong": scores(0.85, 0.84, 0.45, 0.55, bytes={"total": 4e6}, seconds=9),
    "fair": scores(0.75, 0.76, 0.60, 0.70),
    "tailored": scores(0.21, 0.93, 0.90, 0.60, role="personalised"),
    "solo": scores(0.20, 0.97, 0.00, 0.90, role="alone"),
    "ceiling": scores(0.95, 0.96, 0.90, 0.85, role="pooled"),
}


def test_each_need_has_its_own_winner_and_a_reference_never_wins():
    summary = judged(FIELD)
    needs = summary["needs"]
    assert {name: need["best"] for name, need in needs.items()} == {
        "single_model": "strong",
        "own_data": "tailored",
        "worst_class": "fair",
        "worst_client": "fair",
    }
    assert all(need["lead"]["finding"] == "better" for need in needs.values())
    assert list(needs["own_data"]["references"]) == ["solo", "ceiling"]
    assert "A run sends 4 MB and trains for 9 s. For reference, ceiling" in summary["verdict"][0]
    assert summary["verdict"][-1].startswith("ceiling is a reference line")


def test_a_personalised_method_is_judged_on_local_data():
    summary = judged(FIELD)
    ours = summary["methods"]["tailored"]
    assert ours["accuracy_difference"]["mean"] == approx(-0.59, abs=0.01)
    assert (ours["finding"], ours["against_baseline"]["metric"]) == ("better", "local_accuracy")
    assert "tailored is better than base in local accuracy: +1" in " ".join(summary["verdict"])
    assert ours["against"]["solo"]["finding"] == "worse"
    first = judged(FIELD, metric="worst_client_accuracy")["needs"]
    assert next(iter(first)) == "worst_client"


def test_with_no_local_data_a_personalised_method_is_not_judged():
    methods = {
        "base": {"rmse": [1, 1.1, 1.2], "local_rmse": [1, 1.1, 1.2]},
        "tailored": {"rmse": [5, 5.2, 5.1], "local_rmse": [5, 5.2, 5.1], "role": "personalised"},
    }
    summary = judged(methods, RMSE)
    assert list(summary["needs"]) == ["single_model"]
    assert summary["methods"]["tailored"]["finding"] == "no local data"
    assert "partition.local_test" in summary["verdict"][-1]


@pytest.mark.parametrize(
    ("method", "role"),
    [
        (type("Mine", (METHODS["local"],), {})(), "alone"),
        (type("Mine", (METHODS["central"],), {})(), "pooled"),
        (METHODS["fedavg"](), "single model"),
        (METHODS["gossip"](), "single model"),
        (METHODS["gossip-prior"](), "personalised"),
        (METHODS["ditto"](), "personalised"),
    ],
)
def test_a_role_follows_from_what_a_method_does(method, role):
    assert role_of(method) == role


def test_a_pair_whose_two_tests_disagree_is_told_why():
    pair = {"base": {"accuracy": [0.5] * 3}, "new": {"accuracy": [0.57, 0.6, 0.63]}}
    assert "corrections" not in " ".join(judged(pair)["verdict"])
    verdict = judged(pair | {"central": {"role": "pooled", "accuracy": [0.4, 0.7, 0.6]}})["verdict"]
    assert "better than every other" in verdict[0] and "against base is inconclusive" in verdict[1]
    assert verdict[-1].startswith("The two tests of new and base differ in their corrections.")


def test_a_large_gain_on_every_seed_says_so_and_how_many_seeds_would_settle_it():
    summary = judged({"base": {"accuracy": [0.5] * 3}, "new": {"accuracy": [0.62, 0.73, 0.84]}})
    ours = summary["methods"]["new"]
    assert (ours["finding"], ours["against_baseline"]["finding"]) == (
        "within noise",
        "inconclusive",
    )
    assert summary["verdict"][-1] == (
        "new against base is inconclusive in accuracy: +23.00 points (95% interval -4.33 to "
        "+50.33). It won all 3 seeds, by at least 12.00 points, and about 5 seeds would settle it."
    )


@pytest.mark.parametrize(("effect", "tests"), [(0.5, 1), (1, 10), (2, 3)])
def test_the_seeds_needed_find_the_effect_four_times_in_five(effect, tests):
    count = seeds_needed([effect - 1, effect, effect + 1], tests)

    def power(seeds):
        gaps = np.random.default_rng(0).normal(effect, 1, (20_000, seeds))
        return np.mean(stats.ttest_1samp(gaps, 0, axis=1).pvalue <= 0.05 / tests)

    assert power(count - 1) < 0.805 and power(count) > 0.795


def test_the_seeds_needed_at_the_extremes():
    assert seeds_needed([-1, 1, 0.001], 1) is None
    assert seeds_needed([1, 1.001], 1000) == 3


def test_equal_gaps_are_judged_by_their_signs():
    def test(seeds):
        methods = {"a": {"accuracy": [0.5] * seeds}, "b": {"accuracy": [0.51] * seeds}}
        return judged(methods)["methods"]["b"]["against_baseline"]

    assert (test(2)["finding"], test(2)["seeds_needed"]) == ("inconclusive", 6)
    assert test(6)["finding"] == "better"


def test_holms_correction_worked_out_on_paper():
    adjusted = holm({"a": 0.04, "b": 0.01, "c": 0.03, "d": 0.6})
    assert adjusted == approx({"b": 0.04, "c": 0.09, "a": 0.09, "d": 0.6})


def test_a_finding_respects_the_correction_and_the_metrics_direction():
    methods = {"base": {"rmse": [9, 9, 9]}, "new": {"rmse": [8.3, 8, 7.7]}}
    assert judged(methods, RMSE)["methods"]["new"]["finding"] == "better"
    assert judged(methods, RMSE)["methods"]["base"]["against"]["new"]["finding"] == "worse"
    crowded = judged(methods | {"other": {"rmse": [8, 9, 11]}}, RMSE)
    assert crowded["methods"]["new"]["rmse_difference"]["high"] < 0
    assert crowded["methods"]["new"]["against_baseline"]["finding"] == "inconclusive"
    assert "The interval is not corrected" in crowded["verdict"][1]


def test_a_run_that_exploded_or_failed_is_not_noise_and_cannot_win():
    methods = {
        "base": {"rmse": [9, 9.1, 9.2]},
        "wild": {"rmse": [8, 400, 8.1], "loss": [0.4, 1000, 0.4]},
        "frail": {"rmse": [1, 1.2, 1.1], "fails": 0},
    }
    summary = judged(methods, RMSE)
    assert summary["methods"]["wild"]["finding"] == "diverged"
    assert summary["methods"]["base"]["against"]["wild"]["finding"] == "rival diverged"
    assert summary["needs"]["single_model"]["contenders"] == ["base"]
    assert "inconclusive" not in " ".join(summary["verdict"])


def false_claims(seeds, comparisons):
    """The shares of comparisons of 11 equally good methods that call some method better."""
    rng, counts = np.random.default_rng(seeds), Counter()
    keys = "accuracy", "local_accuracy", "worst_class_accuracy", "worst_client_accuracy"
    for _ in range(comparisons):
        # Methods share each seed's split, and some are noisier than others.
        noise = rng.normal(0, 1, (11, 4, seeds)) * rng.uniform(0.005, 0.02, (11, 1, 1))
        values = 0.7 + rng.normal(0, 0.03, seeds) + noise
        summary = judged(
            {f"m{i}": dict(zip(keys, v.tolist(), strict=True)) for i, v in enumerate(values)}
        )
        methods = list(summary["methods"].values())
        rows = (row for fold in rivals(summary, Metrics(summary))[1:] for row in fold.content.rows)
        counts.update(
            verdict=any("better" in sentence for sentence in summary["verdict"]),
            chosen=any(test["finding"] == "better" for test in methods[-1]["against"].values()),
            tables=any("better" in row for row in rows),
            uncorrected=any(own["accuracy_difference"]["low"] > 0 for own in methods[1:]),
        )
    return {name: count / comparisons for name, count in counts.items()}


@pytest.mark.slow
def test_among_ten_equal_rivals_a_false_better_is_rare():
    shares = false_claims(3, 1000)
    assert shares.pop("uncorrected") > 0.1
    # For all 55 pairs together Holm's bound is nearly reached, so allow for the simulation's noise.
    assert 0 < shares.pop("tables") <= stats.binom.ppf(0.975, 1000, 0.05) / 1000
    assert all(0 < share <= 0.05 for share in shares.values())
