"""A finished run's models, from its folder alone, or together with its training data."""

import hashlib
import logging
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import tomli_w

from fedloom.data.dataset import Dataset
from fedloom.data.schema import Schema
from fedloom.engine.rounds import Progress
from fedloom.engine.runtime import InProcess
from fedloom.engine.scaling import scaled
from fedloom.engine.store import Store, manifests, read_manifest
from fedloom.engine.world import World
from fedloom.errors import InputError
from fedloom.evaluation.predictors import Owner, adapters, fingerprint, owners
from fedloom.experiment.assemble import Given, assemble, make_world
from fedloom.experiment.code import named_files, named_objects, sources, use_copies
from fedloom.experiment.export import TrainedModel
from fedloom.experiment.file import read_experiment
from fedloom.experiment.folder import REBUILD, START, RunFolder, code_copies
from fedloom.experiment.inventory import NAME, Inventory
from fedloom.experiment.repair import save_network
from fedloom.experiment.results import Run
from fedloom.experiment.settings import PARTS, Experiment, finishing_parts
from fedloom.files import as_json
from fedloom.keys import Key, seeded
from fedloom.partitions.clients import Clients, find_clients

Present = tuple[Experiment, dict[str, Any], Experiment]
_MOST_HASHED = 1000
"""Above this many personal models, checking the fingerprint would take longer than predicting."""
_ARGUMENTS = {"metric": "metrics", "part": "parts"}
_log = logging.getLogger(__name__)


def save_site_model(
    path: Path, experiment: Experiment, world: World, own: Owner, rounds: int
) -> None:
    """Make a site's folder one that `reopen` takes."""
    save_network(RunFolder(path), experiment, world)
    saved = {"engine": Progress(rounds).as_data(), "site": [own.name, own.state, own.published]}
    store = Store(path / "checkpoint", 0)
    store.save(saved)
    store.copy_all()
    schema = world.dataset.schema.model_dump(mode="json", exclude_none=True)
    clients = {"clients": world.clients.names, "roster": world.clients.everyone}
    Inventory(path).write(
        {
            "experiment.toml": tomli_w.dumps(experiment.table(defaults=True)),
            "details.json": as_json({"schema": schema} | clients),
            "summary.json": as_json({"site": own.name, "rounds": rounds}),
        }
    )


@dataclass(frozen=True)
class Reopened:
    experiment: Experiment
    world: World
    progress: Progress
    own: Owner | None = None
    """In a site's folder, the site."""
    coordinated: bool = False
    """Whether the clients' states are at their sites."""

    def predictor(self, client: str | int | None) -> TrainedModel:
        """The one model, or the model that ``client`` uses on its own data."""
        world, names = self.world, self.world.clients.names
        names = (self.own.name,) if self.own else names
        chosen = (
            list(names) * bool(self.own)
            if client is None
            else find_clients("--client", [client], names)
        )
        adapted = world.personalises and bool(chosen)
        if (world.method.personal or adapted) and self.coordinated:
            raise InputError("Each site has kept its own model. Use the site's folder of this run.")
        if world.method.personal and not chosen:
            raise InputError(
                "Each client of this run has a model of its own. Choose one with --client: "
                f"{', '.join(names[:10])}{', ...' if names[10:] else ''}"
            )
        try:
            find = adapters if adapted else owners
            [owner] = [self.own] if self.own else find(world, self.progress, chosen)
            with seeded(world.key("predict")):
                node, method = owner.node(world), world.method
                local = owner.local_predictor(world)
                module = owner.predictor(world) if local is None else local
                schema, task = world.dataset.schema, world.dataset.task
                compact = None if adapted else method.compact(node)
                data, model = self.experiment.data, self.experiment.model
                return TrainedModel(module, schema, data, task, compact, model=model)
        except OSError as error:
            raise InputError(f"The run's checkpoint cannot be read: {error}. {REBUILD}") from None


def recorded(path: Path, given: Given, training: bool = False) -> dict[str, Any]:
    """A finished run's record. Its settings name the folder's own copies of the user's code."""
    record, files = RunFolder(path).record(), Inventory(path)
    if record is None:
        raise InputError(f"{path} is not a run folder. Give the --out of `fedloom run`.")
    if not (path / "summary.json").exists() and not files.sums.get("summary.json"):
        if (path / "recipes").is_dir():
            raise InputError(
                f"{path} is a site's share of a run, and holds no model. Its own model appears "
                "when the run ends. A shared one is at the coordinator, who can export it."
            )
        raise InputError(f"The run in {path} has not finished. Run it again to resume it.")
    # The copies of the user's code are about to be run.
    code = [name for name in files.sums if name.startswith("code/")]
    files.require(dict.fromkeys([*code_copies(record["settings"]), *code]), REBUILD)
    # Settings that matter only after the rounds may have changed since the first launch.
    if "runner" in (saved := _last_checkpoint(path)):
        for key, value in saved["runner"]["ending"].items():
            section, name = key.split(".", 1)
            values = record["settings"].get(section, {}) | {name: value}
            record["settings"][section] = {k: v for k, v in values.items() if v is not None}
        latest = record["settings"]
    else:
        files.require(["experiment.toml"], REBUILD)
        latest = read_experiment(path / "experiment.toml").table(defaults=True)
        own_name = {"name": record["settings"]["method"]["name"]}
        record["settings"]["method"] = latest["method"] | own_name
    for part in finishing_parts():
        record["settings"][part.section] = latest.get(part.section) or None
    record["checkpoint"] = saved
    for section, name in named_objects(record["settings"]).items():
        argument = _ARGUMENTS.get(kind := section.partition("-")[0], kind)
        if getattr(given, argument) in (None, ()) and (training or kind not in ("loss", "metric")):
            raise InputError(
                f"This run's {kind} was the Python object {name}. Pass it again, as "
                f"{argument}=..., or name its file in the experiment."
            )
    use_copies(record["settings"], path)
    return record


def _last_checkpoint(path: Path) -> dict[str, Any]:
    """The newest that can be read. Whether it is the finished run's is checked afterwards."""
    problem = f"{path / 'checkpoint'} holds no checkpoint"
    for manifest in manifests(path / "checkpoint"):
        try:
            return dict(read_manifest(manifest))
        except OSError as error:
            _log.warning("%s.", problem := str(error))
    raise InputError(f"The run in {path} is damaged or incomplete: {problem}. {REBUILD}")


def with_present_files(
    path: Path, given: Given, source: str | None, at_sites: bool = False
) -> Present:
    """The run's experiment with no starting weights, its record, and its latest settings."""
    record, latest = recorded(path, given, True), read_experiment(path / "experiment.toml")
    if ("sites" in record["digests"] and not at_sites) or "site" in Run(path).summary:
        raise InputError(
            f"This needs every client's data, and the run in {path} was on real sites."
        )
    files = {"data.source": source or latest.data.source, "partition.file": latest.partition.file}
    record["settings"]["model"].pop("weights", None)
    experiment = read_experiment(record["settings"], files)
    if given.data is None and experiment.data.source is None and not at_sites:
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
        world = scaled(world, *schema.scaling)
    return Reopened(experiment, world, bare.progress)


def reopen(path: Path, given: Given) -> Reopened:
    """Only reads. What is damaged is named, unless the models can be had without it."""
    record, files = recorded(path, given), Inventory(path)
    settings, saved = record["settings"], record["checkpoint"]
    settings["model"].pop("weights", None)
    # Predictors use neither these parts nor the links, which may name clients that took no part.
    settings = {key: value for key, value in settings.items() if key not in PARTS}
    # Nor do they use a loss or metrics, which may have been Python objects.
    for key, section in (("loss", "loss"), ("metrics", "metric-1")):
        if section in named_objects(settings):
            del settings["task"][key]
    experiment = read_experiment(settings, {"topology": {"edges": 1}})
    details = Run(path).details
    try:
        dataset = Dataset.without_samples(Schema(**details["schema"]))
        rows = dict.fromkeys(details["clients"], np.empty(0, np.int64))
        clients = Clients(rows, roster=tuple(details["roster"]))
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path / 'details.json'} is damaged. {REBUILD}") from None
    method, dataset = (
        given.method or experiment.method.build(),
        dataset.for_task(given.choice(experiment)),
    )
    world = _at_its_start(make_world(experiment, method, given, dataset, clients), files)
    own = Owner(*saved["site"]) if "site" in saved else None
    run = Reopened(
        experiment, world, Progress.from_data(saved["engine"]), own, "sites" in record["digests"]
    )
    if not files.found and record["fedloom_format"] > 1:
        _log.warning("%s is damaged or missing, so less can be checked.", path / NAME)
    for name in ("run.json", "summary.json", "experiment.toml", "model.safetensors"):
        if name in files.sums and (fault := files.fault(name)):
            _log.warning("%s. The models do not depend on it. %s", fault, REBUILD)
    checked = all(map(files.sums.get, [START, "details.json", *code_copies(settings)]))
    if not own and not (checked and saved["runner"]["finished"]):
        _check_against_the_record(path, run, record, given)
        _check_fingerprint(path, run, saved["runner"]["finished"])
    return run


def _at_its_start(world: World, files: Inventory) -> World:
    if fault := files.fault(START):
        drawn = hashlib.sha256(safetensors.torch.save(dict(world.model.start))).hexdigest()
        if drawn != files.sums.get(START):
            raise InputError(f"{fault}. {REBUILD}")
        _log.warning("%s. The same weights are drawn again from the seed.", fault)
        return world
    start = safetensors.torch.load_file(files.path / START)
    shapes = [{n: t.shape for n, t in each.items()} for each in (start, world.model.start)]
    if shapes[0] != shapes[1]:
        raise InputError(f"This is not the network that the run in {files.path} trained")
    return replace(world, model=world.model.starting_at(start))


def _check_against_the_record(
    path: Path, run: Reopened, record: dict[str, Any], given: Given
) -> None:
    """The code and the schema decide the answers too, and a fingerprint covers neither."""
    experiment, schema = run.experiment, run.world.dataset.schema
    for section, name in named_files(experiment.table(defaults=True)).items():
        if getattr(given, section, None) is None and section in record["digests"]:
            texts = sources(section, name).values()
            if hashlib.sha256(b"\0".join(texts)).hexdigest() != record["digests"][section]:
                raise InputError(f"A file in {path / 'code' / section} has changed. {REBUILD}")
    declared, scaling = experiment.data.declared, record["checkpoint"]["runner"]["scaling"]
    if not scaling and declared.std and not schema.embedded:
        scaling = declared.scaling
    other_scaling = scaling and scaling != schema.scaling[: len(scaling)]
    if other_scaling or Run(path).summary.get("classes") != list(schema.classes or ()):
        raise InputError(f"{path / 'details.json'} is damaged. {REBUILD}")


def _check_fingerprint(path: Path, run: Reopened, finished: bool) -> None:
    """Where checksums are lacking, or the last checkpoint is, the summary vouches for the model."""
    world, clients = run.world, len(run.world.clients.names)
    if finished and world.method.personal and (run.coordinated or clients > _MOST_HASHED):
        return
    try:
        wanted = Run(path).summary.get("fingerprint")
        same = fingerprint(world, InProcess(world), run.progress) == wanted
    except OSError as error:
        raise InputError(f"The run's checkpoint cannot be read: {error}. {REBUILD}") from None
    if not same:
        suspects = f"{START}, details.json, run.json, summary.json or a file in code"
        raise InputError(
            f"The model that {path} rebuilds has not the fingerprint in its summary, so "
            f"{suspects if finished else 'its last checkpoint'} is damaged. {REBUILD}"
        )
