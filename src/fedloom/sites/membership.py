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
from fedloom.errors import InputError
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
    if not (new or gone) or experiment.rounds <= done:
        return before, roster
    never = [name for name in gone if joins.get(name, 1) > done]
    added = {"joins": new * bool(done), "leaves": [name for name in gone if name not in never]}
    changes = {
        key: {n: r for n, r in changes.get(key, {}).items() if n not in never}
        | dict.fromkeys(names, done + 1)
        for key, names in added.items()
    }
    after = _with(experiment, changes)
    now = natural_order([name for name in (*roster, *new) if name not in never])
    old, amended = at_coordinator(before, Given(), roster), at_coordinator(after, Given(), now)
    if done and now != roster:
        _check_open(after, old.world, amended.world, ", ".join(new or never))
    table, settings = amended.experiment.table(defaults=True), record["settings"]
    settings["partition"]["clients"] = table["partition"]["clients"]
    kept = {k: v for k, v in settings["topology"].items() if k not in added}
    settings["topology"] = kept | {k: v for k, v in table["topology"].items() if k in added}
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


def _check_open(experiment: Experiment, old: World, new: World, names: str) -> None:
    def first_state(world: World) -> str:
        return digest(Net(world, START, None).state) if world.topology.server else ""

    if old.topology.edges:
        cause = "its sites have been dealt to edges"
    elif experiment.privacy and experiment.privacy.level == "client":
        cause = "its client-level noise was set for a fixed number of sites"
    elif not old.method.needs_network or first_state(old) != first_state(new):
        cause = "its method has laid out its state for the sites that it began with"
    else:
        return
    raise InputError(
        f"This run cannot change its list of sites for {names}, because {cause}. Start a new run, "
        "or undo the change with `fedloom deploy`."
    )
