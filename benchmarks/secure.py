"""Secure aggregation of a million weights from 100 clients: its bytes and its seconds a round.

python benchmarks/secure.py [--clients 100] [--weights 1000000] [--workers 2] [--rounds 4]
                            [--flower SHARES]

The clients train nothing, so the difference from the plain run is the protocol's own time.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from peers import offline

import fedloom
from fedloom.methods.fedavg import FedAvg


class Untrained(FedAvg):
    def train(self, client: fedloom.Node) -> None:  # type: ignore[override]
        update = client.receive(self.model) * 1e-3
        client.send(self.update, client.parent, update, weight=len(client.data))


def measure(options: argparse.Namespace, masked: bool) -> tuple[float, float]:
    """The mean seconds of a round after the first, and the bytes that the clients sent up."""
    rows, width = 10 * options.clients, options.weights // 1000
    data = np.random.default_rng(0).random((rows, 999), np.float32), np.arange(rows) % width
    experiment = {
        "rounds": options.rounds,
        "data": {"schema": {"mean": [0], "std": [1]}},
        "partition": {"clients": options.clients},
        "evaluate": {"every": 100},
        **({"secure_aggregation": {}} if masked else {}),
    }
    with tempfile.TemporaryDirectory() as folder:
        run = fedloom.run(
            experiment,
            f"{folder}/run",
            data=data,
            model=torch.nn.Linear(999, width),
            method=Untrained(),
            workers=options.workers,
            progress=False,
        )
        seconds = statistics.fmean(line["seconds"] for line in run.metrics[1:])
        return seconds, run.summary["bytes"]["up"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("clients", 100), ("weights", 1_000_000), ("workers", 2), ("rounds", 4):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--flower", type=int, help="Also time SecAgg+, with so many shares.")
    options = parser.parse_args()
    (plain, sent), (masked, more) = (measure(options, each) for each in (False, True))
    print(f"Seconds a round: {plain:.2f} plain, and {masked:.2f} masked.")
    print(f"The masked uploads are {more / sent:.4f} times the plain ones.")
    if options.flower:
        sizes = f"--clients={options.clients}", f"--weights={options.weights}"
        script = Path(offline.__file__).with_name("flower_secagg.py")
        with tempfile.TemporaryDirectory() as home:
            command = [sys.executable, str(script), *sizes, f"--shares={options.flower}"]
            subprocess.run(command, env=os.environ | offline.prepare(Path(home)), check=True)


if __name__ == "__main__":
    main()
