"""Measures the costs of whole runs of up to a million clients, for docs/results/scale.md."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import launch

import fedloom
from fedloom.runtimes.local import LocalRuntime

COHORT = 1000


def measure(method: str, clients: int, rounds: int, data: Path) -> list[str]:
    """On one worker, so that the time outside its jobs is the part that no worker can take over."""
    jobs: list[tuple[float, float]] = []
    untimed = LocalRuntime.map

    def timed(runtime: LocalRuntime, work: list) -> list:
        start = time.perf_counter()
        results = untimed(runtime, work)
        if type(work[0]).__name__ == "Steps":
            jobs.append((start, time.perf_counter()))
        return results

    LocalRuntime.map = timed
    experiment = launch.cross_device(method, clients, COHORT, rounds, data)
    with tempfile.TemporaryDirectory() as folder:
        start, out = time.perf_counter(), Path(folder, "run")
        run = fedloom.run(experiment, out=out, workers=1)
        end, traffic = time.perf_counter(), run.summary["bytes"]["total"]
        lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        a_round = statistics.fmean(line["seconds"] for line in lines)
        stored = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    working = sum(stop - begin for begin, stop in jobs) / rounds
    return [
        f"`{method}`",
        f"{clients:,}",
        f"{jobs[0][0] - start:.1f}",
        f"{working / COHORT * 1e3:.2f}",
        f"{(a_round - working) / COHORT * 1e3:.2f}",
        f"{end - jobs[-1][1]:.0f}",
        f"{traffic / rounds / COHORT / 1e3:.0f}",
        launch.mebibytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024),
        launch.mebibytes(stored),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--one", nargs=2, metavar=("METHOD", "CLIENTS"), help="print one row")
    launch.add_data_option(parser)
    arguments = parser.parse_args()
    if arguments.one:
        method, clients = arguments.one
        print(json.dumps(measure(method, int(clients), arguments.rounds, arguments.data)))
        return
    # Each run has a process of its own, for its peak memory.
    cases = ("fedavg", "1000"), ("fedavg", "1000000"), ("fedper", "1000"), ("fedper", "10000")
    outputs = (subprocess.check_output([sys.executable, *sys.argv, "--one", *c]) for c in cases)
    header = [
        "Method",
        "Clients",
        "Before round 1, s",
        "Worker, ms a client",
        "Command, ms a client",
        "After the last round, s",
        "Traffic, kB a client",
        "Peak memory, MiB",
        "Run folder, MiB",
    ]
    launch.print_table(header, [json.loads(output.splitlines()[-1]) for output in outputs])
    print(f"\n{arguments.rounds} rounds of {COHORT:,} clients. Hardware: {launch.hardware()}.")


if __name__ == "__main__":
    main()
