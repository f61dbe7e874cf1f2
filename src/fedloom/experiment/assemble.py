"""From settings to a world. Every refusal happens here, before anything is written."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedloom import usercode
from fedloom.data.dataset import Dataset
from fedloom.data.samples import Samples
from fedloom.embeddings.cache import embedding_on
from fedloom.engine.codec import encode
from fedloom.engine.devices import Devices
from fedloom.engine.graphs import names_a_graph_file, read_links
from fedloom.engine.method import Method, Stage, family
from fedloom.engine.net import Net
from fedloom.engine.parts import Part
from fedloom.engine.topology import make_topology
from fedloom.engine.world import START, Pace, World
from fedloom.errors import InputError, require_extra
from fedloom.experiment import code
from fedloom.experiment.clients import partition_of, split_data
from fedloom.experiment.clock import review_clock, with_devices_read
from fedloom.experiment.file import read_experiment
from fedloom.experiment.network import make_model
from fedloom.experiment.settings import TUNING_KEYS, Experiment, flattened
from fedloom.keys import Key
from fedloom.methods import METHODS
from fedloom.models.catalogue import ModelSettings
from fedloom.models.hub.files import find_base
from fedloom.models.hub.settings import PREFIX
from fedloom.models.state import plain_attributes
from fedloom.partitions.clients import Clients
from fedloom.runtimes.devices import choose_device, repeatable
from fedloom.settings import look_up, parse
from fedloom.tasks.choice import Choice, Loss, TaskSettings, chosen, name_of, try_out
from fedloom.tasks.forms import FORMS
from fedloom.tasks.metric import Metric
from fedloom.tasks.task import Task


@dataclass(frozen=True)
class Given:
    """Objects from Python, which take the place of the settings that would name them."""

    data: object = None
    model: nn.Module | None = None
    method: Method | None = None
    task: Task | None = None
    loss: Loss | None = None
    metrics: tuple[Metric, ...] = ()
    parts: tuple[Part, ...] = ()

    def choice(self, experiment: Experiment) -> Choice:
        return chosen(experiment.task or TaskSettings(), self.task, self.loss, self.metrics)


@dataclass(frozen=True)
class Assembly:
    experiment: Experiment
    """With every default filled in."""
    world: World
    digests: dict[str, str]
    """Hashes of the data, and of the user's own code."""


def assemble(
    experiment: Experiment,
    given: Given,
    device: str = "auto",
    split: tuple[Dataset, Clients] | None = None,
) -> Assembly:
    """``split`` takes the place of the data and its split."""
    method = given.method or experiment.method.build()
    overridden = _overridden(experiment, method)
    asked = experiment.partition.model_dump(exclude_unset=True).get("clients")
    chose_metric = "metric" in experiment.evaluate.model_fields_set
    experiment = _completed(experiment, given, method)
    fallback: list[str] = []
    place = choose_device(device, fallback.append)
    if place.type == "mps" and experiment.privacy and experiment.privacy.level == "record":
        raise InputError("--device: DP-SGD sums in float64, which mps lacks. Use --device cpu.")
    with embedding_on(place):
        dataset, clients = split or split_data(experiment, given.data, given.choice(experiment))
    experiment = _with_metric(experiment, dataset.task, chose_metric)
    cohort = experiment.clients_per_round
    count = len(clients.roster)
    if cohort and cohort > count:
        raise InputError(f"clients_per_round: {cohort} is more than the {count} clients")
    if asked and asked != count:
        note = f"The {experiment.partition.kind} partition has {count} clients, not {asked}."
        dataset = replace(dataset, notes=(*dataset.notes, note))
    dataset = replace(dataset, notes=(*dataset.notes, *overridden))
    partition = experiment.partition.model_copy(update={"clients": count})
    topology = experiment.topology
    if isinstance(topology.graph, str) and names_a_graph_file(topology.graph):
        links = tuple(read_links(Path(topology.graph), clients.roster))
        topology = topology.model_copy(update={"graph": links})
    clock, notes = experiment.clock, list[str]()
    if clock:
        clock, notes = with_devices_read(clock, clients.roster)
    read = {"partition": partition, "topology": topology, "clock": clock}
    experiment = experiment.model_copy(update=read)
    # Starting weights can follow the number of threads, as orthogonal ones do.
    with repeatable(torch.device("cpu")), embedding_on(place):
        world = replace(make_world(experiment, method, given, dataset, clients), device=place)
    if clock and experiment.links:
        devices = Devices(
            clock, experiment.links, clients.everyone, clients.names, world.key("devices")
        )
        # Uploads that are on their way wait in memory too.
        pace = Pace(memory_budget=1 << 30) if method.asynchronous else world.pace
        world = replace(world, devices=devices, pace=pace)
    if dataset.choice not in (None, Choice()):
        try_out(world.dataset.task, Samples.of(world.dataset.train, world.dataset.schema).y)
    notes += review_clock(experiment, world)
    notes += [note for each in world.actors for note in each.review(Net(world, START, None))]
    if experiment.train.precision == "bfloat16" and place.type == "cpu" and not _has_bfloat16():
        notes.append("This processor has no bfloat16 arithmetic, so train.precision slows it down.")
    notes += _on_the_loss(world)
    world = replace(world, notes=(*world.notes, *notes, *fallback))
    return Assembly(
        experiment, world, {"data": dataset.digest()} | _digests(experiment, given, world)
    )


def make_world(
    experiment: Experiment,
    method: Method,
    given: Given,
    dataset: Dataset,
    clients: Clients,
) -> World:
    if experiment.privacy:
        require_extra("[privacy]", "privacy", "opacus")
    key = Key()(experiment.seed)
    model, dataset = make_model(experiment, method, given.model, dataset)
    own_parts = given.parts or [each.build() for each in experiment.own_parts or ()]
    return World(
        method=method,
        stages=stages_of(method, experiment.rounds),
        model=model,
        dataset=dataset,
        clients=clients,
        topology=make_topology(method.topology, clients, experiment.topology, key("graph")),
        train=experiment.train,
        key=key,
        secret=Key(),
        cohort_size=experiment.clients_per_round,
        parts=(*method.own_parts(), *experiment.parts(), *own_parts),
        notes=dataset.notes,
    )


def _with_metric(experiment: Experiment, task: Task, chosen_by_user: bool) -> Experiment:
    names = [prefix + name for prefix in ("", *FORMS) for name in task.directions]
    asked = experiment.evaluate.metric if chosen_by_user else task.headline
    metric = look_up("evaluate.metric", asked, {name.lower(): name for name in names})
    evaluate = experiment.evaluate.model_copy(update={"metric": metric})
    return experiment.model_copy(update={"evaluate": evaluate})


def _on_the_loss(world: World) -> list[str]:
    task, choice, notes = world.dataset.task, world.dataset.choice or Choice(), []
    if choice.loss and task.standardised:
        notes.append(
            "task.loss sees the targets as standard scores, and metrics see their own units. To "
            "train in those too, set data.schema.target_mean = [0] and target_std = [1]."
        )
    if task.reads == "survival":
        notes.append(
            "Risk sets and the C-index's pairs are formed within each site or group, and never "
            "across them. The C-index is the share of all those pairs that are in the right order."
        )
    if not task.joins_batches and world.method.tasks is not None and world.method.needs_network:
        name = type(world.method).__name__
        notes.append(f"Where {name} has a loss of its own, that takes the place of the task's.")
    return notes


def stages_of(method: Method, rounds: int) -> tuple[Stage, ...]:
    stages = tuple(method.stages(rounds))
    lengths = [stage.rounds for stage in stages]
    if not lengths or min(lengths) < 0 or sum(lengths) != rounds:
        raise InputError(f"rounds: the method's stages of {lengths} rounds do not make {rounds}")
    return stages


def _has_bfloat16() -> bool:
    return any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)


def _overridden(experiment: Experiment, method: Method) -> list[str]:
    """A file that suits most methods can cripple one that has defaults of its own."""
    asked = flattened(experiment.table(defaults=False))
    keys = [key for key, value in method.defaults.items() if asked.get(key, value) != value]
    if "compression.kind" in keys and asked["compression.kind"] == "none":
        raise InputError(f"compression.kind: {_name_of(method)} needs compression. Remove this key")
    changed = ", ".join(f"{key} is {asked[key]}, not {method.defaults[key]}" for key in keys)
    return [f"{_name_of(method)} runs without its own defaults: {changed}."] if keys else []


def _completed(experiment: Experiment, given: Given, method: Method) -> Experiment:
    asked = flattened(experiment.table(defaults=False))
    defaults = {key: value for key, value in method.defaults.items() if key not in asked}
    if asked.get("train.optimizer", "sgd") != "sgd":
        defaults.pop("train.momentum", None)
    table = read_experiment(experiment, defaults).table(defaults=True)
    for key in ("variants", "tune", "tune_budget", *TUNING_KEYS, "zoo"):
        table.pop(key, None)
    name = _plain(experiment.method.name) if given.method is None else _name_of(method)
    table["method"] = {"name": name} | method.model_dump(mode="json", exclude_none=True)
    if experiment.clock or method.asynchronous:
        table = {"clock": {}, "links": {}} | table
    table["partition"]["kind"] = partition_of(experiment).kind
    if not method.needs_network and given.model is None:
        table["model"] = ModelSettings(name="linear").model_dump(exclude_none=True)
    elif given.model is not None:
        head = experiment.model.model_dump(
            include=set(type(experiment.model).model_fields) - {"name"}
        )
        table["model"] = {"name": f"<{type(given.model).__name__}>"} | head
    elif experiment.model.pretrained:
        base = find_base(experiment.model, frozen=experiment.adapter is not None)
        table["model"] |= {"name": PREFIX + base.source} | base.settings.model_dump(
            exclude_none=True
        )
    elif not usercode.names_a_file(experiment.model.name):
        options = experiment.model.architecture().model_dump(mode="json")
        table["model"] |= {"name": _plain(experiment.model.name)} | options
    own = {"kind": given.task, "loss": given.loss}
    named = {key: f"<{name_of(each)}>" for key, each in own.items() if each is not None}
    metrics = {"metrics": [f"<{name_of(each)}>" for each in given.metrics]} if given.metrics else {}
    if task := table.get("task", {}) | named | metrics:
        table["task"] = task | ({"kind": _plain(task["kind"])} if "kind" in task else {})
    if given.parts:
        dumps = (
            (type(p).__name__, p.model_dump(mode="json", exclude_none=True)) for p in given.parts
        )
        table["parts"] = [settings | {"name": f"<{name}>"} for name, settings in dumps]
    if given.data is not None:
        table["data"].pop("source", None)
    return parse(Experiment, table)


def _plain(name: str) -> str:
    return name if usercode.names_a_file(name) or name.startswith("<") else name.strip().lower()


def _name_of(method: Method) -> str:
    known = (name for name, kind in METHODS.items() if kind is type(method))
    return next(known, f"<{type(method).__name__}>")


def _digests(experiment: Experiment, given: Given, world: World) -> dict[str, str]:
    parts: dict[str, list[Any]] = {"model": [], "method": []}
    for section, name in code.named_files(experiment.table(defaults=True)).items():
        parts[section] = list(code.sources(section, name).values())
    objects: dict[str, Any] = {
        "task": [given.task],
        "loss": [given.loss],
        "metric": given.metrics,
        "part": given.parts,
    }
    for section, each in objects.items():
        if own := [
            usercode.digest_of_object(thing).encode() for thing in each if thing is not None
        ]:
            parts[section] = own
    if given.model is not None:
        classes = usercode.digest_of_classes(map(type, given.model.modules()))
        layers = [(type(layer).__name__, layer.extra_repr()) for layer in given.model.modules()]
        parts["model"].append(f"{classes}{layers}{plain_attributes(given.model)}".encode())
        parts["start"] = [encode(world.model.start)]
    if experiment.model.weights:
        parts["start"] = [encode(world.model.start)]
    if experiment.partition.kind == "file" or experiment.partition.is_modelnet:
        rows = world.clients.train.items()
        parts["partition"] = [hashlib.sha256(n.encode() + r.tobytes()).digest() for n, r in rows]
    if experiment.method.name.startswith("<"):
        method = given.method or world.method
        kinds = map(type, family(method, method.stages(experiment.rounds)))
        parts["method"].append(usercode.digest_of_classes(kinds).encode())
    return {k: hashlib.sha256(b"\0".join(v)).hexdigest() for k, v in parts.items() if v}
