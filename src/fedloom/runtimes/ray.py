"""A Ray cluster that the user has started. Its workers live for as long as the command.

Jobs are pure functions of the world and their own content, so one that is lost is simply run again.
"""

import logging
import os
import pickle
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, TypeVar

import torch

from fedloom.engine.world import World
from fedloom.errors import InputError, RunError, require_extra
from fedloom.runtimes.addresses import is_loopback, parse_address, require_answer
from fedloom.runtimes.children import attempted
from fedloom.runtimes.devices import keep_freed_memory, repeatable
from fedloom.runtimes.packing import for_a_cluster

T = TypeVar("T")
_PATIENCE, _MOST_LOSSES = 120, 3
"""Seconds to wait while no worker is up, and how often one job may lose its worker."""
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
_QUICK_TO_FAIL = {
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_py_gcs_connect_timeout_s": "3",
    "RAY_GCS_SERVER_REQUEST_TIMEOUT_SECONDS": "10",
}


class _Worker:
    def load(self, packed: tuple[bytes, list[Any]], device: str) -> None:
        keep_freed_memory()
        world = pickle.loads(packed[0], buffers=packed[1])
        self._world = replace(world, device=torch.device(device))

    def run(self, job: Callable[[World], T]) -> tuple[T | None, Exception | None]:
        with repeatable(self._world.device):
            return attempted(job, self._world)


class RayRuntime:
    def __init__(self, address: str, workers: int | None, device: str) -> None:
        if device == "mps":
            raise InputError("--device: Ray's workers take auto, cpu or cuda")
        self._ray, self._joined = _join(address)
        resources = self._ray.cluster_resources()
        cpus, gpus = (int(resources.get(kind, 0)) for kind in ("CPU", "GPU"))
        self.device = "cuda" if device == "cuda" or (device == "auto" and gpus) else "cpu"
        most = min(cpus, gpus) if self.device == "cuda" else cpus
        self._most = self.workers = min(most, workers or most)
        self._idle: list[Any] = []
        self._loading: dict[Any, Any] = {}
        if not most:
            self.close()
            lacking = "GPU. Use --device cpu" if cpus else "CPU. Add a node with `ray start`"
            raise InputError(f"The Ray cluster at {address} has no {lacking}.")
        self._actor = self._ray.remote(num_cpus=1, num_gpus=int(self.device == "cuda"))(_Worker)

    def load(self, world: World, most: int, note: Callable[[str], None]) -> None:
        """Give the workers another run. Each node holds the data once, in Ray's shared memory."""
        self.workers, self._note = min(self._most, max(1, most)), note
        sent = replace(world, secret=world.secret("workers"))
        try:
            self._world = self._ray.put(for_a_cluster(sent, self._ray.cloudpickle))
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(f"The model or the method cannot go to Ray: {error}") from None
        actors, self._idle, self._loading = [*self._idle, *self._loading.values()], [], {}
        for actor in actors + [None] * (self.workers - len(actors)):
            self._start(actor)

    def map(self, jobs: Sequence[Callable[[World], T]]) -> list[T]:
        waiting, results = deque(range(len(jobs))), dict[int, Any]()
        running: dict[Any, tuple[Any, int]] = {}
        losses: Counter[int | None] = Counter()
        try:
            while waiting or running:
                while waiting and self._idle:
                    actor, number = self._idle.pop(), waiting.popleft()
                    running[actor.run.remote(jobs[number])] = actor, number
                ready = self._next([*running, *self._loading], None if running else _PATIENCE)
                actor, job = running.pop(ready, None) or (self._loading.pop(ready), None)
                try:
                    reply = self._ray.get(ready)
                except self._ray.exceptions.RayError as error:
                    losses[job] += 1
                    self._replace(actor, error, losses[job] // (self.workers if job is None else 1))
                    waiting.extendleft(() if job is None else [job])
                    continue
                self._idle.append(actor)
                if job is not None:
                    results[job], fault = reply
                    if fault is not None:
                        raise fault
        finally:
            self._idle += [actor for actor, _ in running.values()]
        return [results[number] for number in range(len(jobs))]

    def close(self) -> None:
        for actor in (*self._idle, *self._loading.values()):
            self._ray.kill(actor)
        if self._joined:
            self._ray.shutdown()

    def _start(self, actor: Any = None) -> None:
        actor = actor or self._actor.remote()
        self._loading[actor.load.remote(self._world, self.device)] = actor

    def _next(self, calls: list[Any], timeout: float | None) -> Any:
        if not (ready := self._ray.wait(calls, timeout=timeout)[0]):
            raise RunError(
                f"No Ray worker has started in {_PATIENCE} s. Are the cluster's resources in use? "
                "Run again to resume."
            )
        return ready[0]

    def _replace(self, actor: Any, error: Exception, losses: int) -> None:
        self._ray.kill(actor)
        if losses >= _MOST_LOSSES:
            raise RunError(
                "Ray's workers keep failing. Every node needs the same fedloom and PyTorch, and "
                f"enough memory. Run again to resume. The last cause: {str(error)[-600:]}"
            )
        self._note("A Ray worker was lost. Its work is done again.")
        self._start()


def _join(address: str) -> tuple[Any, bool]:
    """Ray, and whether this call connected it. Without an address, Ray would start a cluster."""
    require_extra("--runtime ray", "ray", "ray")
    host, port = parse_address(address, "the head node, as `ray start --head` prints it")
    require_answer(host, port, "Start a cluster with `ray start --head`, and give its address.")
    os.environ.update(_QUICK_TO_FAIL | dict(os.environ) | _SETTINGS)
    if is_loopback(host):
        # Otherwise Ray replaces it with the address of a socket toward a public one.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray = import_module("ray")
    if ray.is_initialized():
        return ray, False
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError) as error:
        raise InputError(
            f"--address: {address} cannot be joined as a Ray cluster. Give the head node's port, "
            "and run fedloom on one of the cluster's nodes. "
            f"Ray says: {str(error).strip().splitlines()[-1][:300]}"
        ) from None
    return ray, True
