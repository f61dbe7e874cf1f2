"""One experiment file, as a coordinator with no data reads it, and as a site with its own does."""

import json
import shutil
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fedloom.data.dataset import Dataset, Rows
from fedloom.data.labels import fold, natural_order
from fedloom.data.loading import load_site_data
from fedloom.data.schema import Schema
from fedloom.engine.codec import decode, encode
from fedloom.engine.world import Pace, World
from fedloom.errors import InputError
from fedloom.experiment.assemble import Assembly, Given, assemble, make_world, stages_of
from fedloom.experiment.clients import partition_of, read_for, split_key
from fedloom.experiment.code import named_files, rename_files, sources, use_copies
from fedloom.experiment.file import read_experiment
from fedloom.experiment.folder import RunFolder
from fedloom.experiment.settings import Experiment
from fedloom.files import write_atomically
from fedloom.models.hub.files import find_base
from fedloom.partitions.clients import Clients, find_clients, make_clients
from fedloom.partitions.settings import PartitionSettings
from fedloom.settings import suggest
from fedloom.sites.protocol import Recipe, Rejected
from fedloom.sites.reading import SiteData

_SHARES = {"local_test", "validation", "seed"}
_ELSEWHERE: Rows = np.empty(0, np.int64)
"""The rows of a client whose data is at another site."""


def at_coordinator(experiment: Experiment, given: Given, sites: list[str]) -> Assembly:
    data, partition = experiment.data, experiment.partition
    refused = {
        "data=, model= and other objects: sites need files, which the experiment names": given
        != Given(),
        "data.train_limit: nobody can draw from all sites' rows. Remove it": data.train_limit,
        "data.test_limit: nobody can draw from all sites' rows. Remove it": data.test_limit,
        "data.test_group: every real site trains. Simulate this on pooled data": data.test_group,
        "clock: real sites take real time, so it cannot be simulated. Remove [clock], and give "
        "stragglers a limit with sites.deadline": experiment.clock,
        "embedding: sites do not run a frozen backbone. Remove it": experiment.embedding,
    }
    for problem in (problem for problem, found in refused.items() if found):
        raise InputError(problem)
    roster = tuple(natural_order(sites))
    for site in (site for site in data.sites or () if fold(site) not in map(fold, roster)):
        raise InputError(f"data.sites: there is no site '{site}'. {suggest(site, roster)}")
    gone = find_clients("partition.exclude", (*partition.exclude, *partition.withdrawn), roster)
    if not (rows := {name: _ELSEWHERE for name in roster if name not in gone}):
        raise InputError("partition.exclude: no site is left")
    dataset = Dataset.without_samples(declared_schema(experiment))
    dataset = dataset.for_task(Given().choice(experiment))
    if partition_of(experiment).kind != "group" and "kind" in partition.model_fields_set:
        note = f"Each site is a client, so the {partition.kind} partition is not used."
        dataset = replace(dataset, notes=(note,))
    kept = partition.model_dump(include=_SHARES | {"exclude", "withdrawn"})
    table = experiment.table(defaults=False) | {"partition": kept | {"kind": "group"}}
    table["data"].pop("source", None)
    clients = Clients(rows, rows if partition.validation else {}, roster=roster)
    assembly = assemble(read_experiment(table), Given(), "cpu", (dataset, clients))
    if assembly.world.method.asynchronous:
        raise InputError("method.name: asynchronous methods run only on a simulated [clock]")
    if assembly.world.method.topology == "pooled":
        raise InputError("method.name: this method pools the data, and sites keep theirs")
    # A site keeps the states of its last few rounds, so no checkpoint may be older than those.
    world = replace(assembly.world, pace=Pace(checkpoint_seconds=0))
    return replace(assembly, world=world, digests=assembly.digests | {"sites": json.dumps(roster)})


def declared_schema(experiment: Experiment) -> Schema:
    choice = Given().choice(experiment)
    data = read_for(choice, experiment.data)
    schema = Dataset.without_samples(data.declared).for_task(choice).schema
    if schema.std is None and schema.bits:
        schema = schema.model_copy(update={"mean": (0.0,), "std": (2.0**schema.bits - 1,)})
    needed = ["shape", *["columns"] * bool(data.group and not (data.image or data.texts))]
    needed = [schema.names_key] * (not data.models_language) + needed
    needed += ["mask_values"] * (schema.task == "segmentation")
    if missing := [key for key in needed if getattr(schema, key) is None] + schema.unscaled:
        raise InputError(
            f"data.schema: sites must agree on {', '.join(missing)} beforehand. `fedloom init` "
            "writes them from a sample of the data."
        )
    several = isinstance(data.label, tuple) and len(data.label) > 1
    task = schema.task or ("multi-label" if several else "single-label")
    return schema.model_copy(update={"task": task})


def recipe_of(experiment: Experiment, world: World) -> Recipe:
    table = experiment.table(defaults=True)
    table["model"].pop("weights", None)
    table.pop("sites", None)
    files = {section: sources(section, name) for section, name in named_files(table).items()}
    rename_files(table, lambda _, name: Path(name).name)
    return Recipe(
        settings=json.dumps(table),
        first_rounds=sum(stage.rounds for stage in world.stages),
        roster=list(world.clients.everyone),
        names=list(world.clients.names),
        code=files,
        start=encode(world.model.start),
    )


def own_data(experiment: Experiment, name: str) -> tuple[Dataset, Clients]:
    """The rows that this site would have as a client of a local run on everyone's data."""
    key, agreed = split_key(experiment), declared_schema(experiment)
    # A site need not have the columns that are no inputs, such as its patients' names.
    named = agreed.columns or agreed.is_text or experiment.data.image
    unused = {"id": None, "ignore": ()} if named else {}
    settings = experiment.data.model_copy(update={"declared": agreed, **unused})
    dataset = load_site_data(settings, key("data"), name).for_task(Given().choice(experiment))
    if dataset.learnt:
        raise InputError(f"data.schema.{dataset.learnt[0]}: sites must agree on this beforehand")
    shares: dict[str, Any] = experiment.partition.model_dump(include=_SHARES)
    partition = PartitionSettings(kind="group", **shares)
    return dataset, make_clients(dataset, partition, key("partition"), lambda: _ELSEWHERE)


def at_site(recipe: Recipe, folder: Path, name: str, data: SiteData) -> tuple[Experiment, World]:
    """The user's files are written into the run's folder, and are run from there."""
    table = json.loads(recipe.settings)
    # No file of an earlier request may be imported beside these.
    if (folder / "code").exists():
        shutil.rmtree(folder / "code")
    for section, files in recipe.code.items():
        for file, text in files.items():
            if (path := PurePosixPath(file)).is_absolute() or ".." in path.parts:
                raise Rejected("it names a file outside the run's folder")
            (folder / "code" / section / path).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / "code" / section / path, text)
    use_copies(table, folder)
    experiment = data.experiment(table, name)
    if not all(map(RunFolder(folder).holds, named_files(experiment.table(defaults=True)).values())):
        raise Rejected("it names code outside the run's folder")
    if experiment.model.pretrained:
        find_base(experiment.model, experiment.adapter is not None, download=False)
    dataset, own = own_data(experiment, name)
    rows = dict.fromkeys(recipe.names, _ELSEWHERE) | dict(own.train)
    clients = replace(own, train=rows, roster=tuple(recipe.roster))
    world = make_world(experiment, experiment.method.build(), Given(), dataset, clients)
    model = world.model.starting_at(decode(recipe.start))
    return experiment, replace(
        world, model=model, stages=stages_of(world.method, recipe.first_rounds)
    )
