"""Times FedAvg on Fashion-MNIST in fedloom, Flower, pfl and BlazeFL, and prints a table.

The systems take turns within each try, so that a slow spell of the machine falls on all of them.
Only figures from the same run of this script can be compared.
"""

import argparse
import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

import launch
import terms
from launch import Measurement, System, Workload

LABELS = {
    "fedloom": "fedloom",
    "ray": "fedloom on Ray",
    "bfloat16": "fedloom in bfloat16",
    "flower": "Flower",
    "pfl1": "pfl, one process",
    "pfl2": "pfl, two processes",
    "blazefl": "BlazeFL",
}

PEERS = "flower", "pfl1", "pfl2", "blazefl"
ONLY_ON = {"ray": "silo", "bfloat16": "resnet"}

# fedloom writes a checkpoint every 5 s or more, and its mean has to pay for some.
SUSTAINED_SECONDS = 12
SAMPLING_SHARE = 0.02
FAR_BEHIND = 1.2


@dataclass(frozen=True)
class Result:
    median: float
    mean: float
    mean_rounds: int
    first_round_at: float
    peak_bytes: int | None
    accuracy: float


def compare(
    name: str, workload: Workload, systems: dict[str, System], tries: int
) -> dict[str, Result]:
    runs: dict[str, list[Measurement]] = {key: [] for key in systems}
    for attempt in range(tries):
        best = {key: min(map(median, runs[key])) for key in PEERS if runs.get(key)}
        for key, system in systems.items():
            # A peer that was far behind the fastest gets no further try.
            if best.get(key, 0) > FAR_BEHIND * min(best.values(), default=0):
                continue
            # Reading memory in the first try alone leaves the others undisturbed.
            run = launch.measure(system, workload, SAMPLING_SHARE if attempt == 0 else 0.0)
            runs[key].append(run)
            launch.progress(f"{name}, try {attempt + 1}, {key}: {median(run):.3f} s a round")

    results = {key: summarise(measured) for key, measured in runs.items()}
    if "fedloom" in results:
        rounds = 1 + math.ceil(SUSTAINED_SECONDS / results["fedloom"].median)
        if rounds > workload.rounds:
            launch.progress(f"{name}, fedloom: {rounds} rounds, for a mean with checkpoints")
            run = launch.measure(systems["fedloom"], replace(workload, rounds=rounds))
            results["fedloom"] = replace(results["fedloom"], mean=mean(run), mean_rounds=rounds - 1)
    return results


def median(run: Measurement) -> float:
    return statistics.median(run.round_seconds[1:])


def mean(run: Measurement) -> float:
    return statistics.fmean(run.round_seconds[1:])


def summarise(runs: list[Measurement]) -> Result:
    return Result(
        median=min(map(median, runs)),
        mean=min(map(mean, runs)),
        mean_rounds=len(runs[0].round_seconds) - 1,
        first_round_at=min(run.first_round_at for run in runs),
        peak_bytes=runs[0].peak_bytes,
        accuracy=statistics.fmean(run.accuracy for run in runs),
    )


def table_rows(
    name: str, workload: Workload, results: dict[str, Result], floor: float
) -> list[list[str]]:
    peers = [result for key, result in results.items() if key in PEERS]

    def speed(result: Result) -> str:
        if not peers:
            return "no peer ran"
        by_median = min(peer.median for peer in peers) / result.median
        by_mean = min(peer.mean for peer in peers) / result.mean
        return f"{by_median:.2f}x ({by_mean:.2f}x)"

    return [
        [
            f"`{name}`",
            LABELS[key],
            f"{result.median:.3f}",
            f"{result.mean:.3f} ({result.mean_rounds})",
            speed(result),
            f"{floor / result.median:.0%}",
            f"{result.first_round_at:.1f}",
            launch.mebibytes(result.peak_bytes),
            f"{result.accuracy:.1%} ({workload.rounds})",
        ]
        for key, result in results.items()
    ]


def print_report(rows: list[list[str]], tries: int) -> None:
    header = [
        "Workload",
        "System",
        "Median, s a round",
        "Mean, s a round (rounds)",
        "Speed over the fastest peer (by means)",
        "Share of the floor",
        "Launch to end of round 1, s",
        "Peak memory, MiB",
        "Accuracy (rounds)",
    ]
    launch.print_table(header, rows)
    print(
        f"\nHardware: {launch.hardware()}. "
        f"The floor is at {terms.peak_rate() / 1e9:.0f} GFLOP/s. "
        f"`fedloom --help` takes {launch.help_seconds():.2f} s.\n\n"
        f"Interleaved tries: {tries}; times are the best. Medians and means leave out round 1 and "
        f"evaluation. fedloom's mean covers about {SUSTAINED_SECONDS} s of rounds or more, in one "
        "longer run if need be, so that it includes checkpoints; the peers write none. Memory is "
        "the summed PSS of the process tree, sampled in the first try. Accuracy is the mean of "
        "the tries on the test set. All systems have the same split and starting weights."
    )


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, known in (("--only", launch.WORKLOADS), ("--systems", LABELS)):
        parser.add_argument(
            option, type=names_from(known), default=",".join(known), help="default: %(default)s"
        )
    parser.add_argument("--tries", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, help="instead of each workload's own count")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    for name in "peers", "blazefl":
        default = launch.PEERS.parents[1] / f".venv-{name}/bin/python"
        parser.add_argument(f"--{name}-python", type=Path, default=default, help="%(default)s")
    launch.add_data_option(parser)
    arguments = parser.parse_args()
    if arguments.tries < 1:
        parser.error("--tries must be at least 1")
    if arguments.rounds is not None and arguments.rounds < 2:
        parser.error("--rounds must be at least 2, because round 1 is the warm-up")
    if arguments.device == "cuda" and not set(arguments.systems) <= {"fedloom", "pfl1"}:
        parser.error("On a GPU, the systems are fedloom and pfl1.")
    for name in {key if key == "blazefl" else "peers" for key in arguments.systems if key in PEERS}:
        if not (python := getattr(arguments, f"{name}_python")).is_file():
            parser.error(f"{python} does not exist. Install it with: make .venv-{name}/ready")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    python, data = arguments.peers_python, arguments.data
    scratch = tempfile.TemporaryDirectory()
    agreed = Path(scratch.name, "terms.npz")
    available = {
        "fedloom": launch.fedloom(data),
        "ray": launch.on_ray(launch.fedloom(data)),
        "bfloat16": launch.fedloom(data, "--set", "train.precision=bfloat16"),
        "flower": launch.peer("flower_fedavg.py", python, data, agreed),
        "pfl1": launch.peer("pfl_fedavg.py", python, data, agreed),
        "pfl2": launch.peer("pfl_fedavg.py", python, data, agreed, processes=2),
        "blazefl": launch.peer("blazefl_fedavg.py", arguments.blazefl_python, data, agreed),
    }
    rows: list[list[str]] = []
    try:
        for name in arguments.only:
            workload = launch.WORKLOADS[name]
            rounds = arguments.rounds or workload.rounds
            workload = replace(workload, rounds=rounds, device=arguments.device)
            systems = {k: available[k] for k in arguments.systems if ONLY_ON.get(k, name) == name}
            terms.write_terms(world := terms.world_of(launch.experiment_of(workload, data)), agreed)
            floor = terms.floor_seconds(world)
            rows += table_rows(
                name, workload, compare(name, workload, systems, arguments.tries), floor
            )
    except launch.RunError as error:
        sys.exit(str(error))
    finally:
        scratch.cleanup()
        # A late failure should not cost the workloads that took minutes to finish.
        if rows:
            print_report(rows, arguments.tries)


if __name__ == "__main__":
    main()
