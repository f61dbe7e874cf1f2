"""What `deploy` writes, and what `serve` checks before it connects."""

import shlex
import signal
import socket
import ssl
import threading
from contextlib import contextmanager, suppress

import pandas as pd
import pytest
from consortium import write_consortium
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

import fedloom
from fedloom.experiment.file import parse_assignment
from fedloom.sites.certificates import server_files
from fedloom.sites.deployment import read_deployment
from fedloom.sites.identity import Identity


class Started(Exception):
    """All checks have passed, and the node would start now."""


@pytest.fixture
def held():
    """The coordinator's socket. It does not listen until a test says so."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


@pytest.fixture
def deploy(tmp_path, held, monkeypatch):
    def started(*_):
        raise Started

    def deploy(out="deployment", overrides=None, **more):
        address = f"127.0.0.1:{held.getsockname()[1]}"
        fedloom.deploy(
            file, tmp_path / out, sites=["Lyon"], address=address, overrides=overrides, **more
        )
        return "serve", tmp_path / out / "sites/lyon", "--data", tmp_path / "Lyon.csv"

    file = write_consortium(tmp_path)
    monkeypatch.setattr("fedloom.sites.node.Node.serve", started)
    return deploy


def test_a_site_hears_of_columns_that_seem_to_mean_something_else(deploy, tmp_path, capsys):
    columns = [{"name": "sex", "categories": ["F", "M"]}, *({"name": f"p{i}"} for i in range(3))]
    _, folder, _, file = deploy(
        overrides={"data.schema.columns": columns, "data.schema.shape": [5]}
    )
    table = pd.read_csv(file).assign(sex="Frau", p0=5, p1=None, p2=90)
    table.loc[::3, "sex"] = "M"
    table.to_csv(file, index=False)
    with pytest.raises(fedloom.InputError, match=r"Frau. That is 6\d% of the column"):
        fedloom.serve(folder, data=file)
    with pytest.raises(Started):
        fedloom.serve(folder, data=file, overrides={"data.recode.sex.Frau": "F"})
    assert "Frau" not in capsys.readouterr().out
    (folder / "policy.toml").write_text("max_unknown = 1")
    with pytest.raises(Started):
        fedloom.serve(folder, data=file)
    said = capsys.readouterr().out
    assert "read as empty: Frau" in said and "'p1' is empty" in said
    assert "'p2' has a median of 90" in said and "'p0'" not in said


def test_a_site_sets_only_how_its_table_is_written(deploy, cli, tmp_path):
    command = deploy()
    command[-1].write_text(command[-1].read_text(), encoding="utf-16")
    assert cli(*command)[0] == 2
    with pytest.raises(Started):
        cli(*command, "--set", "data.encoding=utf-16")
    status, _, errors = cli(*command, "--set", "data.test_share=0.5")
    assert status == 2 and "It can set data.separator" in errors
    status, _, errors = cli("serve", tmp_path / "deployment/coordinator", "--set", "rounds=1")
    assert status == 2 and "this is for a site" in errors


def test_three_patients_are_too_few(deploy, cli):
    command = deploy()
    pd.read_csv(command[-1]).head(3).to_csv(command[-1], index=False)
    status, _, errors = cli(*command)
    assert status == 2 and "policy.toml asks for 10" in errors


def test_the_folder_remembers_its_approval_and_its_log(deploy, cli, monkeypatch):
    command = deploy()
    monkeypatch.setattr(
        "fedloom.sites.node.Node.serve", lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    flags = (), ("--approval", "Code"), (), ("--approval", "none")
    done = [cli(*command, *each) for each in flags]
    assert [status for status, _, _ in done] == [0] * 4
    assert ["Warning" in said for _, said, _ in done] == [True, False, False, True]
    log = fedloom.log(command[1])
    modes = [each.get("approval", each["event"]) for each in log.entries]
    assert modes[::2] == ["none", "code", "code", "none"] and set(modes[1::2]) == {"stopped"}
    assert log.fault is None and "not being served" in cli("status", command[1])[1]


def test_a_unit_repeats_the_command(deploy, cli, tmp_path):
    _, folder, _, file = deploy("50% of $HOME")
    words = "--data", file, "--set", 'data.recode.sex={"a b" = "F"}', "--approval", "every-run"
    status, unit, _ = cli("serve", folder, *words, "--systemd")
    [line] = [line for line in unit.splitlines() if line.startswith("ExecStart=")]
    words = shlex.split(line.partition("=")[2].replace("%%", "%").replace("$$", "$"))
    assert status == 0 and words[3:7] == ["serve", str(folder), "--data", str(file)]
    assert parse_assignment(words[-1]) == ("data.recode.sex", {"a b": "F"})
    assert "50%% of $$HOME" in line and "every-run" in words


def test_sites_come_and_go_and_the_others_keep_their_keys(cli, tmp_path):
    out = tmp_path / "deployment"
    command = "deploy", write_consortium(tmp_path), "--out", out
    assert cli(*command, "--sites", "Lyon,Oslo", "--address", "fl.test:8443")[0] == 0
    before = {path: path.read_bytes() for path in out.rglob("*") if path.suffix in (".key", ".crt")}
    assert cli(*command, "--add", "Porto", "--remove", "oslo")[0] == 0
    assert all(path.read_bytes() == content for path, content in before.items())
    assert list(read_deployment(out / "coordinator").keys()) == ["Lyon", "Porto"]
    for folder, name in ("lyon", "Lyon"), ("porto", "Porto"):
        assert list(Identity.read(out / "sites" / folder, name).peers) == ["Lyon", "Porto"]
    lyon = out / "coordinator/keys/lyon.pub"
    for flags, cause in {
        ("--add", "LYON"): "a site already",
        ("--remove", "Oslo"): "no site 'Oslo'",
        ("--remove", "Lyon,Porto"): "at least one site",
        ("--add", "Pune", "--key", lyon): "key of another site",
        ("--add", "Pune", "--key", out / "sites/lyon/node.key"): "no OpenSSH public key",
        ("--add", "Pune", "--address", "other.test:1"): "change nothing else",
    }.items():
        status, _, errors = cli(*command, *flags)
        assert status == 2 and cause in errors, flags
    assert list(read_deployment(out / "coordinator").sites) == ["Lyon", "Porto"]


def test_a_site_makes_its_own_key(deploy, cli, tmp_path):
    _, folder, *data = deploy(own_keys=True)
    assert not list(tmp_path.rglob("node.key"))
    status, said, _ = cli("serve", folder, *data, "--check")
    assert status == 2 and "has made its key" in said and "Nothing answers" in said
    assert not (folder / "node.key").stat().st_mode & 0o77
    file, out = tmp_path / "experiment.toml", tmp_path / "deployment"
    fedloom.deploy(file, out, add=["lyon"], key=folder / "node.key.pub")
    assert list(Identity.read(folder, "Lyon").peers) == ["Lyon"]


def test_an_organisations_certificate_is_used_if_sites_would_accept_it(cli, tmp_path):
    paths = [tmp_path / name for name in ("ca.pem", "fl.pem", "fl.key")]
    for path, content in zip(paths, server_files("fl.test"), strict=True):
        path.write_bytes(content)
    flags = zip(("--authority", "--certificate", "--certificate-key"), paths, strict=True)
    command = "deploy", write_consortium(tmp_path), "--sites", "Lyon", *sum(flags, ())
    status, _, errors = cli(*command, "--out", tmp_path / "a", "--address", "other.test:1")
    assert status == 2 and "Hostname mismatch" in errors
    assert cli(*command, "--out", tmp_path / "a", "--address", "fl.test:1")[0] == 0
    assert (tmp_path / "a/sites/lyon/ca.crt").read_bytes() == paths[0].read_bytes()
    paths[0].write_bytes(server_files("fl.test")[0])
    status, _, errors = cli(*command, "--out", tmp_path / "b", "--address", "fl.test:1")
    assert status == 2 and "Sites would refuse" in errors


OTHER_KEY = Ed25519PrivateKey.generate().private_bytes(
    Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()
)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("../../../Lyon.csv", None, "--data: there is no file"),
        ("node.key", None, "has no node.key"),
        ("node.key", OTHER_KEY, "ssh-keygen -t ecdsa"),
        ("ca.crt", b"damaged", "ca.crt cannot be read"),
    ],
    ids=["no data", "no key", "another kind of key", "a damaged certificate"],
)
def test_a_missing_or_wrong_file_is_named(deploy, cli, name, content, cause):
    command = deploy()
    (command[1] / name).write_bytes(content) if content else (command[1] / name).unlink()
    status, _, errors = cli(*command)
    assert status == 2 and cause in errors


@contextmanager
def answering(held, greet):
    def accept():
        with suppress(OSError):
            while link := held.accept()[0]:
                with link, suppress(OSError):
                    greet(link)

    held.listen()
    (thread := threading.Thread(target=accept)).start()
    try:
        yield
    finally:
        held.shutdown(socket.SHUT_RDWR)
        thread.join()


def test_another_deployments_coordinator_is_told_from_a_refusal(deploy, cli, held, tmp_path):
    ours, stale, home = deploy(), deploy("earlier"), tmp_path / "deployment/coordinator"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(home / "server.crt", home / "server.key")
    with answering(held, lambda link: context.wrap_socket(link, server_side=True).close()):
        assert "of the same deployment" not in cli(*ours, "--check")[1]
        status, said, _ = cli(*stale, "--check")
    assert status == 2 and "of the same deployment" in said


def test_another_service_at_the_address_is_named(deploy, cli, held):
    with answering(held, lambda link: link.recv(9999) and link.sendall(b"HTTP/1.1 400 No\r\n")):
        status, said, _ = cli(*deploy(), "--check")
    assert status == 2 and "does not speak TLS" in said


def test_a_proxy_in_the_way_is_named_without_its_password(cli, held, tmp_path, monkeypatch):
    out, port = tmp_path / "deployment", held.getsockname()[1]
    fedloom.deploy(write_consortium(tmp_path), out, sites=["Lyon"], address="fl.test:8443")
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", f"http://me:secret@127.0.0.1:{port}")
    with answering(held, lambda link: link.recv(9999) and link.sendall(b"HTTP/1.1 403 No\r\n\r\n")):
        _, said, _ = cli("serve", out / "sites/lyon", "--data", tmp_path / "Lyon.csv", "--check")
    assert f"The proxy 127.0.0.1:{port} does not get through" in said and "secret" not in said
    assert "add fl.test to NO_PROXY" in said


@pytest.mark.parametrize("host", ["0.0.0.0", "127.0.0.300", "127.0.1", "fl..test"])
def test_an_address_that_no_site_can_reach_is_refused(cli, tmp_path, host):
    options = "--out", tmp_path / "out", "--sites", "Lyon", "--address", f"{host}:8443"
    status, _, errors = cli("deploy", write_consortium(tmp_path), *options)
    assert status == 2 and f"no site can reach {host}" in errors
