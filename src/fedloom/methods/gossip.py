"""Decentralised averaging, with no server."""

from fedloom.engine.contract import Fit, Method, Net, Node, Phase, State, Step, Sum


class Gossip(Method):
    """Each peer averages its model with those that it was last sent, trains, and passes it on."""

    topology = "graph"
    personal = True

    model = Sum("weights")

    def client_state(self, client: Node) -> State:
        return {"weights": client.model.initial}

    def round(self, net: Net) -> list[Phase]:
        return [Phase(self.train, net.cohort())]

    def train(self, peer: Node) -> Step:
        weights = peer.state["weights"]
        if others := peer.total(self.model):
            weights = (weights + others.sum) / (1 + others.weight)
        trained = yield Fit(weights, peer.data)
        peer.state["weights"] = trained.weights
        peer.send(self.model, peer.neighbours, trained.weights)
