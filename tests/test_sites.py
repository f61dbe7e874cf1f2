"""The coordinator and the sites, with a relay in memory in the place of Flower."""

import json
import shutil
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import pandas as pd
import pytest
import torch
from consortium import PAPERS, SITES, run_locally, write_consortium
from pytest import approx
from support import NEED_LORA, Notes, ledger_of

import fedloom
from fedloom import InputError, RunError, Weights
from fedloom.engine.codec import decode, encode
from fedloom.engine.compressed import Sparse
from fedloom.experiment.assemble import Given
from fedloom.experiment.file import read_experiment
from fedloom.experiment.runner import execute
from fedloom.methods import METHODS
from fedloom.runtimes.addresses import free_port
from fedloom.sites.host import SiteHost
from fedloom.sites.protocol import Reply, Request
from fedloom.sites.reading import SiteData
from fedloom.sites.site import Site


class Relay:
    """``meddle(site, request, reply)`` gives the bytes that arrive, or None for none."""

    def __init__(self, folder):
        self.folder, self.file, self.said = folder, write_consortium(folder), []
        self.meddle = lambda site, request, reply: reply
        self.seen, self._replies, self._ids, self.notes = [], [], count(), Notes()
        self.overrides, self.names = {}, SITES
        self.restart()

    def restart(self):
        folder, cpu = self.folder, torch.device("cpu")
        self.sites = {
            n: Site(
                n,
                SiteData(folder / f"{n}.csv", self.overrides.get(n, {})),
                folder / n,
                cpu,
                self.said.append,
                folder / "keys" / n,
            )
            for n in self.names
        }

    def online(self):
        return self.sites

    def push(self, site, run, data, most_bytes):
        id, reply = str(next(self._ids)), self.sites[site].answer(data)
        self.seen.append((site, data, reply))
        if (reply := self.meddle(site, Request.unpack(data), reply)) is not None:
            self._replies += [(id, site, reply)] * 2
        return id

    def pull(self, ids):
        replies, self._replies = self._replies, []
        return replies

    def withdraw(self, ids):
        pass

    def host(self):
        return SiteHost(list(self.names), lambda: nullcontext(self))

    def run(self, overrides=None, out="run"):
        host, out = self.host(), self.folder / out
        experiment = host.going_on(read_experiment(self.file, overrides), out, self.notes)
        return execute(host.assemble(experiment, Given()), out, self.notes, host)

    def locally(self, overrides=None):
        return run_locally(self.file, self.folder / "local", overrides)

    def run_of(self, site):
        [folder] = (self.folder / site).iterdir()
        return folder


@pytest.fixture
def relay(tmp_path, monkeypatch):
    monkeypatch.setattr("fedloom.api.write_report", lambda run: None)
    return Relay(tmp_path)


def expect_same(ours, local):
    assert ours.summary["missed"] == 0
    for key in "fingerprint", "bytes", "left_out":
        assert ours.summary[key] == local.summary[key]
    assert ours.details["client_accuracy"] == local.details["client_accuracy"]
    if not local.summary["personal"]:
        for key in "accuracy", "auc", "loss", "per_class_accuracy", "measures":
            assert ours.summary[key] == approx(local.summary[key], abs=1e-4)


NETWORKS = [name for name in METHODS if METHODS[name].needs_network and name not in NEED_LORA]
EVERY = [n if n in PAPERS else pytest.param(n, marks=pytest.mark.remote) for n in NETWORKS]


@pytest.mark.parametrize("name", EVERY)
def test_sites_give_the_result_of_a_local_run(relay, name):
    settings = {"method.name": name, "model.batch_norm": name == "fedbn"} | PAPERS.get(name, {})
    if name == "central" or METHODS[name].asynchronous:
        with pytest.raises(InputError, match=r"pools the data|only on a simulated \[clock\]"):
            relay.run(settings)
        return
    expect_same(relay.run(settings), relay.locally(settings))
    assert "do not declare" not in relay.notes.text


@pytest.mark.parametrize("method", ["fedavg", "fedper"])
def test_a_task_of_the_users_own_works_at_sites(relay, method):
    example = Path(__file__).parents[1] / "examples" / "ordinal.py"
    settings = {"task.kind": f"{example}:Ordinal", "method.name": method}
    ours, local = relay.run(settings), relay.locally(settings)
    for key in "fingerprint", "bytes", "local_grade_error", "local_within_one":
        assert ours.summary[key] == local.summary[key]
    if method == "fedavg":
        assert ours.summary["grade_error"] == local.summary["grade_error"]
    else:
        assert len(fedloom.predict(relay.run_of("Lyon"), relay.folder / "Lyon.csv").labels) > 9


def test_parts_and_held_out_shares_work_at_sites(relay):
    settings = {
        "compression.kind": "top-k",
        "aggregate.kind": "median",
        "failure_rate": 0.3,
        "partition": {"local_test": 0.2, "validation": 0.2},
    }
    ours, local = relay.run(settings), relay.locally(settings)
    expect_same(ours, local)
    assert ours.summary["validation_accuracy"] == local.summary["validation_accuracy"]


OWN_METHOD = """
from fedloom import FedAvg, Sum
from near import FACTOR

class Mine(FedAvg):
    extra = Sum()

    def train(self, client):
        yield from super().train(client)
        client.send(self.extra, client.parent, FACTOR)

    def descend(self, state, change):
        return change * FACTOR
"""


def test_the_users_files_reach_the_sites(relay):
    (relay.folder / "mine.py").write_text(OWN_METHOD)
    (relay.folder / "near.py").write_text("FACTOR = 0.5")
    settings = {"method.name": f"{relay.folder / 'mine.py'}:Mine"}
    expect_same(relay.run(settings), relay.locally(settings))
    assert (relay.run_of("Oslo") / "code/method/near.py").is_file()
    assert "do not declare 'extra'" in relay.notes.text


def test_the_ledger_has_logical_and_relayed_bytes(relay):
    run = relay.run({"method.name": "gossip", "links.peer": 1})
    lines, relayed = ledger_of(run), run.summary["relayed_bytes"]
    assert relayed["down"] == sum(len(request) for _, request, _ in relay.seen)
    assert relayed["up"] == sum(len(reply) for _, _, reply in relay.seen)
    assert sum(line.get("relayed", 0) for line in lines) == relayed["total"]
    assert sum(line["bytes"] for line in lines) == run.summary["bytes"]["peer"] > 0


def test_a_personal_model_stays_at_its_site_and_works_there(relay, tmp_path):
    settings = {"method.name": "fedper"}
    run, local = relay.run(settings), relay.locally(settings)
    site, table = relay.run_of("Lyon"), tmp_path / "Lyon.csv"
    wanted = fedloom.predict(local, table, client="Lyon").probabilities
    assert (fedloom.predict(site, table).probabilities == wanted).all()
    exported = fedloom.export(site, tmp_path / "own.safetensors")
    assert (fedloom.predict(exported, table).probabilities == wanted).all()
    head = fedloom.experiment.reopen.reopen(site, Given()).predictor(None).module.head.weight
    secret = head.detach().numpy().tobytes()
    assert not any(secret in reply for _, _, reply in relay.seen)
    with pytest.raises(InputError, match="kept its own model"):
        fedloom.predict(run, table, client="Lyon")
    with pytest.raises(InputError, match="no client 'Oslo'"):
        fedloom.predict(site, table, client="Oslo")
    with pytest.raises(InputError, match="real sites"):
        fedloom.audit(run, progress=False)


def test_a_site_is_told_where_a_shared_model_is(relay):
    relay.run()
    with pytest.raises(InputError, match="shared one is at the coordinator"):
        fedloom.predict(relay.run_of("Lyon"), relay.folder / "Lyon.csv")


def test_an_order_that_comes_twice_or_late_is_applied_once(relay):
    def repeat_all_so_far(site, request, reply):
        for name, data, first in list(relay.seen):
            assert relay.sites[name].answer(data) == first
        return reply

    relay.meddle, settings = repeat_all_so_far, {"method.name": "scaffold"}
    expect_same(relay.run(settings), relay.locally(settings))


def silent_in(round, sites):
    def meddle(site, request, reply):
        return None if site in sites and request.step and request.step.clock[2] == round else reply

    return meddle


def test_a_site_that_misses_a_round_rejoins_with_its_state(relay):
    settings = {"method.name": "local", "rounds": 3, "sites.deadline": 1.0}
    relay.meddle = silent_in(3, ["Oslo"])
    relay.run(settings)
    # Oslo's third round never counted, so it is where the others were after two.
    local = relay.locally(settings | {"rounds": 2})
    table = relay.folder / "Oslo.csv"
    wanted = fedloom.predict(local, table, client="Oslo").probabilities
    assert (fedloom.predict(relay.run_of("Oslo"), table).probabilities == wanted).all()
    relay.restart()
    run = relay.run(settings | {"rounds": 4, "sites.deadline": 60})
    assert [list(line.get("missed", ())) for line in run.metrics] == [[], [], ["Oslo"], []]
    assert run.summary["missed"] == 1 and "Site Oslo missed round 3" in relay.notes.text


def test_without_a_quorum_the_run_stops_and_can_resume(relay):
    settings = {"method.name": "fedper", "rounds": 7}
    relay.meddle = silent_in(6, ["Lyon", "Oslo"])
    with pytest.raises(RunError, match=r"Only 1 of 3 sites .* round 6, and 2 must"):
        relay.run(settings | {"sites.deadline": 1.0})
    relay.meddle = silent_in(0, [])
    relay.restart()
    max((relay.folder / "run/checkpoint").glob("*.manifest")).write_text("damaged")
    expect_same(relay.run(settings), relay.locally(settings))
    assert len(list((relay.run_of("Lyon") / "states").iterdir())) <= 6


def test_a_site_that_missed_the_end_is_asked_again(relay):
    settings = {"method.name": "fedper", "sites.deadline": 1.0}
    relay.meddle = lambda site, request, reply: None if request.score and site == "Oslo" else reply
    assert list(relay.run(settings).summary["unscored"]) == ["Oslo"]
    relay.meddle = silent_in(0, [])
    expect_same(relay.run(settings), relay.locally(settings))


def with_update(change):
    def forge(reply):
        [letter] = reply["step"]["letters"]
        letter["content"] = encode(change(*decode(letter["content"])))

    return forge


def with_letter(**fields):
    return lambda reply: reply["step"]["letters"][0].update(fields)


BOMB = Sparse((1 << 40,), (torch.ones(1), torch.zeros(1, dtype=torch.int64)))
FORGERIES = {
    "not finite": with_update(lambda u, w: (u * float("nan"), w)),
    "is not finite": with_update(lambda u, w: (u * 0 + 3e38, w)),
    "of shape": with_update(lambda u, w: (u.map(lambda t: t[:1]), w)),
    "not torch.float32": with_update(lambda u, w: (u.map(torch.Tensor.double), w)),
    "name 'more'": with_update(lambda u, w: (u | {"more": torch.ones(1)}, w)),
    "name 'head.bias'": with_update(lambda u, w: (u.without(["head.bias"]), w)),
    "type Weights": with_update(lambda u, w: (dict(u), w)),
    "weight": with_update(lambda u, w: (u, -1)),
    "too large": with_update(lambda u, w: (Weights({"head.bias": BOMB}), w)),
    "malformed": with_letter(content=b"nonsense"),
    "largest_message": with_letter(content=bytes(200_000)),
    "no link": with_letter(receivers=["Lyon"]),
    "does not have": with_letter(channel=99),
    "not in the method's uploads": with_letter(channel=0),
    "twice": lambda reply: reply["step"]["letters"].extend(reply["step"]["letters"]),
    "'left_out'": lambda reply: reply["step"]["logged"].update(left_out=1.0),
    "another request": lambda reply: reply.update(ticket="1" * 32),
    "not the reply": lambda reply: reply.update(step=None),
}


def test_a_bad_message_is_dropped_and_reported(relay):
    causes = list(FORGERIES)

    def meddle(site, request, reply):
        if site != "Oslo" or not request.step:
            return reply
        table = Reply.unpack(reply).model_dump()
        FORGERIES[causes[request.step.clock[2] - 1]](table)
        return Reply(**table).pack()

    relay.meddle, settings = meddle, {"rounds": len(causes), "sites.largest_message": 0.1}
    run = relay.run(settings)
    for cause, line in zip(causes, run.metrics, strict=True):
        assert cause in line["missed"]["Oslo"] and cause in relay.notes.text
    relay.meddle = lambda site, request, reply: b"?" if site == "Oslo" and request.step else reply
    assert relay.run(settings, "other").summary["fingerprint"] == run.summary["fingerprint"]


def test_scores_that_do_not_add_up_are_dropped(relay):
    def meddle(site, request, reply):
        table = Reply.unpack(reply).model_dump()
        if request.score and site == "Oslo":
            stats = decode(table["score"]["stats"]["test"])
            table["score"]["stats"]["test"] = encode(stats | {"samples": stats["samples"] + 1})
        return Reply(**table).pack()

    relay.meddle = meddle
    run = relay.run()
    assert "do not add up" in run.summary["unscored"]["Oslo"]
    assert "Oslo" not in run.details["client_accuracy"]


def test_a_sites_data_is_checked_before_round_1_and_is_not_quoted(relay):
    table = relay.folder / "Lyon.csv"
    table.write_text(table.read_text().replace(",3,Lyon", ",confidential,Lyon", 1))
    with pytest.raises(RunError, match=r"read its data first.*Lyon.*data.schema.classes") as error:
        relay.run()
    assert "confidential" not in str(error.value) and "confidential" in "".join(relay.said)
    assert not any(Request.unpack(data).step for _, data, _ in relay.seen)


def test_a_site_says_how_its_table_is_written_and_may_lack_unused_columns(relay):
    everyone, own = relay.folder / "all.csv", relay.folder / "São Paulo.csv"
    pd.read_csv(everyone).assign(name="x", row=range(150)).to_csv(everyone, index=False)
    own.write_text(own.read_text(encoding="utf-8"), encoding="cp1252")
    relay.overrides["São Paulo"] = {"data.encoding": "cp1252"}
    relay.restart()
    settings = {"method.name": "fedper", "data.ignore": ["name"], "data.id": "row"}
    # The sites lack the ids, so the pooled table's split must not follow them either.
    settings["data.test_by"] = ""
    expect_same(relay.run(settings), relay.locally(settings))
    assert fedloom.predict(relay.run_of("São Paulo"), own).labels


def test_a_site_notices_a_damaged_state_and_leaves_other_files(relay):
    relay.run({"method.name": "local"})
    states = relay.run_of("Lyon") / "states"
    for path in states.iterdir():
        path.write_bytes(path.read_bytes()[:-4] + b"oops")
    (mine := relay.run_of("Oslo") / "states" / "1 note.txt").write_text("mine")
    run = relay.run({"method.name": "local", "rounds": 3})
    assert list(run.metrics[-1]["missed"]) == ["Lyon"] and mine.read_text() == "mine"
    assert "or it is damaged" in "".join(relay.said)


def test_a_site_notices_changed_data_and_lost_state(relay):
    relay.run({"method.name": "local"})
    table = relay.folder / "Lyon.csv"
    table.write_text("\n".join(table.read_text().splitlines()[:-1]))
    shutil.rmtree(relay.run_of("Oslo") / "states")
    relay.restart()
    with pytest.raises(RunError, match=r"Lyon: .* with data.*Oslo: .* with states"):
        relay.run({"method.name": "local", "rounds": 3})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"data.schema": {}}, "agree on classes, shape"), ({"data.train_limit": 9}, "train_limit")],
)
def test_what_cannot_work_between_sites_is_refused(relay, settings, cause):
    with pytest.raises(InputError, match=cause):
        relay.run(settings)


def test_the_secret_key_never_reaches_a_site(relay):
    run = relay.run({"privacy.noise": 1.0, "clients_per_round": 2})
    secret = (run.path / ".secret-key").read_bytes()
    assert run.summary["privacy"]["epsilon"] > 0
    assert not any(secret in data or secret.hex().encode() in data for _, data, _ in relay.seen)


def test_a_deployment_keeps_each_key_with_its_party(relay, cli, tmp_path):
    out, names = tmp_path / "deployment", "Lyon, $(reboot) ../x"
    command = "deploy", relay.file, "--out", out, "--sites", names, "--address", "fl.test:8443"
    assert cli(*command)[0] == 0
    keys = {p.relative_to(out).as_posix(): p.stat().st_mode & 0o77 for p in out.rglob("*.key")}
    assert keys == dict.fromkeys(
        ["coordinator/server.key", "sites/lyon/node.key", "sites/reboot-x/node.key"], 0
    )
    assert json.loads((out / "sites/reboot-x/deployment.json").read_text())["name"] == names[6:]
    commands = (out / "README.md").read_text()
    assert commands.count("--data DATA --approval code") == 2 and "$(" not in commands
    assert not (out / "coordinator").stat().st_mode & 0o77
    status, _, errors = cli(*command)
    assert status == 2 and "keys would be lost" in errors
    status, _, errors = cli("serve", out / "sites/reboot-x", "--data", tmp_path / "Lyon.csv")
    assert status == 2 and "has no training rows of" in errors


def test_a_run_waits_a_while_for_a_coordinator_that_is_starting(relay, cli, tmp_path, monkeypatch):
    out, port = tmp_path / "deployment", free_port()
    options = "--sites", "a,b", "--address", "127.0.0.1:8443", "--control-port", port
    assert cli("deploy", relay.file, "--out", out, *options)[0] == 0
    monkeypatch.setattr("fedloom.sites.control._START_SECONDS", 0.1)
    options = "--runtime", "flower", "--address", out, "--out", tmp_path / "run"
    status, _, errors = cli("run", relay.file, *options)
    assert status == 2 and "Waiting up to" in errors and "Start the coordinator with" in errors
