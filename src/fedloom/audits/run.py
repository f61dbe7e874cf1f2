"""The audit of a finished run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedloom.audits import canaries, inversion, membership
from fedloom.engine.method import Method, channels_of
from fedloom.errors import InputError
from fedloom.experiment.assemble import Given
from fedloom.experiment.clients import split_data
from fedloom.experiment.folder import claimed
from fedloom.experiment.reopen import Reopened, reopen_with_data
from fedloom.experiment.results import Run
from fedloom.files import write_json
from fedloom.keys import seeded
from fedloom.notebook import Reported
from fedloom.partitions.clients import find_clients
from fedloom.runtimes.devices import repeatable
from fedloom.tasks.task import Task

FORMAT, MARK = 1, "fedloom_audit_format"
_MOST_CLIENTS = 10


@dataclass(frozen=True)
class Audit(Reported):
    path: Path
    summary: dict[str, Any] = field(repr=False)
    """The content of ``summary.json``."""


def audit(
    folder: Path,
    out: Path,
    given: Given,
    source: str | None,
    client: str | int | None,
    steps: int,
    tell: Callable[[str], None],
) -> Audit:
    if not 1 <= steps <= 100_000:
        raise InputError(f"--steps: give a number from 1 to 100,000, not {steps}")
    run = reopen_with_data(folder, given, source)
    world, progress = run.world, run.progress
    task = world.dataset.task
    if not task.per_sample or getattr(task.losses, "__func__", None) is Task.losses:
        raise InputError(
            f"The audit needs each sample's own loss, and the task {task.name} has none."
        )
    members = members_of(run, given, client)
    victim = next((name for name in members if name in world.clients.train), None)
    parts: dict[str, Any] = {}
    with claimed(out, MARK, FORMAT), repeatable(world.device), seeded(world.key("audit")):
        tell("Inferring membership from the models")
        parts["membership"] = membership.from_models(world, progress, members)
        if type(world.method).resemblance is not Method.resemblance:
            tell("Inferring membership from the shared statistics")
            parts["statistics"] = membership.from_statistics(world, progress, members)
        if victim is not None and channels_of(world.methods):
            tell(f"Inverting the messages of client {victim}")
            parts["inversion"] = inversion.invert(world, progress, victim, steps)
        if stated := Run(folder).summary.get("privacy"):
            tell("Planting canaries")
            as_run = run.experiment.model_copy(update={"rounds": progress.rounds})
            parts["canaries"] = canaries.lower_bound(as_run, world, stated)
        parts = {name: part for name, part in parts.items() if part}
        verdict = [part["verdict"] for part in parts.values()]
        summary = {MARK: FORMAT, "verdict": verdict, "clients": list(members)} | parts
        write_json(out / "summary.json", summary)
    return Audit(out, summary)


def members_of(run: Reopened, given: Given, client: str | int | None) -> dict[str, Any]:
    """A client that was excluded or forgotten can be named, to see whether it has left a trace."""
    world = run.world
    if client is None:
        names = world.clients.names
        drawn = sorted(world.key("audited").numpy().permutation(len(names))[:_MOST_CLIENTS])
        return {names[i]: world.samples(world.clients.train, names[i]) for i in drawn}
    everyone = run.experiment.partition.model_copy(update={"exclude": (), "withdrawn": ()})
    dataset, clients = split_data(
        run.experiment.model_copy(update={"partition": everyone}),
        given.data,
        given.choice(run.experiment),
    )
    [name] = find_clients("--client", [client], clients.names)
    whole = replace(world, dataset=replace(dataset, schema=world.dataset.schema))
    return {name: whole.samples(clients.train, name)}
