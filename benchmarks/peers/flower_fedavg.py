"""FedAvg in Flower's simulation engine, with one single-threaded Ray actor for each core."""

import offline

# Flower and Ray read their settings on import, so the check comes first.
if __name__ == "__main__":
    offline.require()

import logging
from collections.abc import Iterable

import task
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch.nn import functional


class TimedFedAvg(FedAvg):
    def __init__(self, settings: task.Settings) -> None:
        super().__init__(
            fraction_train=settings.clients_per_round / settings.clients,
            fraction_evaluate=0.0,
            min_train_nodes=settings.clients_per_round,
            min_available_nodes=settings.clients,
        )
        self.record = task.Record(settings.out)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        # Flower carries on without failed clients, which would pass for a fast round.
        errors = [reply.error.reason for reply in replies if reply.has_error()]
        if errors or len(replies) != self.min_train_nodes:
            raise RuntimeError(f"Round {server_round} lost clients: {errors[:1]}")
        aggregate = super().aggregate_train(server_round, replies)
        self.record.end_round()
        return aggregate


def client_app(settings: task.Settings) -> ClientApp:
    app = ClientApp()

    # Ray unpickles this function anew for each message, so the caches live in `task`.
    @app.train()
    def train(message: Message, context: Context) -> Message:
        torch.set_num_threads(1)
        model = task.resident_model(settings)
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        images, labels = task.client_data(settings, int(context.node_config["partition-id"]))
        optimizer = torch.optim.SGD(model.parameters(), lr=settings.lr)
        for x, y in zip(
            images.split(settings.batch_size), labels.split(settings.batch_size), strict=True
        ):
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        weight = MetricRecord({"num-examples": len(labels)})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": weight})
        return Message(content, reply_to=message)

    return app


def server_app(settings: task.Settings) -> ServerApp:
    app = ServerApp()

    @app.main()
    def serve(grid: Grid, _: Context) -> None:
        model = task.resident_model(settings)
        strategy = TimedFedAvg(settings)
        result = strategy.start(grid, ArrayRecord(model.state_dict()), settings.rounds)
        model.load_state_dict(result.arrays.to_torch_state_dict())
        strategy.record.finish(task.accuracy(model, settings))

    return app


def main() -> None:
    settings = task.parse_settings(__doc__)
    logging.getLogger("flwr").setLevel(logging.ERROR)
    # `flwr run` drives the same engine, but adds a SuperLink and an app bundle to the launch.
    run_simulation(
        server_app(settings),
        client_app(settings),
        num_supernodes=settings.clients,
        backend_config={
            "client_resources": {"num_cpus": 1, "num_gpus": 0},
            # "local" starts a new Ray, even where the user has a cluster running.
            "init_args": {"address": "local", "num_cpus": task.cores(), "num_gpus": 0},
        },
    )


if __name__ == "__main__":
    main()
