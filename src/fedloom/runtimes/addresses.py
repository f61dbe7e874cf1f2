"""What is checked before another machine is used, so that a mistake shows at once."""

import ipaddress
import re
import socket

from fedloom.errors import InputError

_ADDRESS = re.compile(r"([A-Za-z0-9][A-Za-z0-9.-]{0,252}):([0-9]{1,5})")


def parse_address(address: str, what: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address)
    if not found or not 0 < int(found[2]) < 1 << 16:
        raise InputError(
            f"--address: give HOST:PORT of {what}" + f", not '{address}'" * bool(address)
        )
    return found[1], int(found[2])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def can_be_reached(host: str) -> bool:
    """False for 0.0.0.0, at which one can only listen, and for a mistyped address or name."""
    try:
        return not ipaddress.ip_address(host).is_unspecified
    except ValueError:
        labels = host.removesuffix(".").split(".")
        return all(0 < len(label) < 64 for label in labels) and not labels[-1].isdigit()


def answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=3).close()
    except (OSError, UnicodeError):
        return False
    return True


def require_answer(host: str, port: int, remedy: str) -> None:
    if not answers(host, port):
        raise InputError(f"--address: nothing answers at {host}:{port}. {remedy}")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
