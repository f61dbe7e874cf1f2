"""Seconds between real sites, which are processes on this machine with TLS and approval on.

python benchmarks/deployment.py HEART.csv

The table has FLamby's heart-disease columns, with `disease`, `hospital` and `split`.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pandas as pd

import fedloom
from fedloom.runtimes.addresses import free_port

COMMAND = sys.executable, "-m", "fedloom"


def serve(stack: ExitStack, ready: str, *arguments: object) -> None:
    command = [*COMMAND, "serve", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    stack.enter_context(process)
    stack.callback(process.terminate)
    assert process.stdout and any(line.startswith(ready) for line in process.stdout)


def main(table: Path, folder: Path) -> None:
    file, out, names = folder / "heart.toml", folder / "deployment", pd.read_csv(table).hospital
    roles = {"data.label": "disease", "data.group": "hospital", "data.split": "split"}
    fedloom.init(table, file, overrides=roles)
    ports = {"address": f"127.0.0.1:{free_port()}", "control_port": free_port()}
    fedloom.deploy(file, out, sites=list(names.unique()), **ports)
    with ExitStack() as stack:
        serve(stack, "Ready", out / "coordinator")
        for site in out.glob("sites/*"):
            serve(stack, "Connected", site, "--data", table, "--approval", "code")
        three = f"partition.exclude={names.iloc[-1]}", "model.name=mlp", "evaluate.every=100"
        for name, settings in {
            "glm among four sites": ["method.name=glm"],
            "fedavg among three": three,
            "fedavg among three, masked": [*three, "secure_aggregation={}"],
        }.items():
            flags = [word for each in settings for word in ("--set", each)]
            place = "--out", folder / name, "--runtime", "flower", "--address", out
            start = time.perf_counter()
            subprocess.run([*COMMAND, "run", file, *place, *flags], check=True, capture_output=True)
            whole, rounds = time.perf_counter() - start, fedloom.Run(folder / name).metrics
            mean = statistics.fmean(line["seconds"] for line in rounds)
            print(
                f"{name}: {mean:.2f} s for each of {len(rounds)} rounds, and {whole:.1f} s in all"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).absolute(), Path(scratch))
