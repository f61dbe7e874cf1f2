"""A network with a number added to each class's logit."""

import torch
from torch import Tensor, nn

from fedloom.models.model import Model
from fedloom.weights import Weights


class Biased(nn.Module):
    bias: Tensor

    def __init__(self, network: nn.Module, bias: Tensor) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("bias", bias.clone())

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.network(x)
        return logits + self.bias


def biased(model: Model, network: nn.Module, bias: Tensor) -> nn.Module:
    """Where it can, the head's own bias takes it, and the weights still fit the user's class."""
    own, name = network.state_dict(), f"{model.head_layer}.bias".removeprefix(".")
    if model.ends_in_head and name in own and own.keys() >= model.initial.keys():
        with torch.no_grad():
            return model.build(Weights(own) | {name: own[name] + bias})
    return Biased(network, bias)
