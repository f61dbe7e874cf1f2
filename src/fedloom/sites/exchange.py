"""Asking sites, and waiting for them: until all have answered, or until the deadline."""

import math
import secrets
import time
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from fedloom.errors import RunError
from fedloom.experiment.hosts import Launch
from fedloom.experiment.settings import SiteSettings
from fedloom.sites.assembly import recipe_of
from fedloom.sites.protocol import Rejected, Reply, Request

T = TypeVar("T")
_MOST_TRIES, _QUIET_SECONDS = 3, 30
_APPROVAL_SECONDS = 15
"""The longest pause before a site is asked again whether it has approved."""


class Relay(Protocol):
    """Carries bytes. It knows a site by its key, and never by what a message claims."""

    def online(self) -> Collection[str]:
        """The sites that are connected, and not still at work on a request that was withdrawn."""

    def push(self, site: str, run: str, data: bytes, most_bytes: int) -> str:
        """Send a message whose reply may have about ``most_bytes``, and return its id."""

    def pull(self, ids: Collection[str]) -> list[tuple[str, str | None, bytes | None]]:
        """After a short wait, the replies so far: each one's id, sender and content.

        A failed delivery has no sender, and a reply that was too large has no content.
        """

    def withdraw(self, ids: Collection[str]) -> None: ...


@dataclass
class _Asked:
    """One site's share of an exchange."""

    order: Mapping[str, Any]
    ticket: str = field(default_factory=lambda: secrets.token_hex(16))
    id: str = ""
    """Of the message that is under way."""
    failures: int = 0
    approval: str = ""
    """What the site has yet to approve."""
    not_before: float = 0.0


class Exchange:
    def __init__(
        self, launch: Launch, relay: Relay, run: str, departed: Collection[str] = ()
    ) -> None:
        """The ``departed`` sites have been removed from the deployment, and are never asked."""
        self._launch, self._relay, self._run, self.departed = launch, relay, run, departed
        self._settings = settings = launch.experiment.sites or SiteSettings()
        self._recipe = recipe_of(launch.experiment, launch.world)
        self.recipe = self._recipe.digest()
        usual = max(64 << 20, 16 * len(self._recipe.start))
        self.most_bytes = int(settings.largest_message * 1e6) if settings.largest_message else usual
        self._note, self._briefed = launch.observer.note, set[str]()
        self._gone: dict[str, float] = {}
        """The sites that gave no answer last time, each with the end of the wait for its return."""
        self._missed: dict[str, list[int]] = {}

    def ask(
        self,
        orders: Mapping[str, Mapping[str, Any]],
        check: Callable[[str, Reply], T],
        round: int,
        purpose: str,
        everyone: bool = False,
    ) -> tuple[dict[str, T], dict[str, str]]:
        """The checked answers, and for each site that gave none, the reason."""
        deadline, start, told = self._settings.deadline, time.monotonic(), False
        waiting = {name: _Asked(own) for name, own in orders.items() if name not in self.departed}
        missed = {name: "It has left the deployment" for name in orders if name not in waiting}
        count, answers = len(waiting), dict[str, T]()
        needed = count if everyone else math.ceil(self._settings.quorum * count - 1e-9)
        while waiting and (left := deadline - ((now := time.monotonic()) - start)) > 0:
            self._send(waiting, round, purpose)
            sent = {own.id: name for name, own in waiting.items() if own.id}
            hoped = any(
                own.approval or self._gone.get(n, math.inf) > now for n, own in waiting.items()
            )
            if not (sent or hoped) and len(answers) >= needed:
                break
            for id, sender, data in self._relay.pull(list(sent)):
                if (name := sent.pop(id, None)) is None:
                    continue
                if data and sender == name:
                    self._launch.ledger.relay(round, purpose, name, "up", len(data))
                try:
                    if (reply := self._received(name, waiting[name], sender, data, start)) is None:
                        continue
                    if reply.problem:
                        missed[name] = reply.problem
                    else:
                        answers[name] = check(name, reply)
                except Rejected as error:
                    missed[name] = f"Its message was dropped: {error}"
                del waiting[name]
            if waiting and not told and deadline - left > _QUIET_SECONDS:
                told = True
                self._note(f"Waiting up to {left:.0f} s more for {', '.join(waiting)}.")
        missed |= self._given_up(waiting) if waiting else {}
        self._remember(answers.keys(), missed.keys(), round if purpose == "training" else None)
        if len(answers) < needed:
            raise RunError(
                f"Only {len(answers)} of {count} sites answered in the {purpose} of round "
                f"{round}, and {needed} must. {reasons(missed)} Run again to resume."
                if round
                else f"Every site must accept the run and read its data first. {reasons(missed)}"
            )
        return {name: answers[name] for name in orders if name in answers}, missed

    def _send(self, waiting: Mapping[str, _Asked], round: int, purpose: str) -> None:
        now = time.monotonic()
        due = [name for name, own in waiting.items() if not own.id and own.not_before <= now]
        online = self._relay.online() if due else ()
        for name in (name for name in due if name in online):
            data = Request(
                ticket=waiting[name].ticket,
                run=self._run,
                recipe_digest=self.recipe,
                recipe=None if name in self._briefed else self._recipe,
                missed=self._missed.get(name, [])[-100:],
                **waiting[name].order,
            ).pack()
            waiting[name].id = self._relay.push(name, self._run, data, self.most_bytes)
            self._launch.ledger.relay(round, purpose, name, "down", len(data))

    def _received(
        self, name: str, asked: _Asked, sender: str | None, data: bytes | None, start: float
    ) -> Reply | None:
        """``None`` if the site is to be asked again."""
        asked.id = ""
        if sender != name:
            asked.failures += 1
            if asked.failures < _MOST_TRIES:
                return None
            return Reply(ticket=asked.ticket, problem="Its node fails")
        if not (reply := self._opened(data, asked.ticket)).waiting:
            asked.approval = ""
            return reply
        if not asked.approval:
            self._note(f"Site {name} must approve {reply.waiting} first, with `fedloom approve`.")
        now, asked.approval = time.monotonic(), reply.waiting
        asked.not_before = now + min(_APPROVAL_SECONDS, 0.1 + (now - start) / 2)
        return None

    def _given_up(self, waiting: Mapping[str, _Asked]) -> dict[str, str]:
        online, deadline, reasons = self._relay.online(), self._settings.deadline, {}
        self._relay.withdraw([own.id for own in waiting.values() if own.id])
        for name, own in waiting.items():
            if own.approval:
                reasons[name] = f"It has not yet approved {own.approval}"
            elif name in online:
                self._gone[name], reasons[name] = 0, f"It gave no answer in {deadline:g} s"
            elif name in self._gone and not own.id:
                reasons[name] = "It is offline, or still at work on an earlier request"
            else:
                rejoin = self._settings.rejoin
                self._gone[name], reasons[name] = time.monotonic() + rejoin, "It is offline"
                self._note(
                    f"Site {name} is offline. For {rejoin:g} s more (sites.rejoin), each exchange "
                    "waits for it. After that, the run goes on at the others' pace."
                )
        return reasons

    def _remember(self, answered: Set[str], missed: Set[str], round: int | None) -> None:
        self._briefed = (self._briefed | answered) - missed
        for name in answered:
            self._missed.pop(name, None)
            if self._gone.pop(name, 0):
                self._note(f"Site {name} is back.")
        for name in missed:
            if round is not None and round not in self._missed.setdefault(name, []):
                self._missed[name].append(round)

    def _opened(self, data: bytes | None, ticket: str) -> Reply:
        if data is None or len(data) > self.most_bytes:
            raise Rejected(f"it is over the {self.most_bytes:,} bytes of sites.largest_message")
        reply = Reply.unpack(data)
        if reply.ticket != ticket and not reply.problem:
            raise Rejected("it answers another request")
        return reply


def reasons(missed: Mapping[str, str]) -> str:
    return " ".join(f"Site {name}: {reason}." for name, reason in sorted(missed.items()))
