"""The coordinator's runtime: each client's steps run at its site, and all others here."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from fedloom.engine.channels import Channel
from fedloom.engine.parcel import Parcel
from fedloom.engine.steps import Letter, Outcome, Outcomes, Steps, Turn
from fedloom.engine.world import World
from fedloom.errors import RunError
from fedloom.experiment.hosts import Launch
from fedloom.sites.checks import checked_step
from fedloom.sites.exchange import Exchange
from fedloom.sites.protocol import Reply, StepOrder

T = TypeVar("T")
_KEPT_ROUNDS = 4
"""A resumed run goes back to one of the last two checkpoints, or to before the finishing steps."""


def state_name(receipt: Parcel | None) -> str | None:
    """In place of a site's state, the coordinator holds its name and the rounds of the last few."""
    return None if receipt is None else str(receipt.open()["name"])


class SiteRuntime:
    device = "the sites' own"

    def __init__(self, launch: Launch, exchange: Exchange) -> None:
        self._world, self._observer, self._exchange = launch.world, launch.observer, exchange
        self.workers = len(launch.world.clients.names)
        self._unchecked: set[Channel] = set()

    def map(self, jobs: Sequence[Callable[[World], T]]) -> list[T]:
        """The jobs are shares of one phase. They become one exchange, and so one result."""
        shares: Any = jobs
        outcomes: Any = self._phase(replace(shares[0], turns=[t for s in shares for t in s.turns]))
        return [outcomes]

    def _phase(self, job: Steps) -> Outcomes:
        world, absent = self._world, self._world.topology.absent(job.clock.overall)
        remote = {
            turn.name: turn
            for turn in job.turns
            if turn.attends and turn.name in world.clients.train and turn.name not in absent
        }
        orders, trainers = {name: self._order(job, turn) for name, turn in remote.items()}, {}

        def check(name: str, reply: Reply) -> tuple[Outcome, list[Letter]]:
            turn, most = remote[name], self._exchange.most_bytes
            outcome, letters = checked_step(
                world, job, turn, reply.step, most, self._tell_unchecked
            )
            assert reply.step is not None
            trainers.update(reply.step.trainers)
            if reply.step.has_state:
                rounds = sorted({*_rounds(turn), job.clock.overall})[-_KEPT_ROUNDS:]
                outcome.state = Parcel({"name": orders[name].result, "rounds": rounds})
            return outcome, letters

        asked = {name: {"step": order} for name, order in orders.items()}
        done, missed = self._exchange.ask(asked, check, job.clock.overall, "training")
        here = [t._replace(attends=False) if t.name in missed else t for t in job.turns]
        rest = list(replace(job, turns=[t for t in here if t.name not in done]).performed(world))
        for outcome, _ in rest:
            outcome.missed = missed.get(outcome.name, "")
        try:
            return job.collected(world, [*done.values(), *rest])._replace(trainers=trainers)  # type: ignore[arg-type]
        except (TypeError, ValueError, KeyError) as error:
            raise RunError(
                f"The sites' messages cannot be added up: {error}. Declare their forms in the "
                "method's uploads, so that a wrong one is dropped."
            ) from None

    def _order(self, job: Steps, turn: Turn) -> StepOrder:
        return StepOrder(
            recipe=self._exchange.recipe,
            clock=tuple(job.clock),  # type: ignore[arg-type]
            method=job.method,
            step=job.step,
            repeat=job.repeat,
            arguments=json.dumps(job.arguments),
            inbox={
                channel: {sender: parcel.data() for sender, parcel in letters.items()}
                for channel, letters in turn.inbox.items()
            },
            state=state_name(turn.state),
            keep_from=min(_rounds(turn), default=0),
        )

    def _tell_unchecked(self, channel: Channel) -> None:
        if channel not in self._unchecked and channel.form != "protocol":
            self._unchecked.add(channel)
            self._observer.note(
                f"The method's uploads do not declare '{channel.name}', so only its size and "
                "finiteness are checked."
            )


def _rounds(turn: Turn) -> list[int]:
    return [] if turn.state is None else list(turn.state.open()["rounds"])
