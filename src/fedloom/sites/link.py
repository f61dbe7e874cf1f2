"""A site's calls to its coordinator, and what to do when one fails."""

import os
import ssl
from base64 import b64encode
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.common.constant import TIMESTAMP_HEADER
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message
from google.protobuf.message import DecodeError

from fedloom.errors import InputError
from fedloom.runtimes.addresses import is_loopback, parse_address
from fedloom.sites import fleet
from fedloom.sites.deployment import Member

_PATIENCE = httpx.Timeout(2 * fleet.POLL_SECONDS, connect=fleet.POLL_SECONDS)
"""For each read and write, so a slow transfer takes as long as it needs."""


class Broken(Exception):
    """The text names the cause and its remedy."""

    def __init__(self, subject: str, text: str, status: int = 0) -> None:
        super().__init__(text)
        self.subject, self.status = subject, status


class Link:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._key: Any = load_ssh_private_key((member.folder / "node.key").read_bytes(), None)
        host = parse_address(member.address, "the coordinator")[0]
        proxies = {} if is_loopback(host) or proxy_bypass(host) else getproxies()
        proxy = proxies.get("https") or proxies.get("all")
        proxy = proxy and ("://" not in proxy) * "http://" + proxy
        self.proxy = proxy and urlsplit(proxy).netloc.rpartition("@")[2]
        """Without its password."""
        self.headers = httpx.Headers()
        """Of the latest answer."""
        self.certificate: dict[str, Any] = {}
        try:
            self._client = httpx.Client(
                base_url=f"https://{member.address}",
                verify=ssl.create_default_context(cafile=member.folder / "ca.crt"),
                timeout=_PATIENCE,
                limits=httpx.Limits(keepalive_expiry=30),
                proxy=proxy,
                trust_env=False,
            )
        except (ValueError, ImportError, httpx.InvalidURL):
            raise InputError(
                f"HTTPS_PROXY: {self.proxy} is no HTTP proxy. {self._bypass}"
            ) from None

    @property
    def clock_ahead(self) -> float | None:
        """Seconds by which this machine's clock is ahead of the coordinator's, to about one."""
        try:
            theirs = parsedate_to_datetime(self.headers.get("date", ""))
            return (datetime.now(UTC) - theirs).total_seconds() - 1
        except (ValueError, TypeError):
            return None

    def call(self, name: str, request: Any, kind: Any) -> Any:
        """``kind`` is the class of the answer."""
        stamp, address = datetime.now(UTC).isoformat(), self._member.address
        headers = {
            "content-type": "application/protobuf",
            fleet.VERSION_HEADER: fleet.OWN_VERSION,
            TIMESTAMP_HEADER: stamp,
            FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(self.public_key).decode(),
            FLEET_HTTP_SIGNATURE_HEADER: b64encode(
                sign_message(self._key, stamp.encode())
            ).decode(),
        }
        content, path = request.SerializeToString(), fleet.path_of(name)
        try:
            with self._client.stream("POST", path, content=content, headers=headers) as answer:
                secured = answer.extensions["network_stream"].get_extra_info("ssl_object")
                self.headers, self.certificate = answer.headers, secured.getpeercert()
                body = answer.read()
        except httpx.TransportError as error:
            raise self._unreachable(error) from None
        if answer.status_code != httpx.codes.OK:
            raise self._refused(answer.status_code)
        try:
            return kind.FromString(body)
        except DecodeError:
            raise Broken("connection", f"What answers at {address} is no coordinator.") from None

    @property
    def public_key(self) -> bytes:
        return bytes(public_key_to_bytes(self._key.public_key()))

    def close(self) -> None:
        self._client.close()

    @property
    def _bypass(self) -> str:
        host = self._member.address.partition(":")[0]
        return f"To connect directly, add {host} to NO_PROXY."

    def _unreachable(self, error: Exception) -> Broken:
        address, cause = self._member.address, _first_cause(error)
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, _INTERRUPTED):
            problem = getattr(cause, "verify_message", "it does not speak TLS").rstrip(".")
            remedy = "Is the address right, and this folder of the same deployment?"
            if "expired" in problem or "not yet valid" in problem:
                remedy = "If this machine's date is right, the coordinator must renew it."
            elif self.proxy:
                remedy += f" The proxy {self.proxy} must pass this connection on unopened."
            authority = self._member.folder / "ca.crt"
            text = f"What answers at {address} does not match {authority}: {problem}. {remedy}"
            return Broken("certificate", text)
        said = (os.strerror(n) if (n := getattr(cause, "errno", 0) or 0) > 0 else str(cause)) or "?"
        if self.proxy:
            text = f"The proxy {self.proxy} does not get through to {address} ({said})."
            return Broken("proxy", f"{text} It must allow CONNECT to that port. {self._bypass}")
        return Broken(
            "connection",
            f"Nothing answers at {address} ({said}). Is the coordinator running, and does the "
            "firewall allow that port? Behind a proxy, set HTTPS_PROXY.",
        )

    def _refused(self, status: int) -> Broken:
        address, ahead = self._member.address, self.clock_ahead
        if status == fleet.WRONG_CLOCK:
            return Broken("clock", clock_problem(ahead or 0), status)
        if status == fleet.UNKNOWN_KEY:
            return Broken(
                "key",
                f"The coordinator refuses this node: it does not know its key. Send it "
                f"{self._member.folder / 'node.key.pub'}, or ask whether the site was removed.",
                status,
            )
        if status == fleet.REPLACED:
            text = f"Another process has connected as {self._member.name}. Run only one."
            return Broken("key", text, status)
        if status == fleet.NOT_ACTIVE:
            return Broken("connection", "The coordinator has started again.", status)
        text = f"{address} answers with HTTP status {status}. Does it run the same fedloom?"
        return Broken("connection", text, status)


_INTERRUPTED = ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError


def clock_problem(ahead: float) -> str:
    way = "ahead of" if ahead > 0 else "behind"
    return (
        f"This machine's clock is {abs(ahead):,.0f} s {way} the coordinator's, which allows "
        f"{fleet.CLOCK_SECONDS} s. Set both by a time server, as with: timedatectl set-ntp true"
    )


def _first_cause(error: BaseException) -> BaseException:
    earlier = error.__cause__ or error.__context__
    return _first_cause(earlier) if earlier else error
