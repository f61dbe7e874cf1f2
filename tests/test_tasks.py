"""Regression, and tasks, losses, metrics and parts of the user's own."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx
from sklearn import metrics
from support import SMALL, Notes, run_small, small

import fedloom
from fedloom import InputError
from fedloom.tasks import Metric, Regression, SingleLabel, Task

ROOT = Path(__file__).parents[1]
ORDINAL = f"{ROOT / 'examples' / 'ordinal.py'}:Ordinal"
LINEAR = {"task.kind": "regression", "model": {"name": "linear"}, "rounds": 8, "data": {}}
OWN = """
import torch
from fedloom import Metric, Part

def pinball(output, y):
    return torch.maximum(0.9 * (y - output), 0.1 * (output - y))

class Covered(Metric):
    def stats(self, output, y):
        return {"below": (y <= output).sum(), "all": y.numel()}

    def compute(self, stats):
        return stats["below"] / stats["all"]

class Silent(Part):
    client: str = "0"

    def encode(self, node, message, state):
        return None if node.name == self.client else message
"""


def line(targets=1, samples=600):
    """Targets far from 0 and of different sizes, with noise of a tenth of each one's scale."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(samples, 3))
    y = x[:, :targets] + 0.1 * rng.normal(size=(samples, targets))
    return x, (1e4 + y * np.array([100, 1, 0.01])[:targets]).squeeze()


def test_regression_metrics_are_scikit_learns_in_the_targets_own_units(tmp_path):
    x, y = line(3)
    data = {"train": (x[:400], y[:400]), "test": (x[400:], y[400:])}
    run = run_small(tmp_path, LINEAR, data=data)
    found = fedloom.predict(run, x[400:]).columns
    predicted, summary = np.column_stack(list(found.values())), run.summary
    assert list(found) == summary["targets"] == ["target_1", "target_2", "target_3"]
    by_target = metrics.root_mean_squared_error(y[400:], predicted, multioutput="raw_values")
    assert summary["per_target_rmse"] == approx(by_target, rel=1e-4)
    assert by_target == approx([10, 0.1, 0.001], rel=0.2)
    assert summary["rmse"] == approx(by_target.mean(), rel=1e-4)
    assert summary["mae"] == approx(metrics.mean_absolute_error(y[400:], predicted), rel=1e-4)
    assert summary["r2"] == approx(metrics.r2_score(y[400:], predicted), rel=1e-4)
    assert (summary["metric"], summary["higher_is_better"]["rmse"]) == ("rmse", False)
    assert [np.sum(fit["counts"]) for fit in run.details["fits"]] == [200] * 3


@pytest.mark.parametrize("method", ["fedavg", "fedper"])
@pytest.mark.parametrize("settings", [{}, LINEAR | {"model": {"name": "mlp", "hidden": [4]}}])
def test_every_metric_is_also_local_and_on_validation_data(tmp_path, settings, method):
    shares = {"partition.local_test": 0.3, "partition.validation": 0.2, "method.name": method}
    given = {"data": line()} if settings else {}
    run = run_small(tmp_path, settings | shares | {"rounds": 1}, **given)
    for name in run.summary["higher_is_better"]:
        assert {name, f"local_{name}", f"validation_{name}"} <= run.summary.keys()
        by_client = list(run.details[f"client_{name}"].values())
        assert run.summary[f"local_{name}"] == approx(np.mean(by_client))


def test_the_scaling_of_targets_survives_resuming_and_workers(tmp_path):
    whole = run_small(tmp_path / "whole", LINEAR | {"rounds": 3}, data=line(), workers=2)
    run_small(tmp_path / "parts", LINEAR | {"rounds": 1}, data=line())
    parts = run_small(tmp_path / "parts", LINEAR | {"rounds": 3}, data=line())
    for key in "fingerprint", "rmse", "bytes":
        assert parts.summary[key] == whole.summary[key]


def test_calibration_worked_out_on_paper():
    """Confidences of 0.9, 0.9, 0.9 and 0.55 are right, right, wrong and right."""
    p, task = torch.tensor([0.9, 0.1, 0.9, 0.55]), SingleLabel(2)
    batch = torch.stack([1 - p, p], 1).log(), torch.tensor([1, 0, 0, 1])
    found = task.summarise(task.score(lambda: [batch], None, False))
    assert found["calibration_error"] == approx((abs(2 - 2.7) + abs(1 - 0.55)) / 4)
    assert found["brier"] == approx((0.01 + 0.01 + 0.81 + 0.45**2) / 4)


def test_metrics_at_a_clients_label_shares_are_those_of_a_test_set_with_such_shares():
    generator, task = torch.Generator().manual_seed(0), SingleLabel(3)
    y = torch.arange(60) % 3
    logits = torch.randn(60, 3, generator=generator) + torch.eye(3)[y]
    stats = task.score(lambda: [(logits, y)], None, False)
    found = task.expected(stats, np.array([[2, 1, 0]]), task.directions)
    rows = torch.cat([torch.arange(60)[y == c] for c in (0, 0, 1)])
    wanted = task.summarise(task.score(lambda: [(logits[rows], y[rows])], None, False))
    assert len(found) == 6
    assert {name: values[0] for name, values in found.items()} == approx(
        {name: wanted[name] for name in found}
    )


@pytest.fixture
def own(tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    return tmp_path / "mine.py"


def test_a_loss_and_a_metric_from_a_file_train_and_score(own, tmp_path):
    task = {"kind": "regression", "loss": f"{own}:pinball", "metrics": [f"{own}:Covered"]}
    settings, notes = LINEAR | {"task": task, "rounds": 25, "evaluate.metric": "covered"}, Notes()
    run = run_small(tmp_path / "run", settings, data=line(samples=1500), observer=notes)
    assert run.summary["Covered"] == approx(0.9, abs=0.06)
    assert run.summary["metric"] == "Covered" and "standard scores" in notes.text
    own.write_text(OWN.replace("0.9", "0.8"))
    with pytest.raises(InputError, match="the loss's code changed"):
        run_small(tmp_path / "run", settings, data=line(samples=1500))
    own.unlink()
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert len(fedloom.predict(moved, line()[0]).ids) == 600


def doubled(output, y):
    return 2 * torch.nn.functional.cross_entropy(output, y, reduction="none")


@pytest.mark.parametrize("trainer", ["stacked", "reference"])
def test_no_trainer_ignores_the_users_loss(tmp_path, trainer):
    plain = run_small(tmp_path / "a", {"train.trainer": trainer})
    ours = run_small(tmp_path / "b", {"train.trainer": trainer, "train.lr": 0.05}, loss=doubled)
    assert ours.summary["loss"] == approx(2 * plain.summary["loss"], rel=1e-4)


class Ranked(Task):
    """Cox's partial likelihood with no censoring, whose risk sets are a batch's samples."""

    per_sample = False

    def loss(self, output, y):
        later = y >= y.T
        return (output.masked_fill(~later, -1e9).logsumexp(0) - output[:, 0]).mean()


def test_a_loss_over_a_whole_batch_never_sees_another_clients_samples(tmp_path):
    settings = {"model": {"name": "linear"}, "data": {}}
    fast, plain = (
        run_small(tmp_path / t, settings | {"train.trainer": t}, data=line(), task=Ranked())
        for t in ("stacked", "reference")
    )
    assert fast.summary["trainer"] == "stacked" and fast.summary["metric"] == "loss"
    assert fast.summary["loss"] == approx(plain.summary["loss"], rel=1e-5)
    with pytest.raises(InputError, match="Pass it again, as task="):
        fedloom.predict(fast, line()[0])


def test_a_part_comes_from_a_file_or_from_python(own, tmp_path):
    listed = {"parts": [{"name": f"{own}:Silent", "client": "2"}]}
    from_file = run_small(tmp_path / "file", listed)
    part = fedloom.usercode.load("parts.name", f"{own}:Silent")(client="2")
    given = fedloom.run(SMALL, tmp_path / "object", parts=[part], workers=1, progress=False)
    assert given.summary["fingerprint"] == from_file.summary["fingerprint"]
    sent = {name: own["sent"] for name, own in given.details["bytes_by_node"].items()}
    assert sent["2"] < 1000 < sent["1"]
    with pytest.raises(InputError, match="parts was"):
        fedloom.run(SMALL, given.path, parts=[type(part)()], progress=False)


class Mean(Metric):
    def stats(self, output, y):
        return (output - y).abs().mean()

    def compute(self, stats):
        return stats


class Kept(Mean):
    def stats(self, output, y):
        return output - y


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"loss": lambda output, y: (output[:, 0] - y).abs()}, "each sample's own loss"),
        ({"loss": lambda output, y: (output[:, 0] - y).abs().mean(1)}, "each sample's own loss"),
        ({"loss": lambda output, y: (output - y).abs().mean()}, "each sample's own loss"),
        ({"loss": lambda output, y: (output > y).float()}, "has a gradient"),
        ({"loss": lambda output: output}, "it failed on an output of shape"),
        ({"metrics": (Mean(),)}, "must be sums"),
        ({"metrics": (Kept(),)}, "must be sums"),
        ({"metrics": (len,)}, "needs higher_is_better"),
        ({"metrics": (type("bytes", (Mean,), {})(),)}, "cannot be called 'bytes'"),
        ({"task": Mean()}, "subclass of fedloom.Task"),
        ({"task": Task()}, "defines neither"),
    ],
)
def test_a_loss_or_metric_that_would_be_silently_wrong_is_refused(given, words):
    with pytest.raises(InputError, match=words):
        small(LINEAR, data=line(), **given)


def test_a_metric_or_a_task_that_is_not_known_is_named():
    with pytest.raises(InputError, match=r"evaluate\.metric: 'accuracy' is not known"):
        small(LINEAR | {"evaluate.metric": "accuracy"}, data=line())
    with pytest.raises(InputError, match="Did you mean 'regression'"):
        small({"task.kind": "regresion"})


def test_a_task_that_is_not_standardised_sees_the_targets_as_they_are():
    world = small({"data": {}}, data=line(), task=Ranked()).world
    assert world.samples(world.clients.train, "0").y.mean() == approx(1e4, rel=0.01)


def test_a_subclass_with_a_loss_of_its_own_leaves_the_fast_losses():
    class Absolute(Regression):
        def losses(self, output, y):
            return (output - y).abs().mean(1)

    class Weighted(SingleLabel):
        def loss(self, output, y):
            return 2 * super().loss(output, y)

    assert Regression().joins_batches and SingleLabel(2).kernel
    assert not (Absolute().joins_batches or Weighted(2).kernel or Weighted(2).joins_batches)


def test_the_ordinal_example_is_short_learns_and_predicts_grades(tmp_path):
    x, y = line()
    grades = np.array(["I", "II", "III", "IV"])[np.digitize(y, 1e4 + np.array([-60, 0, 60]))]
    settings = {"task.kind": ORDINAL, "model": {"name": "linear"}, "rounds": 15, "data": {}}
    run = run_small(tmp_path, settings | {"train.lr": 0.5}, data=(x, grades))
    assert run.summary["grade_error"] < 0.25 and run.summary["within_one"] == 1
    assert np.mean(np.array(fedloom.predict(run, x).labels) == grades) > 0.75
    text = (ROOT / "examples" / "ordinal.py").read_text()
    assert len(text.splitlines()) < 60


def test_the_guides_loss_and_metric_run(tmp_path):
    guide = (ROOT / "docs" / "guides" / "own-task.md").read_text()
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(# mine.py.*?)```", guide, re.S)[1])
    (tmp_path / "e.toml").write_text(re.search(r"```toml\n(.*?)```", guide, re.S)[1])
    run = fedloom.run(tmp_path / "e.toml", tmp_path / "run", data=line(), workers=1, progress=False)
    assert run.summary["Coverage"] > 0.75
