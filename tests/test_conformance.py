import random

import pytest
import torch

import fedloom
from fedloom.methods import METHODS, FedAvg, HierFAvg


@pytest.mark.parametrize("name", METHODS)
def test_every_registered_method_conforms(name):
    fedloom.check_method(METHODS[name](), {"model.batch_norm": name == "fedbn"})


def test_a_hierarchy_that_ends_between_cloud_rounds_conforms():
    fedloom.check_method(HierFAvg(cloud_every=3))


@pytest.mark.parametrize(
    "model", [{"name": "lenet5"}, {"name": "resnet18", "width": 2}], ids=lambda m: m["name"]
)
def test_convolutional_models_conform(model):
    fedloom.check_method(
        FedAvg(), {"model": model, "rounds": 1, "train.lr": 0.001, "clients_per_round": 3}
    )


class ChangesMailInPlace(FedAvg):
    def train(self, client):
        start = client.receive(self.model)
        start["head.bias"].add_(1)
        client.send(self.update, client.parent, start * 0.01)


class UsesAGlobalGenerator(FedAvg):
    def round(self, net):
        cohort = random.sample(net.clients, 2)
        return [
            fedloom.Phase(self.broadcast, net.server, to=cohort),
            fedloom.Phase(self.train, cohort),
            fedloom.Phase(self.aggregate, net.server),
        ]


class CannotBeStacked(FedAvg):
    def train(self, client):
        start = client.receive(self.model)
        trained = yield fedloom.Fit(start, client.data, loss=self.loss)
        client.send(self.update, client.parent, trained.weights - start)

    def loss(self, model, batch):
        return torch.square(model(batch.x)[batch.y > 0]).sum() / 100


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (ChangesMailInPlace, "in place"),
        (UsesAGlobalGenerator, "in place|global generator"),
        (CannotBeStacked, "loss cannot be stacked"),
    ],
)
def test_the_checks_catch_a_faulty_method(method, cause):
    with pytest.raises(AssertionError, match=cause):
        fedloom.check_method(method())
