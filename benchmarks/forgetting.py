"""Times `fedloom forget` on a warehouse of full-size ResNet-18s."""

import argparse
import tempfile
import time
from pathlib import Path

import launch

import fedloom

# The warehouse's size depends on the network and the plan, and not on the data.
EXPERIMENT = {
    "data": {"source": "digits", "train_limit": 24, "test_limit": 10},
    "partition": {"clients": 6},
    "model": {"name": "resnet18"},
    "evaluate": {"every": 4},
}


ROUNDS = {"fedfbd": 4, "fedfbd-sealed": 2}
"""After these, the warehouse has all the versions that it will ever keep."""
QUIET = {"progress": False, "workers": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=ROUNDS, help="by default, both")
    chosen, rows = parser.parse_args().method, []
    for method in [chosen] if chosen else ROUNDS:
        with tempfile.TemporaryDirectory() as folder:
            launch.progress(method)
            settings = {"method.name": method, "rounds": ROUNDS[method]}
            run = fedloom.run(EXPERIMENT, Path(folder, "run"), overrides=settings, **QUIET)
            for mode in "exact", "replace":
                start = time.perf_counter()
                new = fedloom.forget(run, Path(folder, mode), client=0, mode=mode, **QUIET)
                seconds = *new.receipt["seconds"].values(), time.perf_counter() - start
                rows.append([f"`{method}`", f"`{mode}`", *(f"{each:.3f}" for each in seconds)])
    header = ["Method", "Mode", "Reading, s", "Forgetting, s", "Writing, s", "The whole call, s"]
    launch.print_table(header, rows)
    print(f"\nHardware: {launch.hardware()}. The whole call also evaluates and reports.")


if __name__ == "__main__":
    main()
