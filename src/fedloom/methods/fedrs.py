"""Restricted softmax (Li and Zhan, 2021)."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from fedloom.engine.contract import Batch, BoundModel, Fit, Node, Weights
from fedloom.methods.fedavg import FedAvg


class FedRS(FedAvg):
    """A client scales down the logits of classes that it lacks, and so damages them less."""

    tasks = ("single-label",)

    alpha: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The factor on those logits. 1 gives FedAvg."""

    def fit(self, client: Node, start: Weights) -> Fit:
        scale = torch.where(client.data.class_counts() > 0, 1.0, self.alpha)
        return Fit(start, client.data, loss=self.loss, given={"scale": scale})

    def loss(self, model: BoundModel, batch: Batch, scale: Tensor) -> Tensor:
        return F.cross_entropy(model(batch.x) * scale, batch.y)
