"""The algebra of the rules for LoRA, against each client's own result."""

import shutil
from contextlib import nullcontext

import pytest
import tomli_w
import torch
from support import engine_of, state_of
from test_sites import Relay
from tiny_models import TOPICS, sentences, tiny

from fedloom import RunError
from fedloom.evaluation.predictors import owners
from fedloom.experiment.assemble import Given, assemble
from fedloom.experiment.description.writing import to_describe
from fedloom.experiment.file import read_experiment
from fedloom.experiment.observer import Observer
from fedloom.sites.host import SiteHost
from fedloom.training.trainer import Trainer


@pytest.fixture
def two_rounds(lab, monkeypatch):
    """Gives the engine, and each client's last weights with its share of the samples."""
    serve, trained = Trainer.serve, []

    def watched(self, orders):
        answers = serve(self, orders)
        trained.extend(zip(answers, orders, strict=True))
        return answers

    def run(name):
        monkeypatch.setattr(Trainer, "serve", watched)
        settings = {"method.name": name, "partition.kind": "dirichlet", "train.lr": 0.1}
        engine = engine_of(assemble(read_experiment(lab.experiment(), settings), Given()))
        engine.round()
        trained.clear()
        engine.round()
        assert len({len(order.request.data) for _, order in trained}) == 3
        total = len(engine.world.dataset.train)
        return engine, [(own.weights, len(order.request.data) / total) for own, order in trained]

    return run


def merged(model, weights):
    """What each adapted layer does to the unit vectors, which is its whole weight."""
    layers = map(model.build(weights).get_submodule, (each.layer for each in model.lora))
    return torch.cat([layer(torch.eye(layer.in_features)).flatten() for layer in layers]).detach()


@pytest.mark.parametrize("name", ["fedex-lora", "ffa-lora", "fedavg"])
def test_only_the_exact_rules_give_the_mean_of_the_merged_models(two_rounds, name):
    engine, clients = two_rounds(name)
    model = engine.world.model
    mean = sum(share * merged(model, weights) for weights, share in clients)
    error = (merged(model, state_of(engine)["weights"]) - mean).abs().max()
    assert error > 1e-2 if name == "fedavg" else error < 1e-6


def test_the_residual_is_counted_on_the_way_down_alone(two_rounds):
    engine, _ = two_rounds("fedex-lora")
    residuals, adapter = 4 * (5 * 16 * 16 + 2 * 16 * 32), 4 * (2 * (5 * 32 + 2 * 48) + 51)
    traffic = engine.ledger.by_node()["0"]
    assert 0 < traffic["sent"] / 2 - adapter < 2000
    assert 0 < traffic["received"] / 2 - adapter - residuals < 3000


def test_ffa_lora_neither_trains_nor_sends_a(two_rounds):
    engine, _ = two_rounds("ffa-lora")
    model = engine.world.model
    assert state_of(engine)["weights"].keys() == {*(each.b for each in model.lora), *model.head}
    assert all(each.a in model.frozen for each in model.lora)


def test_fedsa_lora_averages_a_and_leaves_the_rest_with_each_client(two_rounds):
    engine, clients = two_rounds("fedsa-lora")
    world, shared = engine.world, state_of(engine)["weights"]
    assert list(shared) == [each.a for each in world.model.lora]
    for name, tensor in shared.items():
        torch.testing.assert_close(tensor, sum(share * own[name] for own, share in clients))
    for owner in owners(world, engine.progress, world.clients.names):
        kept = owner.predictor(world).state_dict()
        assert any(
            all(kept[n].equal(t) for n, t in own.without(shared).items()) for own, _ in clients
        )


def at_sites(lab, *which):
    relay, experiment = Relay(lab.folder), lab.experiment(*which)
    for name, rows in sentences().groupby("site"):
        rows.to_csv(lab.folder / f"{name}.csv", index=False)
    schema = {} if "reply" in which else {"classes": sorted(TOPICS)}
    experiment["data"] |= {"group": "site", "schema": schema}
    del experiment["partition"]
    relay.file.write_text(tomli_w.dumps(experiment))
    return relay


@pytest.mark.slow
def test_a_site_verifies_its_own_copy_of_the_base(lab):
    relay = at_sites(lab)
    copy = shutil.copytree(tiny("bert", lab.root)[3:], lab.folder / "copy")
    relay.overrides["Oslo"] = {"model.name": f"hf:{copy}"}
    relay.restart()
    assert relay.run().summary["fingerprint"] == relay.locally().summary["fingerprint"]
    (copy / "config.json").write_text((copy / "config.json").read_text() + "\n")
    with pytest.raises(RunError, match="Site Oslo"):
        relay.run({"seed": 1}, "changed")
    assert "not those of the run's base" in str(relay.said)
    relay.overrides["Oslo"] = {"model.name": "hf:lab/elsewhere"}
    relay.restart()
    with pytest.raises(RunError, match="Site Oslo"):
        relay.run({"seed": 2}, "absent")
    assert "downloads nothing unasked" in str(relay.said)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("which", "method"),
    [
        *(((), name) for name in ("fedavg", "ffa-lora", "fedsa-lora", "fedex-lora")),
        (("bert", "topic", "head"), "fedavg"),
        (("llama", "reply"), "fedavg"),
    ],
)
def test_sites_load_their_own_base_and_give_the_local_result(lab, which, method):
    relay = at_sites(lab, *which)
    ours, local = relay.run({"method.name": method}), relay.locally({"method.name": method})
    if "head" in which:
        # Features differ in their last bits with the texts that share their batch.
        assert ours.summary["loss"] == pytest.approx(local.summary["loss"], rel=1e-3)
    else:
        assert ours.summary["fingerprint"] == local.summary["fingerprint"]


def test_sites_describe_the_labels_of_their_texts(lab):
    relay = at_sites(lab)
    host = SiteHost(["Lyon", "Oslo", "São Paulo"], lambda: nullcontext(relay))
    experiment = to_describe(read_experiment(relay.file))
    profiles = host.profiles(experiment, Given(), 5, lab.folder / "out", Observer())
    assert profiles.pooled.columns[0].counts == [(40, 40)] * 3
