"""One deployment with TLS, nginx and three sites, started by the commands that it names."""

import http.client
import json
import shlex
import shutil
import ssl

import psutil
import pytest
import safetensors.torch
from consortium import PAPERS, SITES, run_locally, write_consortium
from processes import eventually

import fedloom
from fedloom.runtimes.addresses import free_port
from fedloom.sites.certificates import node_keys

pytestmark = [pytest.mark.remote, pytest.mark.xdist_group("flower")]


class Deployment:
    def __init__(self, processes):
        self.processes, self.folder, self.port = processes, processes.folder, free_port()
        self.file, self.address = write_consortium(self.folder), f"127.0.0.1:{self.port}"
        out = self.folder / "deployment"
        text = fedloom.deploy(
            self.file, out, sites=SITES, address=self.address, control_port=free_port()
        ).read_text()
        lines = [
            shlex.split(line) for line in text.splitlines() if line.startswith("    fedloom s")
        ]
        self.home, *folders = (out / line[2] for line in lines)
        self.folders, self.sites = dict(zip(SITES, folders, strict=True)), {}
        self.start_coordinator()
        for name in SITES:
            self.start_site(name)

    def start_coordinator(self):
        self.coordinator = self.processes.fedloom("serve", self.home)
        self.coordinator.says("Ready")

    def start_site(self, name):
        data = self.folder / f"{name}.csv"
        self.sites[name] = self.processes.fedloom("serve", self.folders[name], "--data", data)

    def start(self, out, settings):
        options = [each for k, v in settings.items() for each in ("--set", f"{k}={v}")]
        place = "--runtime", "flower", "--address", self.home
        return self.processes.fedloom("run", self.file, "--out", out, *place, *options)

    def run_at(self, site, out):
        return self.folders[site] / "runs" / (out / ".name").read_text()


@pytest.fixture(scope="module")
def deployment(processes):
    return Deployment(processes)


def rounds_done(out):
    path = out / "metrics.jsonl"
    return len(path.read_text().splitlines()) if path.exists() else 0


@pytest.mark.parametrize("name", PAPERS)
def test_a_method_gives_the_local_fingerprint(deployment, tmp_path, name):
    settings = {"method.name": name} | PAPERS[name]
    ours = deployment.start(tmp_path / name, settings)
    local = run_locally(deployment.file, tmp_path / "local", settings).summary
    ours.succeeds()
    summary = fedloom.Run(tmp_path / name).summary
    assert (summary["fingerprint"], summary["bytes"]) == (local["fingerprint"], local["bytes"])
    assert summary["relayed_bytes"]["total"] > 0 and (tmp_path / name / "report.html").is_file()


def test_sites_mask_their_updates_under_the_keys_that_deploy_gave_them(deployment, tmp_path):
    settings = {"secure_aggregation.threshold": 1, "rounds": 1}
    ours = deployment.start(tmp_path / "masked", settings)
    local = run_locally(deployment.file, tmp_path / "local", settings).summary
    ours.succeeds()
    summary = fedloom.Run(tmp_path / "masked").summary
    assert (summary["fingerprint"], summary["bytes"]) == (local["fingerprint"], local["bytes"])
    assert not summary["secure_aggregation"]["withheld"]
    prints = {site.text.split("the fingerprint ")[1][:39] for site in deployment.sites.values()}
    assert len(prints) == 1


def test_everything_listens_on_loopback(deployment):
    for command in deployment.coordinator, *deployment.sites.values():
        command.says("Ready" if command is deployment.coordinator else "Connected")
        found = []
        for member in command.family():
            try:
                found += member.net_connections("inet")
            except psutil.NoSuchProcess:
                continue
        assert {end.ip for each in found for end in (each.laddr, each.raddr) if end} == {
            "127.0.0.1"
        }


def test_an_unregistered_node_is_refused(deployment, tmp_path):
    folder = tmp_path / "stranger"
    folder.mkdir()
    for name in "ca.crt", "deployment.json":
        shutil.copy(deployment.folders["Lyon"] / name, folder)
    (folder / "node.key").write_bytes(node_keys()[0])
    stranger = deployment.processes.fedloom(
        "serve", folder, "--data", deployment.folder / "Lyon.csv"
    )
    stranger.says("refuses this node")
    stranger.crash()
    assert "Connected" not in stranger.text
    assert (
        "No SuperNode found with the given public key"
        in (deployment.home / "superlink.log").read_text()
    )


def test_a_run_submitted_through_the_sites_port_is_refused(deployment, tmp_path, monkeypatch):
    from fedloom.sites.deployment import read_deployment

    monkeypatch.setattr("os.environ", deployment.processes.environment)
    shutil.copytree(deployment.home / "app", tmp_path / "app")
    shutil.copy(deployment.home / "deployment.json", tmp_path)
    outsider = read_deployment(tmp_path)
    (tmp_path / "flower").mkdir()
    authority = deployment.folders["Lyon"] / "ca.crt"
    (tmp_path / "flower/config.toml").write_text(
        f'[superlink.own]\naddress = "{deployment.address}"\n'
        f"root-certificates = {json.dumps(str(authority))}\n"
    )
    log = deployment.home / "superlink.log"
    before = log.read_text().count("StartRun")
    with pytest.raises(fedloom.RunError, match=r"403|Forbidden|[Dd]enied"):
        outsider.call(outsider.submission("none"))
    context = ssl.create_default_context(cafile=authority)
    for path, status in {
        "/v1/control/start-run": 403,
        "/v1/fleet/../control/start-run": 403,
        "/v1/fleet/%2e%2e/control/start-run": 403,
        "/v1/fleet/register-node": 403,
        "/docs": 403,
        "/v1/fleet/pull-messages": 401,
    }.items():
        link = http.client.HTTPSConnection("127.0.0.1", deployment.port, context=context)
        link.request("POST", path, b"", {"content-type": "application/protobuf"})
        assert link.getresponse().status == status, path
        link.close()
    assert log.read_text().count("StartRun") == before


def test_a_killed_coordinator_resumes(deployment, tmp_path):
    out, settings = tmp_path / "resumed", {"method.name": "scaffold", "rounds": 3}
    first = deployment.start(out, settings)
    eventually(
        lambda: (
            "Round 2" in deployment.sites["Lyon"].text.rpartition("resumed-")[2]
            and rounds_done(out)
        )
    )
    first.crash()
    deployment.coordinator.crash()
    deployment.start_coordinator()
    assert "going on after round" in deployment.start(out, settings).succeeds().text
    local = run_locally(deployment.file, tmp_path / "local", settings)
    assert fedloom.Run(out).summary["fingerprint"] == local.summary["fingerprint"]


def test_a_killed_site_misses_its_deadline_and_rejoins_with_its_state(deployment, tmp_path):
    out, settings = tmp_path / "killed", {"method.name": "fedper", "rounds": 2}
    running = deployment.start(out, settings | {"sites.deadline": 45})
    eventually(lambda: rounds_done(out) or running.poll() is not None)
    deployment.sites["Oslo"].crash()
    running.says("Site Oslo missed round 2")
    deployment.start_site("Oslo")
    running.succeeds()
    deployment.sites["Oslo"].says("Connected")
    deployment.start(out, settings).succeeds()
    run, table = fedloom.Run(out), deployment.folder / "Oslo.csv"
    assert [list(line.get("missed", ())) for line in run.metrics] == [[], ["Oslo"]]
    assert not run.summary["unscored"]

    def head(folder, client=None):
        file = fedloom.export(folder, tmp_path / "model.safetensors", client=client)
        return safetensors.torch.load(file.read_bytes())["head.weight"]

    # Its private head is the one of round 1, which only its own disk has held.
    local = run_locally(deployment.file, tmp_path / "local", settings | {"rounds": 1})
    assert head(deployment.run_at("Oslo", out)).equal(head(local, "Oslo"))
    deployment.start(out, settings | {"rounds": 3}).succeeds()
    assert "missed" not in fedloom.Run(out).metrics[-1]
    assert not head(deployment.run_at("Oslo", out)).equal(head(local, "Oslo"))
    assert len(fedloom.predict(deployment.run_at("Oslo", out), table).labels) > 10
