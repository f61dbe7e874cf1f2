"""A site's own log of one private run, and its identity in it."""

from collections.abc import Callable
from pathlib import Path

from fedloom.engine.releases import COPIES, Entry, ReleaseLog
from fedloom.errors import InputError, RunError
from fedloom.sites.gate import Gate
from fedloom.sites.identity import Identity


class SiteCustody:
    def __init__(
        self, run: Path, identity: Identity | None, gate: Gate | None, note: Callable[[str], None]
    ) -> None:
        """The log is begun only where none can have been lost."""
        self._identity, self._gate = identity, gate
        if not any((run / "states").iterdir()) and not any((run / n).exists() for n in COPIES):
            ReleaseLog.create(run, {}, ())
        try:
            self.log = ReleaseLog(run, 0, note)
        except RunError as error:
            raise InputError(f"privacy: {error}") from None

    def spend(self, entry: Entry) -> None:
        if self._gate:
            self._gate.spend(entry)
        self.log.record(entry)

    def sign(self, text: bytes) -> bytes:
        assert self._identity is not None
        return self._identity.sign(text)

    def verify(self, site: str, text: bytes, signature: bytes) -> bool:
        return self._identity is not None and self._identity.verify(site, text, signature)
