"""A run whose deployment has gained or lost sites since it began."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from fedloom.data.labels import fold, natural_order
from fedloom.engine.codec import digest
from fedloom.engine.net import Net
from fedloom.engine.store import manifests, read_manifest
from fedloom.engine.world import START, World
from fedloom.experiment.assemble import Given
from fedloom.experiment.file import read_experiment
from fedloom.experiment.folder import RunFolder
from fedloom.experiment.settings import Experiment
from fedloom.sites.assembly import at_coordinator

Changes = dict[str, dict[str, int]]
"""Under ``joins`` and ``leaves``, rounds by site, as in the ``[topology]`` table."""


def followed(
    experiment: Experiment, out: Path, sites: Collection[str], note: Callable[[str], None]
) -> tuple[Experiment, list[str]]:
    """The settings and the roster with which the run in ``out`` goes on. They are recorded."""
    folder = RunFolder(out)
    if not (record := folder.record()) or "sites" not in record["digests"]:
        return experiment, list(sites)
    roster, changes = json.loads(record["digests"]["sites"]), record.get("membership", {})
    if set(roster).isdisjoint(sites):
        return experiment, list(sites)
    before, done = _with(experiment, changes), _rounds_done(out)
    partition, joins, leaves = experiment.partition, *(_of(before, k) for k in ("joins", "leaves"))
    apart = {fold(str(name)) for name in (*partition.exclude, *partition.withdrawn, *leaves)}
    new = [name for name in sites if name not in roster]
    gone = [name for name in roster if name not in sites and fold(name) not in apart]
    for name in (name for name in sites if name in changes.get("leaves", ())):
        note(f"{name} has left this run, and cannot return to it. It takes part in new runs.")
    if not (new or gone) or experiment.rounds <= done:
        return _mapping_only(before, roster), roster
    if done and new and (cause := _closed(before, roster, new)):
        note(f"{', '.join(new)} cannot join this run, because {cause}.")
        new = []
    never = [name for name in gone if joins.get(name, 1) > done]
    added = {"joins": new * bool(done), "leaves": [name for name in gone if name not in never]}
    changes = {
        key: {n: r for n, r in changes.get(key, {}).items() if n not in never}
        | dict.fromkeys(names, done + 1)
        for key, names in added.items()
    }
    now = natural_order([name for name in (*roster, *new) if name not in never])
    after = _mapping_only(_with(experiment, changes), now)
    amended = at_coordinator(after, Given(), now)
    table, settings = amended.experiment.table(defaults=True), record["settings"]
    settings["partition"]["clients"] = table["partition"]["clients"]
    kept = {k: v for k, v in settings["topology"].items() if k not in added}
    settings["topology"] = kept | {k: v for k, v in table["topology"].items() if k in added}
    changed, mappings = set(map(fold, (*new, *gone))), table["data"].get("sites", {})
    staying = {n: m for n, m in settings["data"].pop("sites", {}).items() if fold(n) not in changed}
    if mappings := staying | {n: m for n, m in mappings.items() if fold(n) in changed}:
        settings["data"]["sites"] = mappings
    record["digests"]["sites"] = amended.digests["sites"]
    with folder.locked():
        folder.list_again(record | {"membership": changes})
    for name in new:
        note(f"{name} is new to the deployment, and joins this run in round {done + 1}.")
    for name in gone:
        note(f"{name} has left the deployment. From round {done + 1}, the run goes on without it.")
    return after, now


def _of(experiment: Experiment, key: str) -> dict[str, int]:
    return getattr(experiment.topology, key) or {}


def _with(experiment: Experiment, changes: Changes) -> Experiment:
    merged = {f"topology.{k}": _of(experiment, k) | own for k, own in changes.items() if own}
    return read_experiment(experiment, merged)


def _rounds_done(out: Path) -> int:
    for manifest in manifests(out / "checkpoint"):
        try:
            progress: Any = read_manifest(manifest)["engine"]
        except OSError:
            continue
        return int(progress["rounds"]) + bool(progress["cursor"])
    return 0


def _mapping_only(experiment: Experiment, roster: Collection[str]) -> Experiment:
    """Without the ``[data.sites]`` of those that take no part in this run."""
    names, mappings = set(map(fold, roster)), experiment.table(defaults=False)["data"].get("sites")
    kept = {name: own for name, own in (mappings or {}).items() if fold(name) in names}
    return read_experiment(experiment, {"data.sites": kept or None}) if mappings else experiment


def _closed(experiment: Experiment, roster: list[str], new: list[str]) -> str | None:
    """Why no site can join."""

    def world_of(names: list[str]) -> World:
        return at_coordinator(_mapping_only(experiment, names), Given(), names).world

    def first_state(world: World) -> str:
        return digest(Net(world, START, None).state) if world.topology.server else ""

    if (old := world_of(roster)).topology.edges:
        return "its sites have been assigned to edges"
    if experiment.privacy and experiment.privacy.level == "client":
        return "its client-level noise was set for a fixed number of sites"
    if not old.method.needs_network or first_state(old) != first_state(world_of(roster + new)):
        return "its method has laid out its state for the sites that it began with"
    return None
