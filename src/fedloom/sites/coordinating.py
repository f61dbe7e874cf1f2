"""`serve` at the coordinator."""

import asyncio
import secrets
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import uvicorn

from fedloom.errors import InputError, RunError
from fedloom.files import write_atomically
from fedloom.runtimes.addresses import is_loopback, parse_address
from fedloom.sites.certificates import check_server_files
from fedloom.sites.deployment import CONTROL_KEY, MANIFEST, Coordinator, read_deployment
from fedloom.sites.entries import in_words
from fedloom.sites.fleet import OWN_VERSION
from fedloom.sites.gateway import Gateway
from fedloom.sites.identity import PEERS, peers_file
from fedloom.sites.logbook import Logbook

Note = Callable[[str], None]


def coordinate(party: Coordinator, note: Note) -> None:
    host, port = parse_address(party.address, "the coordinator")
    folder, log, token = party.folder, Logbook(party.folder), secrets.token_hex(32)
    check_server_files(host, folder / "ca.crt", folder / "server.crt", folder / "server.key")
    public = host.lower().replace("localhost", "127.0.0.1") if is_loopback(host) else "0.0.0.0"
    _allow_a_connection_for_each_site()
    with ExitStack() as stack:
        ends = (public, port), ("127.0.0.1", party.control_port)
        sockets = [stack.enter_context(_listening(*end)) for end in ends]
        (key := folder / CONTROL_KEY).unlink(missing_ok=True)
        key.touch(0o600, exist_ok=False)
        key.write_text(token)
        # The event loop must not wait for the disk.
        writer, failures = stack.enter_context(ThreadPoolExecutor(1)), list[BaseException]()

        def write(event: str, fields: dict[str, Any]) -> None:
            try:
                entry = log.add(event, **fields)
                if event not in ("request", "reply"):
                    note(in_words(entry))
            except OSError as error:
                failures.append(error)

        gateway = Gateway(party.control_port, token, lambda e, **f: writer.submit(write, e, f))
        _enrol(gateway, party, note)
        log.add("started", version=OWN_VERSION, sites=len(party.sites))
        server = uvicorn.Server(
            uvicorn.Config(
                gateway.app,
                ssl_certfile=folder / "server.crt",
                ssl_keyfile=folder / "server.key",
                ssl_ciphers="ECDHE+AESGCM:ECDHE+CHACHA20",
                log_level="critical",
                proxy_headers=False,
                server_header=False,
                lifespan="off",
                ws="none",
                timeout_keep_alive=60,
                timeout_graceful_shutdown=1,
            )
        )

        async def serve() -> None:
            watch = asyncio.create_task(_watch(gateway, folder, note))
            await server.serve(sockets)
            watch.cancel()

        (thread := threading.Thread(target=asyncio.run, args=[serve()], daemon=True)).start()
        try:
            note(f"Ready. {len(party.sites)} sites are registered, and come in at {party.address}.")
            while thread.is_alive() and not failures:
                thread.join(0.5)
            raise failures[0] if failures else RunError("The coordinator's web service has failed.")
        finally:
            server.should_exit = True
            thread.join()
            writer.submit(write, "stopped", {})


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), backlog=2048)
    except OSError as error:
        cause = f"Port {port} cannot be opened: {error.strerror}"
        raise InputError(f"{cause}. Is this coordinator running already?") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_a_connection_for_each_site() -> None:
    with suppress(ImportError, ValueError, OSError):
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _enrol(gateway: Gateway, party: Coordinator, note: Note) -> None:
    keys = party.keys()
    gateway.enrol(party.sites, party.names_by_key())
    write_atomically(party.folder / PEERS, peers_file(keys))
    if lacking := [name for name in party.sites if name not in keys]:
        note(
            f"No key has been registered for {', '.join(lacking)}. When a site sends its "
            "node.key.pub, give it to `fedloom deploy` with --add NAME --key FILE."
        )


async def _watch(gateway: Gateway, folder: Path, note: Note) -> None:
    """Sites come and go with no restart: `deploy` writes the manifest anew for each change."""
    known = None
    while True:
        gateway.mail.sweep()
        try:
            if known != (known := (folder / MANIFEST).stat().st_mtime_ns) and isinstance(
                party := read_deployment(folder), Coordinator
            ):
                _enrol(gateway, party, note)
        except (InputError, OSError) as error:
            note(f"The sites stay as they were. {error}")
        await asyncio.sleep(1)
