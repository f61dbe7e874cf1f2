"""The coordinator's way into Flower: it submits the app, and then talks to its ServerApp."""

import json
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fedloom.errors import InputError, RunError
from fedloom.runtimes.addresses import parse_address, require_answer, require_extra
from fedloom.sites.deployment import Coordinator, read_deployment
from fedloom.sites.host import SiteHost

_POLL_SECONDS, _START_SECONDS, _CALL_SECONDS = 0.5, 120, 600
_LOST = "The SuperLink has stopped. Start `fedloom serve` again, and run again to resume."


def flower_host(address: str) -> SiteHost:
    require_extra("flwr", "flower")
    wanted = "the coordinator's folder, which `fedloom deploy` writes"
    if ":" in address and not Path(address).exists():
        require_answer(*parse_address(address, wanted), f"For Flower, give {wanted}.")
    if not address or not Path(address).is_dir():
        raise InputError(f"--address: give {wanted}. It holds the certificate and the sites' keys.")
    folder = Path(address) / "coordinator"
    coordinator = read_deployment(folder if folder.is_dir() else Path(address))
    if not isinstance(coordinator, Coordinator):
        raise InputError(f"--address: {address} is a site's folder. Give {wanted}.")
    remedy = f"Start the SuperLink with: fedloom serve {coordinator.folder}"
    require_answer("127.0.0.1", coordinator.control_port, remedy)
    return SiteHost(list(coordinator.sites), lambda: _connected(coordinator))


class FlowerRelay:
    def __init__(self, door: Connection, names: dict[str, str]) -> None:
        """``names`` has each site's name by its public key."""
        self._door, self._names = door, names
        self._nodes: dict[str, int] = {}

    def online(self) -> Collection[str]:
        found = {self._names[k]: n for k, n in self._call(["nodes"])[0].items() if k in self._names}
        self._nodes |= found
        return found

    def push(self, site: str, data: bytes, seconds: float) -> str:
        # A message that the SuperLink refuses gets an id that it does not know, and so fails.
        return str(self._call(["push", self._nodes[site], seconds], data)[0] or secrets.token_hex())

    def pull(self, ids: Collection[str]) -> list[tuple[str, str | None, bytes]]:
        time.sleep(_POLL_SECONDS)
        senders = {node: name for name, node in self._nodes.items()}
        replies = [(id, *self._call(["pull", id])) for id in ids]
        return [(id, senders.get(node), data) for id, node, data in replies if node is not None]

    def _call(self, call: list[Any], *contents: bytes) -> tuple[Any, bytes]:
        try:
            for data in json.dumps(call).encode(), *contents:
                self._door.send_bytes(data)
            if not self._door.poll(_CALL_SECONDS):
                raise RunError(_LOST)
            return json.loads(self._door.recv_bytes()), self._door.recv_bytes()
        except (EOFError, ConnectionError):
            raise RunError(_LOST) from None


@contextmanager
def _connected(coordinator: Coordinator) -> Iterator[FlowerRelay]:
    names = coordinator.names_by_key()
    with tempfile.TemporaryDirectory() as private, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := f"{private}/door")
        listener.listen()
        listener.settimeout(_START_SECONDS)
        try:
            coordinator.call(coordinator.submission(path))
            door = Connection(listener.accept()[0].detach())
        except (TimeoutError, subprocess.TimeoutExpired):
            raise RunError(
                f"The SuperLink did not start the app. See {coordinator.folder / 'superlink.log'}. "
                "It must run on this machine, as this user."
            ) from None
    with door:
        yield FlowerRelay(door, names)
