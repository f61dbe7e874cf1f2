"""The ``[model]`` table, and the networks that it can name."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar

import torch
from pydantic import ConfigDict, Field
from torch import nn

from fedloom import usercode
from fedloom.errors import InputError
from fedloom.models import small
from fedloom.models.hub.settings import source_of
from fedloom.models.recurrent import Characters, Recurrent
from fedloom.models.resnet import Stem, resnet, resnet50
from fedloom.models.unet import UNet
from fedloom.settings import Settings, look_up, parse

Shape = tuple[int, ...]
Channels = Annotated[int, Field(gt=0, le=1024)]
Units = Annotated[int, Field(gt=0, le=65536)]
MAX_PARAMETERS, MAX_HIDDEN_LAYERS = 1_000_000_000, 1000


class Architecture(Settings):
    axes: ClassVar[tuple[int, ...]] = (3,)
    """The numbers of axes that a sample may have. With none listed, any."""
    shortest_side: ClassVar[int] = 8
    segments: ClassVar[bool] = False
    """Whether it gives an output for each pixel."""
    reads_text: ClassVar[bool] = False

    @abstractmethod
    def build(self, shape: Shape, outputs: int) -> nn.Module: ...

    def build_language_model(self, shape: Shape, outputs: int) -> nn.Module:
        return self.build(shape, outputs)


class Normalised(Architecture):
    group_norm: Channels | None = None
    """Use GroupNorm, with at most so many groups. It suits privacy and small non-IID clients."""

    def grouped(self, network: nn.Module) -> nn.Module:
        """With GroupNorm in the place of each BatchNorm."""
        for layer in list(network.modules()) if self.group_norm else ():
            for name, own in layer.named_children():
                if isinstance(own, nn.BatchNorm1d | nn.BatchNorm2d):
                    size = own.num_features
                    # A group of one value would be normalised to zero.
                    most = min(self.group_norm or 1, max(1, size // 2))
                    groups = max(count for count in range(1, most + 1) if size % count == 0)
                    setattr(layer, name, nn.GroupNorm(groups, size))
        return network


class Mlp(Normalised):
    """Dense layers with ReLU, for samples of any shape."""

    axes = ()
    hidden: tuple[Units, ...] = Field((200, 200), max_length=MAX_HIDDEN_LAYERS)
    """The sizes of the hidden layers."""
    batch_norm: bool = False
    """Normalise each hidden dense layer."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        norm = self.batch_norm or bool(self.group_norm)
        return self.grouped(small.mlp(shape, outputs, self.hidden, norm))


class LeNet5(Normalised):
    """5 x 5 convolutions of 6 and 16 channels, then dense layers of 120 and 84."""

    padding: Annotated[int, Field(ge=0, le=4)] = 2
    """The padding of the first convolution."""
    batch_norm: bool = False
    """Normalise each hidden dense layer."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        norm = self.batch_norm or bool(self.group_norm)
        return self.grouped(small.lenet5(shape, outputs, self.padding, norm))


class Cnn(Normalised):
    """The FedAvg paper's network: two 5 x 5 convolutions and one hidden dense layer."""

    width: Channels = 32
    """The channels of the first convolution. The second has twice as many."""
    hidden: Units = 512
    """The size of the dense layer."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        return self.grouped(
            small.cnn(shape, outputs, self.width, self.hidden, bool(self.group_norm))
        )


class Cnn1d(Architecture):
    """Three convolutions along time, then the mean over it: for windows of sensor readings."""

    axes = (2,)
    width: Channels = 32
    """The channels of the first convolution. Each later one has twice as many."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        return small.cnn1d(shape, outputs, self.width)


class Gru(Architecture):
    """A gated recurrent network, for windows. Its head also sees the last readings."""

    axes = (2,)
    shortest_side = 1
    hidden: Annotated[int, Field(gt=0, le=4096)] = 32
    """The size of the state."""
    layers: Annotated[int, Field(gt=0, le=16)] = 1
    """The number of recurrent layers."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        return Recurrent(shape[0], outputs, self.hidden, self.layers)


class Lstm(Architecture):
    """An LSTM on characters, as a language model or a classifier of text. It needs no download."""

    axes = ()
    reads_text = True
    hidden: Annotated[int, Field(gt=0, le=4096)] = 256
    """The size of the state."""
    layers: Annotated[int, Field(gt=0, le=16)] = 1
    """The number of recurrent layers."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        return Characters(outputs, self.hidden, self.layers, by_token=False)

    def build_language_model(self, shape: Shape, outputs: int) -> nn.Module:
        return Characters(outputs, self.hidden, self.layers, by_token=True)


class Conv4(Architecture):
    """Four 3 x 3 convolutions and two hidden dense layers, for images or sensor windows."""

    axes = (3, 2)
    width: Channels = 64
    """The channels of the first two convolutions. The others have twice as many."""
    hidden: Units | None = None
    """The size of the dense layers. By default, four times the width."""
    bias: bool = True
    """Whether the layers have biases."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        return small.conv4(shape, outputs, self.width, self.hidden or 4 * self.width, self.bias)


class ResNet18(Normalised):
    """ResNet-18, with BatchNorm."""

    width: Channels = 64
    """The channels of the first layer."""
    stem: Stem = "small"
    """small is a 3 x 3 convolution; imagenet is 7 x 7 with a stride and pooling."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        return self.grouped(resnet(shape[0], outputs, self.width, self.stem))


class ResNet50(ResNet18):
    """ResNet-50, with BatchNorm."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        return self.grouped(resnet50(shape[0], outputs, self.width, self.stem))


class Unet(Architecture):
    """A small U-Net with GroupNorm, for segmentation."""

    segments = True
    shortest_side = 4
    width: Channels = 8
    """The channels of the first level. Each lower one has twice as many."""
    depth: Annotated[int, Field(gt=0, le=8)] = 2
    """How often the image is halved."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        if min(shape[1:]) < (side := 2 << self.depth):
            raise InputError(
                f"model.depth: {self.depth} levels need sides of {side} or more, but the data's "
                f"samples have shape {shape}. Lower it."
            )
        return UNet(shape[0], outputs, self.width, self.depth)


class Linear(Architecture):
    """One dense layer: a head for frozen features."""

    axes = ()

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        return small.mlp(shape, outputs, (), False)


class Logistic(Linear):
    """Logistic regression: as linear, but with one logit for two classes."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        return super().build(shape, 1 if outputs == 2 else outputs)


MODELS: dict[str, type[Architecture]] = {
    "mlp": Mlp,
    "lenet5": LeNet5,
    "cnn": Cnn,
    "cnn1d": Cnn1d,
    "conv4": Conv4,
    "gru": Gru,
    "lstm": Lstm,
    "resnet18": ResNet18,
    "resnet50": ResNet50,
    "unet": Unet,
    "linear": Linear,
    "logistic": Logistic,
}


class ModelSettings(Settings):
    """Further keys go to the network."""

    model_config = ConfigDict(extra="allow")

    name: str = "mlp"
    """A built-in network, a class of your own as in nets.py:MyNet, or a pretrained hf:NAME."""
    head: str | None = None
    """The layer that is the head. By default, the last linear one."""
    weights: str | None = None
    """Starting weights: a safetensors file, or a model on the Hugging Face hub."""
    send_frozen: bool = False
    """If true, frozen weights travel in messages and are checkpointed, as all others are."""
    find_ids: bool = True
    """Whether whole-number inputs are ids, and so are not scaled, if the model embeds them."""

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}

    @property
    def pretrained(self) -> bool:
        return source_of(self.name) is not None

    def architecture(self) -> Architecture:
        return parse(look_up("model.name", self.name, MODELS), self.options, "model")

    def build(self, shape: Shape, outputs: int, by_token: bool = False) -> nn.Module:
        """``by_token`` asks for a language model."""
        if usercode.names_a_file(self.name):
            return self._build_users(shape, outputs)
        architecture = self.architecture()
        if architecture.axes and len(shape) not in architecture.axes:
            raise InputError(
                f"model.name: {self.name} takes samples with {architecture.axes[0]} axes, "
                f"channels first, but the data's have shape {shape}. mlp takes any shape."
            )
        if architecture.axes and min(shape[1:]) < (side := architecture.shortest_side):
            raise InputError(
                f"model.name: {self.name} needs sides of {side} or more, but the data's samples "
                f"have shape {shape}. mlp takes any shape."
            )
        # On the meta device, tensors have shapes and no memory.
        with torch.device("meta"):
            count = sum(each.numel() for each in architecture.build(shape, outputs).parameters())
        if count > MAX_PARAMETERS:
            sizes = (f"model.{key}" for key in ("hidden", "width") if hasattr(architecture, key))
            raise InputError(
                f"model: {self.name} would have {count:,} parameters on samples of shape {shape}, "
                f"and the limit is {MAX_PARAMETERS:,}. "
                f"Lower {' or '.join([*sizes, 'the size of the samples'])}."
            )
        build = architecture.build_language_model if by_token else architecture.build
        return build(shape, outputs)

    def _build_users(self, shape: Shape, outputs: int) -> nn.Module:
        factory = usercode.load("model.name", self.name)
        try:
            module = factory(input_shape=shape, outputs=outputs, **self.options)
        except Exception as error:
            raise InputError(
                f"model.name: {self.name} is called with input_shape={shape}, outputs={outputs} "
                f"and the other keys of [model], and failed: {type(error).__name__}: {error}"
            ) from error
        if not isinstance(module, nn.Module):
            raise InputError(f"model.name: {self.name} must give a torch.nn.Module")
        return module
