"""A run's way to its coordinator: a port on loopback, and a key that only its owner can read."""

import logging
import ssl
import time
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any

from fedloom.errors import InputError, RunError, require_extra
from fedloom.runtimes.addresses import answers, parse_address, require_answer
from fedloom.sites.deployment import CONTROL_KEY, Coordinator, read_deployment
from fedloom.sites.host import SiteHost

_log = logging.getLogger(__name__)
_CALL_SECONDS, _START_SECONDS = 600, 30
_STOPPED = "The coordinator has stopped. Start `fedloom serve` again, and run again to resume."


def flower_host(address: str) -> SiteHost:
    require_extra("A deployment", "flower", "flwr")
    wanted = "the coordinator's folder, which `fedloom deploy` writes"
    if ":" in address and not Path(address).exists():
        require_answer(*parse_address(address, wanted), f"For Flower, give {wanted}.")
    if not address or not Path(address).is_dir():
        raise InputError(f"--address: give {wanted}. It holds the certificate and the sites' keys.")
    folder = Path(address) / "coordinator"
    coordinator = read_deployment(folder if folder.is_dir() else Path(address))
    if not isinstance(coordinator, Coordinator):
        raise InputError(f"--address: {address} is a site's folder. Give {wanted}.")
    _wait_for(coordinator)
    token = _token(coordinator)
    return SiteHost(list(coordinator.sites), lambda: closing(Control(coordinator, token)))


def _wait_for(coordinator: Coordinator) -> None:
    address = "127.0.0.1", coordinator.control_port
    if answers(*address):
        return
    _log.warning("Waiting up to %d s for the coordinator, which may be starting.", _START_SECONDS)
    end = time.monotonic() + _START_SECONDS
    while time.monotonic() < end:
        time.sleep(0.2)
        if answers(*address):
            return
    require_answer(*address, f"Start the coordinator with: fedloom serve {coordinator.folder}")


def _token(coordinator: Coordinator) -> str:
    try:
        return (coordinator.folder / CONTROL_KEY).read_text("ascii")
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be read: {error.strerror}. Only the user who runs "
            f"`fedloom serve {coordinator.folder}`, with this fedloom, can submit runs."
        ) from None


class Control:
    """The `Relay` of real deployments."""

    def __init__(self, coordinator: Coordinator, token: str | None = None) -> None:
        import httpx

        self._host = parse_address(coordinator.address, "the coordinator")[0]
        self._sites: dict[str, str] = {}
        self._client = httpx.Client(
            base_url=f"https://127.0.0.1:{coordinator.control_port}/control/",
            headers={"authorization": f"Bearer {token or _token(coordinator)}"},
            verify=ssl.create_default_context(cafile=coordinator.folder / "ca.crt"),
            timeout=_CALL_SECONDS,
            trust_env=False,
        )

    def status(self) -> dict[str, dict[str, Any]]:
        return dict(self._call("status").json())

    def online(self) -> Collection[str]:
        return {name for name, own in self.status().items() if own["connected"] and not own["late"]}

    def push(self, site: str, run: str, data: bytes, most_bytes: int) -> str:
        query = {"site": site, "run": run, "most": most_bytes}
        id = str(self._call("push", params=query, content=data).json())
        self._sites[id] = site
        return id

    def pull(self, ids: Collection[str]) -> list[tuple[str, str | None, bytes | None]]:
        from fedloom.sites.gateway import LOST, TOO_LARGE

        found = []
        for id in self._call("settled", json=list(ids)).json():
            taken, site = self._call("take", params={"id": id}), self._sites.pop(id)
            content = None if taken.status_code == TOO_LARGE else taken.content
            found.append((id, None if taken.status_code == LOST else site, content))
        return found

    def withdraw(self, ids: Collection[str]) -> None:
        self._call("withdraw", json=[id for id in ids if self._sites.pop(id, None)])

    def close(self) -> None:
        self._client.close()

    def _call(self, name: str, **options: Any) -> Any:
        import httpx

        try:
            # The certificate shows that this port is the coordinator's, and not another user's.
            answer = self._client.post(name, extensions={"sni_hostname": self._host}, **options)
        except httpx.TransportError:
            raise RunError(_STOPPED) from None
        if answer.status_code == httpx.codes.FORBIDDEN or answer.is_server_error:
            raise RunError(_STOPPED)
        return answer
