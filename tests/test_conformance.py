import random
from dataclasses import replace
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from support import NEED_LORA

import fedloom
from fedloom import Fit, InputError, Phase, Weights
from fedloom.conformance import checks
from fedloom.conformance.trial import Trial
from fedloom.engine import steps
from fedloom.engine.codec import encoded_size
from fedloom.engine.ledger import Ledger
from fedloom.engine.rounds import Engine
from fedloom.methods import METHODS, FedAvg, HierFAvg
from fedloom.methods.asynchronous import FedBuff
from fedloom.training.trainer import Trainer


@pytest.mark.parametrize(
    "name", [n for n in METHODS if METHODS[n].needs_network and n not in NEED_LORA]
)
@pytest.mark.slow
def test_every_registered_method_conforms(name, capsys):
    fedloom.check_method(METHODS[name](), {"model.batch_norm": name == "fedbn"})
    found = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    # A head in closed form has no trainers to compare.
    notes = int(name in ("class-means", "local-lda"))
    assert sorted(found) == ["Note"] * notes + ["Passed"] * (8 - notes)


@pytest.mark.parametrize(
    ("method", "clock"), [(FedBuff(buffer=2), {}), (HierFAvg(), {"over_selection": 0.5})]
)
@pytest.mark.slow
def test_bytes_are_checked_with_uploads_on_their_way_and_stragglers(tmp_path, method, clock):
    trial = Trial(method, {"clock": clock, "clients_per_round": 4, "rounds": 6}, tmp_path)
    assert checks.every_byte_is_counted(trial).startswith("Passed")
    assert trial.plain.summary["stragglers"] or trial.plain.summary["staleness"]


def test_a_hierarchy_that_ends_between_cloud_rounds_conforms():
    fedloom.check_method(HierFAvg(cloud_every=3))


@pytest.mark.parametrize(
    "model", [{"name": "lenet5"}, {"name": "resnet18", "width": 2}], ids=lambda m: m["name"]
)
@pytest.mark.slow
def test_convolutional_models_conform(model, capsys):
    fedloom.check_method(
        FedAvg(), {"model": model, "rounds": 1, "train.lr": 0.001, "clients_per_round": 3}
    )
    assert "the fast trainer agrees" in capsys.readouterr().out


class ChangesMailInPlace(FedAvg):
    def train(self, client):
        start = client.receive(self.model)
        start["head.bias"].add_(1)
        client.send(self.update, client.parent, start * 0.01)


class SharesAnArgument(FedAvg):
    def round(self, net):
        return [Phase(self.train, net.clients, seen=[]), Phase(self.aggregate, net.server)]

    def train(self, client, seen):
        seen.append(client.name)
        client.send(self.update, client.parent, client.model.initial / len(seen))


class SendsTheModelAsAnArgument(FedAvg):
    def round(self, net):
        weights = {name: tensor.tolist() for name, tensor in net.state["weights"].items()}
        return [Phase(self.train, net.clients, weights=weights), Phase(self.aggregate, net.server)]

    def train(self, client, weights):
        start = Weights(weights).map(torch.tensor)
        trained = yield Fit(start, client.data)
        client.send(self.update, client.parent, trained.weights - start)


class UsesAGlobalGenerator(FedAvg):
    def round(self, net):
        cohort = random.sample(net.clients, 2)
        send = Phase(self.broadcast, net.server, to=cohort)
        return [send, Phase(self.train, cohort), Phase(self.aggregate, net.server)]


class IgnoresTheSeed(FedAvg):
    def predictor(self, node):
        return node.model.build(node.model.initial.map(torch.zeros_like))


class KeepsMomentumOnItself(FedAvg):
    _velocity: object = 0

    def descend(self, state, change):
        self._velocity = change + self._velocity
        return self._velocity


class KeepsMomentumInItsClass(FedAvg):
    """It starts afresh in round 1, so that one run alone looks right."""

    kept: ClassVar = {}

    def aggregate(self, server):
        earlier = self.kept["velocity"] if server.round > 1 else 0
        self.kept["velocity"] = server.total(self.update).mean + earlier
        server.state["weights"] += self.kept["velocity"]


class WithALoss(FedAvg):
    def fit(self, client, start):
        return Fit(start, client.data, loss=self.loss)


class CountsItsCalls(WithALoss):
    """One call serves a whole stack, so the two trainers count differently."""

    _calls: int = 0

    def loss(self, model, batch):
        self._calls += 1
        return F.cross_entropy(model(batch.x), batch.y) * (1 + self._calls % 7)


class ChangesWhenEvaluated(FedAvg):
    def predictor(self, node):
        node.state["weights"]["head.bias"].mul_(0.9)
        return super().predictor(node)


class ReadsTheTestSet(FedAvg):
    def aggregate(self, server):
        server.state["weights"] += 0.01 * float(server._world.dataset.test.labels[0])


class SubtractsTheUpdate(FedAvg):
    scale: float = 1

    def descend(self, state, change):
        return -change * self.scale


class MaximisesTheLoss(WithALoss):
    def loss(self, model, batch):
        return -F.cross_entropy(model(batch.x), batch.y)


BROKEN = [
    (checks.only_messages_cross_nodes, ChangesMailInPlace(), "in place"),
    (checks.only_messages_cross_nodes, SharesAnArgument(), "own copy"),
    (checks.every_byte_is_counted, SendsTheModelAsAnArgument(), "train hold 1,810 numbers"),
    (checks.randomness_is_keyed, UsesAGlobalGenerator(), "global generator"),
    (checks.randomness_is_keyed, IgnoresTheSeed(), "seed changes nothing"),
    (checks.state_is_explicit, KeepsMomentumOnItself(), "resumed run ends differently"),
    (checks.more_rounds_go_on, KeepsMomentumInItsClass(), "extended differs"),
    (checks.fast_path_equals_plain, CountsItsCalls(), "trainers disagree"),
    (checks.held_out_data_decides_nothing, ChangesWhenEvaluated(), "when it is evaluated"),
    (checks.held_out_data_decides_nothing, ReadsTheTestSet(), "test data"),
    (checks.training_lowers_the_loss, SubtractsTheUpdate(scale=0.1), "wrong sign"),
    (checks.training_lowers_the_loss, MaximisesTheLoss(), "wrong sign"),
]


@pytest.mark.parametrize(
    ("check", "method", "cause"), BROKEN, ids=[type(case[1]).__name__ for case in BROKEN]
)
def test_each_check_catches_a_broken_method(tmp_path, check, method, cause):
    with pytest.raises(AssertionError, match=cause):
        check(Trial(method, {"rounds": 2}, tmp_path))


def test_every_check_is_shown_to_fail():
    caught = {check for check, *_ in BROKEN}
    assert set(checks.CHECKS) == caught | {checks.plain_loops_train_in_training_mode}


@pytest.mark.parametrize(
    ("method", "cause"),
    [(ChangesMailInPlace, "in place"), (SubtractsTheUpdate(scale=1e30), "diverged.*wrong sign")],
)
def test_check_method_raises_the_cause(method, cause):
    with pytest.raises(AssertionError, match=cause):
        fedloom.check_method(method)


def test_check_method_refuses_what_is_no_method():
    class NeedsASetting(FedAvg):
        mu: float

    with pytest.raises(InputError, match=r"NeedsASetting\.mu: this key is required"):
        fedloom.check_method(NeedsASetting)
    with pytest.raises(InputError, match=r"give a fedloom\.Method"):
        fedloom.check_method("fedavg")


def test_the_byte_check_does_not_trust_the_sizes_or_the_ledger(tmp_path, monkeypatch):
    """Both faults leave the ledger's own totals in agreement."""
    charge = Ledger.charge

    def first_receiver_only(self, round, sender, sent):
        charge(self, round, sender, sent._replace(receivers=sent.receivers[:1]))

    for fault in (
        (steps, "encoded_size", lambda tree: encoded_size(tree) - 1),
        (Ledger, "charge", first_receiver_only),
    ):
        with monkeypatch.context() as patch, pytest.raises(AssertionError, match="were sent"):
            patch.setattr(*fault)
            checks.every_byte_is_counted(Trial(FedAvg(), {"rounds": 1}, tmp_path))


def test_the_byte_check_sees_a_message_that_arrives_unsent(tmp_path, monkeypatch):
    deliver = Engine._deliver

    def to_everyone(self, letters, sums):
        everyone = list(self.world.clients.names)
        deliver(self, [(*letter[:2], everyone, letter[3]) for letter in letters], sums)

    class AllWake(FedAvg):
        def round(self, net):
            return [*super().round(net), Phase(self.wake, net.clients)]

        def wake(self, client):
            client.receive(self.model)

    monkeypatch.setattr(Engine, "_deliver", to_everyone)
    with pytest.raises(AssertionError, match="uncounted"):
        checks.every_byte_is_counted(Trial(AllWake(), {"rounds": 1}, tmp_path))


@pytest.mark.parametrize("error", [0.01, float("nan")])
def test_the_fast_path_check_sees_one_wrong_client_among_many(tmp_path, monkeypatch, error):
    serve = Trainer.serve

    def spoil_the_last(self, orders):
        *others, last = serve(self, orders)
        return [*others, replace(last, weights=last.weights + error)]

    monkeypatch.setattr(Trainer, "serve", spoil_the_last)
    settings = {"rounds": 1, "partition": {"clients": 12}, "clients_per_round": 12}
    with pytest.raises(AssertionError, match="trainers disagree"):
        checks.fast_path_equals_plain(Trial(FedAvg(), settings, tmp_path))


def test_a_loss_that_cannot_be_stacked_passes_with_a_note(capsys):
    class Selects(WithALoss):
        def loss(self, model, batch):
            losses = F.cross_entropy(model(batch.x), batch.y, reduction="none")
            return losses[batch.y > 0].sum() / len(losses)

    fedloom.check_method(Selects, {"rounds": 1})
    assert "Note: the reference trainer is used, because" in capsys.readouterr().out


@pytest.mark.parametrize("training", [False, True])
def test_a_plain_loop_in_evaluation_mode_is_noticed(tmp_path, training):
    class Loop(FedAvg):
        def train(self, client):
            start = client.receive(self.model)
            module = client.model.build(start).train(training)
            with torch.no_grad():
                taught = client.model.build(start)(client.data.x).argmax(1)
            F.cross_entropy(module(client.data.x), taught).backward()

    note = checks.plain_loops_train_in_training_mode(Trial(Loop(), {"rounds": 1}, tmp_path))
    assert ("the step train takes gradients" in note) == (not training)
