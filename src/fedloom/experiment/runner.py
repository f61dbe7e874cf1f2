"""Carrying out an experiment in a folder: from the start, or from where it stopped."""

import json
import time
import tomllib
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from fedloom.engine.ledger import Ledger
from fedloom.engine.releases import COPIES
from fedloom.engine.rounds import Engine
from fedloom.engine.scaling import scaled, with_scaling
from fedloom.engine.store import manifests
from fedloom.engine.world import World
from fedloom.errors import InputError, RunError
from fedloom.evaluation.evaluator import Evaluator
from fedloom.evaluation.scores import Scores
from fedloom.evaluation.scoring import Held
from fedloom.evaluation.threshold import check_threshold
from fedloom.experiment.assemble import Assembly, stages_of
from fedloom.experiment.budget import check_secret, leaks, release_log
from fedloom.experiment.checkpoints import Checkpoints
from fedloom.experiment.code import rename_files
from fedloom.experiment.course import Course, check_patience
from fedloom.experiment.folder import FORMAT, JOURNALS, SECRET, RunFolder
from fedloom.experiment.follower import Follower
from fedloom.experiment.hosts import Host, Launch
from fedloom.experiment.identity import afterwards, differences, later_defaults
from fedloom.experiment.inventory import NAME
from fedloom.experiment.observer import Observer
from fedloom.experiment.repair import repair_network, results_are_whole, save_network
from fedloom.experiment.results import Run, headline, write_results
from fedloom.parts.secure.part import MISFITS, WITHHELD
from fedloom.runtimes.devices import repeatable

_MISFITS = (
    "Warning: some clients were left out of a masked sum, because their messages had other names, "
    f"shapes or types than the rest. In metrics.jsonl, {MISFITS} marks those rounds."
)


def execute(
    assembly: Assembly,
    out: Path,
    observer: Observer,
    host: Host,
    restart: bool = False,
) -> Run:
    check_patience(assembly.experiment, assembly.world)
    check_threshold(assembly.experiment.evaluate, assembly.world)
    if not isinstance(observer, Follower):
        return _execute(assembly, out, observer, host, restart)
    with observer.following(out, assembly.experiment):
        return _execute(assembly, out, observer, host, restart)


def _execute(assembly: Assembly, out: Path, observer: Observer, host: Host, restart: bool) -> Run:
    folder, rounds, world = RunFolder(out), assembly.experiment.rounds, assembly.world
    try:
        assembly = _with_leaks_named(folder, assembly, restart)
        with folder.locked(), repeatable(world.device):
            record = _claim(folder, assembly, restart, observer)
            finished, listed = _is_finished(folder, assembly), folder.files.found
            if not listed and record["fedloom_format"] == FORMAT:
                observer.note(f"{out / NAME} is damaged or missing. It is written again.")
                folder.list_again(record)
                finished = False
            if finished and not manifests(out / "checkpoint"):
                observer.note(f"{out} has lost its checkpoints, so it cannot predict or go on.")
                folder.files.require(("summary.json", "details.json"), "Use --restart.")
                observer.reused(Run(out).summary["rounds"])
                return Run(out)
            ending = afterwards(assembly.experiment.table(defaults=True), world.method)
            checkpoints = Checkpoints(folder, rounds, ending, world.pace, observer, world.finishes)
            with closing(checkpoints):
                if checkpoints.progress.rounds or checkpoints.progress.cursor:
                    repair_network(folder, assembly.experiment, world, record, observer.note)
                finished &= checkpoints.notebook.finished
                if finished and _is_whole(folder, world, record, checkpoints, observer):
                    observer.reused(checkpoints.progress.rounds)
                    return Run(out)
                world = _prepare(folder, assembly, record, checkpoints, observer, finished)
                progress, write = checkpoints.progress, checkpoints.journal("ledger.jsonl").write
                ledger = Ledger(world.topology, progress.ledger, write)
                launch = Launch(assembly.experiment, world, out, ledger, observer)
                with host.engaged(launch) as (runtime, evaluator):
                    engine = Engine(world, runtime, progress, write, checkpoints.store.hold)
                    _Session(launch, engine, evaluator, checkpoints).run(host.describe(runtime))
            folder.discard_previous()
    except OSError as error:
        if error.errno is None and "damaged" not in str(error):
            raise
        raise RunError(
            f"The run in {out} stopped: {error}. Its last checkpoint is intact. "
            "Remove the cause, and run again to resume."
        ) from error
    return Run(out)


def _with_leaks_named(folder: RunFolder, assembly: Assembly, restart: bool) -> Assembly:
    """A private run is refused if its schema leaks. One that has begun so goes on, and says so."""
    world = assembly.world
    if not (assembly.experiment.privacy and (found := leaks(assembly.experiment, world))):
        return assembly
    if restart or not folder.is_a_run():
        raise InputError(f"privacy: {found}")
    note = f"Epsilon does not cover all of this run. In a new run, mend this: {found}"
    return replace(assembly, world=replace(world, notes=(*world.notes, note)))


def _is_whole(
    folder: RunFolder,
    world: World,
    record: dict[str, Any],
    checkpoints: Checkpoints,
    observer: Observer,
) -> bool:
    """Check all that a finished run stores, and repair what has a second copy."""
    for manifest in manifests(folder.path / "checkpoint")[1:]:
        try:
            checkpoints.store.verified(manifest)
        except OSError as error:
            observer.note(f"{error}. The result is whole, but the run may not be able to go on.")
    if COPIES[0] in folder.files.sums:
        release_log(folder, record, checkpoints, observer.note)
    if (folder.path / SECRET).exists() and (fault := folder.secret_fault()):
        observer.note(f"{fault}. If the run goes on, it will draw a new key.")
    for name in checkpoints.notebook.lost:
        observer.note(f"{folder.path / name} has lost its lines, which cannot be rebuilt.")
    scaling = checkpoints.notebook.scaling
    return results_are_whole(folder, world, checkpoints.progress, scaling, record, observer.note)


def _is_finished(folder: RunFolder, assembly: Assembly) -> bool:
    """A summary is written again if it is damaged, lacks a site, or is for other settings."""
    out = folder.path
    try:
        saved = tomllib.loads((out / "experiment.toml").read_text(encoding="utf-8"))
        experiment, method = assembly.experiment, assembly.world.method
        table = experiment.table(defaults=True)
        same = saved.get("links") == table.get("links")
        same &= afterwards(saved, method) == afterwards(table, method)
        for key in "metric", "positive", "sensitivity", "specificity", "overlays":
            same &= saved["evaluate"].get(key) == table["evaluate"].get(key)
        summary = Run(out).summary
        left = experiment.rounds - summary["rounds"]
        same &= left == 0 or (
            left > 0 and any(map(summary.get, ("stopped_early", "done", "budget_spent")))
        )
        return bool(same and not summary.get("unscored"))
    except (FileNotFoundError, ValueError, KeyError, InputError):
        return False


def _claim(
    folder: RunFolder, assembly: Assembly, restart: bool, observer: Observer
) -> dict[str, Any]:
    """The folder's record, if it holds this run, or else a new one."""
    settings = assembly.experiment.table(defaults=True)
    record = None if restart else folder.record()
    if record is None:
        if assembly.experiment.privacy and COPIES[0] in folder.files.sums:
            observer.note(
                "A private run is replaced. If any of its models was passed on, its epsilon adds "
                "to that of the new run."
            )
        return folder.start({"settings": settings, "digests": assembly.digests})
    old, method = (record["settings"], record["digests"]), assembly.world.method
    free = {*afterwards(settings, method), *later_defaults(record["settings"], method)}
    if found := differences(*old, settings, assembly.digests, free):
        raise InputError(
            f"{folder.path} holds another run: {'; '.join(found)}. "
            "Choose another --out, or replace that run with --restart."
        )
    folder.repair_record(observer.note)
    return record


def _prepare(
    folder: RunFolder,
    assembly: Assembly,
    record: dict[str, Any],
    checkpoints: Checkpoints,
    observer: Observer,
    repairing: bool,
) -> World:
    experiment, progress, notebook = assembly.experiment, checkpoints.progress, checkpoints.notebook
    begun = progress.rounds + bool(progress.cursor)
    if begun > experiment.rounds:
        raise InputError(
            f"rounds: the run in {folder.path} has already reached round {begun}. "
            "Ask for at least as many, or use --restart."
        )
    if experiment.privacy:
        if begun or SECRET in folder.files.sums:
            simulated = experiment.privacy.level == "record" and "sites" not in record["digests"]
            check_secret(folder, checkpoints, simulated, observer.note)
        checkpoints.release_log = release_log(folder, record, checkpoints, observer.note)
    elif begun and (folder.path / SECRET).exists() and (fault := folder.secret_fault()):
        observer.note(f"{fault}. A new key is drawn.")
    if not repairing:
        for name in ("summary.json", "experiment.toml") * (folder.path / "summary.json").exists():
            if fault := folder.files.fault(name):
                observer.note(f"{fault}. It is written again.")
        folder.set_results_aside()
    table = experiment.table(defaults=True)
    here = folder.path.absolute()
    rename_files(
        table, lambda _, name: Path(name).relative_to(here) if folder.holds(name) else name
    )
    folder.files.write({"experiment.toml": tomli_w.dumps(table)})
    save_network(folder, experiment, assembly.world, keep=bool(begun))
    folder.files.claim(*JOURNALS)
    # The stages keep the lengths that they had at the first launch.
    stages = stages_of(assembly.world.method, record["settings"]["rounds"])
    world = replace(
        assembly.world, stages=stages, secret=folder.secret(), releases=checkpoints.release_log
    )
    checkpoints.journal("metrics.jsonl")
    if notebook.scaling is not None:
        return scaled(world, *notebook.scaling)
    if world.computes_scaling:
        world = with_scaling(world, progress, checkpoints.journal("ledger.jsonl").write)
        notebook.scaling = world.dataset.schema.scaling
    return world


class _Session:
    def __init__(
        self, launch: Launch, engine: Engine, evaluator: Evaluator, checkpoints: Checkpoints
    ) -> None:
        self._experiment, self._out, self._observer = launch.experiment, launch.out, launch.observer
        self._engine, self._evaluator = engine, evaluator
        self._checkpoints, self._notebook = checkpoints, checkpoints.notebook
        self._course = Course(launch.experiment, launch.world, checkpoints.notebook)
        self._notes: list[str] = []

    def run(self, where: str) -> None:
        engine, rounds = self._engine, self._experiment.rounds
        method, model = (
            Path(e.name).name for e in (self._experiment.method, self._experiment.model)
        )
        clients = f"{len(engine.world.clients.names):,} clients"
        description = f"{method} trains {model} with {clients}, on {where}"
        self._observer.limit(self._experiment.clock.until if self._experiment.clock else None)
        self._observer.start(engine.progress.rounds, rounds, description)
        self._tell_notes()
        scores = None
        while engine.progress.rounds < rounds and not (self._notebook.stopped or engine.done):
            if engine.exhausted:
                self._stop_at_budget()
                break
            scores = self._round()
        # Only a run's last planned round is scored in full.
        scores = scores if engine.progress.rounds == rounds else None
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
                f"The last metrics lack {', '.join(lacking)}. Run again to ask again."
            )
        self._checkpoints.seal_journals()
        scores, notes = self._course.concluded(engine.progress.rounds, scores, self._out)
        self._tell(notes)
        notes = write_results(
            self._out,
            engine,
            self._evaluator,
            scores,
            self._notebook,
            self._notes,
            self._experiment,
        )
        self._tell(notes)

    def _stop_at_budget(self) -> None:
        if not (done := self._engine.progress.rounds):
            raise InputError("privacy.epsilon: one round at this noise would spend more. Raise one")
        self._tell([f"The run stops after round {done}: another would pass privacy.epsilon."])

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
        if engine.timeline:
            line["simulated_seconds"] = engine.timeline.elapsed
        if len(engine.world.stages) > 1:
            line["stage"] = engine.world.clock(number)[0].stage
        scores, evaluate = None, self._experiment.evaluate
        if number % evaluate.every == 0 or number == self._experiment.rounds:
            scores = self._scores(number == self._experiment.rounds)
            self._course.record(number, scores)
            self._notebook.evaluation_bytes += sum(each.traffic for each in scores.values())
            watched = (f"local_{name}" for name in self._evaluator.watched)
            keys = {*engine.world.dataset.task.directions, *watched, evaluate.metric}
            line |= headline(scores, keys) | scores["test"].measures
            line |= {"unscored": scores["test"].missed} if scores["test"].missed else {}
        line |= {f"logged_{key}" if key in line else key: value for key, value in logged.items()}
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
        if MISFITS in logged:
            self._tell([_MISFITS])
        if WITHHELD in logged:
            self._notebook.withheld += 1
            self._observer.note(
                f"In {when}, a masked sum was not released: too few clients stayed."
            )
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
        notes += self._evaluator.notes + self._course.notes
        rounds = self._engine.progress.rounds if self._notebook.finished else None
        notes += [note for part in world.parts for note in part.notes(world.context, rounds)]
        for name, last in self._notebook.lost.items():
            notes.append(f"{name} was deleted, and lacks its lines up to round {last}.")
        if reason := self._engine.progress.trainers.get("reference"):
            notes.append(f"The reference trainer is used, because {reason}.")
        self._tell(notes)

    def _tell(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self._notes:
                self._notes.append(note)
                self._observer.note(note)
