"""What the peers share: settings, data, models and the record of a run.

A run is recorded in the same two files as fedloom's, so one reader times every system.
"""

import argparse
import functools
import gzip
import json
import os
import struct
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from nets import OwnNet
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Settings:
    model: str
    clients: int
    clients_per_round: int
    batch_size: int
    rounds: int
    lr: float
    seed: int
    data: Path
    terms: Path
    """The split and the starting weights, which are the same for every system."""
    out: Path


def parse_settings(description: str | None) -> Settings:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", choices=MODELS, required=True)
    for name in ("--clients", "--clients-per-round", "--batch-size", "--rounds"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--terms", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    return Settings(**vars(parser.parse_args()))


def cores() -> int:
    return len(os.sched_getaffinity(0))


def lenet5() -> nn.Module:
    """61,706 parameters."""
    # ReLU commutes with max-pooling, and has a quarter of the work after it.
    network = nn.Sequential(
        nn.Conv2d(1, 6, 5, padding=2),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(6, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(400, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, 10),
    )
    # PyTorch's CPU pooling is vectorised only in this layout.
    return network.to(memory_format=torch.channels_last)


def mlp() -> nn.Module:
    """199,210 parameters."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 200),
        nn.ReLU(),
        nn.Linear(200, 200),
        nn.ReLU(),
        nn.Linear(200, 10),
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        first, second = _normed(inputs, outputs, 3, stride), _normed(outputs, outputs, 3, 1)
        self.inner = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.shortcut = _normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x).add_(self.shortcut(x)).relu_()


def _normed(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def resnet18() -> nn.Module:
    """11,172,810 parameters."""
    blocks = [Block(*pair) for pair in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512))]
    end = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    network = nn.Sequential(_normed(1, 64, 3, 1), nn.ReLU(inplace=True), *blocks, *end)
    return network.to(memory_format=torch.channels_last)


def own() -> nn.Module:
    return OwnNet().to(memory_format=torch.channels_last)


MODELS = {"lenet5": lenet5, "mlp": mlp, "resnet18": resnet18, "own": own}


@functools.cache
def resident_model(settings: Settings) -> nn.Module:
    """This process's one model, which all of its clients train in turn."""
    torch.manual_seed(settings.seed)
    model, start = MODELS[settings.model](), _terms(settings, "start")
    sizes = [parameter.numel() for parameter in model.parameters()]
    for parameter, values in zip(model.parameters(), start.split(sizes), strict=True):
        parameter.detach().copy_(values.view(parameter.shape))
    return model.to(DEVICE)


def client_sizes(settings: Settings) -> list[int]:
    return _terms(settings, "sizes").tolist()


def client_data(settings: Settings, client: int) -> tuple[Tensor, Tensor]:
    """A client's samples in a fresh order, so that an epoch's batches are plain slices."""
    images, labels, shards = _training_set(settings)
    order = shards[client][torch.randperm(len(shards[client]))].to(DEVICE)
    return _scaled(images.index_select(0, order)), labels[order]


@torch.inference_mode()
def accuracy(model: nn.Module, settings: Settings) -> float:
    images, labels = (each[_terms(settings, "test")] for each in _read_split(settings.data, "t10k"))
    model.eval()
    # Small batches keep evaluation from setting the run's peak memory.
    predicted = torch.cat([model(_scaled(batch)).argmax(1) for batch in images.split(250)])
    return int((predicted == labels).sum()) / len(labels)


class Record:
    """Writes `metrics.jsonl` as rounds end, and `summary.json` after the last."""

    def __init__(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        (out / "metrics.jsonl").write_text("")
        self._out = out
        self._rounds = 0
        self._round_began = time.perf_counter()

    def end_round(self) -> None:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        self._rounds += 1
        line = {"round": self._rounds, "seconds": time.perf_counter() - self._round_began}
        with (self._out / "metrics.jsonl").open("a") as metrics:
            metrics.write(json.dumps(line) + "\n")
        self._round_began = time.perf_counter()

    def finish(self, test_accuracy: float) -> None:
        summary = {"rounds": self._rounds, "accuracy": test_accuracy, "device": DEVICE}
        (self._out / "summary.json").write_text(json.dumps(summary))
        print(f"Test accuracy after {self._rounds} rounds: {test_accuracy:.4f}", flush=True)


@functools.cache
def _training_set(settings: Settings) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """Images, labels and each client's rows, read once by each process."""
    images, labels = _read_split(settings.data, "train")
    return images, labels, _terms(settings, "rows").split(client_sizes(settings))


def _terms(settings: Settings, name: str) -> Tensor:
    with np.load(settings.terms) as terms:
        return torch.from_numpy(terms[name])


def _scaled(images: Tensor) -> Tensor:
    # Scaling on use keeps the resident copy in bytes, at a quarter of the memory.
    return images.unsqueeze(1).float().div_(255)


def _read_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    images = _read_idx(folder / f"{split}-images-idx3-ubyte")
    return images.to(DEVICE), _read_idx(folder / f"{split}-labels-idx1-ubyte").long().to(DEVICE)


def _read_idx(path: Path) -> Tensor:
    if path.exists():
        content = path.read_bytes()
    else:
        content = gzip.decompress(path.with_suffix(".gz").read_bytes())
    rank = content[3]
    shape = struct.unpack_from(f">{rank}I", content, 4)
    return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape))
