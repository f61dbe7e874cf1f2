import numpy as np
import pytest

import fedloom
from fedloom.experiment.file import read_experiment
from fedloom.studies.entrants import entrants_of
from fedloom.studies.papers import STUDIES
from fedloom.studies.study import Always, Drift, Level, Sooner, StudyPart


@pytest.mark.parametrize("paper", STUDIES)
def test_every_part_has_valid_settings_at_both_scales(paper):
    for part in STUDIES[paper].parts.values():
        for scaled in {}, STUDIES[paper].paper_scale if part.scales else {}:
            experiment = read_experiment(part.file, {**part.overrides, **scaled})
            if isinstance(part, StudyPart):
                names = [entrant.name for entrant in entrants_of(experiment, part.methods, set())]
                for claim in part.claims:
                    named = {vars(claim).get(key) for key in ("method", "against")} - {None}
                    assert named <= set(names)


@pytest.mark.parametrize(
    ("paper", "part", "own"),
    [
        ("drdfl", "newcomer", {"topology.joins": {"3": 2}, "partition.clients": 4}),
        ("fedfbd", "forgetting", {"rounds": 3}),
        (
            "pkd",
            "fashion-100",
            {"rounds": 4, "variants.fedavg.rounds": 3, "variants.class-bias.rounds": 3},
        ),
        ("modelnet", "planted", {"embedding": {"backbone": "inputs"}}),
    ],
)
@pytest.mark.slow
def test_a_study_runs_shortened_at_paper_scale(tmp_path, paper, part, own):
    shorter = {"rounds": 2, "tune_budget": 1, "clients_per_round": None, "partition.clients": 6}
    shorter |= {
        "model": {"name": "mlp", "hidden": [8]},
        "data.train_limit": 150,
        "data.test_limit": 60,
    }
    options = {"data": "digits", "seeds": 1, "workers": 1, "progress": False}
    parts = fedloom.reproduce(
        paper, tmp_path, scale="paper", only=[part], overrides=shorter | own, **options
    )
    claims = parts[part].summary["claims"]
    assert len(claims) == len(STUDIES[paper].parts[part].claims)
    assert not any("no result" in claim["ours"] or "None" in claim["ours"] for claim in claims)


def test_claims_of_drift_level_and_sameness():
    methods = {
        "a": {"accuracy": [0.5, 0.6], "auc": [0.9, 0.8], "worst": ["6", "6"]},
        "b": {"accuracy": [0.5, 0.6], "auc": [0.9, 0.82], "worst": ["6", "2"]},
    }
    judged = [
        Drift("", "", "a", "b", ("accuracy",), 0),
        Drift("", "", "a", "b", ("accuracy", "auc"), 0.01),
        Drift("", "", "a", "b", ("absent",), 0.01),
        Level("", "", "b", 2.0, "auc", below=True),
        Always("", "", ("a",), "worst", "6"),
        Always("", "", ("a", "b"), "worst"),
    ]
    verdicts = [claim.judge(methods)["verdict"] for claim in judged]
    assert verdicts == ["holds", "does not hold", "inconclusive", "holds", "holds", "does not hold"]
    assert np.isclose(float(judged[1].judge(methods)["ours"]), 0.02)


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict", "words"),
    [
        ([1, 2], [2, 8], "holds", "2x to 4x"),
        ([1, 2], [1, 8], "inconclusive", "1x to 4x"),
        ([1, 2], [1, 3], "does not hold", "1x to 1.5x"),
        ([None, None], [1, 3], "does not hold", "a misses the target"),
        ([1, 1], [None, 3], "inconclusive", "b misses the target with some seeds; 3x to 3x"),
    ],
)
def test_a_claim_of_being_twice_as_soon_needs_every_seed(ours, theirs, verdict, words):
    methods = {"a": {"seconds_to_target": ours}, "b": {"seconds_to_target": theirs}}
    judged = Sooner("", "", "a", "b", 2).judge(methods)
    assert (judged["verdict"], judged["ours"]) == (verdict, words)
