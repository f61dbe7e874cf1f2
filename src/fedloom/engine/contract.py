"""Everything that a method is written with, in one place."""

from fedloom.engine.channels import Collect, Sum
from fedloom.engine.compressed import Packed
from fedloom.engine.method import (
    Alternative,
    Forgotten,
    Method,
    Panel,
    Phase,
    Stage,
    State,
    Step,
    Uploads,
)
from fedloom.engine.net import Net
from fedloom.engine.node import Node
from fedloom.training.bound import Batch, BoundModel
from fedloom.training.requests import Fit, Forward, Gradient, Trained
from fedloom.weights import Weights

__all__ = [
    "Alternative",
    "Batch",
    "BoundModel",
    "Collect",
    "Fit",
    "Forgotten",
    "Forward",
    "Gradient",
    "Method",
    "Net",
    "Node",
    "Packed",
    "Panel",
    "Phase",
    "Stage",
    "State",
    "Step",
    "Sum",
    "Trained",
    "Uploads",
    "Weights",
]
