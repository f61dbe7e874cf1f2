"""Simulated time: timelines worked out on paper, identities, and resuming."""

import numpy as np
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from support import SMALL, Notes, ledger_of, on_paper, points, run_small, small, state_of
from test_sites import Relay

import fedloom
from fedloom import FedAvg, InputError, Phase
from fedloom.conformance.trial import Crash, CrashAtSecondSave
from fedloom.engine.devices import ClockSettings, Devices, LinkSettings
from fedloom.engine.world import Pace
from fedloom.keys import Key
from fedloom.methods import FedAsync, FedBuff, Gossip, HierFAvg, Scaffold

SAMPLES = [[4.0, 4.0], [8.0] * 3, [16.0] * 7]
"""At one sample a second, the clients train for 2, 3 and 7 s."""


def timed(method, samples=SAMPLES, overrides=None, links=None, **clock):
    """Each message of one number takes 1 s on a client's link, and 2 s between servers."""
    probe = on_paper(method, samples, overrides)
    probe.round()
    [size] = {line["bytes"] for line in probe.lines if line["to"] == "0"}
    speeds = dict.fromkeys(("client_up", "client_down", "peer"), 8e-6 * size)
    speeds |= dict.fromkeys(("edge_up", "edge_down"), 4e-6 * size)
    names = probe.world.clients.names
    clock = ClockSettings(**{"speed": 1, "spread": 0} | clock)
    devices = Devices(clock, LinkSettings(**speeds | (links or {})), names, names, Key())
    return on_paper(method, samples, overrides, devices=devices)


def events(engine):
    return [
        (e["round"], e["from"], e["to"], round(e["sent"], 6), round(e["arrived"], 6))
        for e in engine.lines
    ]


@pytest.fixture
def paper(monkeypatch):
    """The tests give devices of their own, for clients of their own."""
    monkeypatch.setattr("fedloom.experiment.assemble.Devices", lambda *_: None)


def test_fedbuff_event_for_event(paper):
    engine = timed(FedBuff(buffer=2, exponent=1))
    lines = [
        engine.round() | {"now": engine.timeline.elapsed, "w": points(engine)[0]} for _ in "123"
    ]
    assert events(engine) == [
        # All three get w = 0 at 1 s. Clients 0 and 1 fill the buffer at 5 s.
        *((1, "server", name, 0, 1) for name in "012"),
        (1, "0", "server", 3, 4),
        (1, "1", "server", 4, 5),
        # Those two start again. Client 0 ties with client 2 at 9 s, and client 1 is not waited for.
        *((2, "server", name, 5, 6) for name in "01"),
        (2, "0", "server", 8, 9),
        (2, "2", "server", 8, 9),
        *((3, "server", name, 9, 10) for name in "02"),
        (3, "1", "server", 9, 10),
        (3, "0", "server", 12, 13),
    ]
    # A step moves half the way to the client's mean, and an update one round old counts half.
    first = (2 + 4) / 2
    second = first + ((4 - first) / 2 + 8 / 2) / 2
    third = second + ((8 - first) / 2 / 2 + (4 - second) / 2) / 2
    assert [line["w"] for line in lines] == approx([first, second, third])
    assert [line["now"] for line in lines] == approx([5, 9, 13])
    assert [line["staleness"] for line in lines] == [0, 0.5, 0.5]


def test_fedasync_mixes_each_model_by_its_staleness(paper):
    engine = timed(FedAsync(mixing=0.5, exponent=1))
    found = [(engine.round()["staleness"], engine.timeline.elapsed, *points(engine)) for _ in "123"]
    # Client 0 arrives with 2, client 1 with 4, and client 0 again with (1 + 4) / 2.
    assert np.ravel(found) == approx(
        [0, 4, 1, 1, 5, 1 + (4 - 1) / 4, 1, 8, 1.75 + (2.5 - 1.75) / 4]
    )


@pytest.mark.parametrize(
    ("clock", "took", "late", "w"),
    [
        ({}, 9, [], (2 * 2 + 3 * 4 + 7 * 8) / 12),
        ({"deadline": 20}, 9, [], (2 * 2 + 3 * 4 + 7 * 8) / 12),
        ({"deadline": 6}, 6, ["2"], (2 * 2 + 3 * 4) / 5),
        ({"deadline": 3}, 3, ["0", "1", "2"], 0),
        ({"over_selection": 0.5}, 5, ["2"], (2 * 2 + 3 * 4) / 5),
        ({"over_selection": 0.5, "deadline": 4.5}, 4.5, ["1", "2"], 2),
        ({"cost": 2}, 16, [], (2 * 2 + 3 * 4 + 7 * 8) / 12),
    ],
)
def test_a_synchronous_round(clock, took, late, w):
    engine = timed(FedAvg(), **clock)
    assert engine.round().get("stragglers", []) == late
    # An upload's weight makes it no longer than the model.
    assert (engine.timeline.elapsed, *points(engine)) == approx((took, w))
    assert len(engine.lines) == 6 - len(late)
    engine.round()
    assert engine.timeline.elapsed == approx(2 * took)


def test_each_edge_has_its_own_deadline_and_latency_counts_on_every_hop():
    edges = {"topology.edges": [2, 2]}
    samples = [[4.0], [8.0] * 9, [2.0], [6.0] * 2]
    engine = timed(HierFAvg(), samples, edges, {"latency_ms": 250}, deadline=6)
    assert engine.round()["stragglers"] == ["1"]
    # The edges have the model at 2.25 s. The first gives up at 8.25 s, the second has all at 6.75.
    ups = [each[1:] for each in events(engine) if each[2] == "server"]
    assert ups == [("edge-0", "server", 8.25, 10.5), ("edge-1", "server", 6.75, 9)]
    assert (engine.timeline.elapsed, *points(engine)) == approx((10.5, (2 + 1 + 2 * 3) / 4))


def test_peers_wait_only_for_their_neighbours():
    engine = timed(Gossip(), [[1.0], [1.0] * 2, [1.0] * 9, [1.0]])
    engine.round()
    engine.round()
    # Client 3 waits for client 2's message. Client 1 is not held up by it yet.
    assert [each[3] for each in events(engine)] == [1, 2, 9, 1, 3, 5, 19, 11]


def test_a_straggler_keeps_its_earlier_state():
    engine = timed(Scaffold(), deadline=8)
    assert engine.round()["stragglers"] == ["2"]
    assert set(engine.progress.states) == {"server", "0", "1"} and state_of(engine, "0")


def test_a_device_works_and_is_drawn_only_in_its_hours():
    hours = {"0": {"start": 1, "hours": 1}, "1": {"start": 1.5, "hours": 2}, "2": {"start": 5}}
    engine = timed(FedAvg(), speed=1 / 2000, hours=1, devices=hours)
    engine.round()
    # Nobody is there until 1:00. Client 0 then needs 4,002 s, of which a day has only 3,600.
    assert [each[1:3] for each in events(engine)] == [("server", "0"), ("0", "server")]
    assert engine.timeline.elapsed == approx(3600 + 86400 + 402)


class Impatient(FedBuff):
    def round(self, net):
        idle = net.idle
        return [
            Phase(self.broadcast, net.server, to=idle),
            Phase(self.train, idle),
            Phase(self.note_time, net.server, began=net.now).after(self.update, 3, timeout=4.5),
        ]

    def note_time(self, server, began):
        server.log("waited", server.now - began)
        server.log("heard", len(server.staleness))
        self.aggregate(server)


def test_a_users_method_can_wait_with_a_timeout(paper):
    engine = timed(Impatient())
    lines = [engine.round() for _ in "12"]
    assert [(line["waited"], line["heard"]) for line in lines] == [(4.5, 1), (approx(4.5), 3)]


class Unweighted(FedAvg):
    def train(self, client):
        start = client.receive(self.model)
        trained = yield self.fit(client, start)
        client.send(self.update, client.parent, trained.weights - start)


def test_fedbuff_with_a_whole_cohorts_buffer_is_unweighted_fedavg(tmp_path):
    common = {"rounds": 4, "clients_per_round": 3, "partition.kind": "dirichlet"}
    plain = run_small(tmp_path / "a", common, method=Unweighted())
    ours = run_small(tmp_path / "b", common | {"clock.spread": 0}, method=FedBuff(buffer=3))
    assert ours.summary["fingerprint"] == plain.summary["fingerprint"]
    assert ours.summary["staleness"] == 0 < ours.summary["simulated_seconds"]


@pytest.mark.parametrize(
    "method", ["scaffold", "hfedsn", "drdfl", "fedfbd", "class-bias", "central"]
)
def test_a_clock_alone_changes_no_result(tmp_path, method):
    settings = {"method.name": method, "partition.validation": 0.2}
    plain, ours = (run_small(tmp_path / str(len(c)), settings | c) for c in ({}, {"clock": {}}))
    assert [ours.summary[k] for k in ("fingerprint", "bytes")] == [
        plain.summary[k] for k in ("fingerprint", "bytes")
    ]
    times = [0, *(line["simulated_seconds"] for line in ours.metrics)]
    assert times == sorted(set(times)) and "simulated_seconds" not in plain.summary


IN_FLIGHT = {
    "fedbuff": {"method": {"name": "fedbuff", "buffer": 2}, "model.batch_norm": True},
    "fedasync": {"method.name": "fedasync", "clock.hours": 8, "failure_rate": 0.2},
    "deadline": {"method.name": "scaffold", "clock": {"deadline": 0.3, "over_selection": 0.2}},
}


@pytest.mark.parametrize("case", IN_FLIGHT)
def test_workers_and_a_kill_change_nothing(tmp_path, case):
    settings = {"rounds": 6, "partition.clients": 8, "clients_per_round": 5} | IN_FLIGHT[case]
    whole = run_small(tmp_path / "whole", settings)
    assert whole.summary.get("staleness") or whole.summary["stragglers"]
    runs = [run_small(tmp_path / "two", settings, workers=2)]
    # Checkpoints come between single clients, and all messages are on disk.
    pace = {"pace": Pace(checkpoint_seconds=0, memory_budget=0, wave=1)}
    for _ in range(7):
        with pytest.raises(Crash):
            run_small(tmp_path / "killed", settings, pace, CrashAtSecondSave())
    runs.append(run_small(tmp_path / "killed", settings))
    run_small(tmp_path / "extended", settings | {"rounds": 3})
    runs.append(run_small(tmp_path / "extended", settings))
    for run in runs:
        for key in "fingerprint", "simulated_seconds", "stragglers":
            assert run.summary[key] == whole.summary[key]
        assert ledger_of(run) == ledger_of(whole)


def test_stale_updates_keep_variances_positive(tmp_path):
    settings = {"rounds": 12, "partition.clients": 12, "model.batch_norm": True, "train.epochs": 9}
    run = run_small(tmp_path, settings, method=FedBuff(buffer=1, exponent=0))
    variances = [t for n, t in load_file(run.path / "model.safetensors").items() if "_var" in n]
    assert torch.cat(variances).min() > 0


def test_the_time_can_end_a_run_and_links_are_then_fixed(tmp_path):
    settings = {"rounds": 500, "clock.until": 9}
    times = [line["simulated_seconds"] for line in run_small(tmp_path, settings).metrics]
    assert times[-2] < 9 <= times[-1]
    with pytest.raises(InputError, match=r"links\.client_up was 10"):
        run_small(tmp_path, settings | {"links.client_up": 1})


def test_a_deadline_that_nobody_meets_is_named(tmp_path):
    run_small(tmp_path, {"clock.deadline": 1e-6}, observer=(notes := Notes()))
    assert "no client met clock.deadline" in notes.text


@pytest.mark.parametrize(
    "text",
    [
        "client,speed,up\n0,12.5,\n2,3,0.5\n",
        "client,speed,up,remarks\n0.0,12.5,,new\n2.0,3,0.5,old\n",
        "Our phones\n\nClient; Speed ;UP\n0;12,5;\n\n2;3;0,5\n",
        "\ufeffup\tclient\tspeed\r\nNA\t0\t12.5\r\n0.5\t2\t3\r\n",
    ],
)
def test_devices_come_from_a_table(tmp_path, text):
    (file := tmp_path / "devices.csv").write_text(text, encoding="utf-8")
    world = small({"clock": {"devices": str(file), "spread": 0}}).world
    assert world.devices.speed[:3].tolist() == [12.5, 100, 3]
    assert world.devices.up[:3].tolist() == [10, 10, 0.5] and "lacks 2" in str(world.notes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("client,sped\n0,1\n", "Did you mean 'speed'"),
        ("client,speed\n0,1\n0,2\n", "line 3 lists client '0' again"),
        ("client,speed\n77,1\n", "no client '77'"),
        ("client,speed\n0,0\n", "line 2, speed"),
        ("speed,up\n1,1\n", "needs the column client"),
    ],
)
def test_a_wrong_table_of_devices_is_named(tmp_path, text, cause):
    (file := tmp_path / "devices.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        small({"clock.devices": str(file)})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method.name": "fedbuff", "clock.deadline": 1}, "for synchronous methods"),
        ({"method.name": "gossip", "clock.over_selection": 1}, "has no server"),
        ({"method.name": "fedbuff", "secure_aggregation": {}}, "fixed cohort"),
        ({"clock.deadline": 1, "privacy.noise": 1}, "fixed rate of taking part"),
    ],
)
def test_what_cannot_go_with_the_clock_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        small(settings)


def test_real_sites_refuse_a_clock(tmp_path):
    relay = Relay(tmp_path)
    for settings in {"clock": {}}, {"method.name": "fedbuff"}:
        with pytest.raises(InputError, match=r"simulated.*\[clock\]"):
            relay.run(settings)


def test_a_comparison_gives_the_time_to_a_target(tmp_path):
    experiment = SMALL | {"rounds": 6, "clock": {}}
    experiment["variants"] = {"hasty": {"clock": {"over_selection": 1}}}
    options = {
        "methods": ["fedavg", "hasty", "fedasync"],
        "seeds": 1,
        "progress": False,
        "workers": 1,
    }
    found = fedloom.compare(experiment, tmp_path, **options).summary
    for own in found["methods"].values():
        lines = fedloom.Run(tmp_path / own["runs"][0]).metrics
        first = next(e["simulated_seconds"] for e in lines if e["accuracy"] >= found["target"])
        assert own["seconds_to_target"] == [first]
    assert "Mean simulated time to accuracy" in found["verdict"][-1]
    assert "Stragglers left out" in (tmp_path / "report.html").read_text(encoding="utf-8")
    found = fedloom.compare(
        experiment, tmp_path, overrides={"evaluate.target": 1}, **options
    ).summary
    assert (
        found["methods"]["hasty"]["seconds_to_target"] == [None]
        and "Short of" in found["verdict"][-1]
    )
    assert len(list(tmp_path.glob("runs/*/*"))) == 3
    with pytest.raises(InputError, match="as a share"):
        fedloom.compare(experiment, tmp_path, overrides={"evaluate.target": 90}, **options)
