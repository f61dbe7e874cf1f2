"""Asynchronous methods: the server updates its model without waiting for the slow clients.

A round is one update of the server's. ``clients_per_round`` clients are at work at any time.
"""

from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from fedloom.engine.contract import Net, Node, Phase, Step, Sum, Uploads
from fedloom.methods.fedavg import FedAvg


class FedBuff(FedAvg):
    """The server averages a buffer of updates, each discounted by its age (Nguyen et al., 2022)."""

    asynchronous: ClassVar[bool] = True

    buffer: PositiveInt = 10
    """The updates that make one step of the server's."""
    server_lr: PositiveFloat = 1.0
    """Times the buffer's mean."""
    exponent: NonNegativeFloat = 0.5
    """An update that is s rounds old counts 1 / (1 + s) to this power."""

    statistics = Sum()

    def uploads(self, client: Node) -> Uploads:
        start, buffers = client.model.initial, client.model.buffers
        return {self.update: start.without(buffers), self.statistics: start.only(buffers)}

    def round(self, net: Net) -> list[Phase]:
        idle = net.cohort()
        return [
            Phase(self.broadcast, net.server, to=idle),
            Phase(self.train, idle),
            Phase(self.aggregate, net.server).after(
                self.update, self.buffer, discount=self.discount
            ),
        ]

    def discount(self, staleness: int) -> float:
        return float((1 + staleness) ** -self.exponent)

    def train(self, client: Node) -> Step:
        start, buffers = client.receive(self.model), client.model.buffers
        trained = yield self.fit(client, start)
        client.send(self.update, client.parent, (trained.weights - start).without(buffers))
        # Running statistics go whole: stale changes to a variance could take it below zero.
        if buffers:
            client.send(self.statistics, client.parent, trained.weights.only(buffers))

    def aggregate(self, server: Node) -> None:
        if updates := server.total(self.update):
            step = self.descend(server.state, updates.mean * self.server_lr)
            server.state["weights"] |= step + server.state["weights"]
        if statistics := server.total(self.statistics):
            server.state["weights"] |= statistics.mean


class FedAsync(FedAvg):
    """The server mixes in each client's model as it arrives (Xie et al., 2019)."""

    asynchronous: ClassVar[bool] = True

    mixing: Annotated[float, Field(gt=0, le=1)] = 0.6
    """The share that a model of the present round gets."""
    exponent: NonNegativeFloat = 0.5
    """One that is s rounds old gets that share times 1 / (1 + s) to this power."""

    update = Sum("weights")

    def round(self, net: Net) -> list[Phase]:
        idle = net.cohort()
        return [
            Phase(self.broadcast, net.server, to=idle),
            Phase(self.train, idle),
            Phase(self.aggregate, net.server).after(self.update, 1),
        ]

    def train(self, client: Node) -> Step:
        trained = yield self.fit(client, client.receive(self.model))
        client.send(self.update, client.parent, trained.weights)

    def aggregate(self, server: Node) -> None:
        if model := server.total(self.update):
            share = self.mixing * (1 + max(server.staleness.values(), default=0)) ** -self.exponent
            server.state["weights"] += (model.mean - server.state["weights"]) * share
