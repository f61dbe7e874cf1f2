"""The ``[privacy]`` table: client-level differential privacy (McMahan et al., 2018)."""

import math
import warnings
from importlib.util import find_spec
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat

from fedloom.engine.channels import Channel, Message, Total
from fedloom.engine.method import channels_of
from fedloom.engine.node import Node
from fedloom.engine.parts import Rule, Transform
from fedloom.engine.topology import Names
from fedloom.engine.world import Clock, World
from fedloom.errors import InputError
from fedloom.keys import Key
from fedloom.weights import Weights

_ORDERS = [1 + step / 10 for step in range(1, 100)] + [*range(11, 64), 128, 256, 512]


class Privacy(Transform, Rule):
    """Each client takes part by a secret coin, and clips its update. The server adds noise to the
    sum, and divides by the expected number of clients, so the real number stays hidden too.
    """

    section = "privacy"

    clip: PositiveFloat = 1.0
    """The largest L2 norm of one client's update."""
    noise: PositiveFloat = 1.0
    """The deviation of the noise on the sum, as a multiple of clip."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """The delta at which epsilon is stated."""

    def check(self, world: World) -> None:
        name, channels = type(world.method).__name__, channels_of(world.methods)
        updates = {channel.name for channel in channels if self.accepts(channel)}
        others = [channel.name for channel in channels if channel.form == "other"]
        schema = world.dataset.schema
        if world.method.topology != "star" or len(updates) != 1 or others:
            problem = f"it needs one server that hears only model updates, and {name} has not"
        elif any(isinstance(part, Rule | Transform) and part is not self for part in world.parts):
            problem = "its noise is for a plain sum: remove [aggregate] and [compression]"
        elif world.model.batch_norms and world.model.buffers:
            problem = "noise would break BatchNorm's statistics. Use GroupNorm, or no normalisation"
        elif schema.std is None or "columns" in world.dataset.learnt:
            problem = (
                "scaling and categories that are computed from the clients' data would leak. "
                "Declare them in [data.schema]"
            )
        elif find_spec("opacus") is None:
            problem = "it needs the extra 'privacy'. In fedloom's folder: pip install '.[privacy]'"
        else:
            return
        raise InputError(f"privacy: {problem}")

    def cohort(self, world: World, clock: Clock) -> Names:
        rate = _rate(world)
        return tuple(n for n in world.clients.names if _drawn(world.secret, clock, n) < rate)

    def attends(self, node: Node) -> bool:
        # The accountant's sampling rate then holds even for a method that calls on other clients.
        world = node._world
        return node.stage == "finish" or _drawn(world.secret, node._clock, node.name) < _rate(world)

    def acts_on(self, channel: Channel) -> bool:
        return True

    def apply(self, node: Node, message: Message, state: dict[str, Any]) -> Message:
        again = state.get("round") == node._clock.overall
        if not self.accepts(message.channel) or node.stage == "finish" or again:
            raise InputError("privacy: a client may send one update a round, and nothing else")
        state["round"] = node._clock.overall
        update = message.payload.only(node.model.parameters)
        norm = math.sqrt(sum(float(t.double().square().sum()) for t in update.values()))
        clipped = message.payload.map(torch.zeros_like) | update * (
            self.clip / max(norm, self.clip)
        )
        return Message(message.channel, clipped)

    def finish(self, node: Node, total: Total | None) -> Total:
        """Noise is released also when nobody has reported."""
        world, parts = node._world, node._stored["parts"]
        # A second release would reuse the noise. After a gap, a client could count twice in one.
        if parts.get("released", 0) != node._clock.overall - 1 or node.stage == "finish":
            raise InputError("privacy: the server must read the updates just once in every round")
        parts["released"] = node._clock.overall
        names = world.method.shared(world.model)
        rng, deviation = node.secret_key("noise").numpy(), self.noise * self.clip
        noisy = Weights(
            {
                n: torch.as_tensor(rng.normal(0, deviation, tuple(world.model.initial[n].shape)))
                for n in names
            }
        )
        noisy |= noisy.without(world.model.parameters) * 0
        if total is not None:
            if total.sum.keys() != noisy.keys():
                raise InputError("privacy: an update must hold just the names of Method.shared")
            noisy += total.sum
        expected = _rate(world) * len(world.clients.names)
        return Total(noisy.map(torch.Tensor.float), expected, round(expected))

    def summary(self, world: World, rounds: int) -> dict[str, Any]:
        from opacus.accountants import RDPAccountant

        accountant = RDPAccountant()
        accountant.history = [(self.noise, _rate(world), rounds)]
        with warnings.catch_warnings():
            # The bound holds at every order, and is only less tight at the ends of their range.
            warnings.filterwarnings("ignore", "Optimal order is the")
            epsilon = accountant.get_epsilon(self.delta, alphas=_ORDERS)
        return {"privacy": {"epsilon": epsilon, "sampling_rate": _rate(world), **dict(self)}}


def _rate(world: World) -> float:
    count = len(world.clients.names)
    return min(1.0, (world.cohort_size or count) / count)


def _drawn(secret: Key, clock: Clock, client: str) -> float:
    return secret("sampled", clock.overall, client).uniform()
