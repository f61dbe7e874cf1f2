"""Launches a training run as a user would, and measures it from outside. Needs Linux, for PSS."""

import argparse
import contextlib
import json
import os
import platform
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import tomli_w
from peers import offline

PEERS = Path(__file__).resolve().parent / "peers"
LEARNING_RATE = 0.05
POLL_SECONDS = 0.05
TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Workload:
    """One local epoch of SGD a round, on Fashion-MNIST."""

    model: str
    clients: int
    clients_per_round: int
    batch_size: int
    rounds: int
    alpha: float | None = None
    """Of a Dirichlet split. By default the shards are equal and IID."""
    tested: int = 10_000
    device: str = "cpu"


# There are just enough rounds to leave chance well behind, so that accuracies can be compared.
WORKLOADS = {
    "silo": Workload("lenet5", clients=10, clients_per_round=10, batch_size=64, rounds=8),
    "device": Workload("lenet5", clients=1000, clients_per_round=100, batch_size=10, rounds=60),
    "mlp": Workload("mlp", clients=100, clients_per_round=10, batch_size=10, rounds=60),
    "skewed": Workload("lenet5", 20, clients_per_round=20, batch_size=32, rounds=8, alpha=0.1),
    "own": Workload("own", clients=100, clients_per_round=10, batch_size=32, rounds=30),
    "resnet": Workload("resnet18", 375, clients_per_round=2, batch_size=32, rounds=8, tested=500),
}

# Given a workload and an empty run folder, a system returns the command that trains into it.
System = Callable[[Workload, Path], list[str]]


@dataclass(frozen=True)
class Measurement:
    round_seconds: list[float]
    first_round_at: float
    peak_bytes: int | None
    accuracy: float


class RunError(Exception):
    """A system failed, or did not do the work that it was given."""


def experiment_of(workload: Workload, data: Path) -> dict[str, Any]:
    split = {"kind": "dirichlet", "alpha": workload.alpha} if workload.alpha else {"kind": "iid"}
    own = f"{PEERS / 'nets.py'}:OwnNet"
    return {
        "rounds": workload.rounds,
        "clients_per_round": workload.clients_per_round,
        "data": {"source": str(data), "test_limit": workload.tested},
        "partition": split | {"clients": workload.clients},
        "model": {"name": own if workload.model == "own" else workload.model},
        "train": {"optimizer": "sgd", "lr": LEARNING_RATE, "batch_size": workload.batch_size},
        "evaluate": {"every": 10**6},
    }


def cross_device(method: str, clients: int, cohort: int, rounds: int, data: Path) -> dict[str, Any]:
    """LeNet-5 on any number of clients, which overlap."""
    return {
        "rounds": rounds,
        "clients_per_round": cohort,
        "data": {"source": str(data)},
        "partition": {"kind": "overlap", "clients": clients, "samples_per_client": 60},
        "model": {"name": "lenet5"},
        "train": {"batch_size": 10},
        "method": {"name": method},
        "evaluate": {"every": 10**9},
    }


def fedloom(data: Path, *options: str) -> System:
    def command(workload: Workload, out: Path) -> list[str]:
        file = out.with_suffix(".toml")
        file.write_text(tomli_w.dumps(experiment_of(workload, data)), encoding="utf-8")
        words = "run", str(file), "--out", str(out), "--device", workload.device, *options
        return [sys.executable, "-m", "fedloom", *words]

    return command


def on_ray(system: System) -> System:
    return lambda *both: [sys.executable, str(PEERS.with_name("cluster.py")), *system(*both)]


def peer(script: str, python: Path, data: Path, terms: Path, processes: int = 1) -> System:
    def command(workload: Workload, out: Path) -> list[str]:
        return [
            # Resolving the interpreter's symbolic link would leave its virtual environment.
            str(python.absolute()),
            *(_torchrun(processes) if processes > 1 else []),
            str(PEERS / script),
            f"--model={workload.model}",
            f"--clients={workload.clients}",
            f"--clients-per-round={workload.clients_per_round}",
            f"--batch-size={workload.batch_size}",
            f"--rounds={workload.rounds}",
            f"--lr={LEARNING_RATE}",
            f"--data={data}",
            f"--terms={terms}",
            f"--out={out}",
        ]

    return command


def measure(system: System, workload: Workload, sampling_share: float = 0.0) -> Measurement:
    """Run a system to its end, spending `sampling_share` of one core on reading its memory."""
    # The prefix is short because Ray's socket paths, which go below it, may have only 107 bytes.
    with tempfile.TemporaryDirectory(prefix="fl", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        out, log = scratch / "run", scratch / "output.log"
        metrics, summary = out / "metrics.jsonl", out / "summary.json"
        command = system(workload, out)
        environment = os.environ | offline.prepare(scratch)
        # The peers take a GPU if they see one, and fedloom takes all that it sees.
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] * (
            workload.device == "cuda"
        )
        environment |= {"RAY_TMPDIR": folder, "CUDA_VISIBLE_DEVICES": gpu}

        launched = time.perf_counter()
        with log.open("wb") as output:
            process = psutil.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        sampler = _MemorySampler(process, sampling_share)
        try:
            if sampling_share:
                sampler.start()
            while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                if time.perf_counter() - launched > TIMEOUT_SECONDS:
                    raise psutil.TimeoutExpired(TIMEOUT_SECONDS)
                time.sleep(POLL_SECONDS)
            first_round_at = time.perf_counter() - launched
            status = process.wait(max(0, TIMEOUT_SECONDS - first_round_at))
        except psutil.TimeoutExpired:
            raise RunError(f"No end after {TIMEOUT_SECONDS} s:\n{_tail(log)}") from None
        finally:
            sampler.stop()
            for member in _tree(process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()

        if status != 0 or not summary.exists():
            raise RunError(f"{' '.join(command)}\nfailed with status {status}:\n{_tail(log)}")
        seconds = [json.loads(line)["seconds"] for line in metrics.read_text().splitlines()]
        if len(seconds) != workload.rounds:
            raise RunError(f"{len(seconds)} of {workload.rounds} rounds ran:\n{_tail(log)}")
        found = json.loads(summary.read_text())
        if found["device"] != workload.device or "reference" in found.get("trainer", ""):
            raise RunError(f"It ran on {found['device']}, with the plan {found.get('plan')}.")
        return Measurement(seconds, first_round_at, sampler.peak_bytes or None, found["accuracy"])


def help_seconds() -> float:
    """The median of 11 launches."""
    command = [sys.executable, "-m", "fedloom", "--help"]
    run = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    return statistics.median(timeit.repeat(run, number=1, repeat=11))


def add_data_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=_idx_folder,
        default="/usr/share/datasets/fashion-mnist",
        help="folder of Fashion-MNIST's IDX files (default: %(default)s)",
    )


def hardware() -> str:
    names = [
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if line.startswith("model name")
    ]
    processor = names[0] if names else platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    return f"{processor}, {len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB"


def mebibytes(size: int | None) -> str:
    return "not sampled" if size is None else f"{size / 2**20:,.0f}"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class _MemorySampler(threading.Thread):
    """Tracks the peak of a process tree's summed PSS, which counts a shared page once."""

    def __init__(self, process: psutil.Process, share: float) -> None:
        super().__init__(daemon=True)
        self.peak_bytes = 0
        self._process = process
        self._share = share
        self._stopped = threading.Event()

    def run(self) -> None:
        pause = 0.0
        while not self._stopped.wait(pause):
            began = time.thread_time()
            total = 0
            for member in _tree(self._process):
                with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                    total += member.memory_full_info().pss
            self.peak_bytes = max(self.peak_bytes, total)
            # A reading walks page tables, so a fixed period would slow the largest system most.
            pause = (time.thread_time() - began) * (1 / self._share - 1)

    def stop(self) -> None:
        self._stopped.set()
        if self.is_alive():
            self.join()


def _tree(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _torchrun(processes: int) -> list[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        "--nnodes=1",
        f"--nproc-per-node={processes}",
        "--rdzv-backend=static",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


def _idx_folder(text: str) -> Path:
    folder = Path(text).resolve()
    if not any(folder.glob("train-images-idx3-ubyte*")):
        raise argparse.ArgumentTypeError(
            f"{folder} has no Fashion-MNIST IDX files. Name a folder that has them, "
            "or install Debian's dataset-fashion-mnist."
        )
    return folder


def _tail(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-80:])
