"""Secure aggregation: exact sums through dropouts, and what a curious coordinator can read."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats
from support import Notes, engine_of, ledger_of, run_small, small, state_of

from fedloom import InputError, Method, Phase, Sum, Weights
from fedloom.engine import steps
from fedloom.engine.rounds import Engine
from fedloom.keys import Key
from fedloom.keystream import Keystream
from fedloom.parts.secure import graph, sharing
from fedloom.parts.secure.rings import rounded, scale_for

MASKED = {"secure_aggregation": {}}
STAGES = "give", "share_keys", "upload_masked", "reveal_shares"


def payload_of(name):
    generator = Key()(name).torch()
    update = Weights(w=torch.randn(700, generator=generator))
    numbers = torch.randn(3, generator=generator, dtype=torch.float64) * torch.tensor(
        [1e-9, 1, 1e20]
    )
    return (
        update,
        (numbers, -int(name), {int(name) % 3: 0.5}),
        torch.rand(999, generator=generator) < 0.3,
    )


class Adding(Method):
    update = Sum("update")
    numbers = Sum()
    bits = Sum()

    def uploads(self, client):
        return {self.numbers: (torch.zeros(3).double(), 0, dict.fromkeys(range(4), 0.0))}

    def round(self, net):
        return [Phase(self.give, net.cohort()), Phase(self.take, net.server)]

    def give(self, client):
        update, numbers, bits = payload_of(client.name)
        client.send(self.update, client.parent, update, weight=len(client.data))
        client.send(self.numbers, client.parent, numbers)
        client.send(self.bits, client.parent, bits)
        client.log("own", int(client.name))

    def take(self, server):
        for channel in self.update, self.numbers, self.bits:
            total = server.total(channel)
            server.state[channel.name] = total and (total.sum, total.weight, total.count)


def adding(monkeypatch, clients, gone=(), stage="give", **overrides):
    """The clients in ``gone`` answer nothing from this stage on."""
    phase, turn, running = Engine._phase, Engine._turn, []

    def noted(self, clock, phases, cursor):
        running.append(phases[cursor.phase].step.__name__)
        return phase(self, clock, phases, cursor)

    def dropping(self, clock, cursor, phase, position):
        own = turn(self, clock, cursor, phase, position)
        return own._replace(attends=not (own.name in gone and stage in running))

    monkeypatch.setattr(Engine, "_phase", noted)
    monkeypatch.setattr(Engine, "_turn", dropping)
    settings = MASKED | {"partition.clients": clients} | overrides
    engine = engine_of(small(settings, {"strict": clients <= 10}, method=Adding()))
    return engine, engine.round()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("clients", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_the_sum_is_exactly_that_of_the_survivors_fixed_point_updates(monkeypatch, clients, stage):
    everyone = list(map(str, range(clients)))
    gone = set(np.random.default_rng(0).choice(everyone, clients * 3 // 10, replace=False))
    engine, line = adding(monkeypatch, clients, gone, stage)
    # Whoever has uploaded is in the sum, also without answering afterwards.
    summed = [name for name in everyone if name not in gone or stage == "reveal_shares"]
    offered = summed if stage == "give" else everyone
    size, found = 200 // clients, state_of(engine)
    scale = scale_for(128 * size * len(offered), len(offered))
    keys = {
        n: engine.world.key("node", "train", 1, n, "rounding", "1 train give 0") for n in summed
    }
    fixed = sum(rounded(payload_of(n)[0]["w"] * size, scale, keys[n].numpy()) for n in summed)
    assert found["update"][0]["w"].equal(torch.from_numpy(fixed / scale).float())
    assert found["update"][1:] == (size * len(summed), len(summed))
    plain = sum(payload_of(n)[0]["w"].double() for n in summed)
    assert found["update"][0]["w"].numpy() / size == approx(plain.numpy(), abs=1e-4)
    numbers, whole, by_key = found["numbers"][0]
    columns = zip(*(payload_of(name)[1][0].tolist() for name in summed), strict=True)
    assert numbers.tolist() == list(map(math.fsum, columns))
    assert whole == -sum(map(int, summed))
    assert by_key == {k: 0.5 * sum(int(name) % 3 == k for name in summed) for k in range(3)}
    assert found["bits"][0].equal(sum(payload_of(name)[2].int() for name in summed))
    assert line == {"own": approx(-whole / len(summed))}


@pytest.mark.parametrize("stage", STAGES)
def test_below_the_threshold_nothing_is_released(monkeypatch, stage):
    engine, line = adding(monkeypatch, 10, set("0123"), stage)
    assert state_of(engine) == dict.fromkeys(["update", "numbers", "bits"])
    assert line == {"withheld_sums": 1}
    shares = [
        each for each in engine.lines if (each["channel"], each["to"]) == ("unmasking", "server")
    ]
    assert len(shares) == 6 * (stage == "reveal_shares")


def test_uploads_look_uniform_and_are_alike_in_size(monkeypatch):
    seen, leaf = {}, steps._leaf

    def listening(world, outcome, letters, queues):
        for letter in letters if outcome.name != "server" else ():
            seen.setdefault(letter.channel.name, []).append(letter)
        assert not outcome.losses and (outcome.name == "server" or not outcome.logged)
        return leaf(world, outcome, letters, queues)

    monkeypatch.setattr(steps, "_leaf", listening)
    adding(monkeypatch, 10)
    assert not seen.keys() & {"update", "numbers", "bits"}
    assert all(len({letter.size for letter in letters}) == 1 for letters in seen.values())
    (words, bits), limbs = (
        zip(*(each.content[0] for each in seen["masked_weights"]), strict=True),
        [each.content[0] for each in seen["masked_numbers"]],
    )
    # Ten clients' bits take four each.
    assert stats.chisquare(torch.cat(bits).bincount(minlength=16)).pvalue > 1e-3
    for arrays in words, limbs, [words[0] - words[1]], [sum(words)]:
        assert (
            stats.chisquare(np.bincount(torch.cat(arrays).numpy().view("u1").ravel())).pvalue > 1e-3
        )


@given(st.integers(0, sharing.PRIME - 1), st.permutations(range(7)))
def test_enough_shares_give_the_secret_and_one_fewer_does_not(number, order):
    secret = number.to_bytes(32)
    shares = sharing.split(secret, 7, 4, Keystream(bytes(32)))
    assert sharing.joined({n: shares[n] for n in order[:4]}) == secret
    assert sharing.joined({n: shares[n] for n in order[:3]}) != secret


@pytest.mark.parametrize(("clients", "most"), [(3, 2), (100, 60), (1000, 160)])
def test_large_cohorts_have_a_sparse_graph_and_need_a_majority_of_shares(clients, most):
    neighbours, shares = graph.sizes(clients, max(3, math.ceil(0.67 * clients)))
    assert neighbours <= most and neighbours + 1 < 2 * shares <= 2 * (neighbours + 1)
    assert graph.sizes(20, 20) == (19, 20)
    holders = graph.holders(list(map(str, range(clients))), neighbours, Key())
    assert all(len(set(own)) == neighbours + 1 and name in own for name, own in holders.items())
    assert all("1" in holders[other] for other in holders["1"])


def test_the_key_stream_is_aes_and_its_noise_has_the_right_distribution():
    # AES-256 of a zero block under a zero key, from NIST's GCM specification, test case 13.
    assert Keystream(bytes(32)).bytes(16).hex() == "dc95c078a2408989ad48a21492842087"
    stream = Keystream(bytes(range(32)))
    assert stats.kstest(stream.normal(50_000), "norm").pvalue > 1e-3
    assert stats.kstest(stream.discrete_normal(50_000, 1e7) / 1e7, "norm").pvalue > 1e-3
    drawn, chances = stream.discrete_normal(50_000, 1.5), np.exp(-(np.arange(-4, 5) ** 2) / 4.5)
    counts = np.bincount(drawn[abs(drawn) <= 4] + 4)
    assert stats.chisquare(counts, counts.sum() * chances / chances.sum()).pvalue > 1e-3


HIERARCHY = {"partition.clients": 6}
SUMMING = {
    "fedavg": {},
    "hfedsn-mean": HIERARCHY,
    "fedproto": {"partition.kind": "classes", "partition.classes_per_client": 4},
    "scaffold": {},
    "hfedsn": HIERARCHY,
    "hierfavg": HIERARCHY,
    "pkd": {"rounds": 4},
    **{name: {} for name in ("fedadam", "fednova", "fedper", "ditto", "class-bias", "class-means")},
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 2)) for i, n in enumerate(SUMMING)]
)
def test_a_masked_run_gives_the_plain_result(tmp_path, name):
    settings = {"method.name": name} | SUMMING[name]
    plain, masked = (
        run_small(tmp_path / "a", settings),
        run_small(tmp_path / "b", settings | MASKED),
    )
    assert masked.summary["loss"] == approx(plain.summary["loss"], rel=1e-4)
    assert masked.metrics[0].get("train_loss") == approx(plain.metrics[0].get("train_loss"))
    assert masked.summary["secure_aggregation"]["withheld"] == 0
    assert masked.summary["bytes"]["total"] == sum(each["bytes"] for each in ledger_of(masked))
    if name.startswith("hfedsn"):
        assert masked.summary["fingerprint"] == plain.summary["fingerprint"]


@pytest.mark.slow
def test_the_fingerprint_does_not_depend_on_the_masks_the_workers_or_a_stop(tmp_path):
    settings = MASKED | {"partition.clients": 8, "failure_rate": 0.2, "rounds": 3}
    wanted = run_small(tmp_path / "a", settings).summary["fingerprint"]
    run_small(tmp_path / "b", settings | {"rounds": 1})
    assert run_small(tmp_path / "b", settings, workers=2).summary["fingerprint"] == wanted


def test_a_withheld_sum_is_told_and_leaves_the_model_as_it_was(tmp_path):
    notes, settings = Notes(), MASKED | {"failure_rate": 0.6, "partition.clients": 20}
    run = run_small(tmp_path / "a", settings, observer=notes)
    assert run.summary["secure_aggregation"]["withheld"] == 2 and "was not released" in notes.text
    still = run_small(tmp_path / "b", {"train.lr": 0})
    assert run.summary["fingerprint"] == still.summary["fingerprint"]


def test_the_scaling_is_agreed_under_masks(tmp_path):
    rng = np.random.default_rng(0)
    data = (rng.normal(1e4, 3, (80, 5)), np.arange(80) % 2)
    whole = {"data.train_limit": None, "data.test_limit": None}
    plain, masked = (run_small(tmp_path / str(len(o)), whole | o, data=data) for o in ({}, MASKED))
    assert masked.details["schema"]["std"] == approx(plain.details["schema"]["std"])
    uploads = {each["channel"] for each in ledger_of(masked) if each["to"] == "server"}
    assert "sums" not in uploads and "sums" in {each["channel"] for each in ledger_of(plain)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *(({"method.name": n}, "only sums can be masked") for n in ("ifca", "fedgraph", "fedfbd")),
        ({"method.name": "gossip"}, "has none"),
        ({"compression.kind": "sign"}, "cannot be compressed"),
        ({"aggregate.kind": "median"}, "must be alone"),
        ({"clients_per_round": 2}, "at least 3 clients"),
        ({"method.name": "hierfavg"}, "Give every edge 3"),
        ({"secure_aggregation.threshold": 0.5}, "threshold"),
        ({"secure_aggregation.range": 1e-3}, "secure_aggregation.range: a value on 'update'"),
    ],
)
def test_what_cannot_be_masked_is_refused(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        run_small(tmp_path, MASKED | overrides)


def test_a_client_whose_sum_is_withheld_goes_on_as_if_it_had_not_been_asked(tmp_path):
    # Clients that have been counted send nothing, so later cohorts often have too few.
    settings = {"method.name": "class-means", "partition.clients": 10, "clients_per_round": 4}
    engine = engine_of(small(MASKED | settings))
    assert any("withheld_sums" in line for line in [engine.round() for _ in range(6)])
    states = (engine.progress.states[name].open() for name in engine.progress.states)
    counted = sum(bool(own.get("method", {}).get("counted")) for own in states)
    uploads = sum(each["channel"] == "masked_weights" for each in engine.lines)
    assert counted == uploads > 0


class Uneven(Adding):
    keyed: bool = False

    def give(self, client):
        number = 0 if client.name == "0" else 1.5
        client.send(self.update, client.parent, {7: number} if self.keyed else number)


def test_messages_that_do_not_fit_the_others_are_told_and_undeclared_keys_refused():
    engine = engine_of(small(MASKED, method=Uneven()))
    assert engine.round() == {"unmaskable_messages": 1}
    assert state_of(engine)["update"] == (4.5, 3, 3)
    with pytest.raises(InputError, match="whole-number keys"):
        engine_of(small(MASKED, method=Uneven(keyed=True))).round()
