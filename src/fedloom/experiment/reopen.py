"""A finished run's models, from its folder alone, or together with its training data."""

import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import tomli_w

from fedloom import usercode
from fedloom.data.dataset import Dataset
from fedloom.data.schema import Schema
from fedloom.engine.predictors import Owner, owners
from fedloom.engine.rounds import Progress
from fedloom.engine.scaling import scaled
from fedloom.engine.store import Store, read_manifest
from fedloom.engine.world import World
from fedloom.errors import InputError
from fedloom.experiment.assemble import Given, assemble, make_world
from fedloom.experiment.exported import Predictor
from fedloom.experiment.file import read_experiment
from fedloom.experiment.folder import SITES, RunFolder
from fedloom.experiment.results import Run
from fedloom.experiment.settings import PARTS, Experiment
from fedloom.files import write_atomically, write_json
from fedloom.keys import Key, seeded
from fedloom.partitions.clients import Clients, find_clients

_START = "start.safetensors"
Present = tuple[Experiment, dict[str, Any], Experiment]


def save_recipe(path: Path, experiment: Experiment, world: World) -> None:
    """Keep what the network is rebuilt from: the user's files, and the starting weights."""
    for section, name in (("model", experiment.model.name), ("method", experiment.method.name)):
        if usercode.names_a_file(name) and not RunFolder(path).holds(name):
            files = usercode.sources(f"{section}.name", name)
            for file, text in files.items():
                copy = path / "code" / section / file.relative_to(next(iter(files)).parent)
                copy.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(copy, text)
    write_atomically(path / _START, safetensors.torch.save(dict(world.model.initial)))


def save_site_model(
    path: Path, experiment: Experiment, world: World, own: Owner, rounds: int
) -> None:
    """Make a site's folder one that `reopen` takes."""
    save_recipe(path, experiment, world)
    write_atomically(path / "experiment.toml", tomli_w.dumps(experiment.table(defaults=True)))
    saved = {"engine": Progress(rounds).as_data(), "site": [own.name, own.state, own.published]}
    Store(path / "checkpoint", 0).save(saved)
    schema = world.dataset.schema.model_dump(mode="json", exclude_none=True)
    clients = {"clients": world.clients.names, "roster": world.clients.everyone}
    write_json(path / "details.json", {"schema": schema} | clients)
    write_json(path / "summary.json", {"site": own.name, "rounds": rounds})


@dataclass(frozen=True)
class Reopened:
    experiment: Experiment
    world: World
    progress: Progress
    own: Owner | None = None
    """In a site's folder, the site."""
    coordinated: bool = False
    """Whether the clients' states are at their sites."""

    def predictor(self, client: str | int | None) -> Predictor:
        """The one model, or the model that ``client`` uses on its own data."""
        world, names = self.world, self.world.clients.names
        names = (self.own.name,) if self.own else names
        chosen = (
            list(names) * bool(self.own)
            if client is None
            else find_clients("--client", [client], names)
        )
        if world.method.personal and self.coordinated:
            raise InputError("Each site has kept its own model. Use the site's folder of this run.")
        if world.method.personal and not chosen:
            raise InputError(
                "Each client of this run has a model of its own. Choose one with --client: "
                f"{', '.join(names[:10])}{', ...' if names[10:] else ''}"
            )
        [owner] = [self.own] if self.own else owners(world, self.progress, chosen)
        try:
            with seeded(world.key("predict")):
                node, method = owner.node(world), world.method
                local = method.local_predictor(node) if method.personal else None
                module = owner.predictor(world) if local is None else local.eval()
                return Predictor(
                    module, world.dataset.schema, self.experiment.data, method.compact(node)
                )
        except OSError as error:
            raise InputError(f"The run's checkpoint cannot be read: {error}") from None


def recorded(path: Path, given: Given) -> dict[str, Any]:
    """A finished run's record. Its settings name the folder's own copies of the user's code."""
    record = RunFolder(path).record()
    if record is None:
        raise InputError(f"{path} is not a run folder. Give the --out of `fedloom run`.")
    if not (path / "summary.json").exists():
        if (path / "recipes").is_dir():
            raise InputError(
                f"{path} is a site's share of a run, and holds no model. A personal model appears "
                "when the run ends. A shared one is at the coordinator, who can export it."
            )
        raise InputError(f"The run in {path} has not finished. Run it again to resume it.")
    # Settings that matter only after the rounds may have changed since the first launch.
    latest = read_experiment(path / "experiment.toml").table(defaults=True)
    record["settings"]["method"] = latest["method"] | {"name": record["settings"]["method"]["name"]}
    record["settings"]["class_bias"] = latest.get("class_bias")
    for section, own in (("model", given.model), ("method", given.method)):
        name = record["settings"][section]["name"]
        if name.startswith("<") and own is None:
            raise InputError(
                f"This run's {section} was the Python object {name}. Pass it again, as "
                f"{section}=..., or name its file in the experiment."
            )
        if usercode.names_a_file(name):
            record["settings"][section]["name"] = str(path / "code" / section / Path(name).name)
    return record


def with_present_files(path: Path, given: Given, source: str | None) -> Present:
    """The run's experiment with no starting weights, its record, and its latest settings."""
    record, latest = recorded(path, given), read_experiment(path / "experiment.toml")
    if (path / SITES).is_file() or "site" in Run(path).summary:
        raise InputError(
            f"This needs every client's data, and the run in {path} was on real sites."
        )
    files = {"data.source": source or latest.data.source, "partition.file": latest.partition.file}
    record["settings"]["model"].pop("weights", None)
    experiment = read_experiment(record["settings"], files)
    if given.data is None and experiment.data.source is None:
        raise InputError("This run's data was a Python object. Pass it again, as data=...")
    return experiment, record, latest


def reopen_with_data(path: Path, given: Given, source: str | None = None) -> Reopened:
    """With the training data, the split and the parts. ``source`` is where the data is now."""
    bare, (experiment, record, _) = reopen(path, given), with_present_files(path, given, source)
    assembly = assemble(experiment, given, "cpu")
    if any(assembly.digests.get(k) != record["digests"].get(k) for k in ("data", "partition")):
        raise InputError(f"The data is not what the run in {path} trained on: it has changed")
    world = replace(assembly.world, model=bare.world.model, secret=Key(secrets.token_bytes(32)))
    if world.dataset.schema != (schema := bare.world.dataset.schema):
        world = scaled(world, list(schema.mean or ()), list(schema.std or ()))
    return Reopened(experiment, world, bare.progress)


def reopen(path: Path, given: Given) -> Reopened:
    settings = recorded(path, given)["settings"]
    settings["model"].pop("weights", None)
    # Predictors use no parts and no links, and those may name clients that took no part.
    settings = {key: value for key, value in settings.items() if key not in PARTS}
    experiment = read_experiment(settings, {"topology": {"edges": 1}})
    try:
        details = Run(path).details
        start = safetensors.torch.load_file(path / _START)
        manifest = max((path / "checkpoint").glob("*.manifest"), default=path / "checkpoint")
        saved = read_manifest(manifest)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"The run in {path} is damaged or incomplete: {error}") from None
    dataset = Dataset.without_samples(Schema(**details["schema"]))
    rows = dict.fromkeys(details["clients"], np.empty(0, np.int64))
    clients = Clients(rows, roster=tuple(details["roster"]))
    method = given.method or experiment.method.build()
    world = make_world(experiment, method, given.model, dataset, clients)
    if {n: t.shape for n, t in start.items()} != {
        n: t.shape for n, t in world.model.initial.items()
    }:
        raise InputError(f"This is not the network that the run in {path} trained")
    world, progress = (
        replace(world, model=world.model.starting_at(start)),
        Progress.from_data(saved["engine"]),
    )
    own = Owner(*saved["site"]) if "site" in saved else None
    return Reopened(experiment, world, progress, own, (path / SITES).is_file())
