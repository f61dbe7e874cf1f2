"""A site's reply as the engine's own types, or `Rejected`. Nothing in it is trusted."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedloom.data.profile import DIGITS, Profile, Variable
from fedloom.engine.channels import Channel, Sum
from fedloom.engine.codec import CodecError, decode, settled
from fedloom.engine.forms import expected_form, misfit
from fedloom.engine.node import Node
from fedloom.engine.steps import Letter, Outcome, Steps, Turn
from fedloom.engine.sums import times
from fedloom.engine.world import World
from fedloom.evaluation.by_site import SiteResult
from fedloom.experiment.results import reserved
from fedloom.sites.protocol import Posted, Rejected, StepReply
from fedloom.tasks.metric import Statistic
from fedloom.tasks.task import Stats, Task


def checked_step(
    world: World,
    job: Steps,
    turn: Turn,
    reply: StepReply | None,
    most_bytes: int,
    unchecked: Callable[[Channel], None],
) -> tuple[Outcome, list[Letter]]:
    """``unchecked`` hears of a channel whose form the method has not declared."""
    if reply is None:
        raise Rejected("it is not the reply to a step")
    if taken := reserved(world.dataset.task) & reply.logged.keys():
        raise Rejected(f"it logs a value under the name '{min(taken)}'")
    client, method = Node(world, turn.name, job.clock, None, turn.inbox), world.actors[job.method]
    letters, addressed = [], set()
    for posted in reply.letters:
        letter = _letter(client, world, posted, most_bytes)
        channel, (payload, _) = letter.channel, letter.content
        for receiver in letter.receivers:
            if (channel, receiver) in addressed:
                raise Rejected(f"it sends twice to one receiver on '{channel.name}'")
            addressed.add((channel, receiver))
        if (form := expected_form(world, method, client, channel, payload)) is ...:
            unchecked(channel)
        elif problem := misfit(payload, form, channel.name):
            raise Rejected(problem)
        letters.append(letter)
    outcome = Outcome(turn.position, turn.name, set(reply.read), dict(reply.logged))
    outcome.spent = reply.spent.model_dump(exclude_none=True) if reply.spent else None
    return replace(outcome, losses=list(reply.losses), finite=reply.finite), letters


def _letter(client: Node, world: World, posted: Posted, most_bytes: int) -> Letter:
    channels = world.channels
    if posted.channel >= len(channels):
        raise Rejected("it uses a channel that the method does not have")
    channel, links = channels[posted.channel], {world.topology.parents.get(client.name)}
    if not posted.receivers or set(posted.receivers) - links - set(client.neighbours):
        raise Rejected(f"it sends on '{channel.name}' to a node that it has no link to")
    try:
        (payload, weight), finite = settled(decode(posted.content, most_values=most_bytes // 4))
        if type(weight) not in (int, float) or not 0 <= weight < 1 << 40:
            raise Rejected(f"its weight on '{channel.name}' is out of range")
        finite = finite and (not isinstance(channel, Sum) or settled(times(payload, weight))[1])
    except (CodecError, TypeError, ValueError, OverflowError, RecursionError):
        raise Rejected(f"its content on '{channel.name}' is malformed or too large") from None
    if not finite:
        raise Rejected(f"its content on '{channel.name}' is not finite")
    return Letter(channel, tuple(posted.receivers), len(posted.content), (payload, weight))


def checked_stats(sent: bytes, task: Task) -> Stats:
    try:
        return task.received(decode(sent, most_values=0))
    except (CodecError, TypeError, IndexError, KeyError, RuntimeError, OverflowError):
        raise Rejected("its scores have the wrong shape") from None
    except ValueError as error:
        raise Rejected(f"its scores {error}") from None


def checked_result(result: SiteResult, task: Task) -> SiteResult:
    for name, own in result.metrics.items():
        floor, ceiling = task.bounds(name)
        ends = [end for end in (own.low, own.high) if end is not None]
        order = [floor, *ends[:1], own.value, *ends[1:], ceiling]
        if name not in task.by_site or len(ends) == 1 or any(np.diff(order) < -1e-3):
            raise Rejected("its intervals are not of the task's metrics, or are out of range")
    counted = result.predicted is not None and sum(result.class_counts or ()) == result.samples
    if counted != task.binary or (result.class_counts and not counted):
        raise Rejected("its class counts do not add up")
    return result


def checked_profile(profile: Profile | None, described: list[Variable]) -> Profile:
    if profile is None or len(profile.columns) not in (0, len(described)) or not profile.rows[0]:
        raise Rejected("it does not describe the agreed columns")
    for column, (_, categories, _) in zip(profile.columns, described, strict=False):
        counts = column.counts or []
        fits = len(counts) == len(categories) if categories else len(counts) in (0, len(DIGITS))
        fits &= bool(column.slices) == (column.mean is not None) == (column.sd is not None)
        fits &= not (counts and column.slices)
        told = bool(column.slices) or any(low for low, _ in counts)
        fits &= told or column.known[0] <= 1
        fits &= column.known[0] > 0 or not told
        ranges = column.missing, column.known, *counts
        if not fits or any(low > high or low > profile.rows[1] for low, high in ranges):
            raise Rejected("its description of a column does not add up")
    return profile


def checked_local(metrics: dict[str, float], task: Task) -> dict[str, float]:
    for name, value in metrics.items():
        low, high = task.statistics.get(name, Statistic).limits
        if name not in task.directions or not low - 1e-9 <= value <= high + 1e-9:
            raise Rejected("its local metrics are not the task's, or are out of range")
    return metrics
