"""Every built-in method learns a regression task, or says why it cannot."""

import numpy as np
import pytest
from support import NEED_LORA, run_small, small
from test_ids_and_dicts import FIELDS, IDS, LABELS, Bag, Named

import fedloom
from fedloom import InputError, Method
from fedloom.methods import METHODS

NEED_CLASSES = {
    *("fedrs", "focal", "reweighted", "fedproto", "gossip-prior", "drdfl", "pkd", "class-bias"),
    *("fedlc", "fedrod", "label-prior", "class-means", "local-lda"),
}
REGRESSION = {
    "rounds": 6,
    "task.kind": "regression",
    "data": {"schema": {"mean": [0], "std": [1], "target_mean": [50], "target_std": [9]}},
    "train": {"batch_size": 16},
    "evaluate.every": 100,
}
OWN = {
    "fedbn": {"model.batch_norm": True},
    "fedavgm": {"method.beta": 0.5},
    # Its round is one client's update.
    "fedasync": {"rounds": 24},
    # Six rounds under a fixed head leave most of the learning to fine-tuning.
    "fedbabu": {"method.lr_factor": 1},
    "hier-topk": {"compression.share": 0.2},
    **{name: {"method.server_lr": 0.05} for name in ("fedadam", "fedyogi")},
    "fedadagrad": {"method.server_lr": 0.05},
    "fedcams": {"method.server_lr": 0.03},
    **{name: {"train": {"batch_size": 16, "lr": 0.02}} for name in ("fedfbd", "fedfbd-sealed")},
    **{name: {"model.hidden": [64], "method.gain": 1} for name in METHODS if "hfedsn" in name},
}


def numbers():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(260, 3)).astype(np.float32)
    y = 50 + x @ [7.0, -5.0, 2.0] + rng.normal(size=260)
    return {"train": (x[:200], y[:200]), "test": (x[200:], y[200:])}


@pytest.mark.parametrize(
    "name", [name for name in METHODS if name not in {*NEED_CLASSES, *NEED_LORA, "cox"}]
)
def test_a_method_that_needs_no_classes_learns_regression(tmp_path, name):
    settings = REGRESSION | OWN.get(name, {}) | {"method.name": name}
    run = run_small(tmp_path, settings, data=numbers())
    assert run.summary["r2"] > 0.5
    curves = [curve for panel in run.details["panels"] for curve in panel["curves"]]
    assert set(curves) <= run.metrics[-1].keys()
    assert ("colour_0_rmse" in curves) == name.startswith("fedfbd")


@pytest.mark.parametrize("name", sorted(NEED_CLASSES))
def test_a_method_that_needs_classes_says_why_and_what_to_do(name):
    with pytest.raises(InputError, match=r"cannot learn a regression .* one class.* Choose a"):
        small(REGRESSION | {"method.name": name}, data=numbers())
    assert "needs classes" in fedloom.catalogue()["methods"][name].description


def test_masks_warn_of_a_gain_that_suits_only_logits():
    settings = {"method.name": "hfedsn"}
    assert "Try method.gain = 1" in small(REGRESSION | settings, data=numbers()).world.notes[-1]
    assert "gain" not in "".join(small(settings).world.notes)


@pytest.mark.parametrize(("inputs", "kind"), [(IDS, Bag), (FIELDS, Named)])
def test_a_method_that_reconstructs_its_inputs_refuses_ids_and_dicts(inputs, kind):
    with pytest.raises(InputError, match=r"not ids or a dict\. Use gossip"):
        small({"method.name": "drdfl"}, data=(inputs, LABELS), model=kind())


def test_a_users_method_keeps_to_classification_until_it_says_otherwise():
    class Mine(Method):
        pass

    with pytest.raises(InputError, match="set `tasks = None`"):
        small(REGRESSION, data=numbers(), method=Mine())


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        *(
            ({"attack.kind": kind}, "has none. Choose from: noise")
            for kind in ("label-flip", "random-labels", "backdoor")
        ),
        ({"class_bias": {}}, "one class for each sample"),
        ({"label_prior": {}}, "one class for each sample"),
    ],
)
def test_a_part_that_needs_classes_is_refused(table, cause):
    with pytest.raises(InputError, match=cause):
        small(REGRESSION | table, data=numbers())


def test_the_median_withstands_poisoned_updates_in_regression(tmp_path):
    attacked = REGRESSION | {"attack": {"kind": "sign-flip", "strength": 4}}
    mean, median = (
        run_small(tmp_path / kind, attacked | {"aggregate.kind": kind}, data=numbers())
        for kind in ("mean", "median")
    )
    assert mean.summary["r2"] < 0 and median.summary["r2"] > 0.5
