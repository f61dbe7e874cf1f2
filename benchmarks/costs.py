"""Each method's `clock.cost` in the study of slow links: its time for a sample, over FedAvg's.

python benchmarks/costs.py MNIST.npz

A device trains alone, so this uses the reference trainer. With plain SGD, the optimiser hides
nothing of a method's own cost. The server's small share is included.
"""

import sys
import tempfile
import time

import fedloom
from fedloom.experiment.file import read_experiment
from fedloom.studies.papers import STUDIES

PART = STUDIES["time"].parts["links-0.1"]


def cost(name: str, data: str) -> float:
    """With equal devices and no time on the links, simulated time counts the samples."""
    experiment = read_experiment(PART.file, {"data.source": data})
    own = {k: v for k, v in (experiment.variants or {}).get(name, {}).items() if k == "method"}
    links = dict.fromkeys(("client_up", "client_down", "edge_up", "edge_down", "peer"), 1e9)
    settings = {"method.name": name, "rounds": 5, "clock": {"spread": 0}, "links": links} | own
    settings |= {"partition": {"clients": 10}, "train.trainer": "reference", "evaluate.every": 99}
    settings |= {"train.optimizer": "sgd", "train.lr": 0.001}
    with tempfile.TemporaryDirectory() as out:
        run = fedloom.run(experiment, out, overrides=settings, workers=1, progress=False)
        first, *rest = run.metrics
    return sum(r["seconds"] for r in rest) / (
        rest[-1]["simulated_seconds"] - first["simulated_seconds"]
    )


if __name__ == "__main__":
    # The processor's time is not disturbed by other programs.
    time.perf_counter = time.process_time
    plain = cost("fedavg", sys.argv[1])
    for method in "hfedsn", "hfedsn-mean", "fedfbd", "pkd", "drdfl":
        print(f"{method}: {cost(method, sys.argv[1]) / plain:.1f}")
