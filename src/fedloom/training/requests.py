"""What a step can ask of the trainer, by ``yield``, and what it gets back."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from fedloom.data.samples import Samples
from fedloom.settings import Settings, key_error, parse
from fedloom.weights import Weights

Count = Annotated[int, Field(gt=0, le=10**12)]
Loss = Callable[..., Tensor]
"""``loss(model, batch, **given)``: one number, as a pure function of one client's tensors."""


class TrainSettings(Settings):
    """The ``[train]`` table. A key left out takes the method's own default."""

    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """All follow PyTorch's rules."""
    lr: NonNegativeFloat = 0.05
    """The learning rate."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """For sgd."""
    weight_decay: NonNegativeFloat = 0.0
    """Times the weights, added to the gradient. adamw decays the weights themselves."""
    clip_norm: PositiveFloat | None = None
    """Each step's gradient is scaled down to this L2 norm, over all the parameters together."""
    batch_size: Count = 32
    """The last batch of an epoch may be smaller."""
    micro_batch_size: Count | None = None
    """To save memory, a step's gradient is accumulated over passes of this many samples."""
    group_by_length: bool = False
    """For text: batches hold texts of like length, and come in random order. It saves padding."""
    epochs: Annotated[int, Field(gt=0, le=100_000)] = 1
    """Passes over a client's samples in a round."""
    steps: Annotated[int, Field(gt=0, le=10**7)] | None = None
    """Local steps in a round, in place of epochs. The samples are passed over again as needed."""
    schedule: Literal["constant", "cosine", "linear", "step"] = "constant"
    """How lr falls over the rounds of the first launch. Rounds added later keep its last value."""
    lr_decay: Annotated[float, Field(gt=0, le=1)] = 0.1
    """step: the factor on lr."""
    lr_decay_every: Count = 10
    """step: the rounds between two decays. 1 gives an exponential decay."""
    lr_warmup: Annotated[int, Field(ge=0, le=10**12)] = 0
    """Rounds over which lr first rises."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 is for wide networks' passes, on processors that have it. Weights stay float32."""
    trainer: Literal["stacked", "reference"] = "stacked"
    """stacked is vectorised or compiled wherever it can be. reference is a plain PyTorch loop."""
    kernels: bool = True
    """If false, the vectorised trainer uses PyTorch's operators alone."""
    all_kernels: bool = True
    """If false, only the layers that had kernels in the first release use them, as its runs did."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise key_error("momentum", "only sgd takes it. Remove it, or change the optimizer")
        if self.steps and self.epochs != 1:
            raise key_error("steps", "it takes the place of train.epochs. Remove one of the two")
        return self

    def overridden(self, keys: Mapping[str, Any]) -> "TrainSettings":
        """With a request's own keys. Its epochs or steps take the place of both."""
        length = {"epochs": 1, "steps": None} if keys.keys() & {"epochs", "steps"} else {}
        return parse(TrainSettings, self.model_dump() | length | dict(keys), "train")

    def in_round(self, round: int, rounds: int) -> "TrainSettings":
        """These settings with the learning rate of a round, which counts from 1."""
        done = max(0, min(round, rounds) - self.lr_warmup - 1)
        share = done / max(1, rounds - self.lr_warmup)
        factor = (
            min(1, round / (self.lr_warmup + 1))
            * {
                "constant": 1,
                "cosine": (1 + math.cos(math.pi * share)) / 2,
                "linear": 1 - share,
                "step": self.lr_decay ** (done // self.lr_decay_every),
            }[self.schedule]
        )
        return self if factor == 1 else self.model_copy(update={"lr": self.lr * factor})


@dataclass(frozen=True)
class Fit:
    """Train ``weights`` on ``data``. The answer is a `Trained`.

    The model's names that ``weights`` lacks stay at their start. Names that the model lacks are
    free parameters, which the loss reads from ``model.weights``.
    """

    weights: Mapping[str, Tensor]
    """Where training starts."""
    data: Samples
    """The samples to train on."""
    _: KW_ONLY
    loss: Loss | None = None
    """By default, the task's."""
    given: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments of the loss: tensors, weights and plain values. They get no gradient."""
    trainable: Collection[str] | None = None
    """The names to move. By default, all the parameters in ``weights``."""
    anchor: Mapping[str, Tensor] = field(default_factory=dict)
    """The proximal centre, usually the global model."""
    pull: float = 0.0
    """The proximal coefficient mu, as in FedProx. Adds mu / 2 * |weights - anchor|^2 to the loss,
    where ``anchor`` is usually the global model.
    """
    offset: Mapping[str, Tensor] = field(default_factory=dict)
    """A gradient correction, as in SCAFFOLD, which is added to every gradient."""
    optimizer: Mapping[str, Any] | None = None
    """An earlier `Trained.optimizer` to go on from. By default the optimiser starts afresh."""
    train: Mapping[str, Any] = field(default_factory=dict)
    """Keys of ``[train]`` to override, such as ``{"epochs": 5}``."""
    ascent: float = 0.0
    """The radius rho of sharpness-aware minimisation. Each step takes the gradient of the loss at
    this distance uphill, along the batch's own gradient, and so passes over its batch twice.
    """


@dataclass(frozen=True)
class Trained:
    """The result of a `Fit`: the client's new weights, and how it reached them."""

    weights: Weights
    """The names of the request, after training."""
    optimizer: dict[str, Any]
    """Its state, from which a later `Fit` can go on."""
    steps: int
    """How many were taken."""
    loss: float
    """The mean over the steps."""


@dataclass(frozen=True)
class Forward:
    """Run the model on ``data`` in evaluation mode. The answer has a row for each sample."""

    weights: Mapping[str, Tensor]
    data: Samples
    _: KW_ONLY
    output: Literal["logits", "features"] = "logits"
    """Features are the input of the head."""


@dataclass(frozen=True)
class Gradient:
    """The gradient of the mean loss over ``data``, in training mode. The answer is `Weights`."""

    weights: Mapping[str, Tensor]
    data: Samples
    _: KW_ONLY
    loss: Loss | None = None
    given: Mapping[str, Any] = field(default_factory=dict)
    trainable: Collection[str] | None = None


Request = Fit | Forward | Gradient
