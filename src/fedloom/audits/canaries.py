"""A lower bound on epsilon, from canaries that are each trained on or not (Steinke et al., 2023).

A canary's gradient is far above the clipping norm, in a weight of its own. It passes through the
run's own privacy mechanism, with the run's noise, sampling rate and steps.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.data.dataset import Dataset, Split
from fedloom.data.schema import Schema
from fedloom.engine.contract import Batch, BoundModel, Fit, Node, Weights
from fedloom.engine.rounds import Engine, Progress
from fedloom.engine.runtime import InProcess
from fedloom.engine.topology import SERVER
from fedloom.engine.world import World
from fedloom.experiment.assemble import Given, assemble
from fedloom.experiment.file import read_experiment
from fedloom.experiment.settings import Experiment
from fedloom.keys import Key
from fedloom.methods.fedavg import FedAvg

_CANARIES, _MOST_UPDATES, _DOUBT = 1000, 20_000, 0.05
_SHARES = 0.05, 0.2, 1.0
"""Of the canaries, for which a guess is made: those with the highest scores and the lowest."""


class _Slots(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.slots = nn.Parameter(torch.zeros(count))

    def forward(self, x: Tensor) -> Tensor:
        return x.expand(-1, 2) * self.slots[0]


class _Planting(FedAvg):
    """A sample is the number of a slot, or -1 if it is no canary."""

    size: float

    def fit(self, client: Node, start: Weights) -> Fit:
        return Fit(start, client.data, loss=self.loss)

    def loss(self, model: BoundModel, batch: Batch) -> Tensor:
        slots = model.weights["slots"]
        own = slots.where(batch.x == torch.arange(len(slots)), 0)
        return own.sum(1).mean() * -self.size


def lower_bound(experiment: Experiment, world: World, stated: dict[str, Any]) -> dict[str, Any]:
    key = world.secret("canaries")
    if stated.get("level") == "record":
        trials = [_of_records(world, stated, key)]
    else:
        count = min(len(world.clients.names), _CANARIES)
        updates = count * stated["sampling_rate"] * experiment.rounds
        # The protocol costs more than the training here.
        budget = _MOST_UPDATES / (10 if experiment.secure_aggregation else 1)
        runs = max(1, min(_CANARIES // count, int(budget / updates)))
        trials = [_of_clients(experiment, stated, count, key(run)) for run in range(runs)]
    present, scores = (np.concatenate(each) for each in zip(*trials, strict=True))
    ranked, found = present[scores.argsort(kind="stable")], []
    for share in _SHARES:
        half = max(1, int(share * len(ranked) / 2))
        right = int(ranked[-half:].sum() + (~ranked[:half]).sum())
        bound = epsilon_from(right, 2 * half, len(ranked), stated["delta"], _DOUBT / len(_SHARES))
        found.append({"epsilon": bound, "guesses": 2 * half, "right": right})
    best = max(found, key=lambda each: each["epsilon"])
    relation = "which is above" if best["epsilon"] > stated["epsilon"] else "which is within"
    verdict = (
        f"{len(ranked):,} canaries show with 95% confidence that ε is at least "
        f"{best['epsilon']:.2f}, {relation} the stated {stated['epsilon']:.3g}."
    )
    return {"verdict": verdict, "canaries": len(ranked), "stated": stated["epsilon"], **best}


def epsilon_from(right: int, guesses: int, canaries: int, delta: float, doubt: float) -> float:
    """The largest epsilon under which so many right guesses have a chance below ``doubt``."""
    from scipy.optimize import brentq
    from scipy.special import expit
    from scipy.stats import binom

    def excess(epsilon: float) -> float:
        tails = binom.sf(np.arange(right - 1, -2, -1), guesses, expit(epsilon))
        slack = ((tails[1:] - tails[0]) / np.arange(1, len(tails))).max(initial=0)
        return float(tails[0] + 2 * canaries * delta * slack - doubt)

    return 0.0 if excess(0) >= 0 else float(brentq(excess, 0, 30))


def _of_records(world: World, stated: dict[str, Any], key: Key) -> tuple[Any, Any]:
    """One client with the terms of the least protected, and a multiple of its samples."""

    def exposure(name: str) -> float:
        own = stated["clients"][name]
        return float(own["sampling_rate"] * math.sqrt(own["steps"]) / own["noise"])

    own = stated["clients"][max(stated["clients"], key=exposure)]
    batch = world.train.batch_size if own["sampling_rate"] < 1 else 1
    samples = round(batch / own["sampling_rate"])
    times = -(-_CANARIES // samples)
    settings = {
        "rounds": 1,
        "train": {"steps": own["steps"], "batch_size": batch * times},
        "privacy": {"level": "record", "noise": own["noise"], "clip": stated["clip"]},
    }
    return _planted(settings, 1, samples * times, _CANARIES, stated["clip"], key)


def _of_clients(
    experiment: Experiment, stated: dict[str, Any], count: int, key: Key
) -> tuple[Any, Any]:
    masked = experiment.secure_aggregation
    settings = {
        "rounds": experiment.rounds,
        "clients_per_round": max(1, math.floor(count * stated["sampling_rate"] + 1e-9)),
        "privacy": {"noise": stated["noise"], "clip": stated["clip"]},
        **({"secure_aggregation": masked.model_dump()} if masked else {}),
    }
    return _planted(settings, count, count, count, stated["clip"], key)


def _planted(
    settings: dict[str, Any], clients: int, samples: int, canaries: int, clip: float, key: Key
) -> tuple[Any, Any]:
    """Which canaries were trained on, and how far each one's weight has moved."""
    present = key("present").numpy().random(canaries) < 0.5
    slots = np.full((samples, 1), -1, np.float32)
    slots[:canaries, 0] = np.where(present, np.arange(canaries), -1)
    split = Split(slots, np.zeros(samples, np.int64))
    data = Dataset(split, split, None, Schema(classes=("a", "b"), shape=(1,), mean=(0,), std=(1,)))
    experiment = read_experiment(settings, {"partition.clients": clients, "train.lr": 1})
    given = Given(data, _Slots(canaries), _Planting(size=100 * clip))
    world = replace(assemble(experiment, given, "cpu").world, secret=key("noise"))
    engine = Engine(world, InProcess(world), Progress(), lambda line: None)
    for _ in range(experiment.rounds):
        engine.round()
    return present, engine.progress.states[SERVER].open()["method"]["weights"]["slots"].numpy()
