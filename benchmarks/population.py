"""Times a round of 100 clients out of 1,000 and out of 100,000, each with 60 samples."""

import argparse
import statistics

import launch
from inside import round_seconds

from fedloom.experiment.assemble import Given, assemble
from fedloom.experiment.file import read_experiment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--tries", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--clients", type=int, default=100_000, help="default: %(default)s")
    parser.add_argument("--only", nargs="+", default=["fedavg", "fedper"])
    launch.add_data_option(parser)
    arguments, rows = parser.parse_args(), []
    for method in arguments.only:
        means: dict[int, list[float]] = {1000: [], arguments.clients: []}
        for clients in list(means) * arguments.tries:
            experiment = launch.cross_device(
                method, clients, 100, arguments.rounds + 2, arguments.data
            )
            seconds = round_seconds(assemble(read_experiment(experiment), Given(), "cpu"), 2)
            means[clients].append(statistics.fmean(seconds[1:]))
            launch.progress(f"{method}, {clients:,} clients: {means[clients][-1]:.3f} s a round")
        few, many = map(min, means.values())
        rows.append([f"`{method}`", f"{few:.3f}", f"{many:.3f}", f"{many / few:.2f}"])
    launch.print_table(["Method", "1,000 clients", f"{arguments.clients:,}", "Ratio"], rows)
    print(f"\nMean seconds a round, the best of the tries. Hardware: {launch.hardware()}.")


if __name__ == "__main__":
    main()
