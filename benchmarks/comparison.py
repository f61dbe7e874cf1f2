"""Times a whole comparison, from its launch to its report, here and at an earlier commit."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import launch

EXPERIMENT = """
rounds = 20
clients_per_round = 10
data = {{ source = '{data}' }}
partition = {{ kind = "dirichlet", clients = 100, alpha = 0.5 }}
model = {{ name = "lenet5" }}
"""
METHODS = "fedavg,fedprox,scaffold,fedavgm"
ROOT = Path(__file__).parents[1]


def seconds(source: Path, data: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "experiment.toml").write_text(EXPERIMENT.format(data=data.absolute()))
        words = "compare", "experiment.toml", "--out", "out", "--methods", METHODS, "--seeds", "3"
        start, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(source)}
        command = sys.executable, "-m", "fedloom", *words
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="83eb042", help="default: %(default)s")
    parser.add_argument("--tries", type=int, default=2, help="default: %(default)s")
    launch.add_data_option(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", options.against, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        sources = Path(old, "src"), ROOT / "src"
        tries = [[seconds(each, options.data) for each in sources] for _ in range(options.tries)]
    then, now = map(min, zip(*tries, strict=True))
    row = [f"{then:.0f}", f"{now:.0f}", f"{now / then:.2f}"]
    launch.print_table([f"{options.against}, s", "Now, s", "Ratio"], [row])
    print(f"\nThe best of {options.tries}. Hardware: {launch.hardware()}.")


if __name__ == "__main__":
    main()
