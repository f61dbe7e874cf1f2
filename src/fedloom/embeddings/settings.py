"""The ``[embedding]`` table."""

from typing import Annotated

from pydantic import Field, PositiveInt

from fedloom.settings import Settings

INPUTS = "inputs"
USUAL_SECOND = "facebook/dinov2-small"


class EmbeddingSettings(Settings):
    backbone: str = "microsoft/resnet-50"
    """A model on the hub, or its folder; an .npz of your own embeddings; or the raw inputs."""
    second: str | None = None
    """Another, to check a split with. By default DINOv2-small, after a model. "" is none."""
    size: Annotated[int, Field(ge=32, le=1024)] = 224
    """Images are resized to this many pixels a side."""
    per_class: PositiveInt = 75
    """The most training samples in a class's mean."""
    features: bool = False
    """Train on the backbone's frozen features, in place of the images."""


def is_own(backbone: str) -> bool:
    return backbone.lower().endswith(".npz")


def is_a_model(backbone: str) -> bool:
    return backbone.strip().lower() != INPUTS and not is_own(backbone)
