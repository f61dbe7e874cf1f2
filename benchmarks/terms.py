"""One split and one start for all systems, and the least time that their work can take."""

import functools
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from fedloom.engine.world import World
from fedloom.experiment.assemble import Given, assemble
from fedloom.experiment.file import read_experiment


def world_of(experiment: dict[str, Any]) -> World:
    return assemble(read_experiment(experiment), Given(), "cpu").world


def write_terms(world: World, file: Path) -> None:
    """For the peers: each client's rows, the test rows, and the parameters in their order."""
    hands = list(world.clients.train.values())
    start = (world.model.initial[name].flatten() for name in world.model.parameters)
    np.savez(
        file,
        rows=np.concatenate(hands),
        sizes=list(map(len, hands)),
        test=world.dataset.test.numbers,
        start=torch.cat(list(start)).numpy(),
    )


def floor_seconds(world: World) -> float:
    """A round's operations in convolutions and matrix products, at `peak_rate`."""
    with FlopCounterMode(display=False) as counter:
        world.model.build()(world.model.probe(2)).sum().backward()
    share = (world.cohort_size or 1) / len(world.clients.names)
    return counter.get_total_flops() / 2 * share * len(world.dataset.train) / peak_rate()


@functools.cache
def peak_rate() -> float:
    """Operations a second that a large convolution reaches on all cores."""
    x, kernels = (
        torch.randn(shape).contiguous(memory_format=torch.channels_last)
        for shape in ((32, 256, 16, 16), (256, 256, 3, 3))
    )
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        y = torch.conv2d(x, kernels)
        seconds.append(time.perf_counter() - start)
    return 2 * y.numel() * kernels[0].numel() / min(seconds)
