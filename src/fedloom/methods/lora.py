"""Rules for LoRA, where the mean of B times the mean of A is not the mean of B @ A."""

from typing import Any, ClassVar

import torch
from torch import nn

from fedloom.engine.contract import (
    Collect,
    InputError,
    Key,
    Model,
    Node,
    State,
    Step,
    TrainSettings,
    Weights,
)
from fedloom.methods.fedavg import FedAvg
from fedloom.methods.partial import FedPer


def _require_lora(model: Model) -> None:
    if not model.lora:
        raise InputError(
            'adapter.kind: this method is a rule for LoRA. Set it to "lora", with a pretrained '
            "model such as hf:sentence-transformers/all-MiniLM-L6-v2."
        )


class FFALoRA(FedAvg):
    """A keeps its random start, so averaging B averages the products (Sun et al., 2024)."""

    def network(self, model: Model, key: Key) -> nn.Module:
        _require_lora(model)
        network = model.build()
        for factors in model.lora:
            network.get_parameter(factors.a).requires_grad = False
        return network


class FedSALoRA(FedPer):
    """Only A is averaged, and each client keeps its own B and head (Guo et al., 2025)."""

    def shared(self, model: Model) -> tuple[str, ...]:
        return tuple(factors.a for factors in model.lora)

    def check(self, model: Model, train: TrainSettings) -> None:
        _require_lora(model)


class FedExLoRA(FedAvg):
    """What averaging the factors misses is added to the base, and sent (Singhal et al., 2025)."""

    update: ClassVar[Any] = Collect("update")  # type: ignore[misc]

    def network(self, model: Model, key: Key) -> nn.Module:
        _require_lora(model)
        network = model.build()
        for factors in model.lora:
            factors.add_residual(network)
        return network

    def shared(self, model: Model) -> tuple[str, ...]:
        return tuple(model.initial.without([each.residual for each in model.lora]))

    def server_state(self, server: Node) -> State:
        return {"weights": server.model.initial}

    def train(self, client: Node) -> Step:
        start, shared = client.receive(self.model), self.shared(client.model)
        trained = yield self.fit(client, start)
        update = trained.weights.only(shared) - start.only(shared)
        client.send(self.update, client.parent, update, weight=len(client.data))

    def aggregate(self, server: Node) -> None:
        updates, weights = server.collect(self.update), server.state["weights"]
        if not (total := sum(map(updates.weight, updates))):
            return
        every = server.model.lora
        mean = weights.only(self.shared(server.model)).map(torch.zeros_like)
        products = Weights({each.residual: torch.zeros(()) for each in every})
        for client in updates:
            share, update = updates.weight(client) / total, updates[client]
            mean += update * share
            products += Weights({each.residual: each.product(update) for each in every}) * share
        # The terms with the old factors cancel, which leaves the covariance of the changes.
        missed = products - Weights({each.residual: each.product(mean) for each in every})
        server.state["weights"] = weights + (mean | missed)
