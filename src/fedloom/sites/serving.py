"""Keeping a party's programs running: the SuperLink behind nginx, or a site's node."""

import ctypes
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any

import tomli_w

from fedloom.errors import InputError, RunError
from fedloom.runtimes.addresses import answers, free_port, is_loopback, parse_address, require_extra
from fedloom.sites.assembly import own_data
from fedloom.sites.deployment import Coordinator, Member, Party, read_deployment
from fedloom.sites.identity import PEERS, describe_peers, peers_file
from fedloom.sites.reading import SiteData, doubts

Note = Callable[[str], None]
_START_SECONDS = 120
_REFUSED_SECONDS = 90
"""The SuperLink turns a killed node away until it has missed two heartbeats, of 30 s each."""
_ON_PARENT_DEATH = 1


def serve(
    folder: Path, data: Path | None, overrides: Mapping[str, Any], device: str, note: Note
) -> None:
    """Until it is interrupted."""
    require_extra("flwr", "flower")
    party = read_deployment(folder)
    if isinstance(party, Member) == (data is None):
        raise InputError(
            "--data: name this site's data" if data is None else "--data: the coordinator has none"
        )
    if overrides and data is None:
        raise InputError("--set: this is for a site. The coordinator gives it to `fedloom run`.")
    with suppress(KeyboardInterrupt):
        if isinstance(party, Coordinator):
            _coordinate(party, note)
        elif data is not None:
            _take_part(party, SiteData(data.absolute(), overrides), device, note)


def _coordinate(party: Coordinator, note: Note) -> None:
    host, port = parse_address(party.address, "the coordinator")
    party.names_by_key()
    keys = {name: (party.folder / file).read_bytes() for name, file in party.sites.items()}
    (party.folder / PEERS).write_bytes(peers_file(keys))
    if not shutil.which("nginx", path=party.environment()["PATH"]):
        raise InputError("The coordinator needs nginx. On Debian: apt install nginx-light")
    own = host if is_loopback(host) else "127.0.0.1"
    for taken in (p for h, p in (("127.0.0.1", party.control_port), (own, port)) if answers(h, p)):
        raise InputError(f"Port {taken} is in use. Is this coordinator running already?")
    connection = {
        "address": f"127.0.0.1:{party.control_port}",
        "root-certificates": str(party.folder / "ca.crt"),
    }
    (party.folder / "flower").mkdir(exist_ok=True)
    settings = tomli_w.dumps({"superlink": {"default": "own", "own": connection}})
    (party.folder / "flower/config.toml").write_text(settings, encoding="utf-8")
    with ExitStack() as stack:
        link = stack.enter_context(_started(party, party.superlink(), "superlink.log"))
        _await(party, link, "superlink.log", partial(answers, "127.0.0.1", party.control_port))
        for command in party.registrations():
            party.call(command)
        gate = stack.enter_context(_started(party, party.nginx(), "nginx.log"))
        _await(party, gate, "nginx.log", partial(answers, own, port))
        note(f"Ready. {len(party.sites)} sites are registered, and come in at {party.address}.")
        while link.poll() is None and gate.poll() is None:
            time.sleep(1)
        raise _stopped(party, "nginx.log" if link.poll() is None else "superlink.log")


def _take_part(party: Member, data: SiteData, device: str, note: Note) -> None:
    from fedloom.experiment.assemble import choose_device
    from fedloom.runtimes.local import keep_freed_memory
    from fedloom.sites.site import Site

    keep_freed_memory()
    site = Site(
        party.name, data, party.folder / "runs", choose_device(device, note), note, party.folder
    )
    party.check_files()
    if (party.folder / PEERS).is_file():
        note(describe_peers(party.folder, party.name))
    _check_data(party, data, note)
    if not answers(*parse_address(party.address, "the coordinator")):
        note(f"Nothing answers at {party.address}. Waiting for the coordinator.")
    with tempfile.TemporaryDirectory() as private, Listener(f"{private}/door") as listener:
        threading.Thread(target=_answer, args=(listener, site.answer), daemon=True).start()
        refused = None
        while True:
            party.check_coordinator()
            with _started(
                party, party.supernode(listener.address, free_port()), "node.log"
            ) as node:
                while node.poll() is None and not _has_joined(party):
                    time.sleep(0.5)
                if _has_joined(party):
                    note(f"Connected to {party.address}.")
                    refused = None
                    node.wait()
                    note("The node has stopped. Connecting again.")
                    continue
            if refused is None:
                refused = time.monotonic()
                note("The coordinator refuses this node. After a crash it does so for a minute.")
            if time.monotonic() - refused > _REFUSED_SECONDS:
                raise RunError(
                    f"{party.address} refuses this site. Is its key registered there, and is it "
                    f"running only once? {_stopped(party, 'node.log')}"
                )
            time.sleep(5)


def _check_data(party: Member, data: SiteData, note: Note) -> None:
    dataset, _ = own_data(data.experiment(party.settings, party.name), party.name)
    name, samples = data.path.name, len(dataset.train)
    note(f"{party.name}: {name} fits the schema, and has {samples:,} samples to train on.")
    for text in (*dataset.notes, *doubts(dataset)):
        note(text)


def _has_joined(party: Member) -> bool:
    return b"SuperNode ID" in (party.folder / "node.log").read_bytes()


def _answer(listener: Listener, answer: Callable[[bytes], bytes]) -> None:
    with suppress(OSError):
        while door := listener.accept():
            with door, suppress(EOFError, ConnectionError):
                door.send_bytes(answer(door.recv_bytes()))


@contextmanager
def _started(party: Party, command: list[str], log: str) -> Iterator["subprocess.Popen[bytes]"]:
    """The program ends with this process, also if that is killed."""
    with (party.folder / log).open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=party.folder,
            env=party.environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=_end_with_parent if sys.platform == "linux" else None,
        )
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()


def _await(
    party: Party, process: "subprocess.Popen[bytes]", log: str, ready: Callable[[], bool]
) -> None:
    end = time.monotonic() + _START_SECONDS
    while not ready():
        if process.poll() is not None or time.monotonic() > end:
            raise _stopped(party, log)
        time.sleep(0.2)


def _stopped(party: Party, log: str) -> RunError:
    lines = (party.folder / log).read_text(errors="replace").strip().splitlines()
    return RunError("\n".join([f"{party.folder / log} ends with:", *lines[-8:]]))


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_ON_PARENT_DEATH, int(signal.SIGTERM))
