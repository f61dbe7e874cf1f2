"""How a predictor is made of copies of the run's network, as plain data."""

from typing import Any

import torch
from torch import nn

from fedloom.data.tasks import Task
from fedloom.models.biased import Biased
from fedloom.models.ensemble import Ensemble
from fedloom.models.model import Model


def outline_of(module: nn.Module) -> list[Any]:
    if isinstance(module, Ensemble):
        return ["vote" if module.vote else "mean", *map(outline_of, module.members)]
    return ["biased", outline_of(module.network)] if isinstance(module, Biased) else ["network"]


def rebuilt(outline: list[Any], model: Model, task: Task) -> nn.Module:
    """Ready for the predictor's state dict."""
    kind, *inner = outline
    members = [rebuilt(each, model, task) for each in inner]
    if kind in ("vote", "mean"):
        return Ensemble(members, task, kind == "vote").eval()
    return (
        Biased(members[0], torch.zeros(task.outputs)).eval() if kind == "biased" else model.build()
    )
