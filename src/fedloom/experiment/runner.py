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
from fedloom.engine.ledger import Ledger
from fedloom.engine.rounds import Engine
from fedloom.engine.scaling import scaled, with_scaling
from fedloom.engine.world import World
from fedloom.errors import InputError, RunError
from fedloom.experiment.assemble import Assembly, stages_of
from fedloom.experiment.checkpoints import Checkpoints
from fedloom.experiment.folder import RunFolder
from fedloom.experiment.hosts import Host, Launch
from fedloom.experiment.identity import afterwards, differences
from fedloom.experiment.observer import Observer
from fedloom.experiment.reopen import save_recipe
from fedloom.experiment.results import Run, headline, write_results
from fedloom.files import write_atomically
from fedloom.runtimes.local import repeatable


def execute(
    assembly: Assembly,
    out: Path,
    observer: Observer,
    host: Host,
    restart: bool = False,
) -> Run:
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
                progress, write = checkpoints.progress, checkpoints.journal("ledger.jsonl").write
                ledger = Ledger(world.topology, progress.ledger, write)
                launch = Launch(assembly.experiment, world, out, ledger, observer)
                with host.engaged(launch) as (runtime, evaluator):
                    engine = Engine(world, runtime, progress, write, checkpoints.store.hold)
                    _Session(launch, engine, evaluator, checkpoints).run(host.describe(runtime))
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
    """A summary is written again if it is damaged, lacks a site, or is for other settings."""
    try:
        saved = tomllib.loads((out / "experiment.toml").read_text(encoding="utf-8"))
        experiment, method = assembly.experiment, assembly.world.method
        table = experiment.table(defaults=True)
        same = saved.get("links") == table.get("links")
        same &= afterwards(saved, method) == afterwards(table, method)
        same &= saved["evaluate"]["metric"] == experiment.evaluate.metric
        summary = Run(out).summary
        return bool(same and summary["rounds"] == experiment.rounds and not summary.get("unscored"))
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
        self, launch: Launch, engine: Engine, evaluator: Evaluator, checkpoints: Checkpoints
    ) -> None:
        self._experiment, self._out, self._observer = launch.experiment, launch.out, launch.observer
        self._engine, self._evaluator = engine, evaluator
        self._checkpoints, self._notebook = checkpoints, checkpoints.notebook
        self._notes: list[str] = []

    def run(self, where: str) -> None:
        engine, rounds = self._engine, self._experiment.rounds
        method, model = (
            Path(e.name).name for e in (self._experiment.method, self._experiment.model)
        )
        clients = f"{len(engine.world.clients.names):,} clients"
        description = f"{method} trains {model} with {clients}, on {where}"
        self._observer.start(engine.progress.rounds, rounds, description)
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
        scores = scores or self._scores(last=True)
        if lacking := scores["test"].missed:
            self._notes.append(
                f"The last figures lack {', '.join(lacking)}. Run again to ask again."
            )
        write_results(
            self._out,
            engine,
            self._evaluator,
            scores,
            self._notebook,
            self._notes,
            self._experiment.links,
        )

    def _round(self) -> dict[Held, Scores] | None:
        engine, checkpoints = self._engine, self._checkpoints
        start = time.perf_counter()
        # The first round is saved at once, so that a run that diverges early has something to keep.
        checkpoints.save() if engine.progress.rounds == 1 else checkpoints.save_if_due()
        logged = engine.round(checkpoints.save_if_due)
        number, seconds = engine.progress.rounds, time.perf_counter() - start
        self._notebook.seconds += seconds
        sent = engine.ledger.totals()["total"]
        line: dict[str, Any] = {"round": number, "seconds": seconds, "bytes": sent}
        if len(engine.world.stages) > 1:
            line["stage"] = engine.world.clock(number)[0].stage
        scores = None
        if number % self._experiment.evaluate.every == 0 or number == self._experiment.rounds:
            scores = self._scores(number == self._experiment.rounds)
            self._notebook.evaluation_bytes += sum(each.traffic for each in scores.values())
            line |= headline(scores) | scores["test"].measures
            line |= {"unscored": scores["test"].missed} if scores["test"].missed else {}
        line |= {key: value for key, value in logged.items() if key not in line}
        journal = checkpoints.journal("metrics.jsonl")
        journal.write(json.dumps(line))
        journal.flush()
        self._count_left_out(logged, f"round {number}")
        self._tell_notes()
        self._observer.round(line)
        return scores

    def _scores(self, last: bool) -> dict[Held, Scores]:
        scores = self._evaluator.scores(self._engine.progress, last)
        for name, reason in scores["test"].missed.items():
            self._observer.note(f"Site {name} missed an evaluation. {reason}.")
        return scores

    def _count_left_out(self, logged: dict[str, Any], when: str) -> None:
        for name, reason in logged.get("missed", {}).items():
            self._notebook.missed += 1
            self._observer.note(f"Site {name} missed {when}. {reason}.")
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
        notes += self._evaluator.notes
        if reason := self._engine.progress.trainers.get("reference"):
            notes.append(f"The slower reference trainer is used, because {reason}.")
        for note in notes:
            if note not in self._notes:
                self._notes.append(note)
                self._observer.note(note)
