"""The coordinator's mailboxes. A request waits in one until its site has answered it.

So a site that has lost its link, or has started again, is simply handed the request once more.
Everything here runs in one event loop, and nothing is written to disk but the log.
"""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fedloom.sites.fleet import CHUNK, HEARTBEAT_SECONDS, POLL_SECONDS, chunks_of, name_of

_SILENT_SECONDS = POLL_SECONDS + HEARTBEAT_SECONDS
_LEASE_SECONDS = 120
"""A request is dropped when its run has not asked after it for so long."""


@dataclass
class Delivery:
    id: str
    site: str
    run: str
    chunks: list[tuple[str, memoryview]]
    sha256: str
    most_bytes: int
    renewed: float = field(default_factory=time.monotonic)
    handed: bool = False
    expected: list[str] = field(default_factory=list)
    received: dict[str, bytes] = field(default_factory=dict)
    done: bool = False
    reply: bytes | None = None
    """``None`` when it is done means that the reply was too large to take."""


@dataclass
class Mailbox:
    node: int = 0
    """The number of the site's latest connection."""
    version: str = ""
    seen: float | None = None
    since: float | None = None
    """When the site's present connection began. Both are seconds of the calendar's clock."""
    working_on: Delivery | None = None
    deliveries: dict[str, Delivery] = field(default_factory=dict)
    news: asyncio.Event = field(default_factory=asyncio.Event)


class Mailboxes:
    def __init__(self, record: Callable[..., object]) -> None:
        """``record`` takes an event and its fields, for the log."""
        self.boxes: dict[str, Mailbox] = {}
        self._record, self._every = record, dict[str, Delivery]()
        self._answered = asyncio.Event()

    def enrol(self, names: Collection[str]) -> None:
        for name in [name for name in self.boxes if name not in names]:
            self.withdraw(list(self.boxes[name].deliveries))
            self._record("removed", site=name)
            del self.boxes[name]
        self.boxes = {name: self.boxes.get(name) or Mailbox() for name in names}

    def heard(self, site: str) -> None:
        box, now = self.boxes[site], time.time()
        if box.since is None:
            away = {} if box.seen is None else {"away": f"{now - box.seen:.0f} s"}
            self._record("connected", site=site, version=box.version, **away)
        box.seen, box.since = now, box.since or now

    def part(self, site: str, reason: str) -> None:
        if (box := self.boxes[site]).since is not None:
            box.since = box.working_on = None
            self._record("disconnected", site=site, reason=reason)

    def sweep(self) -> None:
        for site, box in self.boxes.items():
            if box.seen and time.time() - box.seen > _SILENT_SECONDS:
                self.part(site, f"it has been silent for {_SILENT_SECONDS} s")
        old = time.monotonic() - _LEASE_SECONDS
        self.withdraw([id for id, each in self._every.items() if each.renewed < old])

    def status(self) -> dict[str, dict[str, Any]]:
        """A site is ``late`` while it works on a request that nobody waits for any more."""
        return {
            site: {
                "connected": box.since is not None,
                "since": box.since,
                "last_heard": box.seen,
                "version": box.version,
                "run": box.working_on and box.working_on.run,
                "late": bool(box.working_on and box.working_on.id not in self._every),
            }
            for site, box in self.boxes.items()
        }

    def post(self, site: str, run: str, data: bytes, most_bytes: int) -> str:
        id = secrets.token_hex(32)
        if box := self.boxes.get(site):
            digest = hashlib.sha256(data).hexdigest()
            delivery = Delivery(id, site, run, chunks_of(data), digest, most_bytes)
            box.deliveries[id] = self._every[id] = delivery
            box.news.set()
        return id

    def withdraw(self, ids: Collection[str]) -> list[Delivery]:
        found = [self._every.pop(id) for id in ids if id in self._every]
        for each in found:
            self.boxes[each.site].deliveries.pop(each.id, None)
        return found

    async def settled(self, ids: Collection[str], seconds: float) -> list[str]:
        """Those that are answered or lost. If there are none, it waits a little for one."""

        def found() -> list[str]:
            return [id for id in ids if id not in self._every or self._every[id].done]

        for each in filter(None, map(self._every.get, ids)):
            each.renewed = time.monotonic()
        if not found():
            await _wait(self._answered, seconds)
        return found()

    async def next_for(self, site: str) -> Delivery | None:
        box = self.boxes[site]
        box.working_on = None
        if not box.deliveries:
            await _wait(box.news, POLL_SECONDS)
        return next(iter(box.deliveries.values()), None)

    def chunk(self, site: str, name: str) -> bytes | None:
        box = self.boxes[site]
        for each in box.deliveries.values():
            if (chunk := dict(each.chunks).get(name)) is not None:
                box.working_on = each
                if not each.handed:
                    each.handed, size = True, sum(len(view) for _, view in each.chunks)
                    self._record("request", site=site, run=each.run, down=size, sha256=each.sha256)
                return bytes(chunk)
        return None

    def announce(self, site: str, id: str, names: list[str]) -> list[str]:
        """The chunks of a reply that are still wanted."""
        self.boxes[site].working_on = None
        if (delivery := self.boxes[site].deliveries.get(id)) is None:
            return []
        if (len(names) - 1) * CHUNK >= delivery.most_bytes:
            self._finish(delivery, None)
            return []
        delivery.expected = names
        delivery.received = {n: delivery.received[n] for n in names if n in delivery.received}
        self._finish_if_whole(delivery)
        return [name for name in dict.fromkeys(names) if name not in delivery.received]

    def receive(self, site: str, id: str, chunk: bytes) -> bool:
        delivery, name = self.boxes[site].deliveries.get(id), name_of(chunk)
        if delivery is None or name not in delivery.expected:
            return False
        delivery.received[name] = chunk
        self._finish_if_whole(delivery)
        return True

    def _finish_if_whole(self, delivery: Delivery) -> None:
        if delivery.received.keys() == set(delivery.expected):
            self._finish(delivery, b"".join(map(delivery.received.__getitem__, delivery.expected)))

    def _finish(self, delivery: Delivery, reply: bytes | None) -> None:
        delivery.done, delivery.reply, delivery.chunks = True, reply, []
        del self.boxes[delivery.site].deliveries[delivery.id]
        told = {"dropped": "it is too large"} if reply is None else {"up": len(reply)}
        digest = {} if reply is None else {"sha256": name_of(reply)}
        self._record("reply", site=delivery.site, run=delivery.run, **told, **digest)
        self._answered.set()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    event.clear()
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
