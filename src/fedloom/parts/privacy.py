"""The ``[privacy]`` table, and client-level differential privacy (McMahan et al., 2018)."""

import math
from collections import Counter
from functools import lru_cache
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, PositiveFloat, model_validator

from fedloom.engine.channels import Channel
from fedloom.engine.codec import digest
from fedloom.engine.contract import (
    Context,
    Message,
    Net,
    Node,
    Part,
    Report,
    State,
    Sum,
    Total,
    Weights,
)
from fedloom.engine.guards import Guard
from fedloom.errors import InputError
from fedloom.keys import Key
from fedloom.parts import accounting
from fedloom.parts.record_privacy import RecordPrivacy

_LEAST_DEVIATION = 8
"""From here on, a sum of discrete Gaussians is as private as one (Kairouz et al., 2021)."""


class Privacy(Guard):
    """Client-level differential privacy (DP-FedAvg). Clients are Poisson-sampled and clip their
    updates to an L2 norm. A trusted server adds Gaussian noise to the sum and divides by the
    expected cohort size. Under secure aggregation the clients add the noise, and none is trusted.
    """

    section = "privacy"
    order = "clip"
    forms = ("update", "weights", "other")

    level: Literal["client", "record"] = "client"
    """Who is protected: a whole client, or by DP-SGD each of its samples."""
    clip: PositiveFloat = 1.0
    """The largest L2 norm of one client's update, or of one sample's gradient."""
    noise: PositiveFloat | None = 1.0
    """The deviation of the noise on the sum, as a multiple of clip."""
    epsilon: Annotated[float, Field(ge=0.05, le=1000)] | None = None
    """The budget, at which the run stops. Without noise, that is worked out to last the rounds."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """The delta at which epsilon is stated."""

    @model_validator(mode="after")
    def _with_noise(self) -> Self:
        given = self.noise if "noise" in self.model_fields_set else None
        vars(self)["noise"] = given or (None if self.epsilon else 1.0)
        return self

    def part(self) -> Part:
        if self.level == "client":
            return self
        return RecordPrivacy(**self.model_dump(exclude={"level"}))

    def multiplier(self, context: Context) -> float:
        if self.noise or not self.epsilon:
            return self.noise or 1.0
        rate, rounds = _rate(context), context.rounds
        if _distributed(context):
            rate, rounds = 1.0, accounting.most_rounds(rounds, rate, len(context.clients))
        return _noise_for(self.epsilon, rate, rounds, self.delta)

    def share_of_noise(self, context: Context, scale: float, size: int, survivors: int) -> float:
        """In fixed point, where rounding can lengthen an update by 1 in each of its values."""
        longest = self.clip * scale * (1 + 1e-6) + math.sqrt(size)
        return max(_LEAST_DEVIATION, self.multiplier(context) * longest / math.sqrt(survivors))

    def check(self, context: Context) -> None:
        name, channels = type(context.method).__name__, context.channels
        updates = {channel.name for channel in channels if _is_update(channel)}
        others = [channel.name for channel in channels if channel.form == "other"]
        schema = context.schema
        if context.method.topology != "star" or len(updates) != 1 or others:
            problem = f"it needs one server that hears only model updates, and {name} has not"
        elif others := [p.label() for p in context.parts if p is not self and _breaks_bound(p)]:
            problem = f"its noise is for a plain sum: remove [{'] and ['.join(others)}]"
        elif context.model.batch_norms and context.model.buffers:
            problem = "noise would break BatchNorm's statistics. Use GroupNorm, or no normalisation"
        elif schema.unscaled or "columns" in context.inferred:
            keys = [*context.inferred, *schema.unscaled]
            problem = (
                f"the model's {', '.join(keys)} would be inferred from the clients' data, and "
                f"would give it away. Declare {', '.join(f'data.schema.{key}' for key in keys)}, "
                "from public knowledge"
            )
        else:
            return
        raise InputError(f"privacy: {problem}")

    def notes(self, context: Context, rounds: int | None) -> list[str]:
        notes = weak_delta("privacy.delta", self.delta, len(context.clients))
        log = context.releases
        if log and (begun := log.header["begun_after"]):
            notes.append(
                f"This run kept no release log up to round {begun}. Epsilon holds only if none of "
                "those rounds had been repeated with another result."
            )
        if rounds and (count := _releases(context, rounds).total()) > rounds:
            notes.append(
                f"Epsilon counts {count} releases for {rounds} rounds, because a round that is "
                "repeated with another result, or is not kept, spends budget too."
            )
        return notes

    def cohort(self, net: Net) -> tuple[str, ...]:
        return tuple(name for name in net.clients if _drawn(net.context, net.overall_round, name))

    def attends(self, node: Node) -> bool:
        # The accountant's sampling rate then holds even for a method that calls on other clients.
        return node.stage == "finish" or _drawn(node.context, node.overall_round, node.name)

    def encode(self, node: Node, message: Message, state: State) -> Message:
        again = state.get("round") == node.overall_round
        if not _is_update(message.channel) or node.stage == "finish" or again:
            raise InputError("privacy: a client may send one update a round, and nothing else")
        state["round"] = node.overall_round
        update = message.payload.only(node.model.parameters)
        norm = math.sqrt(sum(float(t.double().square().sum()) for t in update.values()))
        clipped = message.payload.map(torch.zeros_like) | update * (
            self.clip / max(norm, self.clip)
        )
        return Message(message.channel, clipped)

    def decode(self, node: Node, total: Total | None, state: State) -> Total | None:
        """A trusted server releases noise also when nobody has reported."""
        context, parts = node.context, node.part_state
        # A second release would reuse the noise. After a gap, a client could count twice in one.
        if parts.get("released", 0) != node.overall_round - 1 or node.stage == "finish":
            raise InputError("privacy: the server must read the updates just once in every round")
        parts["released"] = node.overall_round
        key, expected = _noise_key(node, total), _rate(context) * len(context.clients)
        if _distributed(context):
            counts = parts.setdefault("rounds by client", {})
            for name in (n for n in context.clients if _drawn(context, node.overall_round, n)):
                counts[name] = counts.get(name, 0) + 1
            if total is None:
                return None
            moved = total.sum | total.sum.without(context.model.parameters) * 0
            return Total(moved, expected, round(expected))
        names = context.method.shared(context.model)
        rng, deviation = key.numpy(), self.multiplier(context) * self.clip
        noisy = Weights(
            {
                n: torch.as_tensor(rng.normal(0, deviation, tuple(context.model.initial[n].shape)))
                for n in names
            }
        )
        noisy |= noisy.without(context.model.parameters) * 0
        if total is not None:
            if total.sum.keys() != noisy.keys():
                raise InputError("privacy: an update must hold just the names of Method.shared")
            noisy += total.sum
        return Total(noisy.map(torch.Tensor.float), expected, round(expected))

    def exhausted(self, net: Net) -> bool:
        return bool(self.epsilon and self._spent(net, net.overall_round, further=1) > self.epsilon)

    def _spent(self, net: Net, rounds: int, further: int = 0) -> float:
        context, releases = net.context, _releases(net.context, rounds)
        noise = self.multiplier(context)
        if _distributed(context):
            # The coordinator knows who was drawn, so the sampling is given no credit.
            counts = net.part_state.get("rounds by client", {})
            drawn = set(self.cohort(net) if further else ())
            most = max(counts.get(name, 0) + (name in drawn) for name in context.clients)
            most += releases.total() - rounds
            return accounting.renyi_epsilon([(noise, 1.0, most)], self.delta) if most else 0.0
        # k releases of a round share one cohort, so they are one release with noise / sqrt(k).
        # That they differ can show who was in the cohort, so its sampling is given no credit.
        history = [
            (noise / math.sqrt(k), _rate(context) if k == 1 else 1.0, count)
            for k, count in Counter(releases.values()).items()
        ]
        return accounting.renyi_epsilon(history, self.delta)

    def report(self, run: Net) -> Report:
        context, rounds = run.context, run.overall_round
        terms = {
            "epsilon": self._spent(run, rounds),
            "sampling_rate": _rate(context),
            **self.model_dump(exclude={"epsilon"}),
            "noise": self.multiplier(context),
        }
        if (count := _releases(context, rounds).total()) > rounds:
            terms["releases"] = count
        return Report({"privacy": terms})


@lru_cache(maxsize=64)
def _noise_for(epsilon: float, rate: float, rounds: int, delta: float) -> float:
    return accounting.noise_for(
        epsilon, lambda noise: accounting.renyi_epsilon([(noise, rate, rounds)], delta)
    )


def _distributed(context: Context) -> bool:
    return any(part.section == "secure_aggregation" for part in context.parts)


def weak_delta(key: str, delta: float, clients: int) -> list[str]:
    warning = (
        f"{key} is {delta:g}, which is not below 1 / {clients:,} clients. Publishing one client's "
        "data outright would meet that delta, so choose a much smaller one."
    )
    return [warning] * (delta >= 1 / clients)


def _releases(context: Context, rounds: int) -> Counter[int]:
    """How many different results each round has released."""
    entries = context.releases.entries if context.releases else []
    return Counter(range(1, rounds + 1)) | Counter(int(entry["round"]) for entry in entries)


def _noise_key(node: Node, total: Total | None) -> Key:
    """Record the release. The same sum gets the same noise, and any other sum fresh noise."""
    log, number = node.context.releases, node.overall_round
    if log is None:
        return node.secret_key("noise")
    content = digest(total and dict(sorted(total.sum.items())))
    # The log holds a keyed hash, which says nothing of the sum to anyone who lacks the key.
    entry = {"round": number, "sum": node.secret_key("sum", content).digest.hex()}
    log.record(entry)
    first = next(each for each in log.entries if each["round"] == number)
    if log.header["first_noise_by_round"] and entry == first:
        # A key that is older than the log keeps the noise that it has always given.
        return node.secret_key("noise")
    return node.secret_key("noise", content)


def _rate(context: Context) -> float:
    count = len(context.clients)
    return min(1.0, (context.cohort_size or count) / count)


def _drawn(context: Context, round: int, client: str) -> bool:
    return context.secret_key("sampled", round, client).uniform() < _rate(context)


def _is_update(channel: Channel) -> bool:
    return isinstance(channel, Sum) and channel.form == "update"


def _breaks_bound(part: Part) -> bool:
    """Whether it changes the sum of the clipped updates. Masks cancel in that sum."""
    return part.overrides("combine") or part.order in ("clip", "compress")
