"""Measures how fedloom's peak memory grows with ten times the clients or ten times the rounds."""

import argparse
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import launch
from launch import System, Workload

# Nothing is timed here, so the sampler may be dense enough to catch short peaks.
SAMPLING_SHARE = 0.25


@dataclass(frozen=True)
class Growth:
    name: str
    system: System
    small: Workload
    large: Workload


def growths(data: Path, rounds: int) -> list[Growth]:
    few = replace(launch.WORKLOADS["device"], rounds=rounds)
    many = replace(few, clients=10_000)
    short = replace(launch.WORKLOADS["mlp"], rounds=50)
    fedavg = launch.fedloom(data)
    fedproto = launch.fedloom(data, "--set=method.name=fedproto", "--set=evaluate.clients=10")
    return [
        Growth("`fedavg`, 1,000 to 10,000 clients", fedavg, few, many),
        Growth("`fedproto`, 1,000 to 10,000 clients", fedproto, few, many),
        Growth("`fedavg` on `mlp`, 50 to 500 rounds", fedavg, short, replace(short, rounds=500)),
    ]


def peak_bytes(system: System, workload: Workload) -> int:
    peak = launch.measure(system, workload, SAMPLING_SHARE).peak_bytes
    if peak is None:
        raise launch.RunError("The run's memory could not be read from /proc.")
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # A client has no state until it trains. In 50 rounds about 990 of 1,000 do, and 3,950 of
    # 10,000, so models kept in memory would show as about 700 MiB between the two.
    parser.add_argument(
        "--rounds", type=int, default=50, help="of the runs that vary clients (default: 50)"
    )
    launch.add_data_option(parser)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    rows = []
    for growth in growths(arguments.data, arguments.rounds):
        launch.progress(growth.name)
        try:
            small, large = (peak_bytes(growth.system, w) for w in (growth.small, growth.large))
        except launch.RunError as error:
            sys.exit(str(error))
        ratio = f"{large / small:.2f}"
        rows.append([growth.name, launch.mebibytes(small), launch.mebibytes(large), ratio])

    launch.print_table(["Growth", "Smaller run, MiB", "Larger run, MiB", "Ratio"], rows)
    print(
        f"\nHardware: {launch.hardware()}.\n\n"
        "Figures are the sampled peak of the process tree's summed PSS, from launch to exit. The "
        f"runs that vary clients train LeNet-5 for {arguments.rounds} rounds of 100 clients."
    )


if __name__ == "__main__":
    main()
