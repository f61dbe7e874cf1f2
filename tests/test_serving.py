"""What `deploy` and `serve` check before Flower starts. Nothing here starts it."""

import signal
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import pytest
from consortium import write_consortium
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

import fedloom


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

    def deploy(out="deployment", overrides=None):
        address = f"127.0.0.1:{held.getsockname()[1]}"
        fedloom.deploy(file, tmp_path / out, sites=["Lyon"], address=address, overrides=overrides)
        return "serve", tmp_path / out / "sites/lyon", "--data", tmp_path / "Lyon.csv"

    file = write_consortium(tmp_path)
    monkeypatch.setattr("fedloom.sites.serving._started", started)
    return deploy


def test_a_site_hears_of_columns_that_seem_to_mean_something_else(deploy, tmp_path, capsys):
    columns = [{"name": "sex", "categories": ["F", "M"]}, *({"name": f"p{i}"} for i in range(3))]
    _, folder, _, file = deploy(
        overrides={"data.schema.columns": columns, "data.schema.shape": [5]}
    )
    pd.read_csv(file).assign(sex="Frau", p0=5, p1=None, p2=90).to_csv(file, index=False)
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


def test_a_site_that_is_told_to_stop_tidies_up(deploy, cli, monkeypatch):
    command, doors = deploy(), []

    def stopped(party, command, log):
        doors.append(Path(command[-1].split('"')[1]))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("fedloom.sites.serving._started", stopped)
    assert cli(*command)[0] == 0 and not doors[0].parent.exists()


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
        with pytest.raises(Started):
            cli(*ours)
        status, _, errors = cli(*stale)
    assert status == 2 and "of the same deployment" in errors


def test_another_service_at_the_address_is_named(deploy, cli, held):
    with answering(held, lambda link: link.recv(9999) and link.sendall(b"HTTP/1.1 400 No\r\n")):
        status, _, errors = cli(*deploy())
    assert status == 2 and "does not speak TLS" in errors


@pytest.mark.parametrize("host", ["0.0.0.0", "127.0.0.300", "127.0.1", "fl..test"])
def test_an_address_that_no_site_can_reach_is_refused(cli, tmp_path, host):
    options = "--out", tmp_path / "out", "--sites", "Lyon", "--address", f"{host}:8443"
    status, _, errors = cli("deploy", write_consortium(tmp_path), *options)
    assert status == 2 and f"no site can reach {host}" in errors
