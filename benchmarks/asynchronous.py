"""What an asynchronous update costs beside a synchronous one, and what memory follows."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import launch

import fedloom

CASES = [
    ("fedavg", 100_000, 1000),
    ("fedbuff", 100_000, 1000),
    ("fedbuff", 10_000, 1000),
    ("fedbuff", 100_000, 100),
]


def measure(method: str, clients: int, at_once: int, options: argparse.Namespace) -> list[str]:
    """An update's time includes the checkpoints. Those in flight at the end were trained too."""
    each = at_once if method == "fedavg" else 10
    experiment = launch.cross_device(
        method, clients, at_once, options.updates // each, options.data
    )
    with tempfile.TemporaryDirectory() as folder:
        run = fedloom.run(experiment, Path(folder, "run"), workers=options.workers, progress=False)
        later = [line["seconds"] for line in run.metrics[1:]]
    peak = launch.mebibytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    cost = 1000 * sum(later) / len(later) / each
    return [f"`{method}`", f"{clients:,}", f"{at_once:,}", f"{cost:.2f}", peak]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=8000, help="default: %(default)s")
    parser.add_argument("--workers", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--one", type=int, help="print one row")
    launch.add_data_option(parser)
    options = parser.parse_args()
    if options.one is not None:
        print(json.dumps(measure(*CASES[options.one], options)))
        return
    # Each run has a process of its own, for its peak memory.
    commands = ([sys.executable, *sys.argv, f"--one={n}"] for n in range(len(CASES)))
    rows = [json.loads(subprocess.check_output(each).splitlines()[-1]) for each in commands]
    launch.print_table(["Method", "Clients", "At once", "An update, ms", "Peak memory, MiB"], rows)
    print(f"\nHardware: {launch.hardware()}.")


if __name__ == "__main__":
    main()
