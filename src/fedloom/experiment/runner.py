"""Carrying out an experiment in a folder: from the start, or from where it stopped."""

import json
import time
import tomllib
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from fedloom.engine.evaluation import Evaluator, Held, Scores
from fedloom.engine.rounds import Engine
from fedloom.engine.scaling import scaled, with_scaling
from fedloom.engine.world import World
from fedloom.errors import InputError, RunError
from fedloom.experiment.assemble import Assembly, stages_of
from fedloom.experiment.checkpoints import Checkpoints
from fedloom.experiment.folder import RunFolder
from fedloom.experiment.identity import afterwards, differences
from fedloom.experiment.observer import Observer
from fedloom.experiment.reopen import save_recipe
from fedloom.experiment.results import Run, headline, write_results
from fedloom.files import write_atomically
from fedloom.runtimes.local import local_runtime, repeatable, worker_count


def execute(
    assembly: Assembly,
    out: Path,
    observer: Observer,
    workers: int | None = None,
    restart: bool = False,
) -> Run:
    workers = worker_count(workers)
    folder, rounds = RunFolder(out), assembly.experiment.rounds
    try:
        with folder.locked(), repeatable(assembly.world.device):
            record = _claim(folder, assembly, restart)
            if _is_finished(out, assembly):
                observer.reused(rounds)
                return Run(out)
            ending = afterwards(assembly.experiment.table(defaults=True), assembly.world.method)
            checkpoints = Checkpoints(folder, rounds, ending, assembly.world.pace, observer)
            with closing(checkpoints):
                world = _prepare(folder, assembly, record, checkpoints)
                most = min(workers, len(world.clients.names))
                with local_runtime(world, most) as runtime:
                    record_line = checkpoints.journal("ledger.jsonl").write
                    hold = checkpoints.store.hold
                    engine = Engine(world, runtime, checkpoints.progress, record_line, hold)
                    _Session(assembly, engine, checkpoints, observer).run(out)
            folder.remove("previous")
    except OSError as error:
        if error.errno is None and "damaged" not in str(error):
            raise
        raise RunError(
            f"The run in {out} stopped: {error}. Its last checkpoint is intact. "
            "Remove the cause, and run again to resume."
        ) from error
    return Run(out)


def _is_finished(out: Path, assembly: Assembly) -> bool:
    """A damaged summary is written again, and so is one for other links or another predictor."""
    try:
        saved = tomllib.loads((out / "experiment.toml").read_text(encoding="utf-8"))
        experiment, method = assembly.experiment, assembly.world.method
        table = experiment.table(defaults=True)
        same = saved.get("links") == table.get("links")
        same &= afterwards(saved, method) == afterwards(table, method)
        same &= saved["evaluate"]["metric"] == experiment.evaluate.metric
        return bool(same and Run(out).summary["rounds"] == experiment.rounds)
    except (FileNotFoundError, ValueError, KeyError):
        return False


def _claim(folder: RunFolder, assembly: Assembly, restart: bool) -> dict[str, Any]:
    """The folder's record, if it holds this run, or else a new one."""
    settings = assembly.experiment.table(defaults=True)
    record = None if restart else folder.record()
    if record is None:
        return folder.start({"settings": settings, "digests": assembly.digests})
    old = record["settings"], record["digests"]
    if found := differences(
        *old, settings, assembly.digests, afterwards(settings, assembly.world.method)
    ):
        raise InputError(
            f"{folder.path} holds another run: {'; '.join(found)}. "
            "Choose another --out, or replace that run with --restart."
        )
    return record


def _prepare(
    folder: RunFolder, assembly: Assembly, record: dict[str, Any], checkpoints: Checkpoints
) -> World:
    experiment, progress, notebook = assembly.experiment, checkpoints.progress, checkpoints.notebook
    begun = progress.rounds + bool(progress.cursor)
    if begun > experiment.rounds:
        raise InputError(
            f"rounds: the run in {folder.path} has already reached round {begun}. "
            "Ask for at least as many, or use --restart."
        )
    folder.set_results_aside()
    table = experiment.table(defaults=True)
    for section in (table[key] for key in ("model", "method") if folder.holds(table[key]["name"])):
        section["name"] = str(Path(section["name"]).relative_to(folder.path.absolute()))
    write_atomically(folder.path / "experiment.toml", tomli_w.dumps(table))
    # The stages keep the lengths that they had at the first launch.
    stages = stages_of(assembly.world.method, record["settings"]["rounds"])
    world = replace(assembly.world, stages=stages, secret=folder.secret())
    checkpoints.journal("metrics.jsonl")
    if not begun:
        save_recipe(folder.path, experiment, world)
    if notebook.scaling is not None:
        return scaled(world, *notebook.scaling)
    if world.computes_scaling:
        world = with_scaling(world, progress, checkpoints.journal("ledger.jsonl").write)
        schema = world.dataset.schema
        notebook.scaling = [list(schema.mean or ()), list(schema.std or ())]
    return world


class _Session:
    def __init__(
        self, assembly: Assembly, engine: Engine, checkpoints: Checkpoints, observer: Observer
    ) -> None:
        self._experiment, self._engine = assembly.experiment, engine
        self._checkpoints, self._notebook, self._observer = (
            checkpoints,
            checkpoints.notebook,
            observer,
        )
        self._evaluator = Evaluator(engine.world, engine.runtime, assembly.experiment.evaluate)
        self._notes: list[str] = []

    def run(self, out: Path) -> None:
        engine, rounds = self._engine, self._experiment.rounds
        self._observer.start(engine.progress.rounds, rounds, self._description())
        self._tell_notes()
        scores = None
        while engine.progress.rounds < rounds:
            scores = self._round()
        if not self._notebook.finished:
            self._checkpoints.save()
            before = dict(engine.progress.states)
            self._count_left_out(engine.finish(), "the finishing steps")
            self._notebook.finished = True
            self._checkpoints.save()
            scores = scores if engine.progress.states == before else None
        self._tell_notes()
        write_results(
            out,
            engine,
            scores or self._scores(last=True),
            self._notebook,
            self._notes,
            self._experiment.links,
        )

    def _round(self) -> dict[str, Scores] | None:
        engine, checkpoints = self._engine, self._checkpoints
        start = time.perf_counter()
        # The first round is saved at once, so that a run that diverges early has something to keep.
        checkpoints.save() if engine.progress.rounds == 1 else checkpoints.save_if_due()
        logged = engine.round(checkpoints.save_if_due)
        number, seconds = engine.progress.rounds, time.perf_counter() - start
        self._notebook.seconds += seconds
        line = {"round": number, "seconds": seconds, "bytes": engine.ledger.totals()["total"]}
        if len(engine.world.stages) > 1:
            line["stage"] = engine.world.clock(number)[0].stage  # type: ignore[assignment]
        scores = None
        if number % self._experiment.evaluate.every == 0 or number == self._experiment.rounds:
            scores = self._scores(number == self._experiment.rounds)
            self._notebook.evaluation_bytes += sum(each.traffic for each in scores.values())
            line |= headline(scores) | scores["test"].measures
        line |= {key: value for key, value in logged.items() if key not in line}
        journal = checkpoints.journal("metrics.jsonl")
        journal.write(json.dumps(line))
        journal.flush()
        self._count_left_out(logged, f"round {number}")
        self._tell_notes()
        self._observer.round(line)
        return scores

    def _scores(self, last: bool) -> dict[str, Scores]:
        kinds: list[Held] = ["test", "validation"] if self._evaluator.has_validation else ["test"]
        return {held: self._evaluator.score(self._engine.progress, held, last) for held in kinds}

    def _count_left_out(self, logged: dict[str, Any], when: str) -> None:
        if names := logged.get("left_out"):
            self._notebook.left_out += len(names)
            shown = ", ".join(names[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")
            self._observer.note(f"In {when}, NaN or infinity came from client {shown}: left out.")

    def _tell_notes(self) -> None:
        world = self._engine.world
        notes = list(world.notes)
        if world.clients.empty:
            notes.append(f"{len(world.clients.empty)} clients have no data, and take no part.")
        if world.shared_influence:
            notes.append("The inputs' scaling was computed from all clients' training data.")
        if len(self._evaluator.clients) < len(world.clients.names):
            notes.append(
                f"The figures are means over a sample of {len(self._evaluator.clients)} clients."
            )
        if reason := self._engine.progress.trainers.get("reference"):
            notes.append(f"The slower reference trainer is used, because {reason}.")
        for note in notes:
            if note not in self._notes:
                self._notes.append(note)
                self._observer.note(note)

    def _description(self) -> str:
        experiment, world, workers = (
            self._experiment,
            self._engine.world,
            self._engine.runtime.workers,
        )
        method, model = (Path(each.name).name for each in (experiment.method, experiment.model))
        where = (
            "the GPU" if world.device.type == "cuda" else f"{workers} worker{'s' * (workers > 1)}"
        )
        return f"{method} trains {model} with {len(world.clients.names):,} clients, on {where}"
