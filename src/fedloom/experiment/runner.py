"""Carrying out an experiment in a folder: from the start, or from where it stopped."""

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
from fedloom.evaluation.threshold import check_threshold
from fedloom.experiment.assemble import Assembly, stages_of
from fedloom.experiment.budget import check_secret, leaks, release_log
from fedloom.experiment.checkpoints import Checkpoints
from fedloom.experiment.code import rename_files
from fedloom.experiment.course import check_patience
from fedloom.experiment.folder import FORMAT, JOURNALS, SECRET, RunFolder
from fedloom.experiment.follower import Follower
from fedloom.experiment.hosts import Host, Launch
from fedloom.experiment.identity import afterwards, differences, later_defaults
from fedloom.experiment.inventory import NAME
from fedloom.experiment.observer import Observer
from fedloom.experiment.repair import repair_network, results_are_whole, save_network
from fedloom.experiment.results import Run
from fedloom.experiment.session import Session
from fedloom.runtimes.devices import repeatable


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
                    Session(launch, engine, evaluator, checkpoints).run(host.describe(runtime))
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
