"""FedAvg with losses that give hard or rare classes more weight."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from fedloom.engine.contract import Batch, BoundModel, Fit, Forward, Node, Step, Weights
from fedloom.methods.fedavg import FedAvg


class Focal(FedAvg):
    """FedAvg with the focal loss, which discounts easy samples (Lin et al., 2017)."""

    tasks = ("single-label",)

    gamma: NonNegativeFloat = 2.0
    """Each loss is multiplied by (1 - p) to this power. 0 gives FedAvg."""

    def fit(self, client: Node, start: Weights) -> Fit:
        return Fit(start, client.data, loss=self.loss)

    def loss(self, model: BoundModel, batch: Batch) -> Tensor:
        losses = F.cross_entropy(model(batch.x), batch.y, reduction="none")
        doubt = (1 - (-losses).exp()).clamp(min=1e-12)
        return ((self.gamma * doubt.log()).exp() * losses).mean()


class Reweighted(FedAvg):
    """FedAvg in which each client weights its classes. The mean weight of its samples is 1."""

    tasks = ("single-label",)

    by: Literal["rarity", "errors"] = "rarity"
    """One over the class's count; or 1 plus the share of it that the server's model gets wrong."""
    power: NonNegativeFloat = 1.0
    """The weights are raised to this. 0 gives FedAvg."""

    def train(self, client: Node) -> Step:
        start, data = client.receive(self.model), client.data
        counts = data.class_counts()
        weights = 1 / counts.clamp(min=1)
        if self.by == "errors":
            wrong = (yield Forward(start, data)).argmax(1) != data.y
            weights = 1 + data[wrong].class_counts() * weights
        weights = torch.where(counts > 0, weights**self.power, 0)
        given = {"weights": weights * len(data) / (weights * counts).sum()}
        trained = yield Fit(start, data, loss=self.loss, given=given)
        client.send(self.update, client.parent, trained.weights - start, weight=len(data))

    def loss(self, model: BoundModel, batch: Batch, weights: Tensor) -> Tensor:
        losses = F.cross_entropy(model(batch.x), batch.y, reduction="none")
        return (weights.gather(0, batch.y) * losses).mean()
