"""Copies of a zoo to pass on: with shuffled ids, or also with clipping and Gaussian noise."""

import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedloom.data.dataset import Rows
from fedloom.engine.world import World
from fedloom.experiment.settings import ZooSettings
from fedloom.files import write_json
from fedloom.keys import Key
from fedloom.weights import Weights
from fedloom.zoos.reader import FORMAT, MANIFEST, MARK, START, Zoo, shard_path, write_shard
from fedloom.zoos.training import Member

_MOST_SCORED = 500


def release_path(zoo: Path, form: str) -> Path:
    return zoo / f"release-{form}"


def release_order(secret: Key, form: str, count: int) -> Rows:
    """For each released model, its place in the zoo."""
    return secret("order", form).numpy().permutation(count)


def noise_multiplier(epsilon: float, delta: float) -> float:
    """The least deviation for a sensitivity of 1, by Theorem 8 of Balle and Wang (2018)."""
    from scipy.optimize import brentq
    from scipy.special import log_ndtr

    def excess(log_sigma: float) -> float:
        a, b = math.exp(-log_sigma) / 2, epsilon * math.exp(log_sigma)
        return math.exp(log_ndtr(a - b)) - math.exp(min(0, epsilon + log_ndtr(-a - b))) - delta

    return math.exp(brentq(excess, -20, 40, xtol=1e-12))


def write_release(
    world: World, zoo: Zoo, members: list[Member], form: str, settings: ZooSettings
) -> dict[str, Any]:
    """Returns its terms, and the accuracy that it keeps."""
    folder, size = release_path(zoo.path, form), zoo.manifest["models_in_a_shard"]
    terms: dict[str, Any] = {}
    if form == "private":
        # Two clipped changes can be twice the clip apart.
        deviation = 2 * settings.clip * noise_multiplier(settings.epsilon, settings.delta)
        terms = settings.model_dump(include={"epsilon", "delta", "clip"}) | {"deviation": deviation}
    shutil.rmtree(folder, ignore_errors=True)
    order, scores = release_order(world.secret, form, len(zoo)), list[float]()
    for number, first in enumerate(range(0, len(order), size)):
        own = [members[place] for place in order[first : first + size]]
        models = [zoo[member.id] for member in own]
        if terms:
            keys = (world.secret("noise", repr(terms), member.id) for member in own)
            models = [_private(world, w, terms, k) for w, k in zip(models, keys, strict=True)]
        scored = list(zip(own, models, strict=True))[: _MOST_SCORED - len(scores)]
        scores += [member.accuracy(world, weights) for member, weights in scored]
        write_shard(
            shard_path(folder, number), {n: torch.stack([w[n] for w in models]) for n in zoo.start}
        )
    write_shard(folder / START, zoo.start)
    kept = {key: zoo.manifest[key] for key in ("model", "classes", "head", "models_in_a_shard")}
    listed = [{"id": str(number)} for number in range(len(zoo))]
    write_json(
        folder / MANIFEST, {MARK: FORMAT, "release": form, **terms, **kept, "models": listed}
    )
    return terms | {"accuracy": float(np.mean(scores))}


def _private(world: World, weights: Weights, terms: dict[str, float], key: Key) -> Weights:
    """Running statistics go back to their start: noise would break them."""
    start, rng = world.model.initial, key.numpy()
    change = weights.only(world.model.parameters) - start
    norm = math.hypot(*(float(tensor.double().norm()) for tensor in change.values()))
    noise = change.map(lambda t: torch.from_numpy(rng.standard_normal(t.shape, np.float32)))
    return (
        start
        | change * min(1, terms["clip"] / max(norm, 1e-30)) + noise * terms["deviation"] + start
    )
