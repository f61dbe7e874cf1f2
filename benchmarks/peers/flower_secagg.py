"""One round of Flower's SecAgg+, in one process and with no transport, so on one core.

benchmarks/secure.py starts it.
"""

import offline

# Flower reads its settings on import, so the check comes first.
if __name__ == "__main__":
    offline.require()

import argparse
import copy
import time
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.supercore.task_identity import TaskIdentity


class Untrained(NumPyClient):
    def fit(self, parameters: Any, config: Any) -> Any:
        return [each * 1e-3 for each in parameters], 10, {}


class InProcess:
    """As much of a grid as the workflow uses."""

    run = SimpleNamespace(run_id=1)

    def __init__(self, clients: int) -> None:
        self._app = ClientApp(lambda context: Untrained().to_client(), mods=[secaggplus_mod])
        self._contexts = {n: Context(1, n, {}, RecordDict(), {}) for n in range(2, clients + 2)}
        self.uploaded = 0

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def send_and_receive(self, messages: Iterable[Message], timeout: Any = None) -> list[Message]:
        replies = [
            self._app(copy.deepcopy(each), self._contexts[each.metadata.dst_node_id])
            for each in messages
        ]
        self.uploaded += sum(own.count_bytes() for r in replies for own in r.content.values())
        return replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("clients", 100), ("weights", 1_000_000), ("shares", 61):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    start = np.random.default_rng(0).random(options.weights, np.float32)
    strategy = FedAvg(
        fraction_evaluate=0,
        min_available_clients=options.clients,
        initial_parameters=ndarrays_to_parameters([start]),
    )
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(1), strategy)
    protocol = SecAggPlusWorkflow(options.shares, options.shares // 2 + 1)
    grid: Any = InProcess(options.clients)
    began = time.process_time()
    DefaultWorkflow(fit_workflow=protocol)(grid, context)
    seconds = time.process_time() - began
    [mean] = context.state.array_records["parameters"].to_numpy_ndarrays()
    if not np.allclose(mean, start * 1e-3, atol=1e-3):
        raise SystemExit("The round did not give the clients' mean.")
    ratio = grid.uploaded / (options.clients * start.nbytes)
    print(f"{seconds:.1f} processor seconds. The uploads are {ratio:.2f} times the plain ones.")


if __name__ == "__main__":
    main()
