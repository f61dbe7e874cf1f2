"""Times ModelNet's measures and its zoo at the paper's size, once the embeddings are cached."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import launch
import psutil
import tomli_w


def measured(*arguments: object) -> list[str]:
    """Seconds from launch to exit, and the sampled peak of the process tree's summed PSS."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "fedloom", *map(str, arguments)], stdout=2)
    while process.poll() is None:
        with suppress(psutil.Error):
            tree = process, *process.children(recursive=True)
            peak = max(peak, sum(each.memory_full_info().pss for each in tree))
        time.sleep(0.5)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments[0])
    return [f"{time.perf_counter() - start:.1f}", launch.mebibytes(peak)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar100", help="a name or a path (default: cifar100)")
    parser.add_argument("--size", type=int, default=224, help="embedding.size (default: 224)")
    parser.add_argument("--per-class", type=int, default=75, help="embedding.per_class")
    arguments = parser.parse_args()
    source = Path(arguments.data)
    experiment = {
        "data": {"source": str(source.absolute()) if source.exists() else arguments.data},
        "embedding": {"size": arguments.size, "per_class": arguments.per_class},
        "partition": {"kind": "modelnet-d", "clients": 5000},
    }
    rows = []
    with tempfile.TemporaryDirectory() as name:
        file = Path(name, "experiment.toml")
        file.write_text(tomli_w.dumps(experiment))
        for command, counts in ("partition", (2, 5000)), ("zoo", (2, 500, 5000)):
            for clients in counts:
                launch.progress(f"{command}, {clients} clients")
                out = Path(name, f"{command}-{clients}")
                figures = measured(
                    command, file, "--out", out, "--set", f"partition.clients={clients}"
                )
                # The first, small run only fills the cache.
                rows += [[f"`fedloom {command}`", f"{clients:,}", *figures]] * (clients > 2)
    launch.print_table(["Command", "Clients", "Seconds", "Peak memory, MiB"], rows)
    print(f"\nHardware: {launch.hardware()}.")


if __name__ == "__main__":
    main()
