"""The ``[adapter]`` table, and the low-rank layers that peft adds to a network."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.func import functional_call

from fedloom.settings import Settings


class AdapterSettings(Settings):
    kind: Literal["lora", "head"] = "lora"
    """lora trains low-rank changes and the head. head trains the last layer, and nothing else."""
    rank: Annotated[int, Field(gt=0, le=4096)] = 8
    """Of each change, which is B @ A times alpha / rank."""
    alpha: PositiveFloat | None = None
    """By default, twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On the input of A."""
    head_scale: PositiveFloat = 1.0
    """Beside LoRA, the last layer's output is multiplied by this, and its start is divided by it.
    Under Adam it then learns so many times faster."""
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The layers to adapt, by the ends of their names. By default, all dense ones below the head,
    or if there are none, all convolutions."""


class Factors(NamedTuple):
    """The names of one adapted layer's weights."""

    layer: str
    a: str
    b: str

    @property
    def residual(self) -> str:
        return f"{self.layer}.base_layer.residual"

    def product(self, weights: Any) -> Tensor:
        return torch.mm(weights[self.b].flatten(1), weights[self.a].flatten(1))

    def add_residual(self, network: nn.Module) -> None:
        """Gives the frozen layer a buffer of zeros, named `residual`, which acts as B @ A does."""
        layer, product = network.get_submodule(self.layer), self.product(network.state_dict())
        layer.base_layer = Shifted(layer, product.shape)


def factors_of(names: Iterable[str]) -> tuple[Factors, ...]:
    """By peft's names, so a network that the user has adapted with it has them too."""
    parts = (name.partition(".lora_A.") for name in names)
    return tuple(Factors(at, at + a + end, f"{at}.lora_B.{end}") for at, a, end in parts if a)


class Shifted(nn.Module):
    """A frozen layer with a dense ``residual`` added to its weight, on the scale of B @ A."""

    residual: Tensor
    base_layer: Any

    def __init__(self, adapted: Any, shape: torch.Size) -> None:
        super().__init__()
        [self.scale] = adapted.scaling.values()
        self.transposed = getattr(adapted, "fan_in_fan_out", False)
        self.base_layer = adapted.base_layer
        self.register_buffer("residual", torch.zeros(shape))

    def change(self) -> Tensor:
        change: Tensor = self.scale * (self.residual.T if self.transposed else self.residual)
        return change.reshape(self.base_layer.weight.shape)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        weight = self.base_layer.weight + self.change()
        return functional_call(self.base_layer, {"weight": weight}, inputs, options)
