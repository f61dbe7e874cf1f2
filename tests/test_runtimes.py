"""The choice of a runtime. Nothing here starts Ray or Flower."""

import socket
import sys

import pytest
from support import SMALL_FILE


@pytest.fixture
def file(tmp_path):
    (tmp_path / "small.toml").write_text(SMALL_FILE)
    return tmp_path / "small.toml"


@pytest.fixture
def closed():
    """An address that is ours, and where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize("runtime", ["ray", "flower"])
def test_an_unreachable_address_or_a_missing_extra_is_named(
    cli, file, closed, runtime, monkeypatch
):
    out = file.with_name("out")
    command = "run", file, "--out", out, "--runtime", runtime, "--address", closed
    status, _, errors = cli(*command)
    assert status == 2 and f"nothing answers at {closed}" in errors
    monkeypatch.setitem(sys.modules, runtime.replace("flower", "flwr"), None)
    status, _, errors = cli(*command)
    assert status == 2 and f"needs the extra '{runtime}'" in errors and not out.exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--runtime", "ray"], "HOST:PORT"),
        (["--runtime", "ray", "--address", "local"], "HOST:PORT"),
        (["--runtime", "flower"], "coordinator's folder"),
        (["--runtime", "dask"], "local, ray or flower"),
        (["--address", "127.0.0.1:1"], "goes with --runtime"),
    ],
)
def test_a_runtime_needs_its_address(cli, file, options, cause):
    status, _, errors = cli("run", file, "--out", file.with_name("out"), *options)
    assert status == 2 and cause in errors
