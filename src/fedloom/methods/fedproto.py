"""Tan et al. (2022), FedProto: Federated Prototype Learning across Heterogeneous Clients."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from fedloom.engine.contract import (
    Batch,
    BoundModel,
    Collect,
    Fit,
    Forward,
    Method,
    Net,
    Node,
    Phase,
    State,
    Step,
    Sum,
    Uploads,
)
from fedloom.methods.limits import COUNTS


class FedProto(Method):
    """Personalised models that share only prototypes: the mean features of each class."""

    personal = True
    tasks = ("single-label",)

    strength: NonNegativeFloat = 1.0
    """Lambda, the weight of the pull of a sample's features to its class's prototype."""

    prototypes = Collect()
    features = Sum()

    def server_state(self, server: Node) -> State:
        return {"prototypes": {}}

    def client_state(self, client: Node) -> State:
        return {"weights": client.model.initial}

    def uploads(self, client: Node) -> Uploads:
        sums = torch.zeros(client.model.feature_shape), COUNTS
        return {self.features: dict.fromkeys(range(client.task.outputs), sums)}

    def round(self, net: Net) -> list[Phase]:
        cohort = net.cohort()
        return [
            Phase(self.broadcast, net.server, to=cohort),
            Phase(self.train, cohort),
            Phase(self.aggregate, net.server),
        ]

    def broadcast(self, server: Node, to: list[str]) -> None:
        if server.state["prototypes"]:
            server.send(self.prototypes, to, server.state["prototypes"])

    def train(self, client: Node) -> Step:
        weights, data = client.state["weights"], client.data
        if prototypes := client.receive(self.prototypes):
            classes = range(client.task.outputs)
            blank = torch.zeros_like(next(iter(prototypes.values())))
            given = {
                "prototypes": torch.stack([prototypes.get(c, blank) for c in classes]),
                "known": torch.tensor([float(c in prototypes) for c in classes]),
            }
            trained = yield Fit(weights, data, loss=self.loss, given=given)
        else:
            trained = yield Fit(weights, data)
        client.state["weights"] = trained.weights
        features = yield Forward(trained.weights, data, output="features")
        by_class = {c: features[data.y == c] for c in data.y.unique().tolist()}
        client.send(
            self.features, client.parent, {c: (f.sum(0), len(f)) for c, f in by_class.items()}
        )

    def loss(self, model: BoundModel, batch: Batch, prototypes: Tensor, known: Tensor) -> Tensor:
        logits, features = model.with_features(batch.x)
        distance = (features - prototypes[batch.y]).square().mean(1) * known[batch.y]
        return F.cross_entropy(logits, batch.y) + self.strength * distance.mean()

    def aggregate(self, server: Node) -> None:
        if features := server.total(self.features):
            server.state["prototypes"] |= {c: s / count for c, (s, count) in features.sum.items()}
