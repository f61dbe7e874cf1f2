"""A new run folder without one client. The source is only read."""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.engine.node import Node
from fedloom.engine.parcel import Parcel
from fedloom.engine.releases import COPIES, ReleaseLog
from fedloom.engine.reports import Forgotten
from fedloom.engine.store import OWN
from fedloom.engine.topology import SERVER
from fedloom.engine.world import World
from fedloom.errors import InputError
from fedloom.experiment import code
from fedloom.experiment.assemble import Assembly, Given
from fedloom.experiment.checkpoints import Checkpoints
from fedloom.experiment.clients import split_data
from fedloom.experiment.file import read_experiment
from fedloom.experiment.folder import JOURNALS, RECEIPT, RunFolder, stopped
from fedloom.experiment.hosts import Host
from fedloom.experiment.inventory import Inventory, remove_matching
from fedloom.experiment.observer import Observer
from fedloom.experiment.reopen import Present, Reopened, recorded, reopen, with_present_files
from fedloom.experiment.repair import save_network
from fedloom.experiment.results import Run
from fedloom.experiment.runner import execute
from fedloom.files import as_json
from fedloom.partitions.clients import Clients, find_clients

FORMAT = 1
_MODES = {
    "exact": "Client {} is forgotten exactly: nothing that its data reached is kept.",
    "replace": "Client {} is forgotten approximately.",
    "retrain": "Client {} is forgotten exactly: the run was trained again without it.",
}
_KEPT_SCHEMA = (
    "The schema is kept. If its scaling was computed from this client's data, as `fedloom init` "
    "does, that trace remains."
)
_AT_SITES = (
    "Each site still has its states of the source run, under runs/ in its folder. Ask every site "
    "to delete them."
)


@dataclass(frozen=True)
class Request:
    source: Path
    client: str | int
    mode: str
    given: Given
    data: str | None
    """Where the data is now, if it has moved."""


def forget(request: Request, out: Path, observer: Observer, host: Host) -> Run:
    try:
        return _forget(request, out, observer, host)
    except OSError as error:
        if error.errno is None and "damaged" not in str(error):
            raise
        raise stopped(f"Forgetting into {out}", error) from error


def _forget(request: Request, out: Path, observer: Observer, host: Host) -> Run:
    mode, source = request.mode.strip().lower(), Run(request.source)
    if mode not in _MODES:
        raise InputError(f"--mode: choose exact, replace or retrain, not '{request.mode}'")
    if out.resolve().is_relative_to(source.path.resolve()):
        raise InputError("--out: choose a folder outside the source run, which is never changed")
    # Where the data is out of reach no mode can work, so none should be advised.
    departed = host.take_over(began := recorded(source.path, request.given, True))
    at_sites = "sites" in began["digests"]
    present = with_present_files(source.path, request.given, request.data, at_sites)
    old = reopen(source.path, request.given)
    [client] = find_clients("--client", [request.client], old.world.clients.names)
    if mode != "retrain" and source.summary.get("privacy", {}).get("level") == "record":
        raise InputError("--mode: the clients' spent budgets cannot be carried over. Use retrain.")
    forgotten, seconds = (None, {}) if mode == "retrain" else _by_the_method(old, client, mode)
    others = [name for name in departed if name != client and name in old.world.clients.names]
    if others and forgotten is None:
        raise InputError(
            f"--mode: training again needs {', '.join(others)}, and the deployment no longer has "
            "them. Start a new run among the present sites, or add those again."
        )
    assembly, record = _without(request, present, client, old, forgotten is not None, host)
    record |= {"membership": began["membership"]} if "membership" in began else {}
    caveats = (
        [_AT_SITES, _KEPT_SCHEMA] if at_sites else _caveats(request, present, client, assembly)
    )
    record["forgot"] = {"client": client, "mode": mode, "source": source.summary["fingerprint"]}
    folder, own_code = (
        RunFolder(out),
        code.copies(code.named_files(old.experiment.table(defaults=True))),
    )
    with folder.locked():
        if (there := folder.record()) and there.get("forgot") != record["forgot"]:
            raise InputError(f"{out} holds another run. Choose a new or empty folder for --out.")
        assembly = _moved_into(out, assembly)
        if not there:
            folder.start(record | {"settings": _at_first_launch(assembly, record)})
        folder.files.write(own_code)
        if forgotten is not None and not (out / "experiment.toml").exists():
            start = time.perf_counter()
            if assembly.experiment.privacy:
                _carry_releases(source.path, out)
            _seed(folder, assembly, forgotten, old.progress.rounds)
            seconds["writing"] = time.perf_counter() - start
    run = execute(assembly, out, observer, host)
    if RECEIPT not in folder.files.sums or folder.files.fault(RECEIPT):
        if any(file.stat().st_nlink > 1 for file in out.glob("checkpoint/*.block")):
            caveats.append(
                "The unchanged blocks are hard links to the source's files. Deleting the source is "
                "safe. Before overwriting it, as with shred, copy this folder."
            )
        receipt = _receipt(source, run, client, mode, forgotten, caveats)
        receipt["seconds"] = seconds or {"training": run.summary["seconds"]}
        folder.files.write({RECEIPT: as_json(receipt)})
    return run


def _carry_releases(source: Path, out: Path) -> None:
    """A model that is made from the source's has spent the source's budget."""
    entries = []
    if COPIES[0] in Inventory(source).sums:
        entries = ReleaseLog(source, 0, None).entries
    ReleaseLog.create(out, {"first_noise_by_round": False, "begun_after": 0}, entries)


def _by_the_method(old: Reopened, client: str, mode: str) -> tuple[Forgotten, dict[str, float]]:
    world, progress = old.world, old.progress
    method, clock = world.method, world.clock(progress.rounds)[0]
    if not method.forgets():
        raise InputError(
            f"--mode: {Path(old.experiment.method.name).name} mixes every client into its model, "
            f"so '{mode}' cannot take one out. Use --mode retrain."
        )
    server = Node(world, SERVER, clock, progress.states.get(SERVER))
    start = time.perf_counter()
    try:
        _ = server.state
        read = time.perf_counter()
        forgotten = method.forget(server, client, mode == "exact")
    except OSError as error:
        raise InputError(f"The run's checkpoint cannot be read: {error}") from None
    return forgotten, {"reading": read - start, "forgetting": time.perf_counter() - read}


def _without(
    request: Request, present: Present, client: str, old: Reopened, goes_on: bool, host: Host
) -> tuple[Assembly, dict[str, Any]]:
    experiment, record, latest = present
    changes: dict[str, Any] = {
        "partition.withdrawn": [*experiment.partition.withdrawn, client],
        "rounds": old.progress.rounds,
        "evaluate": latest.evaluate.model_dump(),
        "links": latest.links and latest.links.model_dump(),
    }
    schema, computed = old.world.dataset.schema, Run(request.source).summary["scaling"] != "fixed"
    # A scaling that `replace` has carried over is declared in the settings, but was computed.
    computed |= record.get("computed_schema", False)
    if goes_on and computed:
        changes["data.schema"] = schema.model_dump(exclude_none=True)
    elif record.get("computed_schema"):
        changes["data.schema"] = schema.model_dump(include={"task", schema.names_key})
    assembly = host.assemble(read_experiment(experiment, changes), request.given)
    world, digests = assembly.world, assembly.digests
    if goes_on and world.dataset.schema != schema:
        raise InputError("The data's classes or shape are not those that the run was trained on")
    if (world.model.shape, world.model.outputs) == (old.world.model.shape, old.world.model.outputs):
        world = replace(world, model=old.world.model)
        digests |= {key: value for key, value in record["digests"].items() if key == "start"}
        experiment = read_experiment(assembly.experiment, {"model.weights": latest.model.weights})
    elif latest.model.weights:
        raise InputError("Without this client the inputs differ, and model.weights do not fit")
    else:
        experiment = assembly.experiment
    return Assembly(experiment, world, digests), {
        "settings": record["settings"],
        "digests": digests,
        "computed_schema": computed and goes_on,
    }


def _caveats(request: Request, present: Present, client: str, assembly: Assembly) -> list[str]:
    """Refuses data that has changed, because other rows might then be the client's."""
    experiment, record, _ = present
    world, details, found = assembly.world, Run(request.source).details, []
    dataset, clients = split_data(experiment, request.given.data, request.given.choice(experiment))
    if dataset.digest() != record["digests"]["data"]:
        if experiment.partition.kind != "group" or not _hold_as_before(world, details, client):
            raise InputError(
                f"The data is not what the run in {request.source} trained on. Restore it. Only in "
                "a group partition may the client's own rows have changed or gone."
            )
        what = "of each class" if "class_counts" in details else "samples"
        found.append(f"The data has changed. The other clients hold as many {what} as before.")
    elif shared := _shared_rows(clients, client):
        found.append(f"Other clients hold {shared:,} of its samples too, and those are still used.")
    if experiment.data.train_limit and experiment.partition.kind == "group":
        found.append("data.train_limit drew from all sites, so its labels swayed the others' rows.")
    if assembly.experiment.data.declared.scaling:
        found.append(_KEPT_SCHEMA)
    return found


def _hold_as_before(world: World, details: dict[str, Any], client: str) -> bool:
    """Whether the other clients have their recorded sizes, and class counts if there are any."""
    places = {name: place for place, name in enumerate(details["clients"]) if name != client}
    if places.keys() != set(world.clients.names):
        return False
    for name, rows in world.clients.train.items():
        if len(rows) != details["sizes"][places[name]]:
            return False
        if "class_counts" in details:
            then = details["class_counts"][places[name]]
            now = world.dataset.task.counts(world.dataset.train.labels[rows]).tolist()
            # With very many classes, a client has pairs of a class and its count.
            if then not in (now, [[c, count] for c, count in enumerate(now) if count]):
                return False
    return True


def _shared_rows(clients: Clients, client: str) -> int:
    alone = own = clients.train[client]
    for name in (name for name in clients.names if name != client):
        alone = alone[~np.isin(alone, clients.train[name])]
    return len(own) - len(alone)


def _at_first_launch(assembly: Assembly, record: dict[str, Any]) -> dict[str, Any]:
    """Stages and schedules keep the lengths that they had in the source run."""
    return assembly.experiment.table(defaults=True) | {"rounds": record["settings"]["rounds"]}


def _moved_into(out: Path, assembly: Assembly) -> Assembly:
    """The new folder names its own copies of the user's code, so the source can be deleted."""
    table = assembly.experiment.table(defaults=False)
    code.use_copies(table, out)
    return replace(assembly, experiment=read_experiment(table))


def _seed(folder: RunFolder, assembly: Assembly, forgotten: Forgotten, rounds: int) -> None:
    """A checkpoint with the server's state alone: no messages, no metrics and no ledger."""
    save_network(folder, assembly.experiment, assembly.world)
    remove_matching(folder.path / "checkpoint", OWN)
    folder.files.claim(*JOURNALS)
    with closing(Checkpoints(folder, rounds, {}, assembly.world.pace, Observer())) as checkpoints:
        checkpoints.progress.rounds = rounds
        checkpoints.progress.states[SERVER] = Parcel({"parts": {}, "method": forgotten.state})
        checkpoints.save()


def _change(metric: str, before: float | None, after: float | None) -> str:
    name, form = ("Accuracy", ".1%") if metric == "accuracy" else (f"The {metric}", ".4g")
    was, now = ("unknown" if value is None else format(value, form) for value in (before, after))
    return f"{name} was {was}, and is {now}."


def _receipt(
    source: Run, run: Run, client: str, mode: str, forgotten: Forgotten | None, caveats: list[str]
) -> dict[str, Any]:
    before, after = source.summary, run.summary
    text = [_MODES[mode].format(client), *([forgotten.text] if forgotten else [])]
    metric = before.get("metric", "accuracy")
    text.append(_change(metric, before.get(metric), after.get(metric)))
    kept = "fingerprint", "accuracy", metric
    earlier = []
    if old := source.receipt:
        earlier = [*old["earlier"], {"client": old["client"], "mode": old["mode"]}]
    text += caveats
    joint = {}
    if (own := after.get("privacy")) and forgotten is None:
        spent = (old or {}).get("joint_privacy") or before["privacy"]
        joint["joint_privacy"] = total = {k: spent[k] + own[k] for k in ("epsilon", "delta")}
        text.append(
            f"Training again has spent more privacy budget. The new run alone has epsilon "
            f"{own['epsilon']:.3g}. Against anyone who also saw the earlier models, the other "
            f"clients have epsilon {total['epsilon']:.3g} at delta {total['delta']:g}."
        )
    text.append(
        "The source run, and any model exported from it, still hold the client's influence. "
        "Delete them."
    )
    return {
        "fedloom_receipt_format": FORMAT,
        "client": client,
        "mode": mode,
        "statement": text,
        "source": {key: before[key] for key in kept if key in before},
        "result": {key: after[key] for key in kept if key in after},
        "clients": run.details["clients"],
        "earlier": earlier,
        **joint,
        **(forgotten.evidence if forgotten else {}),
    }
