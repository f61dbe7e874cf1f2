"""What a real site keeps from the coordinator, and a simulated client has no need of."""

from typing import Protocol

from fedloom.engine.releases import Entry, ReleaseLog

SIGNATURE = 132
"""Bytes. Simulated clients send as many zeros, so that their traffic is that of sites."""


class Custody(Protocol):
    @property
    def log(self) -> ReleaseLog:
        """The site's own, which the coordinator cannot roll back."""

    def spend(self, entry: Entry) -> None:
        """Record steps of DP-SGD before they are taken. The site's lifetime budget may refuse."""

    def sign(self, text: bytes) -> bytes: ...

    def verify(self, site: str, text: bytes, signature: bytes) -> bool: ...
