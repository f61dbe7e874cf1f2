"""Each site's intervals, the warning, calibration and the decision threshold."""

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx
from scipy.special import ndtri
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score, roc_curve
from test_sites import relay  # noqa: F401

import fedloom
from fedloom import InputError
from fedloom.report.course import remarks
from fedloom.report.page import write_report
from fedloom.sites.protocol import Reply
from fedloom.tasks.estimates import Area, Jackknife, Proportion
from fedloom.tasks.reliability import Reliability


def hospitals(rows=300, broken=True):
    """The sign of `a` gives the outcome away, but at Oslo it is noise."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(3 * rows, 2)), columns=["a", "b"])
    table["site"] = np.repeat(["Lyon", "Oslo", "Rome"], rows)
    signal = np.where(broken & (table.site == "Oslo"), rng.normal(size=len(table)), table.a)
    table["y"] = np.where(signal + 0.4 * rng.normal(size=len(table)) > 0, "yes", "no")
    table["split"] = np.tile(["train", "val", "test"], rows)
    return table


def settings(**evaluate):
    return {
        "rounds": 2,
        "data": {"label": "y", "group": "site", "split": "split"},
        "model": {"name": "mlp", "hidden": [4]},
        "train": {"lr": 0.5},
        "evaluate": evaluate,
    }


def run(out, table, overrides=None, **evaluate):
    options = {"overrides": overrides, "workers": 1, "progress": False}
    return fedloom.run(settings(**evaluate), out, data=table, **options)


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr("fedloom.api.write_report", lambda run: None)


def area(negatives, positives):
    order = np.argsort(np.concatenate([negatives, positives]))
    positive = (order >= len(negatives)).astype(float)
    return Area(1 - positive, positive)


@pytest.mark.parametrize("hits, count", [(0, 5), (5, 5), (3, 17), (412, 1000)])
def test_a_proportion_has_the_limits_of_scipy(hits, count):
    assert Proportion(hits, count).limits(0.025) == approx(binomtest(hits, count).proportion_ci())


def test_the_auc_has_delongs_variance_and_with_many_samples_his_interval():
    rng = np.random.default_rng(0)
    low, high = rng.normal(size=900), rng.normal(1.5, 2, 400)
    wins, found = high[:, None] > low, area(low, high)
    variance = wins.mean(1).var(ddof=1) / 400 + wins.mean(0).var(ddof=1) / 900
    assert (found.value, found.variance) == approx((wins.mean(), variance))
    reach = 1.96 * variance**0.5
    assert found.limits(0.025) == approx((wins.mean() - reach, wins.mean() + reach), abs=0.004)


def test_one_pair_in_the_right_order_is_one_success_in_one_trial():
    assert area([0], [1]).limits(0.025) == approx((0.025, 1), abs=1e-6)


@pytest.mark.parametrize("auc, m, n", [(0.9, 2, 22), (0.7, 10, 10), (0.95, 30, 30)])
def test_the_aucs_interval_covers_the_truth_with_few_samples(auc, m, n):
    rng, shift = np.random.default_rng(1), 2**0.5 * ndtri(auc)
    ends = [area(rng.normal(size=m), rng.normal(shift, 1, n)).limits(0.025) for _ in range(300)]
    assert np.mean([low <= auc <= high for low, high in ends]) >= 0.93


def test_the_jackknife_covers_the_true_rmse():
    rng, covered = np.random.default_rng(2), []
    for squares in rng.normal(size=(500, 20, 2)) ** 2:
        without = np.sqrt((squares.sum() - squares.sum(1)) / 38)
        low, high = Jackknife(squares.mean() ** 0.5, tuple(without), (0, np.inf)).limits(0.025)
        covered.append(low <= 1 <= high)
    assert 0.93 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize("without", [(0.5, 0.5, 0.5), (0.4, None, 0.6)])
def test_the_jackknife_gives_no_interval_where_it_sees_no_spread(without):
    assert Jackknife(0.5, without, (0, 1)).limits(0.025) is None


def test_the_calibration_points_are_scikit_learns():
    output = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    y, statistic = (output[:, 1] + output.flip(0)[:, 0] > 0).long(), Reliability(True)
    points = pd.DataFrame(statistic.points(statistic.of(output, y)))
    risks = output.softmax(1)[:, 1]
    observed, predicted = calibration_curve(y, risks, n_bins=10, strategy="uniform")
    assert list(points.observed) == approx(observed) and list(points.predicted) == approx(
        predicted, abs=1e-6
    )


def test_a_site_where_the_model_fails_is_named_with_its_own_figures(tmp_path):
    done = run(tmp_path, table := hospitals())
    oslo = table[(table.site == "Oslo") & (table.split == "test")]
    predicted, row = fedloom.predict(done, oslo), done.clients().set_index("client").loc["Oslo"]
    assert row.auc == approx(roc_auc_score(oslo.y, predicted.probabilities[:, 1]), abs=1e-3)
    right = oslo.y == predicted.labels
    assert (row.accuracy_low, row.accuracy_high) == approx(
        binomtest(right.sum(), 100).proportion_ci()
    )
    assert row.sensitivity == approx(right[oslo.y == "yes"].mean())
    assert list(done.clients().warning) == [False, True, False]
    assert "does worse at Oslo: its AUC" in remarks(done.summary)[0]
    page = write_report(done.path).read_text()
    assert page.index("does worse at Oslo") < page.index("Each site") < page.index("Learning")


def test_many_small_sites_that_are_alike_raise_no_warning(tmp_path):
    table = hospitals(600, broken=False).assign(site=np.arange(1800) // 18)
    done = run(tmp_path, table, {"clients_per_round": 10})
    assert (done.clients().accuracy < done.summary["accuracy"] - 0.2).sum() > 3
    assert done.summary["by_site"]["warnings"] == []


def test_a_sizeable_site_with_hardly_any_of_one_class_cannot_be_judged(tmp_path):
    table = hospitals(broken=False)
    done = run(tmp_path, table[(table.site != "Rome") | (table.y == "yes")])
    [sentence] = (each for each in remarks(done.summary) if "Rome cannot be judged" in each)
    assert "none of its" in sentence and "class no" in sentence


def test_repeated_rows_of_one_patient_do_not_narrow_an_interval(tmp_path):
    table = hospitals(90).rename_axis("patient").reset_index()
    widths = []
    for copies in 1, 8:
        repeated, apart = pd.concat([table] * copies), {"data.keep_together": "patient"}
        oslo = run(tmp_path / str(copies), repeated, apart).clients().iloc[1]
        widths.append(oslo.accuracy_high - oslo.accuracy_low)
    assert widths[1] > 0.75 * widths[0]


def test_regression_has_intervals_and_warns_of_a_site_with_larger_errors(tmp_path):
    table = hospitals()
    noise = np.random.default_rng(1).normal(size=900) * np.where(table.site == "Rome", 3, 0.3)
    done = run(
        tmp_path, table.assign(y=table.a + noise), {"task.kind": "regression", "train.lr": 0.1}
    )
    rows = done.clients()
    assert (rows.rmse_low < rows.rmse).all() and rows.rmse_low[2] < 3 < rows.rmse_high[2]
    assert list(rows.warning) == [False, False, True] and "far above" in remarks(done.summary)[0]


@pytest.mark.parametrize(
    "overrides", [{}, {"method.name": "fedper"}, {"task.kind": "regression"}], ids=str
)
def test_real_sites_give_the_intervals_of_a_simulation(relay, overrides):  # noqa: F811
    own = overrides | {"data.test_share": 0.4}
    if "task.kind" in own:
        own |= {"data.schema.targets": ["digit"], "data.schema.classes": None}
        own |= {"data.schema.target_mean": [1.5], "data.schema.target_std": [1]}
    ours, local = (
        each.clients().filter(regex="_low|_high") for each in (relay.run(own), relay.locally(own))
    )
    assert ours.notna().any().all()
    pd.testing.assert_frame_equal(ours, local)


def test_a_sites_impossible_interval_is_dropped(relay):  # noqa: F811
    def meddle(site, request, data):
        reply = Reply.unpack(data)
        if site == "Oslo" and reply.score:
            own = reply.score.own.metrics
            own["accuracy"] = own["accuracy"].model_copy(update={"high": 7.0})
        return reply.pack()

    relay.meddle = meddle
    summary = relay.run().summary
    assert "Oslo" not in summary["by_site"]["sites"] and "intervals" in summary["unscored"]["Oslo"]


def test_the_threshold_is_youdens_on_validation_data_and_labels_only_when_asked(tmp_path):
    done = run(tmp_path, table := hospitals())
    held, found = table[table.split == "val"], done.summary["threshold"]
    plain, decided = (fedloom.predict(done, held, threshold=each) for each in (None, True))
    false, true, _ = roc_curve(held.y, plain.probabilities[:, 1], pos_label="yes")
    right = held.y == decided.labels
    assert right.groupby(held.y).mean().sum() - 1 == approx(max(true - false))
    assert plain.labels == list(np.where(plain.probabilities[:, 1] > 0.5, "yes", "no"))
    assert plain.labels != decided.labels and f"{found['probability']:.4g}" in decided.notes[-1]


@pytest.mark.parametrize("positive", ["yes", pytest.param("NO", marks=pytest.mark.slow)])
def test_a_wanted_sensitivity_reaches_predict_and_both_exports(tmp_path, positive):
    run(tmp_path / "run", table := hospitals())
    done = run(tmp_path / "run", table, sensitivity=0.95, positive=positive)
    for split, key in ("val", "validation"), ("test", "test"):
        held = table[table.split == split]
        labels = fedloom.predict(done, held).labels
        found = (held.y == labels)[held.y == positive.lower()].mean()
        assert found == approx(done.summary["threshold"][key]["metrics"]["sensitivity"]["value"])
        if split == "val":
            scores = fedloom.predict(done, held).columns[f"p_{positive.lower()}"]
            false, true, _ = roc_curve(held.y == positive.lower(), scores, drop_intermediate=False)
            wrong = (held.y != labels)[held.y != positive.lower()].mean()
            assert found >= 0.95 and wrong == approx(false[true >= 0.95].min())
    weights = fedloom.export(done, tmp_path / "model.safetensors")
    assert fedloom.predict(weights, held).labels == labels
    assert fedloom.predict(weights, held, threshold=False).labels != labels
    if positive == "NO":
        program = torch.export.load(fedloom.export(done, tmp_path / "model.pt2")).module()
        numbers = program(torch.tensor(held[["a", "b"]].to_numpy()).float())["label"]
        assert [("no", "yes")[number] for number in numbers] == labels


def test_no_threshold_is_chosen_without_validation_data_of_both_classes(tmp_path):
    table = hospitals(60)
    with pytest.raises(InputError, match="never on test data"):
        run(tmp_path, table[table.split != "val"], specificity=0.9)
    done = run(tmp_path, table[(table.split != "val") | (table.y == "no")], specificity=0.9)
    assert "No threshold was chosen" in remarks(done.summary)[-1]
    with pytest.raises(InputError, match="no decision threshold"):
        fedloom.predict(done, table)
