"""One deployment on loopback, with TLS and three sites."""

import http.client
import json
import shutil
import ssl
from contextlib import closing
from datetime import datetime, timedelta

import psutil
import pytest
import safetensors.torch
from consortium import PAPERS, SITES, run_locally
from deployed import Deployment, rounds_done
from processes import eventually

import fedloom
from fedloom.runtimes.addresses import answers, free_port
from fedloom.sites.certificates import node_keys

pytestmark = [
    pytest.mark.remote,
    pytest.mark.xdist_group("deployment"),
    pytest.mark.usefixtures("no_reports"),
]


@pytest.fixture(scope="module")
def deployment(processes):
    return Deployment(processes)


@pytest.fixture
def no_reports(monkeypatch):
    monkeypatch.setattr("fedloom.api.write_report", lambda run: None)


@pytest.mark.parametrize("name", [*PAPERS, "masked"])
def test_a_method_gives_the_local_fingerprint(deployment, tmp_path, name):
    settings = (
        {"method.name": name} | PAPERS[name] if name in PAPERS else {"secure_aggregation": {}}
    )
    summary = deployment.run(tmp_path / name, settings).summary
    local = run_locally(deployment.file, tmp_path / "local", settings).summary
    assert (summary["fingerprint"], summary["bytes"]) == (local["fingerprint"], local["bytes"])
    assert len({site.text.split("fingerprint ")[1][:39] for site in deployment.sites.values()}) == 1


def test_both_logs_account_for_a_message_of_several_chunks(deployment, tmp_path):
    run = deployment.run(tmp_path / "wide", {"model.hidden": [1200, 1200], "rounds": 1})
    name, sent = (run.path / ".name").read_text(), run.summary["relayed_bytes"]
    assert sent["up"] > 3 * (4 << 20)
    eventually(lambda: fedloom.log(deployment.home).traffic(name)["up"] == sent["up"], 10)
    central = fedloom.log(deployment.home)
    assert central.traffic(name) == {"down": sent["down"], "up": sent["up"]} and not central.fault
    for site, folder in deployment.folders.items():
        ours = [
            e["sha256"] for e in central.entries if (e.get("site"), e.get("run")) == (site, name)
        ]
        messages = (e for e in fedloom.log(folder).entries if e["event"] in ("request", "reply"))
        assert ours == [e["sha256"] for e in messages if e.get("run") == name]
    with pytest.raises(fedloom.RunError, match="largest_message"):
        deployment.run(
            tmp_path / "limited", {"model.hidden": [1200, 1200], "sites.largest_message": 1}
        )


def test_own_code_waits_for_each_sites_approval(deployment, tmp_path, cli):
    (tmp_path / "mine.py").write_text("from fedloom import FedAvg\nclass Mine(FedAvg): pass\n")
    running = deployment.start(tmp_path / "mine", {"method.name": tmp_path / "mine.py:Mine"})
    for name, folder in deployment.folders.items():
        running.says(f"Site {name} must approve")
        [proposal] = fedloom.approve(folder)
        assert proposal.id in cli("status", folder)[1] and not rounds_done(tmp_path / "mine")
        assert cli("approve", folder, proposal.id)[0] == 0
    running.succeeds()
    assert (tmp_path / "mine/report.html").is_file()


def test_the_status_and_a_sites_check(deployment, cli, monkeypatch):
    for site in deployment.sites.values():
        site.says("Connected")
    lines = cli("status", deployment.home)[1].splitlines()[1:]
    assert [line.partition("  connected for")[0].strip() for line in lines] == list(SITES)
    command = (
        "serve",
        deployment.folders["Oslo"],
        "--data",
        deployment.folder / "Oslo.csv",
        "--check",
    )
    for name in "HTTP_PROXY", "HTTPS_PROXY":
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for ahead, status, verdict in (0, 0, "good"), (10, 0, "warning"), (400, 2, "failed"):

        class Fast(datetime):
            @classmethod
            def now(cls, zone, ahead=ahead):
                return datetime.now(zone) + timedelta(seconds=ahead)

        monkeypatch.setattr("fedloom.sites.link.datetime", Fast)
        done, said, _ = cli(*command)
        assert done == status and f"clock        {verdict}" in said, said
        assert ("s ahead of the coordinator's" in said) == bool(ahead)
        assert said.count("failed") == (verdict == "failed")
    monkeypatch.undo()
    monkeypatch.setattr("fedloom.sites.fleet.OWN_VERSION", "0.0.1")
    assert "versions     failed" in cli(*command)[1]
    assert fedloom.status(deployment.folders["Oslo"])["connected"]


def test_a_site_listens_nowhere_and_the_coordinator_on_loopback(deployment):
    for command in deployment.coordinator, *deployment.sites.values():
        command.says("Ready" if command is deployment.coordinator else "Connected")
        found = psutil.Process(command.pid).net_connections("inet")
        assert {end.ip for each in found for end in (each.laddr, each.raddr) if end} == {
            "127.0.0.1"
        }
        listening = [each for each in found if each.status == "LISTEN"]
        assert len(listening) == 2 * (command is deployment.coordinator) and not command.family()


def test_neither_a_stranger_nor_another_user_can_submit_anything(deployment):
    context = ssl.create_default_context(cafile=deployment.home / "ca.crt")
    key, public, control = deployment.home / "control.key", deployment.port, deployment.control_port
    assert not key.stat().st_mode & 0o77
    for port, path, token, status in [
        (public, "/control/status", key.read_text(), 404),
        (public, "/v1/control/start-run", "", 404),
        (public, "/v1/fleet/register-node", "", 404),
        (public, "/v1/fleet/pull-messages", "", 401),
        (control, "/v1/control/start-run", "", 404),
        (control, "/control/push", "", 403),
        (control, "/control/push", "0" * 64, 403),
        (control, "/control/status", key.read_text(), 200),
    ]:
        with closing(http.client.HTTPSConnection("127.0.0.1", port, context=context)) as link:
            link.request("POST", path, b"", {"authorization": f"Bearer {token}"})
            assert link.getresponse().status == status, path
    deployment.coordinator.says("without control.key")


def test_a_site_is_added_with_its_own_key_and_removed_while_the_others_serve(deployment, tmp_path):
    fedloom.deploy(deployment.file, deployment.out, add=["Accra"], own_keys=True)
    folder, data = deployment.out / "sites/accra", deployment.folder / "Oslo.csv"
    site = deployment.processes.fedloom("serve", folder, "--data", data)
    site.says("does not know its key")
    fedloom.deploy(deployment.file, deployment.out, add=["Accra"], key=folder / "node.key.pub")
    site.says("Connected")
    assert len(deployment.run(tmp_path / "four", {"rounds": 1}).details["clients"]) == 4
    fedloom.deploy(deployment.file, deployment.out, remove=["Accra"])
    site.says("The connection is lost")
    site.crash()
    assert not deployment.run(tmp_path / "four", {"rounds": 2}).summary["missed"]
    place = {"runtime": "flower", "address": deployment.home, "progress": False}
    ours = fedloom.forget(
        tmp_path / "four", tmp_path / "three", client="Accra", mode="retrain", **place
    )
    local = run_locally(deployment.file, tmp_path / "local", {})
    assert ours.summary["fingerprint"] == local.summary["fingerprint"]


FOREIGN = """
from pathlib import Path
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()

@server.main()
def main(grid, context):
    nodes = [node.node_id for node in grid.get_nodes()]
    grid.send_and_receive([Message(RecordDict(), node, "train") for node in nodes], timeout=60)

@client.train()
def train(message, context):
    Path({ran!r}).touch()
"""
APP = """
[project]
name = "foreign"
version = "1.0.0"
description = ""
license = ""
[tool.flwr.app]
publisher = "someone"
[tool.flwr.app.components]
serverapp = "foreign:server"
clientapp = "foreign:client"
"""


def test_a_foreign_flower_app_is_refused_and_logged(deployment, tmp_path):
    """A coordinator runs Flower's own SuperLink under the deployment's certificate."""
    deployment.sites["Lyon"].says("Connected")
    port, site, home = free_port(), tmp_path / "site", deployment.home
    shutil.copytree(
        deployment.folders["Lyon"], site, ignore=shutil.ignore_patterns("runs", "log.*")
    )
    manifest = json.loads((site / "deployment.json").read_text())
    (site / "deployment.json").write_text(json.dumps(manifest | {"address": f"127.0.0.1:{port}"}))
    (site / "node.key").write_bytes(node_keys()[0])
    (app := tmp_path / "app").mkdir()
    (app / "foreign.py").write_text(FOREIGN.format(ran=str(tmp_path / "ran")))
    (app / "pyproject.toml").write_text(APP)
    (deployment.folder / ".flwr").mkdir()
    (deployment.folder / ".flwr/config.toml").write_text(
        f'[superlink.own]\naddress = "127.0.0.1:{port}"\nroot-certificates = "{home}/ca.crt"\n'
    )
    flags = "--data", deployment.folder / "Lyon.csv", "--approval", "code"
    node = deployment.processes.fedloom("serve", site, *flags)
    link = deployment.processes.script(
        *f"flower-superlink --host 127.0.0.1 --port {port} --enable-supernode-auth".split(),
        *("--disable-runtime-dependency-installation", "--ssl-ca-certfile", home / "ca.crt"),
        *("--ssl-certfile", home / "server.crt", "--ssl-keyfile", home / "server.key"),
    )
    node.says("once it is approved")
    eventually(lambda: answers("127.0.0.1", port))
    register = "flwr", "supernode", "register", site / "node.key.pub", "own"
    deployment.processes.script(*register).succeeds()
    node.says("Connected")
    deployment.processes.script("flwr", "run", app, "own").succeeds()
    node.says("it is a Flower app's message")
    assert "Flower app" in fedloom.log(site).entries[-1]["reason"]
    assert "GetFab" not in link.text and not (tmp_path / "ran").exists() and not node.family()
    node.crash()
    link.crash()


def test_a_killed_site_misses_its_deadline_and_rejoins_with_its_state(deployment, tmp_path):
    out, settings = tmp_path / "killed", {"method.name": "fedper", "rounds": 1}
    deployment.run(out, settings)
    deployment.sites["Oslo"].crash()
    said = deployment.start(out, settings | {"rounds": 2, "sites.deadline": 3}).succeeds().text
    assert "Site Oslo missed 1 of 2 rounds" in said
    deployment.start_site("Oslo")
    run = deployment.run(out, settings | {"rounds": 2})
    assert [list(line.get("missed", ())) for line in run.metrics] == [[], ["Oslo"]]
    assert not run.summary["unscored"]

    def head(folder, client=None):
        file = fedloom.export(folder, tmp_path / "model.safetensors", client=client)
        return safetensors.torch.load(file.read_bytes())["head.weight"]

    # Its private head is the one of round 1, which only its own disk has held.
    local = run_locally(deployment.file, tmp_path / "local", settings)
    assert head(deployment.run_at("Oslo", out)).equal(head(local, "Oslo"))
    assert "missed" not in deployment.run(out, settings | {"rounds": 3}).metrics[-1]
    assert not head(deployment.run_at("Oslo", out)).equal(head(local, "Oslo"))
    assert [e["event"] for e in fedloom.log(deployment.folders["Oslo"]).entries].count(
        "started"
    ) == 2
