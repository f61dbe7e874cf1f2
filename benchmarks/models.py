"""Times FedAvg on ordinary models, against a plain PyTorch loop with a client on each core.

The data is made up, since its values do not change the time. The two take turns within each try.
"""

import argparse
import copy
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import launch
import numpy as np
import torch
import torch.nn.functional as F
from peers import nets
from torch import Tensor, nn

import fedloom
from fedloom.models.unet import UNet

CLIENTS, CLASSES = 20, 4


@dataclass(frozen=True)
class Workload:
    network: Callable[..., nn.Module]
    shape: tuple[int, ...]
    samples: int
    """Of each client."""
    batch_size: int
    optimizer: str = "adam"
    tokens: int = 0
    private: bool = False
    """DP-SGD, for which the plain loop uses Opacus."""
    masks: bool = False

    @property
    def lr(self) -> float:
        return 0.001 if self.optimizer == "adam" else 0.02

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        rng, shape = np.random.default_rng(0), (CLIENTS * self.samples, *self.shape)
        x = rng.integers(0, self.tokens, shape) if self.tokens else rng.standard_normal(shape, "f")
        return x, rng.integers(0, CLASSES, (len(x), *self.shape[1:]) if self.masks else len(x))


WORKLOADS = {
    "tabular": Workload(nets.Tabular, (40,), 400, 20),
    "groupnorm": Workload(nets.GroupNormNet, (3, 32, 32), 96, 16, "sgd"),
    "lstm": Workload(nets.SensorLSTM, (6, 64), 160, 16),
    "transformer": Workload(nets.Encoder, (32,), 96, 16, tokens=1000),
    "dp-sgd": Workload(nets.OwnNet, (1, 28, 28), 160, 32, "sgd", private=True),
    "segmentation": Workload(lambda s, n: UNet(s[0], n, 8, 3), (3, 64, 64), 16, 8, masks=True),
}
_resident: tuple[Workload, nn.Module, Tensor, Tensor]
"""Forked workers inherit it, so no data is sent to them."""


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Masks add the soft Dice loss, as fedloom's task does."""
    loss = F.cross_entropy(logits, labels)
    if labels.ndim > 1:
        given, true = logits.softmax(1)[:, 1:], F.one_hot(labels, CLASSES).movedim(-1, 1)[:, 1:]
        loss += 1 - (2 * (given * true).sum((2, 3)) / (given + true).sum((2, 3))).mean()
    return loss


def _train(clients: range, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The sum of these clients' models."""
    workload, model, inputs, labels = _resident
    kind = torch.optim.Adam if workload.optimizer == "adam" else torch.optim.SGD
    start = {name: torch.from_numpy(each) for name, each in weights.items()}
    total = {name: torch.zeros_like(tensor) for name, tensor in start.items()}
    for client in clients:
        model.load_state_dict(start)
        optimizer = kind(model.parameters(), workload.lr)
        rows = client * workload.samples + torch.randperm(workload.samples)
        batches = rows.split(workload.batch_size)
        if workload.private:
            from opacus.optimizers import DPOptimizer

            terms = {"noise_multiplier": 1.0, "max_grad_norm": 1.0}
            optimizer = DPOptimizer(optimizer, expected_batch_size=workload.batch_size, **terms)
            batches = [rows[torch.rand(len(rows)) < 1 / len(batches)] for _ in batches]
        for batch in batches:
            optimizer.zero_grad()
            _loss(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
        for name, tensor in model.state_dict().items():
            total[name] += tensor
    return {name: tensor.numpy() for name, tensor in total.items()}


def plain(workload: Workload, model: nn.Module, rounds: int, workers: int) -> float:
    global _resident
    if workload.private:
        from opacus import GradSampleModule

        model = GradSampleModule(model)
    _resident = workload, model, *map(torch.from_numpy, workload.data())
    weights, seconds = {name: t.numpy().copy() for name, t in model.state_dict().items()}, []
    shares = [range(first, CLIENTS, workers) for first in range(workers)]
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        for _ in range(rounds):
            start = time.perf_counter()
            jobs = [(share, weights) for share in shares]
            sums = pool.starmap(_train, jobs) if workers > 1 else [_train(*jobs[0])]
            mean = {name: sum(each[name] for each in sums) / CLIENTS for name in weights}
            weights = {name: np.asarray(mean[name], own.dtype) for name, own in weights.items()}
            seconds.append(time.perf_counter() - start)
    return statistics.fmean(seconds[1:])


def ours(workload: Workload, model: nn.Module, rounds: int, workers: int) -> tuple[float, str]:
    x, y = workload.data()
    schema = {"classes": list(map(str, range(CLASSES))), "shape": workload.shape}
    experiment = {
        "rounds": rounds,
        "data": {"schema": schema | {"mean": [0], "std": [1]}},
        "partition": {"clients": CLIENTS},
        "train": {key: getattr(workload, key) for key in ("optimizer", "lr", "batch_size")},
        "evaluate": {"every": 10**6},
        **({"privacy": {"level": "record", "noise": 1.0, "clip": 1.0}} if workload.private else {}),
    }
    data = {"train": (x, y), "test": (x[:64], y[:64])}
    with tempfile.TemporaryDirectory() as out:
        run = fedloom.run(experiment, out, data=data, model=model, workers=workers, progress=False)
        seconds = statistics.fmean(line["seconds"] for line in run.metrics[1:])
        return seconds, run.summary["plan"]["backend"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    for name, default in ("rounds", 8), ("tries", 3), ("workers", 2):
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    if options.workers == 1:
        # One process's own time is not disturbed by other programs.
        time.perf_counter = time.process_time
    for name in options.only:
        workload, sizes = WORKLOADS[name], (options.rounds, options.workers)
        model = workload.network(workload.shape, CLASSES)
        tries = [
            (plain(workload, copy.deepcopy(model), *sizes), *ours(workload, model, *sizes))
            for _ in range(options.tries)
        ]
        theirs, own, trainer = map(min, zip(*tries, strict=True))
        rows.append([f"`{name}`", trainer, f"{theirs:.3f}", f"{own:.3f}", f"{theirs / own:.1f}x"])
        launch.progress(" ".join(rows[-1]))
    launch.print_table(["Workload", "Trainer", "Plain loop, s", "fedloom, s", "Speed"], rows)
    print(f"\nMean seconds a round, the best of {options.tries}. Hardware: {launch.hardware()}.")


if __name__ == "__main__":
    main()
