"""Federated averaging (McMahan et al., 2017)."""

from typing import ClassVar

from fedloom.engine.contract import (
    Collect,
    Fit,
    Method,
    Net,
    Node,
    Phase,
    State,
    Step,
    Sum,
    Uploads,
    Weights,
)


class FedAvg(Method):
    """Clients train the server's model, which moves by their changes' sample-weighted mean."""

    tasks: ClassVar[tuple[str, ...] | None] = None

    model = Collect("weights")
    update = Sum("update")

    def server_state(self, server: Node) -> State:
        return {"weights": server.model.initial.only(self.shared(server.model))}

    def uploads(self, client: Node) -> Uploads:
        return {self.update: client.model.initial.only(self.shared(client.model))}

    def round(self, net: Net) -> list[Phase]:
        cohort = net.cohort()
        return [
            Phase(self.broadcast, net.server, to=cohort),
            Phase(self.train, cohort),
            Phase(self.aggregate, net.server),
        ]

    def broadcast(self, server: Node, to: list[str]) -> None:
        """The server sends the global model to the cohort."""
        server.send(self.model, to, server.state["weights"])

    def train(self, client: Node) -> Step:
        """A client trains it, and sends back its update."""
        start = client.receive(self.model)
        trained = yield self.fit(client, start)
        client.send(self.update, client.parent, trained.weights - start, weight=len(client.data))

    def fit(self, client: Node, start: Weights) -> Fit:
        """A client's local training, from the global model."""
        return Fit(start, client.data)

    def aggregate(self, server: Node) -> None:
        """The server adds the mean update to the global model."""
        if updates := server.total(self.update):
            step = self.descend(server.state, updates.mean.without(server.model.buffers))
            server.state["weights"] += updates.mean | step

    def descend(self, state: State, change: Weights) -> Weights:
        """The server's optimiser. It sees the parameters only: buffers are always averaged."""
        return change
