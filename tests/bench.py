"""A few clients of made-up data, on which the trainers are compared."""

import numpy as np
import torch

from fedloom import Fit
from fedloom.data.dataset import Split
from fedloom.data.samples import Samples
from fedloom.data.schema import Schema
from fedloom.keys import Key, seeded
from fedloom.models.model import Model
from fedloom.tasks.classification import SingleLabel
from fedloom.training.kernels.operators import LANES
from fedloom.training.order import Order
from fedloom.training.requests import TrainSettings
from fedloom.training.trainer import Trainer

SIZES = 23, 16, 16, 9, 5, 1, 21
FAST = "compiled" if LANES else "vectorised"
OPTIMIZERS = {
    "sgd": {"weight_decay": 0.01},
    "momentum": {"momentum": 0.9},
    "adam": {"optimizer": "adam", "lr": 0.001},
}


class Bench:
    def __init__(self, shape, build, task=None, sizes=SIZES, device="cpu"):
        self.task = task or SingleLabel(3)
        with seeded(Key()("network")):
            self.model = Model(build(), shape, 3)
        self.trainer = Trainer(self.model, self.task, torch.device(device))
        rng = np.random.default_rng(0)
        self.data = []
        for size in sizes:
            labels = rng.integers(0, 3, size) if task is None else rng.integers(0, 2, (size, 3))
            split = Split(rng.normal(size=(size, *shape)).astype(np.float32), labels)
            self.data.append(Samples.of(split, Schema(classes=tuple("abc"))))

    def fit(self, clients=None, train=None, extras=lambda client: {}):
        clients = range(len(self.data)) if clients is None else clients
        train = TrainSettings(**{"lr": 0.02, "batch_size": 8, "epochs": 2} | (train or {}))
        orders = []
        for c in clients:
            request = {"weights": self.model.initial * (1 + c / 50), "data": self.data[c]}
            orders.append(Order(Fit(**request | extras(c)), train, Key()(c)))
        return dict(zip(clients, self.trainer.serve(orders), strict=True))

    def check(self, train=None, extras=lambda client: {}, tolerance=2e-5):
        self.trainer.used.clear()
        together = self.fit(None, train, extras)
        assert list(self.trainer.used) in (["vectorised"], ["compiled"])
        reference = self.fit(None, (train or {}) | {"trainer": "reference"}, extras)
        for client, trained in together.items():
            ours, theirs = vars(trained), vars(reference[client])
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=tolerance)
        everyone = list(together)
        for group in [[c] for c in everyone[:4]] + [everyone[::-2], everyone[1:4]]:
            for client, trained in self.fit(group, train, extras).items():
                torch.testing.assert_close(
                    trained.weights, together[client].weights, rtol=0, atol=0
                )
                assert trained.loss == together[client].loss
        return together
