"""One more round of a finished run, in memory, with what some clients send recorded."""

from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from pydantic import PrivateAttr

from fedloom.engine.channels import Message
from fedloom.engine.codec import settled
from fedloom.engine.context import Context
from fedloom.engine.guards import Guard
from fedloom.engine.net import Net
from fedloom.engine.node import DELIVERED, Node
from fedloom.engine.parcel import Parcel
from fedloom.engine.parts import Part
from fedloom.engine.rounds import Engine, Progress
from fedloom.engine.runtime import InProcess
from fedloom.engine.topology import Names
from fedloom.engine.world import World
from fedloom.parts.privacy import Privacy
from fedloom.parts.record_privacy import BUDGET, RecordPrivacy, Sealed
from fedloom.parts.secure import SecureAggregation
from fedloom.parts.secure.rings import Terms, Vector, unsigned
from fedloom.training.order import Order
from fedloom.training.requests import Fit


@dataclass
class Overheard:
    """What one client sent, after every part, and the training that it asked for."""

    messages: list[Message] = field(default_factory=list)
    fits: list[Fit] = field(default_factory=list)
    sums: list[Message] = field(default_factory=list)
    """Under secure aggregation, the sum of its cohort. Its own messages are then still masked."""

    @property
    def mail(self) -> dict[str, Any]:
        return {message.channel.name: message.payload for message in self.messages}


class _Recorder(Part):
    order = "mask"
    forms = ("update", "weights", "other")

    client: str
    _heard: Overheard = PrivateAttr(default_factory=Overheard)

    def check(self, context: Context) -> None:
        pass

    def cohort(self, net: Net) -> Names:
        return (self.client,)

    def attends(self, node: Node) -> bool:
        return node.name == self.client

    def encode(self, node: Node, message: Message, state: dict[str, Any]) -> Message:
        self._heard.messages.append(replace(message, payload=settled(message.payload)[0]))
        return message


class _Cohort(Part):
    """The client, and as many others as a round has."""

    order = "attack"

    names: Names

    def cohort(self, net: Net) -> Names:
        return self.names


class _Curious(SecureAggregation):
    """Reads one client's masked upload as if it were a sum, and keeps the sums that it may read."""

    client: str
    _heard: Overheard = PrivateAttr(default_factory=Overheard)

    def upload_masked(self, node: Node) -> None:
        post = node.receive(self.encrypted_shares)
        super().upload_masked(node)
        if node.name == self.client and node._outbox:
            words, limbs = (settled(message.payload)[0] for message, _ in node._outbox)
            vector = Vector.arrived(Terms(**post["terms"]), words, unsigned(limbs))
            self._heard.messages += _as_messages(node, vector.payloads())

    def unmask(self, server: Node) -> None:
        super().unmask(server)
        if self.client in server.children:
            self._heard.sums += _as_messages(server, server.part_state.get(DELIVERED, {}))


def _as_messages(node: Node, payloads: dict[str, Any]) -> list[Message]:
    channels = (each for each in node.context.channels if each.form == "update")
    return [Message(each, payloads[each.name][0]) for each in channels if each.name in payloads]


class _Watched(Guard):
    """The requests of one client, before any other guard has changed them."""

    order = "attack"

    client: str
    _fits: list[Fit] = PrivateAttr(default_factory=list)

    def vet(self, node: Node, order: Order[Any]) -> Order[Any]:
        if node.name == self.client and isinstance(fit := order.request, Fit):
            self._fits.append(
                replace(fit, data=fit.data.sealed) if isinstance(fit.data, Sealed) else fit
            )
        return order


def overhear(world: World, progress: Progress, client: str) -> Overheard:
    """The client takes part in the next round, whatever chance or its budget would have decided."""
    watcher, states = _Watched(client=client), dict(progress.states)
    acting: list[Part] = [watcher]
    recorder: _Recorder | _Curious = _Recorder(client=client)
    for part in world.parts:
        if isinstance(part, RecordPrivacy):
            noise = progress.spent.get(client, {}).get("noise") or max(
                o["noise"] for o in progress.spent.values()
            )
            acting.append(part.model_copy(update={"noise": noise, "epsilon": None}))
            states = {name: _without_budget(state) for name, state in states.items()}
        elif isinstance(part, SecureAggregation):
            others = (
                n for n in world.topology.children[world.topology.parents[client]] if n != client
            )
            names = client, *islice(others, world.cohort_size and world.cohort_size - 1)
            acting.insert(0, _Cohort(names=names))
            recorder = _Curious(client=client, **part.model_dump())
        elif isinstance(part, Privacy):
            acting.append(part.model_copy(update={"noise": part.multiplier(world.context)}))
        elif part.overrides("encode"):
            acting.append(part)
    topology = replace(world.topology, joins={}, leaves={})
    world = replace(
        world, parts=(*acting, recorder), cohort_size=None, topology=topology, devices=None
    )
    mail = {
        name: {c: dict(box) for c, box in inbox.items()} for name, inbox in progress.mail.items()
    }
    own = replace(progress, states=states, mail=mail, ledger={}, trainers={}, spent={})
    Engine(world, InProcess(world), own, lambda line: None).round()
    return replace(recorder._heard, fits=watcher._fits)


def _without_budget(state: Parcel) -> Parcel:
    kept = state.open()
    return Parcel(kept | {"parts": {k: v for k, v in kept["parts"].items() if k != BUDGET}})
