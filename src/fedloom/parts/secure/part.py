"""The ``[secure_aggregation]`` table: the protocol's phases, around each phase of clients."""

import logging
import math
from collections.abc import Callable
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat

from fedloom.engine.channels import Channel
from fedloom.engine.codec import Tree, settled
from fedloom.engine.contract import (
    Collect,
    Context,
    InputError,
    Message,
    Net,
    Node,
    Phase,
    Report,
    State,
    Sum,
    Uploads,
)
from fedloom.engine.guards import Guard, Output, declared_uploads, deliver, take_back_state
from fedloom.engine.sums import plus, times
from fedloom.parts.privacy import Privacy
from fedloom.parts.secure import aggregator, client, graph
from fedloom.parts.secure.aggregator import FEWEST, LOGGED, Withheld, fits
from fedloom.parts.secure.layout import layout_of, leaves, padded, unpadded
from fedloom.parts.secure.rings import (
    LARGEST_EXACT,
    Terms,
    Vector,
    empty_limbs,
    scale_for,
    unsigned,
)
from fedloom.parts.secure.sharing import SIZE

WITHHELD = "withheld_sums"
"""A round's line of ``metrics.jsonl`` has this key if a sum was not released."""
MISFITS = "unmaskable_messages"
"""And this one if some clients' messages had another layout than most."""
_KEPT, _DEFERRED = "SecureAggregation", "SecureAggregation deferred"
_log = logging.getLogger(__name__)


class SecureAggregation(Guard):
    """Clients mask what they upload, so that a server or an edge can read only its sum."""

    section = "secure_aggregation"
    order = "mask"
    forms = ("update", "weights", "other")

    threshold: Annotated[float, Field(gt=0.5, le=1)] = 0.67
    """The share of the cohort that must survive. With fewer, or under three, no sum is released."""
    range: PositiveFloat = 128.0
    """The largest size of a value in a model update. A larger one stops the run."""

    public_keys = Collect("protocol")
    encrypted_shares = Collect("protocol")
    masked_weights = Sum("protocol")
    masked_numbers = Collect("protocol")
    unmasking = Collect("protocol")

    def check(self, context: Context) -> None:
        if context.method.topology not in ("star", "hierarchy"):
            raise InputError(
                "secure_aggregation: this hides clients' messages from a server that adds them up, "
                f"and {type(context.method).__name__} has none. Remove this table"
            )
        for part in (part for part in context.parts if part.order == "compress"):
            raise InputError(
                f"secure_aggregation: masked values cannot be compressed. Remove [{part.label()}]"
            )

    def review(self, net: Net) -> list[str]:
        context = net.context
        for channel, example in declared_uploads(net).items():
            self._check_summed(context, channel, example)
        groups = [len(context.children[name]) for name in net.edges or [net.server]]
        if (fewest := min(*groups, context.cohort_size or FEWEST)) < FEWEST:
            raise InputError(
                f"secure_aggregation: a sum needs at least {FEWEST} clients, or each could work "
                f"out the other's update, and here one has {fewest}. Give every "
                f"{'edge' if net.edges else 'round'} {FEWEST} or more."
            )
        return []

    def _check_summed(self, context: Context, channel: Channel, payload: Tree) -> None:
        if not isinstance(channel, Sum) and payload is not None:
            raise InputError(
                f"secure_aggregation: {type(context.method).__name__} reads each client's own "
                f"message on '{channel.name}', and only sums can be masked. Choose a method whose "
                "server needs only sums, such as fedavg."
            )

    def around(self, phase: Phase, net: Net) -> list[Phase]:
        children = net.context.children
        if not (cohort := [name for name in phase.nodes if name not in children]):
            return [phase]
        asked = set(cohort)
        servers = [name for name, own in children.items() if not asked.isdisjoint(own)]
        return [
            phase,
            Phase(self.pass_on_keys, servers, cohort=cohort),
            Phase(self.share_keys, cohort),
            Phase(self.pass_on_shares, servers),
            Phase(self.upload_masked, cohort),
            Phase(self.name_survivors, servers),
            Phase(self.reveal_shares, cohort),
            Phase(self.unmask, servers),
        ]

    def seal(self, node: Node, output: Output) -> None:
        """The client keeps its messages and its logged values, and offers keys in their place."""
        if node.role != "client":
            return
        messages = [message for message, _ in output.messages]
        for message in messages:
            self._check_summed(node.context, message.channel, message.payload)
        output.messages = [each for each in output.messages if not isinstance(each[0].channel, Sum)]
        payloads: dict[str, Tree] = {}
        declared = output.declared()
        for message in (each for each in messages if isinstance(each.channel, Sum)):
            payload, weight = settled(message.payload)[0], message.weight
            whole = padded(_weighted(payload, weight), declared.get(message.channel))
            own, name = (whole, weight, 1), message.channel.name
            payloads[name] = (
                plus(times(payloads[name], 1), times(own, 1)) if name in payloads else own
            )
        logged = dict(output.logged)
        if output.losses:
            logged.setdefault("train_loss", math.fsum(output.losses) / len(output.losses))
        output.logged.clear()
        output.losses.clear()
        # The noise of client-level privacy covers the update alone.
        if payloads and not _client_level(node.context):
            largest = LARGEST_EXACT / len(node.context.clients)
            payloads |= {LOGGED + k: (v, 1, 1) for k, v in logged.items() if abs(v) < largest}
        node.part_state[_KEPT], offer = {"payloads": None}, None
        node.part_state.pop(_DEFERRED, None)
        if payloads and settled(payloads)[1]:
            units = {name: self._unit(node, name, own) for name, own in payloads.items()}
            node.part_state[_KEPT], advert = client.advertise(node, output.step, payloads)
            # A client that is not in the sum must go on as if it had not taken the step.
            receipts = [message.channel.name for message, _ in output.messages]
            node.part_state[_DEFERRED], output.messages = (take_back_state(node), receipts), []
            offer = {"advert": advert, "layout": layout_of(payloads), "units": units}
        elif payloads:
            # A state that is not finite makes the engine leave this client out.
            node.part_state[_KEPT] = {"payloads": math.nan}
        output.messages.append((Message(self.public_keys, offer), (node.parent,)))

    def _unit(self, node: Node, name: str, entry: Tree) -> int:
        """How many times the range the weighted values may be. It is public, as sizes are."""
        largest = dict.fromkeys(("weights", "bits", "exact"), 0.0)
        for leaf, value in (each for each in leaves(layout_of(entry), entry) if each[0].size):
            ends = value.aminmax() if torch.is_tensor(value) else [value]
            largest[leaf.ring] = max(largest[leaf.ring], *(abs(float(end)) for end in ends))
        limit, samples = self._limit(node.context), max(1, len(node.data))
        if largest["exact"] >= LARGEST_EXACT / len(node.context.clients):
            raise InputError(
                f"secure_aggregation: a number on '{name}' is {largest['exact']:.3g}, which is too "
                "large to be summed. Rescale the data."
            )
        if entry[1] <= 1 and largest["weights"] <= limit:
            return 1
        if largest["weights"] > limit * samples:
            raise InputError(
                f"secure_aggregation.range: a value on '{name}' is "
                f"{largest['weights'] / samples:.3g}, and the range is {limit:g}. Training may be "
                "diverging. Lower train.lr, or raise the range, with --restart."
            )
        return samples

    def _limit(self, context: Context) -> float:
        privacy = _client_level(context)
        return privacy.clip * (2 + 12 * privacy.multiplier(context)) if privacy else self.range

    def _least(self, node: Node, cohort: int) -> int:
        """Where the same sum is asked for again, one that lacks a client would single it out."""
        everyone = node.stage == "finish" or getattr(node.context.method, "repeats_sums", False)
        return max(FEWEST, math.ceil(cohort * (1 if everyone else self.threshold) - 1e-9))

    def pass_on_keys(self, server: Node, cohort: list[str]) -> None:
        heard = dict(server.collect(self.public_keys))
        offered = {name: offer for name, offer in heard.items() if offer is not None}
        count = len(set(cohort).intersection(server.children)) - (len(heard) - len(offered))
        server.part_state[_KEPT] = {"open": bool(offered)}

        def gather(kept: State) -> None:
            layout, offers = aggregator.agree(offered)
            if len(offers) < len(offered):
                server.log(MISFITS, len(offered) - len(offers))
            scales = {}
            for key in layout:
                units = sum(offer["units"].get(key, 0) for offer in offers.values())
                scales[key] = scale_for(self._limit(server.context) * units, len(offers))
            kept["terms"] = vars(Terms(layout, scales, len(offers).bit_length()))
            kept["offered"] = {name: list(offer["layout"]) for name, offer in offers.items()}
            kept["least"] = self._least(server, count)
            aggregator.check_survivors(kept, offers)
            neighbours, kept["needed"] = graph.sizes(len(offers), kept["least"])
            kept["holders"] = graph.holders(list(offers), neighbours, server.key("neighbours"))
            kept["adverts"] = torch.stack([offers[name]["advert"] for name in kept["holders"]])
            for name, names in kept["holders"].items():
                adverts = torch.stack([offers[each]["advert"] for each in names])
                roll = {"names": names, "adverts": adverts, "cohort": count, "clients": len(offers)}
                server.send(self.public_keys, name, roll)

        _gather(server, gather)

    def share_keys(self, node: Node) -> None:
        def answer(kept: State, roll: Tree) -> State:
            if (least := self._least(node, max(roll["cohort"], roll["clients"]))) > roll["clients"]:
                raise client.Refused("too few clients take part")
            kept, sealed = client.share(node, kept, roll, graph.sizes(roll["clients"], least))
            node.send(self.encrypted_shares, node.parent, sealed)
            return kept | {"least": least}

        _answer(node, self.public_keys, "payloads", answer)

    def pass_on_shares(self, server: Node) -> None:
        heard = dict(server.collect(self.encrypted_shares))

        def gather(kept: State) -> None:
            holders = kept["holders"]
            sealed = {
                name: dict(zip(holders[name], heard[name], strict=True))
                for name in holders
                if fits(heard.get(name), len(holders[name]), client.SEALED)
            }
            aggregator.check_survivors(kept, sealed)
            kept["sharers"] = list(sealed)
            for name in sealed:
                names = [each for each in holders[name] if each in sealed]
                shares = torch.stack([sealed[each][name] for each in names])
                post = {"names": names, "shares": shares, "terms": kept["terms"]}
                server.send(self.encrypted_shares, name, post)

        _gather(server, gather)

    def upload_masked(self, node: Node) -> None:
        def answer(kept: State, post: Tree) -> State:
            terms, payloads = Terms(**post["terms"]), kept["payloads"]
            if any(terms.layout.get(k, own) != own for k, own in layout_of(payloads).items()):
                raise client.Refused("it was given another layout than its own")
            vector = Vector.of(terms, payloads, node.key("rounding", kept["step"]))
            if privacy := _client_level(node.context):
                [name], size = payloads, terms.size("weights")
                if any(leaf.ring != "weights" for leaf, _ in leaves(terms.layout[name][0])):
                    raise InputError("privacy: the clients add noise only to weights in float32")
                deviation = privacy.share_of_noise(
                    node.context, terms.scales[name], size, kept["least"]
                )
                noise = client.noise_stream(kept).discrete_normal(size, deviation)
                vector.words[:size] += noise.astype(vector.words.dtype)
            kept = client.mask(node, kept, post, vector)
            words, limbs = vector.sent()
            node.send(self.masked_weights, node.parent, words)
            node.send(self.masked_numbers, node.parent, limbs)
            return kept

        _answer(node, self.encrypted_shares, "roll", answer)

    def name_survivors(self, server: Node) -> None:
        heard = server.collect(self.masked_numbers)

        def gather(kept: State) -> None:
            total = empty_limbs(Terms(**kept["terms"])).long()
            for name, limbs in heard.items():
                if name not in kept["sharers"] or not fits(limbs, *total.shape, dtype=torch.int32):
                    raise Withheld
                total += unsigned(limbs)
            aggregator.check_survivors(kept, heard)
            kept.update(uploaders=list(heard), limbs=total)
            for name in heard:
                server.send(self.unmasking, name, [n for n in kept["holders"][name] if n in heard])

        _gather(server, gather)

    def reveal_shares(self, node: Node) -> None:
        def answer(kept: State, survivors: list[str]) -> State:
            node.send(self.unmasking, node.parent, client.reveal(node, kept, survivors))
            state, receipts = node.part_state.pop(_DEFERRED)
            if state is not None:
                node.state = state
            for channel in (each for each in node.context.channels if each.name in receipts):
                node.send(channel, node.parent, None)
            return {"payloads": None}

        _answer(node, self.unmasking, "held", answer)

    def unmask(self, server: Node) -> None:
        heard, words = dict(server.collect(self.unmasking)), server.total(self.masked_weights)

        def gather(kept: State) -> None:
            alive, sharers = kept["uploaders"], set(kept["sharers"])
            replies = {
                name: heard[name]
                for name in alive
                if fits(heard.get(name), len(sharers.intersection(kept["holders"][name])), SIZE)
            }
            if len(replies) < kept["least"] or not words or words.count != len(alive):
                raise Withheld
            vector = Vector.arrived(Terms(**kept["terms"]), words.sum, kept["limbs"])
            aggregator.unmask(kept, vector, replies)
            counts, totals = aggregator.senders(kept, alive), vector.payloads()
            if any(count != counts[key] for key, (_, _, count) in totals.items()):
                raise Withheld
            for key, own in totals.items():
                if not key.startswith(LOGGED):
                    deliver(server, key, unpadded(own))
                else:
                    server.log(key.removeprefix(LOGGED), own[0] / own[2])

        _gather(server, gather)
        server.part_state[_KEPT] = {"open": False}

    def uploads(self, node: Node) -> Uploads:
        if (post := node.receive(self.encrypted_shares)) is None:
            return {}
        terms = Terms(**post["terms"])
        words = (torch.empty(terms.size(ring), dtype=torch.int32) for ring in ("weights", "bits"))
        return {self.masked_weights: tuple(words), self.masked_numbers: empty_limbs(terms)}

    def report(self, run: Net) -> Report:
        return Report({"secure_aggregation": dict(self)})


def _client_level(context: Context) -> Privacy | None:
    return next((part for part in context.parts if isinstance(part, Privacy)), None)


def _weighted(payload: Tree, weight: float) -> Tree:
    """Bits that count once stay bits."""
    only_bits = all(leaf.ring == "bits" for leaf, _ in leaves(layout_of(payload)))
    return payload if only_bits and weight == 1 else times(payload, weight)


def _answer(node: Node, channel: Collect, needs: str, step: Callable[[State, Any], State]) -> None:
    """A client that refuses sends nothing, and so drops out of this sum."""
    if (message := node.receive(channel)) is None:
        return
    try:
        if (kept := node.part_state.get(_KEPT, {})).get(needs) is None:
            raise client.Refused("it has nothing for this stage")
        node.part_state[_KEPT] = step(kept, message)
    except client.Refused as reason:
        _log.warning("Client %s leaves a masked sum, because %s.", node.name, reason)


def _gather(server: Node, step: Callable[[State], None]) -> None:
    """Once a sum is withheld, its later steps do nothing."""
    try:
        if (kept := server.part_state[_KEPT])["open"]:
            step(kept)
    except Withheld:
        server.part_state[_KEPT] = {"open": False}
        server.log(WITHHELD, 1)
