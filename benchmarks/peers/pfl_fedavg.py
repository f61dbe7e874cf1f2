"""FedAvg in pfl-research, on one process or on several under torchrun."""

import offline

# Under torchrun, importing pfl opens sockets, so the check comes first.
if __name__ == "__main__":
    offline.require()

import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import Any

import multiprocess
import numpy as np
import task
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.internal.ops import pytorch_ops
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn
from torch.nn import functional


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.network(images), labels)

    def metrics(self, images: Tensor, labels: Tensor) -> dict[str, Any]:
        raise RuntimeError("pfl must not evaluate inside a timed round.")


class UnevaluatedFedAvg(FederatedAveraging):
    """pfl evaluates each client twice in round 1 at any `evaluation_frequency`; this does not."""

    def get_next_central_contexts(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Metrics]:
        contexts, model, metrics = super().get_next_central_contexts(*args, **kwargs)
        if contexts is not None:
            contexts = tuple(dataclasses.replace(each, do_evaluation=False) for each in contexts)
        return contexts, model, metrics


class Recorder(TrainingProcessCallback):
    def __init__(self, settings: task.Settings) -> None:
        self._settings = settings
        self._record = task.Record(settings.out)

    def after_central_iteration(
        self, aggregate_metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        self._record.end_round()
        return False, Metrics()

    def on_train_end(self, *, model: PyTorchModel) -> None:
        self._record.finish(task.accuracy(model.pytorch_model.network, self._settings))


def cohorts(settings: task.Settings) -> Iterator[int]:
    """Each round's distinct clients, alike on all processes. pfl's random sampler can repeat."""
    rng = np.random.default_rng(settings.seed)
    while True:
        yield from rng.choice(settings.clients, settings.clients_per_round, replace=False).tolist()


def main() -> None:
    settings = task.parse_settings(__doc__)
    distributed = pytorch_ops.distributed
    if settings.clients_per_round % distributed.world_size:
        raise SystemExit("The number of processes must divide --clients-per-round.")
    torch.set_num_threads(max(1, task.cores() // distributed.world_size))

    classifier = Classifier(task.resident_model(settings))
    sizes = task.client_sizes(settings)
    unequal = len(set(sizes)) > 1
    clients = FederatedDataset(
        lambda client: Dataset(task.client_data(settings, client)),
        cohorts(settings).__next__,
        # With these, pfl balances its processes' loads.
        user_id_to_weight=dict(enumerate(sizes)) if unequal else None,
    )
    UnevaluatedFedAvg().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=settings.rounds,
            evaluation_frequency=settings.rounds,
            train_cohort_size=settings.clients_per_round,
            val_cohort_size=None,
        ),
        # With equal shards, pfl's unweighted mean is FedAvg's weighted one.
        backend=SimulatedBackend(
            training_data=clients, val_data=None, postprocessors=[WeightByDatapoints()] * unequal
        ),
        model=PyTorchModel(
            classifier,
            local_optimizer_create=torch.optim.SGD,
            central_optimizer=torch.optim.SGD(classifier.parameters(), lr=1.0),
        ),
        model_train_params=NNTrainHyperParams(
            local_batch_size=settings.batch_size,
            local_num_epochs=1,
            local_learning_rate=settings.lr,
        ),
        callbacks=[Recorder(settings)] if distributed.global_rank == 0 else [],
        send_metrics_to_platform=False,
    )
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        # Gloo's threads sometimes abort the process while the interpreter shuts down.
        sys.stdout.flush()
        # That exit would orphan the process in which pfl samples weighted clients.
        for child in multiprocess.active_children():
            child.kill()
        os._exit(0)


if __name__ == "__main__":
    main()
