"""DP-SGD: its gradients beside Opacus's, its accounts, and what it refuses."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from pytest import approx
from support import Notes, engine_of, on_paper, points, run_small, small, state_of
from torch import nn

import fedloom
from fedloom import InputError, RunError
from fedloom.audits.canaries import epsilon_from
from fedloom.keystream import Keystream
from fedloom.methods.fedavg import FedAvg
from fedloom.parts import accounting
from fedloom.training.private import PrivateTrainer

RECORDS = {"privacy.level": "record"}


@pytest.fixture
def noiseless(monkeypatch):
    monkeypatch.setattr(Keystream, "normal", lambda _, count: torch.zeros(count).double())


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3, 2, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(4, 6, 2, bias=False), nn.Tanh(), nn.Conv2d(6, 6, 1, groups=2), nn.Flatten(2)),
        *(nn.Linear(4, 3), nn.Flatten(), nn.Linear(18, 10)),
    )


@pytest.mark.parametrize("trainer", ["stacked", "reference"])
def test_clipped_gradients_are_those_of_opacus(noiseless, trainer):
    train = {"train.batch_size": 200, "train.lr": 1, "train.trainer": trainer}
    settings = RECORDS | train | {"partition.clients": 1, "privacy.clip": 2.35}
    engine, theirs = engine_of(small(settings, model=network())), network()
    engine.round()
    assert list(engine.progress.trainers) == ["vectorised" if trainer == "stacked" else trainer]
    data = engine.world.samples(engine.world.clients.train, "0")
    sgd = torch.optim.SGD(theirs.parameters(), lr=1)
    private = DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=2.35, expected_batch_size=200)
    nn.functional.cross_entropy(
        GradSampleModule(theirs)(data.x.requires_grad_()), data.y
    ).backward()
    norms = torch.stack([p.grad_sample.flatten(1).norm(dim=1) for p in theirs.parameters()])
    assert 0.1 < (norms.norm(dim=0) > 2.35).float().mean() < 0.9
    private.step()
    torch.testing.assert_close(
        dict(state_of(engine)["weights"]), theirs.state_dict(), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("trainer", ["stacked", "reference"])
def test_a_round_on_paper(noiseless, trainer):
    # The gradients at 0 are -0.5, -10 and NaN. Clipped to 1, their sum over three samples is -0.5.
    settings = RECORDS | {"train.trainer": trainer}
    engine = on_paper(FedAvg(), [[0.5, 10.0, 3e38]], settings)
    assert "train_loss" not in engine.round()
    assert points(engine) == approx([0.25], abs=1e-5)


def test_batches_are_poisson_and_an_empty_one_takes_a_noisy_step(monkeypatch):
    sizes, noise, step = [], [], PrivateTrainer._accumulated

    def noted(self, order, given, weights, batch, *rest, **options):
        loss = step(self, order, given, weights, batch, *rest, **options)
        sizes.append(len(batch))
        noise.extend([] if batch else [weights["w"].grad.item()])
        return loss

    monkeypatch.setattr(PrivateTrainer, "_accumulated", noted)
    train = {"train.batch_size": 1, "train.steps": 1000, "train.lr": 1e-3}
    on_paper(
        FedAvg(), [[0.0] * 20], RECORDS | train | {"privacy.noise": 3, "privacy.clip": 2}
    ).round()
    assert len(sizes) == 1000 and (np.mean(sizes), np.var(sizes)) == approx((1, 0.95), abs=0.12)
    assert np.std(noise) == approx(6, rel=0.12)


def test_the_accountant_gives_the_published_figures():
    terms = 1.3, 240 / 60_000, 15 * 250
    assert accounting.renyi_epsilon([terms], 1e-5) == approx(0.922, abs=1e-3)
    assert accounting.tight_epsilon(*terms, 1e-5) == approx(0.839, abs=3e-3)
    # With no sampling, 16 steps at noise 4 are one Gaussian at noise 1, which has epsilon 4.377.
    assert 4.377 <= accounting.tight_epsilon(4, 1.0, 16, 1e-5) < 4.42


def test_a_target_is_met_and_then_stops_the_run(tmp_path):
    settings = RECORDS | {
        "privacy.epsilon": 3,
        "partition.clients": 2,
        "partition.kind": "quantity",
    }
    first = run_small(tmp_path, settings).summary
    privacy = first["privacy"]
    assert 2.97 <= privacy["epsilon"] <= 3 and len(privacy["clients"]) == 2
    for own in privacy["clients"].values():
        spent = accounting.tight_epsilon(own["noise"], own["sampling_rate"], own["steps"], 1e-5)
        assert 2.97 <= spent <= privacy["epsilon"]
    assert "from the coordinator" in first["privacy_statement"][0]
    notes = Notes()
    longer = run_small(tmp_path, settings | {"rounds": 5}, observer=notes).summary
    assert (longer["rounds"], longer["fingerprint"]) == (2, first["fingerprint"])


@pytest.mark.parametrize("level", ["record", "client"])
def test_a_budget_stops_the_run_at_the_last_round_that_fits(tmp_path, level):
    settings = {"privacy.level": level, "privacy.noise": 3.0, "train.batch_size": 50}
    notes = Notes()
    run = run_small(tmp_path / "a", settings | {"privacy.epsilon": 3, "rounds": 50}, observer=notes)
    rounds = run.summary["rounds"]
    assert run.summary["privacy"]["epsilon"] <= 3 and f"stops after round {rounds}" in notes.text
    assert (
        run_small(tmp_path / "b", settings | {"rounds": rounds + 1}).summary["privacy"]["epsilon"]
        > 3
    )
    with pytest.raises(InputError, match=r"privacy\.epsilon"):
        run_small(tmp_path / "c", settings | {"privacy.epsilon": 0.1})


def test_noise_is_secret_and_a_resumed_run_repeats_it(tmp_path):
    first, other = (run_small(tmp_path / name, RECORDS | {"rounds": 1}) for name in "ab")
    assert first.summary["fingerprint"] != other.summary["fingerprint"]
    shutil.copytree(first.path, tmp_path / "copy")
    ends = [run_small(tmp_path / name, RECORDS).summary for name in ("a", "copy")]
    assert ends[0]["fingerprint"] == ends[1]["fingerprint"]
    (tmp_path / "b/.secret-key").unlink()
    with pytest.raises(RunError, match="uncounted"):
        run_small(tmp_path / "b", RECORDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        *(
            {"method.name": n}
            for n in ("fedprox", "scaffold", "ditto", "gossip", "central", "moon")
        ),
        *({"method.name": n} for n in ("hfedsn-mean", "label-prior", "fedavg-finetune")),
        {"compression.kind": "sign"},
        {"secure_aggregation": {}},
        {"model": {"name": "resnet18", "width": 4, "group_norm": 2}, "rounds": 1},
    ],
    ids=str,
)
def test_other_methods_and_parts_are_accounted(tmp_path, overrides):
    run = run_small(tmp_path, RECORDS | overrides)
    steps = {own["steps"] for own in run.summary["privacy"]["clients"].values()}
    name, rounds = overrides.get("method.name"), run.summary["rounds"]
    assert steps == {rounds * {"ditto": 8, "central": 13}.get(name, 4)}
    assert not any("train_loss" in line for line in run.metrics)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *(({"method.name": n}, "outside of training") for n in ("fedproto", "fedlc", "fedsam")),
        ({"model.batch_norm": True}, "Use GroupNorm"),
        ({"method.name": "class-bias"}, "sends exact statistics"),
        ({"partition.kind": "overlap", "partition.samples_per_client": 100}, "at several clients"),
        ({"evaluate.patience": 2}, "fixed beforehand"),
    ],
)
def test_what_would_void_epsilon_is_refused(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        run_small(tmp_path, RECORDS | overrides)


def test_a_model_that_changes_its_own_weights_is_refused(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 8, max_norm=0.1), nn.Flatten(), nn.Linear(16, 2))
    data = np.arange(80).reshape(40, 2) % 9, np.arange(40) % 2
    settings = {"data": {"schema": {"classes": ["0", "1"], "dtype": "int64", "shape": [2]}}}
    with pytest.raises(InputError, match=r"changes '0\.weight' as it runs"):
        run_small(tmp_path, RECORDS | settings, data=data, model=model)


def test_clients_add_the_noise_under_their_masks():
    settings = {"privacy.noise": 2.0, "privacy.clip": 0.5, "train.lr": 0, "partition.clients": 10}
    engine = engine_of(small(settings | {"secure_aggregation": {}}))
    assert engine.round() == {}
    moved = state_of(engine)["weights"] - engine.world.model.initial
    # Any seven of the ten would give the whole noise. The mean is over ten.
    deviation = torch.cat([each.flatten() for each in moved.values()]).std().item()
    assert deviation == approx(2.0 * 0.5 * (10 / 7) ** 0.5 / 10, rel=0.06)


def test_distributed_noise_takes_no_credit_for_sampling(tmp_path):
    settings = {"privacy": {}, "partition.clients": 20, "clients_per_round": 10, "rounds": 6}
    run = run_small(tmp_path, settings | {"secure_aggregation": {}})
    sent = [json.loads(line) for line in (run.path / "ledger.jsonl").read_text().splitlines()]
    most = max(Counter(e["from"] for e in sent if e["channel"] == "masked_weights").values())
    wanted = accounting.renyi_epsilon([(1.0, 1.0, most)], 1e-5)
    assert run.summary["privacy"]["epsilon"] == approx(wanted)


def test_the_bound_from_guesses_on_paper():
    # With delta 0, 100 right of 100 are as likely as 0.05 where each has the chance 0.05^(1/100).
    chance = 0.05**0.01
    assert epsilon_from(100, 100, 100, 0, 0.05) == approx(np.log(chance / (1 - chance)))
    assert epsilon_from(50, 100, 100, 0, 0.05) == 0
    assert epsilon_from(90, 100, 1000, 1e-3, 0.05) < epsilon_from(90, 100, 1000, 0, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [RECORDS, {}, {"secure_aggregation": {}}],
    ids=["record", "client", "distributed"],
)
def test_canaries_stay_below_epsilon_and_pass_it_without_the_noise(tmp_path, monkeypatch, settings):
    run = run_small(tmp_path, settings | {"privacy.epsilon": 2, "rounds": 4})
    monkeypatch.setattr("fedloom.audits.canaries._CANARIES", 200)
    honest = fedloom.audit(run, steps=1, progress=False).summary["canaries"]
    monkeypatch.setattr(Keystream, "normal", lambda _, count: torch.zeros(count).double())
    monkeypatch.setattr(Keystream, "discrete_normal", lambda _, count, __: np.zeros(count, int))
    silent = SimpleNamespace(numpy=lambda: SimpleNamespace(normal=lambda *each: np.zeros(each[2])))
    monkeypatch.setattr("fedloom.parts.privacy._noise_key", lambda *_: silent)
    broken = fedloom.audit(run, steps=1, progress=False).summary["canaries"]
    assert honest["epsilon"] < 2 < broken["epsilon"] and "is above" in broken["verdict"]


@pytest.mark.slow
def test_the_inversion_that_breaks_a_plain_update_fails_on_a_masked_one(tmp_path):
    def attacks(name, overrides):
        run = run_small(tmp_path / name, overrides)
        found = fedloom.audit(run, progress=False).summary["inversion"]["attacks"]
        return {each["name"]: each["recovered"] for each in found}

    plain, masked = attacks("a", {}), attacks("b", {"secure_aggregation": {}})
    assert plain["Its message, from one sample"] and masked["Control: a FedSGD gradient"]
    assert not masked["Its masked upload, from one sample"] and "Its cohort's sum" in masked
