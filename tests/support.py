"""Small experiments that tests share."""

import json
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from fedloom.data.dataset import Dataset, Split
from fedloom.data.schema import Schema
from fedloom.engine.rounds import Engine, Progress
from fedloom.engine.runtime import InProcess
from fedloom.engine.topology import make_topology
from fedloom.evaluation.predictors import owners
from fedloom.experiment.assemble import Given, assemble
from fedloom.experiment.file import read_experiment
from fedloom.experiment.hosts import Host
from fedloom.experiment.observer import Observer
from fedloom.experiment.runner import execute
from fedloom.keys import Key
from fedloom.partitions.clients import Clients

SMALL = {
    "rounds": 2,
    "data": {"source": "digits", "train_limit": 200, "test_limit": 100},
    "partition": {"clients": 4},
    "model": {"name": "mlp", "hidden": [16]},
    "train": {"batch_size": 16, "lr": 0.1},
}

NEED_LORA = "ffa-lora", "fedsa-lora", "fedex-lora"
"""These methods are tested on a pretrained model, in test_lora_rules.py."""

SMALL_FILE = """\
rounds = 2
[data]
source = "digits"
train_limit = 200
test_limit = 100
[partition]
clients = 4
[model]
name = "mlp"
hidden = [16]
"""


class Notes(Observer):
    def __init__(self):
        self.text = ""

    def note(self, text):
        self.text += text + "\n"


def small(overrides=None, world=None, **given):
    assembly = assemble(read_experiment(SMALL, overrides), Given(**given))
    return replace(assembly, world=replace(assembly.world, **world or {}))


def run_small(out, overrides=None, world=None, observer=None, workers=1, **given):
    return execute(small(overrides, world, **given), out, observer or Observer(), Host(workers))


def engine_of(assembly):
    lines = []
    world = assembly.world
    engine = Engine(world, InProcess(world), Progress(), lambda t: lines.append(json.loads(t)))
    engine.lines = lines
    return engine


def state_of(engine, name="server"):
    return engine.progress.states[name].open()["method"]


def ledger_of(run):
    return [json.loads(line) for line in (run.path / "ledger.jsonl").read_text().splitlines()]


class Point(nn.Module):
    """One number w, whose loss on a sample x is (w - x)^2 / 2, for rounds worked out on paper.

    A step at rate r moves w the share r of the way to the batch's mean.
    """

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        # With label 0, cross-entropy is the second logit plus a constant, to within e^-50.
        return torch.cat([x * 0 - 50, (self.w - x) * (self.w - x) / 2], 1)


def on_paper(method, samples, overrides=None, model=None, labels=None, **world):
    """An engine whose clients hold these numbers, with full batches at rate 0.5."""
    inputs = np.concatenate(samples).astype(np.float32)[:, None]
    split = Split(inputs, np.array(labels or [0] * len(inputs), np.int64))
    schema = Schema(classes=("a", "b"), shape=(1,), mean=(0,), std=(1,))
    settings = {"partition.clients": len(samples), "train.lr": 0.5, "train.batch_size": 100}
    assembly = small(
        settings | (overrides or {}),
        data=Dataset(split, split, None, schema),
        model=model or Point(),
        method=method,
    )
    rows = np.split(np.arange(len(inputs)), np.cumsum([len(each) for each in samples])[:-1])
    clients = Clients({str(i): own for i, own in enumerate(rows)})
    topology = make_topology(method.topology, clients, assembly.experiment.topology, Key())
    world = replace(assembly.world, clients=clients, topology=topology, **world)
    return engine_of(replace(assembly, world=world))


def points(engine, name="w"):
    """The value of a weight in each predictor."""
    everyone = owners(engine.world, engine.progress, engine.world.clients.names)
    return [owner.predictor(engine.world).state_dict()[name].item() for owner in everyone]
