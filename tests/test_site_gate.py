"""What a site refuses, and what it records. The folders are real, and the relay is in memory."""

import json

import pandas as pd
import pytest
import torch
from consortium import PAPERS, SITES, write_consortium
from test_sites import Relay, expect_same

import fedloom
from fedloom import InputError, RunError
from fedloom.experiment.assemble import Given
from fedloom.experiment.description.writing import to_describe
from fedloom.experiment.file import assign, read_experiment
from fedloom.experiment.forget import Request as Forgetting
from fedloom.experiment.forget import forget
from fedloom.sites.approval import Approvals
from fedloom.sites.deployment import read_deployment
from fedloom.sites.gate import Gate
from fedloom.sites.logbook import Logbook
from fedloom.sites.protocol import Reply, Request
from fedloom.sites.reading import SiteData
from fedloom.sites.site import Site

BRIEFLY, RECORDS = {"sites.deadline": 0.3}, {"privacy.level": "record"}
MINE = """
from pathlib import Path
from fedloom import FedAvg

if "sites" in Path(__file__).parts:
    Path({ran!r}).write_text({version!r})

class Mine(FedAvg):
    pass

class Other(FedAvg):
    pass
"""


class Deployed(Relay):
    def __init__(self, folder, approval="code"):
        self.home, self.approval, self.offline = folder / "deployment", approval, set()
        fedloom.deploy(write_consortium(folder), self.home, sites=SITES, address="fl.test:1")
        super().__init__(folder)
        self.lyon = self.folders["Lyon"]

    def restart(self):
        members = [read_deployment(folder) for folder in sorted(self.home.glob("sites/*"))]
        self.names = list(read_deployment(self.home / "coordinator").sites)
        self.folders, self.sites = {each.name: each.folder for each in members}, {}
        for each in (each for each in members if each.name in self.names):
            Approvals(each.folder).choose(self.approval)
            data = SiteData(self.folder / f"{each.name}.csv", self.overrides.get(each.name, {}))
            own = each.folder / "runs", torch.device("cpu"), self.said.append, each.folder
            self.sites[each.name] = Site(each.name, data, *own, Gate(each, data))

    def online(self):
        return self.sites.keys() - self.offline

    def change(self, **sites):
        fedloom.deploy(self.file, self.home, **sites)
        self.restart()

    def approve_all(self):
        for folder in self.folders.values():
            for proposal in fedloom.approve(folder):
                fedloom.approve(folder, proposal.id)

    def write_method(self, version):
        text = MINE.format(ran=str(self.folder / "ran"), version=version)
        (self.folder / "mine.py").write_text(text)
        return {"method.name": f"{self.folder / 'mine.py'}:Mine"} | BRIEFLY

    def forged(self, settings=None, run="forged", **recipe):
        """Lyon's reply to the first request that it had, with another job specification."""
        first = next(Request.unpack(data) for name, data, _ in self.seen if name == "Lyon")
        table = json.loads(first.recipe.settings)
        for key, value in (settings or {}).items():
            assign(table, key, value)
        new = first.recipe.model_copy(update={"settings": json.dumps(table)} | recipe)
        changes = {"recipe": new, "recipe_digest": new.digest(), "run": run or first.run}
        return self.ask(first.model_copy(update=changes))

    def ask(self, request):
        return Reply.unpack(self.sites["Lyon"].answer(request.pack()))

    def last_logged(self):
        return fedloom.log(self.lyon).entries[-1]


@pytest.fixture
def relay(tmp_path):
    return Deployed(tmp_path)


def test_a_site_reads_only_the_agreed_columns(relay):
    for name in SITES:
        table = pd.read_csv(relay.folder / f"{name}.csv")
        table.assign(hiv=table.index % 2).to_csv(relay.folder / f"{name}.csv", index=False)
    other = {"data.label": "hiv", "data.schema.classes": ["0", "1"]}
    with pytest.raises(RunError, match=r"Lyon: It refuses: data.label names 'hiv'"):
        relay.run(other)
    assert "'hiv'" in relay.last_logged()["reason"] and not (relay.lyon / "runs").exists()
    agreed = {"data.label": "digit", "data.schema.classes": list("0123")}
    for settings in (
        {"data.schema.columns": [{"name": "hiv"}], "data.schema.shape": [1]},
        {"data.schema.columns": None},
        {"data.label": None},
        {"data.label": "p0"},
        {"data.rename": {"digit": "was", "hiv": "digit"}},
        {"data.sites.Lyon.rename": {"digit": "was", "hiv": "digit"}},
        {"data.sites.Lyon.sheet": "Private"},
        {"data.recode": {"site": {"Oslo": "Lyon"}}},
        {"data.scale": {"site": 0.5}},
        {"data.schema.columns": [{"name": "p_3"}], "data.schema.shape": [1]},
        {"data.header_line": 2},
        {"data.window": {"length": 1, "order": "hiv"}},
        {"data.train_limit": 1},
        {"model.weights": "/etc/weights.safetensors"},
        *({f"data.{key}": "hiv"} for key in ("group", "split", "keep_together", "test_by")),
    ):
        assert relay.forged(agreed | settings).problem.startswith("It refuses"), settings
    assert not (relay.lyon / "runs").exists()
    fewer = {"data.schema.columns": [{"name": "p3"}], "data.schema.shape": [1]}
    relay.run(fewer, "fewer")
    assert relay.last_logged()["read"]["data.schema.columns"] == ["p3"]


def test_code_runs_only_once_the_site_has_approved_its_hash(relay, cli):
    ran, settings = relay.folder / "ran", relay.write_method("first \x1b[2J")
    with pytest.raises(RunError, match="Lyon: It has not yet approved"):
        relay.run(settings)
    assert not ran.exists() and not list(relay.home.rglob("*.py"))
    [proposal], (_, shown, _) = fedloom.approve(relay.lyon), cli("approve", relay.lyon)
    assert "class Mine(FedAvg)" in shown and 'label = "digit"' in shown and "\x1b" not in shown
    assert proposal.id in shown and proposal.id in relay.notes.text

    def approve_on_being_asked(site, request, reply):
        relay.approve_all()
        return reply

    relay.meddle, patient = approve_on_being_asked, {"sites.deadline": 60}
    expect_same(relay.run(settings | patient), relay.locally(settings))
    relay.meddle = lambda site, request, reply: reply
    relay.run(settings | patient | {"train.lr": 0.2}, "other settings")
    ran.unlink()
    other_class = {"method.name": settings["method.name"].replace(":Mine", ":Other")}
    for number, changed in enumerate([other_class, None]):
        with pytest.raises(RunError, match="not yet approved"):
            relay.run(settings | (changed or relay.write_method("second")), f"changed {number}")
        assert not ran.exists() and relay.last_logged()["event"] == "waiting"
    assert cli("approve", relay.lyon, fedloom.approve(relay.lyon)[-1].id, "--refuse")[0] == 0
    with pytest.raises(RunError, match="Lyon: It refuses: its people have refused"):
        relay.run(settings, "changed 1")
    assert not ran.exists() and cli("approve", relay.lyon, "0" * 12)[0] == 2


def test_a_site_hashes_for_itself_and_takes_only_source(relay):
    relay.run({"rounds": 1})
    first = Request.unpack(relay.seen[0][1])
    code = {"method": {"mine.py": MINE.format(ran=str(relay.folder / "ran"), version="").encode()}}
    mine = {"method.name": "mine.py:Mine"}
    assert relay.forged(mine, code=code).waiting
    relay.approve_all()
    assert "only Python source" in relay.forged(mine, code=code | {"model": {"a.so": b""}}).problem
    assert relay.forged(mine, code={"method": code["method"] | {"near.py": b""}}).waiting
    assert relay.forged({"task.loss": "/usr/lib/any.py:loss"}).waiting
    assert "another method" in relay.forged(mine, run=None, code=code).problem
    assert "another method" in relay.forged({"method.name": "scaffold"}, run=None).problem
    relay.restart()
    swapped = first.model_copy(update={"recipe": first.recipe.model_copy(update={"code": code})})
    assert "not the hash that it claims" in relay.ask(swapped).problem
    assert not (relay.folder / "ran").exists()


def test_every_run_needs_an_approval_which_can_be_withdrawn(tmp_path):
    relay = Deployed(tmp_path, "every-run")
    with pytest.raises(RunError, match="not yet approved"):
        relay.run(BRIEFLY)
    [proposal] = fedloom.approve(relay.lyon)
    relay.approve_all()
    relay.run(BRIEFLY | {"sites.deadline": 60})
    last = next(Request.unpack(data) for name, data, _ in relay.seen[::-1] if name == "Lyon")
    assert relay.ask(last).score
    fedloom.approve(relay.lyon, proposal.id, refuse=True)
    assert "refused" in relay.ask(last).problem
    fedloom.approve(relay.lyon, proposal.id)
    assert relay.ask(last.model_copy(update={"score": None, "describe": 5})).waiting
    assert relay.forged().waiting and relay.forged({"method.name": "scaffold"}).waiting


@pytest.mark.parametrize("method", ["fedavg", "hierfavg", "fedfbd"])
def test_only_a_clients_steps_are_run(relay, method):
    relay.run({"method.name": method, "rounds": 1, "class_bias": {}, "partition.validation": 0.3})
    every = [Request.unpack(data) for name, data, _ in relay.seen if name == "Lyon"]
    asked = {(each.step.method, each.step.step) for each in every if each.step}
    request, world = next(each for each in every if each.step), relay.sites["Lyon"]._open.world
    for number, actor in enumerate(world.actors):
        for name in {"nothing", *dir(actor)} - {step for n, step in asked if n == number}:
            step = request.step.model_copy(update={"method": number, "step": name})
            problem = relay.ask(request.model_copy(update={"step": step})).problem
            assert "is not a client's step" in problem, name
    assert "not a client's step" in relay.last_logged()["reason"]


def test_the_policy_can_demand_samples_and_masks(relay):
    (relay.lyon / "policy.toml").write_text("secure_aggregation = true")
    with pytest.raises(RunError, match=r"Lyon: It refuses: its policy demands \[secure_agg"):
        relay.run()
    with pytest.raises(RunError, match="its policy demands"):
        described = to_describe(read_experiment(relay.file))
        relay.host().profiles(described, Given(), 5, relay.folder, relay.notes)
    masked = {"secure_aggregation": {}, "rounds": 1}
    relay.run(masked, "masked")
    with pytest.raises(RunError, match=r"policy.min_samples"):
        relay.run(masked | {"data.test_share": 0.9}, "few")
    (relay.lyon / "policy.toml").write_text("secure_agregation = true")
    with pytest.raises(RunError, match="problem with policy"):
        relay.run(masked, "typed")
    assert "Did you mean 'secure_aggregation'" in str(relay.said)


def test_a_stricter_policy_applies_to_the_open_run(relay):
    relay.run({"rounds": 1})
    last = next(Request.unpack(data) for name, data, _ in relay.seen[::-1] if name == "Lyon")
    for line, cause in ("min_samples = 99", "min_samples"), ("min_scored = 99", "99 held-out"):
        (relay.lyon / "policy.toml").write_text(line)
        assert cause in relay.ask(last).problem
    (relay.lyon / "policy.toml").unlink()
    four, five = (last.model_copy(update={"score": None, "describe": n}) for n in (4, 5))
    assert "at least 5" in relay.ask(four).problem and relay.ask(five).profile


def test_a_step_under_other_settings_has_other_noise_and_is_counted(relay):
    relay.run(RECORDS | {"rounds": 1, "privacy.noise": 50})
    step = next(r.step for n, d, _ in relay.seen if n == "Lyon" and (r := Request.unpack(d)).step)
    spent = fedloom.status(relay.lyon)["epsilon"]
    relay.forged({"attack": {"kind": "label-flip", "clients": ["Lyon"]}}, run=None)
    job = relay.sites["Lyon"]._open
    order = step.model_copy(update={"recipe": job.recipe})
    assert relay.ask(
        Request(ticket="0" * 32, run=job.folder.name, recipe_digest=job.recipe, step=order)
    ).step
    assert fedloom.status(relay.lyon)["epsilon"] > 1.2 * spent


@pytest.mark.slow
def test_a_site_accounts_its_epsilon_across_runs(relay):
    settings = RECORDS | {"privacy.epsilon": 2, "rounds": 1}
    spent = relay.run(settings).summary["privacy"]["epsilon"]
    assert fedloom.status(relay.lyon)["epsilon"] == pytest.approx(spent, abs=0.05)
    (relay.lyon / "policy.toml").write_text("epsilon = 3.2")
    relay.restart()
    assert not relay.run(settings | {"seed": 1, "partition.seed": 0}, "second").summary["missed"]
    assert 2.5 < (spent := fedloom.status(relay.lyon)["epsilon"]) < 3.2
    third = relay.run(settings, "third")
    assert "pass its lifetime epsilon of 3.2" in third.metrics[0]["missed"]["Lyon"]
    assert fedloom.status(relay.lyon)["epsilon"] == spent
    for changes, cause in (
        ({"privacy": None}, "demands \\[privacy"),
        ({"method.name": "fedavg-finetune"}, "accept the run.*after the last round"),
        ({"seed": 1}, "partition.seed must be 0"),
        ({"data.test_share": 0.5}, "data.test_share must be"),
    ):
        with pytest.raises(RunError, match=cause):
            relay.run(settings | changes, next(iter(changes)))


def test_the_log_accounts_for_every_byte(relay, cli):
    run = relay.run({"method.name": "scaffold"})
    logs = {name: fedloom.log(folder) for name, folder in relay.folders.items()}
    name = (run.path / ".name").read_text()
    for way in "down", "up":
        total = sum(log.traffic(name)[way] for log in logs.values())
        assert total == run.summary["relayed_bytes"][way] > 0
    status, said, _ = cli("log", relay.lyon)
    assert status == 0 and "the step train of round 2" in said and "update for server" in said
    assert "data.label digit" in said and "statistics of scores on its test samples" in said


EDITS = {
    "a changed number": lambda lines: [lines[0], lines[1].replace(b"11", b"12"), *lines[2:]],
    "a removed line": lambda lines: [lines[0], *lines[2:]],
    "a removed start": lambda lines: lines[1:],
    "a removed end": lambda lines: lines[:-1],
    "swapped lines": lambda lines: [lines[1], lines[0], *lines[2:]],
    "nonsense": lambda lines: [lines[0], b"\xff[\n", *lines[2:]],
    "an empty file": lambda lines: [],
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_the_log_stays_visible(relay, cli, edit):
    book, path = Logbook(relay.lyon), relay.lyon / "log.jsonl"
    for size in 10, 11, 12:
        book.add("reply", up=size)
    path.write_bytes(b"".join(EDITS[edit](path.read_bytes().splitlines(keepends=True))))
    assert cli("log", relay.lyon)[0] == 1
    book.add("started")
    assert book.read().fault


def test_a_crash_while_logging_is_no_edit(tmp_path):
    book = Logbook(tmp_path)
    book.add("started")
    head = (tmp_path / "log.head").read_bytes()
    book.add("connected")
    (tmp_path / "log.head").write_bytes(head)
    with (tmp_path / "log.jsonl").open("ab") as file:
        file.write(b'{"time": "20')
    assert book.read().fault is None
    book.add("started")
    assert book.read().fault is None and len(book.read().entries) == 3


def test_a_run_takes_in_a_site_and_goes_on_without_one(relay):
    relay.change(remove=["Oslo"])
    relay.run({"rounds": 1})
    relay.change(add=["Oslo"])
    relay.file.write_text(relay.file.read_text() + '[data.sites.Oslo]\nmissing = ["?"]\n')
    assert relay.run({"rounds": 1}).details["clients"] == ["Lyon", "São Paulo"]
    relay.run({"rounds": 2})
    relay.change(remove=["Lyon"])
    relay.run({"rounds": 3})
    run = relay.run({"rounds": 4})
    assert "joins this run in round 2" in relay.notes.text and "From round 3" in relay.notes.text
    topology = {"joins": {"Oslo": 2}, "leaves": {"Lyon": 3}}
    local = relay.locally({"rounds": 4, "topology": topology})
    assert run.summary["fingerprint"] == local.summary["fingerprint"]
    assert not run.summary["unscored"] and fedloom.predict(run, relay.folder / "Oslo.csv").labels


@pytest.mark.parametrize("method", ["fedfbd", "hierfavg"])
def test_a_run_that_was_laid_out_for_its_sites_takes_no_other(relay, method):
    relay.change(remove=["Oslo"])
    relay.run({"method.name": method, "rounds": 1})
    relay.change(add=["Oslo"])
    assert relay.run({"method.name": method}).details["clients"] == ["Lyon", "São Paulo"]
    assert "Oslo cannot join this run" in relay.notes.text


@pytest.mark.parametrize(("method", "mode"), [("fedavg", "retrain"), ("fedfbd-sealed", "exact")])
def test_a_site_that_has_left_is_forgotten_as_in_a_local_run(relay, method, mode):
    settings = {"method.name": method} | PAPERS.get(method, {})
    source, local = relay.run(settings), relay.locally(settings)
    relay.change(remove=["Oslo"])
    request = Forgetting(source.path, "oslo", mode, Given(), None)
    ours = forget(request, relay.folder / "without", relay.notes, relay.host())
    local = fedloom.forget(local, relay.folder / "also", client="Oslo", mode=mode, progress=False)
    assert ours.summary["fingerprint"] == local.summary["fingerprint"]
    assert ours.summary["accuracy"] == pytest.approx(local.summary["accuracy"])
    with pytest.raises(InputError, match="Give --runtime flower"):
        fedloom.forget(source, relay.folder / "here", client="Oslo", mode=mode)


@pytest.mark.parametrize(("rejoin", "missed"), [(0, [2, 3]), (300, [2])])
def test_a_run_waits_a_while_for_a_site_that_is_offline(relay, monkeypatch, rejoin, missed):
    """An outage of 100 s under a deadline of 70 s, by a clock that only waiting moves."""
    now, pull = [0.0], relay.pull

    def pulled(ids):
        now[0] += 0 if ids else 1
        relay.offline = set() if now[0] >= 100 else relay.offline
        return pull(ids)

    def meddle(site, request, reply):
        if request.step and site == "São Paulo":
            relay.offline = {1: {"Oslo"}, 4: set()}.get(request.step.clock[2], relay.offline)
        return reply

    monkeypatch.setattr("fedloom.sites.exchange.time", type("", (), {"monotonic": lambda: now[0]}))
    relay.pull, relay.meddle = pulled, meddle
    run = relay.run({"rounds": 5, "sites.deadline": 70, "sites.rejoin": rejoin})
    rounds = [line["round"] for line in run.metrics if "missed" in line]
    assert rounds == missed
    assert "Site Oslo is offline" in relay.notes.text
    assert f"without this site in round {str(rounds)[1:-1]}." in str(relay.said)
