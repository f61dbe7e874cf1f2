"""Times `fedloom forget` on a warehouse of full-size ResNet-18s."""

import tempfile
import time
from pathlib import Path

import launch

import fedloom

# The warehouse's size depends on the network and the plan, and not on the data.
EXPERIMENT = {
    "rounds": 4,
    "data": {"source": "digits", "train_limit": 24, "test_limit": 10},
    "partition": {"clients": 6},
    "model": {"name": "resnet18"},
    "evaluate": {"every": 4},
}


def main() -> None:
    rows = []
    for method in "fedfbd", "fedfbd-sealed":
        with tempfile.TemporaryDirectory() as folder:
            launch.progress(method)
            settings = {"method.name": method}
            run = fedloom.run(EXPERIMENT, Path(folder, "run"), overrides=settings, progress=False)
            for mode in "exact", "replace":
                start = time.perf_counter()
                new = fedloom.forget(run, Path(folder, mode), client=0, mode=mode, progress=False)
                seconds = *new.receipt["seconds"].values(), time.perf_counter() - start
                rows.append([f"`{method}`", f"`{mode}`", *(f"{each:.3f}" for each in seconds)])
    header = ["Method", "Mode", "Reading, s", "Forgetting, s", "Writing, s", "The whole call, s"]
    launch.print_table(header, rows)
    print(f"\nHardware: {launch.hardware()}. The whole call also evaluates and reports.")


if __name__ == "__main__":
    main()
