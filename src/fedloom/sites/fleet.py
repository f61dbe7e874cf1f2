"""What both ends of Flower's Fleet API agree on. A message is a list of chunks, named by hash."""

import hashlib
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from flwr.proto.message_pb2 import ObjectTree

from fedloom.sites.protocol import VERSION

KIND = "fedloom"
"""The type of fedloom's messages. Any other is that of a Flower app."""
CHUNK = 1 << 22
POLL_SECONDS, HEARTBEAT_SECONDS = 10, 5
"""How long the coordinator holds a site's call for work, and how often a busy site reports."""
CLOCK_SECONDS = 300
"""How far the time that a site signs may be from the coordinator's."""
VERSION_HEADER, OWN_VERSION = "fedloom-version", f"{version('fedloom')} (protocol {VERSION})"
UNKNOWN_KEY, WRONG_CLOCK, REPLACED, NOT_ACTIVE = 401, 412, 409, 410
"""HTTP statuses."""


def path_of(call: str) -> str:
    return f"/v1/fleet/{call}"


def name_of(chunk: bytes | memoryview) -> str:
    return hashlib.sha256(chunk).hexdigest()


def chunks_of(data: bytes) -> list[tuple[str, memoryview]]:
    views = (memoryview(data)[start : start + CHUNK] for start in range(0, len(data), CHUNK))
    return [(name_of(view), view) for view in views]


def tree_of(id: str, names: Iterable[str]) -> Any:
    return ObjectTree(object_id=id, children=[ObjectTree(object_id=name) for name in names])
