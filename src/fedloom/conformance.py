"""The engine's invariants, as checks that any method can be put through."""

import json
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.engine.method import Method
from fedloom.engine.rounds import Engine, Progress
from fedloom.engine.runtime import InProcess
from fedloom.engine.world import Pace, World
from fedloom.experiment.assemble import Assembly, Given, assemble
from fedloom.experiment.file import read_experiment
from fedloom.experiment.hosts import Host
from fedloom.experiment.observer import Observer
from fedloom.experiment.results import Run
from fedloom.experiment.runner import execute
from fedloom.keys import Key, seeded
from fedloom.training.order import Order
from fedloom.training.requests import Fit
from fedloom.training.trainer import Trainer
from fedloom.weights import Weights

_EXPERIMENT = {
    "rounds": 4,
    "clients_per_round": 5,
    "data": {"source": "digits", "train_limit": 120, "test_limit": 40},
    "partition": {"kind": "dirichlet", "clients": 6, "min_samples": 6, "local_test": 0.2},
    "model": {"name": "mlp", "hidden": [24]},
    "train": {"batch_size": 8},
    "evaluate": {"every": 2},
}


class _Crash(Exception):
    pass


class _CrashAtSecondSave(Observer):
    def __init__(self) -> None:
        self._saves = 0

    def saved(self) -> None:
        self._saves += 1
        if self._saves == 2:
            raise _Crash


class Trial:
    """Small runs of one method, which differ from a plain one in one way each."""

    def __init__(self, method: Method, overrides: Mapping[str, Any], folder: Path) -> None:
        self._method, self._overrides = method, overrides
        self._folders = (folder / str(number) for number in count())

    def assembly(self, overrides: Mapping[str, Any] | None = None, **world: Any) -> Assembly:
        experiment = read_experiment(_EXPERIMENT, {**self._overrides, **(overrides or {})})
        assembly = assemble(experiment, Given(method=self._method))
        return replace(assembly, world=replace(assembly.world, **world))

    def folder(self) -> Path:
        """A new folder. All have one secret key, so that private runs can be compared."""
        folder = next(self._folders)
        folder.mkdir(parents=True)
        (folder / ".secret-key").write_bytes(bytes(32))
        return folder

    def run(self, assembly: Assembly, workers: int = 1, folder: Path | None = None) -> Run:
        return execute(assembly, folder or self.folder(), Observer(), Host(workers))

    @cached_property
    def plain(self) -> Run:
        return self.run(self.assembly())

    def expect_plain(self, other: Run, problem: str) -> None:
        _expect(_record(other) == _record(self.plain), problem)


def _record(run: Run) -> tuple[Any, ...]:
    summary = {key: value for key, value in run.summary.items() if key != "seconds"}
    lines = [{k: v for k, v in line.items() if k != "seconds"} for line in run.metrics]
    return summary, lines, run.details, (run.path / "ledger.jsonl").read_bytes()


def _expect(holds: bool, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)


def only_messages_cross_nodes(trial: Trial) -> None:
    """In strict mode the ledger also counts real encoded bytes, so this ties it to the codec."""
    trial.expect_plain(
        trial.run(trial.assembly(strict=True)),
        "The result changes when each node gets its own copy of everything. Does a step change a "
        "tensor in place, or keep something outside node.state?",
    )


def every_byte_is_counted(trial: Trial) -> None:
    run = trial.plain
    lines = [json.loads(line) for line in (run.path / "ledger.jsonl").read_bytes().splitlines()]
    nodes = run.details["bytes_by_node"].values()
    totals = [sum(line["bytes"] for line in lines), run.summary["bytes"]["total"]]
    totals += [sum(node[side] for node in nodes) for side in ("sent", "received")]
    _expect(len(set(totals)) == 1, f"The ledger's totals disagree: {totals}")


def randomness_is_keyed(trial: Trial) -> None:
    with seeded(Key()("another state of the global generators")):
        other = trial.run(trial.assembly(pace=Pace(wave=2)), workers=2)
    trial.expect_plain(
        other,
        "The result depends on the workers, or on a global generator. Draw from node.key, "
        "net.rng or the batch, and keep all state in node.state.",
    )
    reseeded = trial.run(trial.assembly({"seed": 1})).summary["fingerprint"]
    _expect(reseeded != trial.plain.summary["fingerprint"], "The seed changes nothing.")


def state_is_explicit(trial: Trial) -> None:
    """The run crashes again and again, also within phases, with all that can be on disk there."""
    folder, pace = trial.folder(), Pace(checkpoint_seconds=0, memory_budget=0, wave=3)
    while not (folder / "summary.json").exists():
        with suppress(_Crash):
            execute(trial.assembly(pace=pace), folder, _CrashAtSecondSave(), Host(1))
    trial.expect_plain(
        Run(folder), "A resumed run ends differently. Is something kept outside node.state?"
    )


def more_rounds_go_on(trial: Trial) -> None:
    more = {"rounds": trial.plain.summary["rounds"] + 2}
    finished, interrupted = trial.folder(), trial.folder()
    trial.run(trial.assembly(), folder=finished)
    with suppress(_Crash):
        execute(
            trial.assembly(pace=Pace(checkpoint_seconds=0)),
            interrupted,
            _CrashAtSecondSave(),
            Host(1),
        )
    runs = [trial.run(trial.assembly(more), folder=folder) for folder in (finished, interrupted)]
    _expect(
        len({(run.summary["fingerprint"], run.summary["bytes"]["total"]) for run in runs}) == 1,
        "A finished run that is extended differs from one that was never finished.",
    )


class _Shadowed(Trainer):
    """Serves each `Fit` on both trainers, and notes their distance as a share of the change."""

    def __init__(self, world: World) -> None:
        super().__init__(world.model, world.dataset.task, world.device)
        self.gaps: list[float] = []

    def serve(self, orders: Sequence[Order[Any]]) -> list[Any]:
        answers = super().serve(orders)
        for order, ours in zip(orders, answers, strict=True):
            if isinstance(order.request, Fit):
                plain = self._reference.fit(order).weights
                gap, moved = (
                    _norm(plain - other) for other in (ours.weights, order.request.weights)
                )
                self.gaps.append(gap / max(moved, 1e-6))
        return answers


def _norm(weights: Weights) -> float:
    return math.hypot(*(float(tensor.norm()) for tensor in weights.values()))


def fast_path_equals_plain(trial: Trial) -> None:
    """Request by request, because over a run rounding can tip a sampled bit, and then grow."""
    assembly = trial.assembly()
    world = assembly.world
    trainer = vars(world)["trainer"] = _Shadowed(world)
    engine = Engine(world, InProcess(world), Progress(), lambda line: None)
    for _ in range(assembly.experiment.rounds):
        engine.round()
    engine.finish()
    _expect("reference" not in trainer.used, f"Not stacked: {trainer.used.get('reference')}.")
    gaps = trainer.gaps or [0.0]
    _expect(
        bool(np.quantile(gaps, 0.8) < 2e-3),
        f"The two trainers disagree, by up to {max(gaps):.2%} of a client's change.",
    )


def held_out_data_decides_nothing(trial: Trial) -> None:
    """The test set and the clients' test shares get other labels and inputs."""
    world = trial.assembly().world
    train, test = world.dataset.train, world.dataset.test
    inputs, labels = train.inputs[:].copy(), train.labels.copy()
    for rows in world.clients.local_test.values():
        inputs[rows], labels[rows] = train.inputs[:1], train.labels[0]
    dataset = replace(
        world.dataset,
        train=replace(train, inputs=inputs, labels=labels),
        test=replace(test, labels=np.roll(test.labels, 1, 0)),
    )
    other = trial.run(trial.assembly({"evaluate.every": 1}, dataset=dataset)).summary
    same = other["fingerprint"] == trial.plain.summary["fingerprint"]
    _expect(same, "The model depends on test data, or on when it is evaluated.")


CHECKS: tuple[Callable[[Trial], None], ...] = (
    only_messages_cross_nodes,
    every_byte_is_counted,
    randomness_is_keyed,
    state_is_explicit,
    more_rounds_go_on,
    fast_path_equals_plain,
    held_out_data_decides_nothing,
)


def check_method(method: Method, overrides: Mapping[str, Any] | None = None) -> None:
    """Put a method through the conformance checks. Raises `AssertionError` with the likely cause.

    The runs are small ones on the bundled digits. ``overrides`` changes their settings.
    """
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(method, overrides or {}, Path(folder))
        for check in CHECKS:
            check(trial)
