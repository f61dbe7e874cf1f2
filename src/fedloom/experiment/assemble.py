"""From settings to a world. Every refusal happens here, before anything is written."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fedloom import usercode
from fedloom.data.dataset import Dataset
from fedloom.data.sources import load_data
from fedloom.engine.codec import encode
from fedloom.engine.method import Method, Stage
from fedloom.engine.topology import make_topology
from fedloom.engine.world import World
from fedloom.errors import InputError
from fedloom.experiment.settings import Experiment
from fedloom.keys import Key, seeded
from fedloom.methods import METHODS
from fedloom.models.model import Model
from fedloom.partitions.clients import Clients, make_clients
from fedloom.settings import parse
from fedloom.training.requests import TrainSettings


@dataclass(frozen=True)
class Given:
    """Objects from Python, which take the place of the settings that would name them."""

    data: object = None
    model: nn.Module | None = None
    method: Method | None = None


@dataclass(frozen=True)
class Assembly:
    experiment: Experiment
    """With every default filled in."""
    world: World
    digests: dict[str, str]
    """Hashes of the data, and of the user's own model and method."""


def assemble(experiment: Experiment, given: Given, device: str = "auto") -> Assembly:
    method = given.method or experiment.method.build()
    experiment = _completed(experiment, given, method)
    place = choose_device(device)
    key = Key()(experiment.seed)
    dataset, clients = split_data(experiment, given.data)
    cohort = experiment.clients_per_round
    if cohort and cohort > len(clients.names) + len(clients.empty) + len(
        experiment.partition.exclude
    ):
        raise InputError(
            f"clients_per_round: {cohort} is more than the {len(clients.names)} clients"
        )
    shape, outputs, head = dataset.shape, dataset.task.outputs, experiment.model.head
    with seeded(key("model")):
        module = experiment.model.build(shape, outputs) if given.model is None else given.model
        model = Model(module, shape, outputs, head)
        if (network := method.network(model)) is not None:
            model = Model(network, shape, outputs)
    if not model.parameters:
        raise InputError("model: it has no parameters to train")
    world = World(
        method=method,
        stages=stages_of(method, experiment.rounds),
        model=model,
        dataset=dataset,
        clients=clients,
        topology=make_topology(method.topology, clients.names, experiment.topology),
        train=experiment.train,
        key=key,
        secret=Key(),
        cohort_size=cohort,
        device=place,
    )
    return Assembly(experiment, world, _digests(experiment, given, world))


def split_data(experiment: Experiment, data: object = None) -> tuple[Dataset, Clients]:
    partition = experiment.partition
    key = Key()(experiment.seed if partition.seed is None else partition.seed)
    dataset = load_data(experiment.data, key("data"), data)
    return dataset, make_clients(dataset, partition, key("partition"))


def stages_of(method: Method, rounds: int) -> tuple[Stage, ...]:
    stages = tuple(method.stages(rounds))
    lengths = [stage.rounds for stage in stages]
    if not lengths or min(lengths) < 0 or sum(lengths) != rounds:
        raise InputError(f"rounds: the method's stages of {lengths} rounds do not make {rounds}")
    return stages


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"--device: choose auto, cpu or cuda, not '{name}'")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device: PyTorch finds no CUDA device here. Use --device cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _completed(experiment: Experiment, given: Given, method: Method) -> Experiment:
    table = experiment.table(defaults=True)
    asked = experiment.train.model_dump(exclude_unset=True)
    defaults = dict(method.train_defaults)
    if asked.get("optimizer") == "adam":
        defaults.pop("momentum", None)
    table["train"] = parse(TrainSettings, defaults | asked, "train").model_dump()
    name = _plain(experiment.method.name) if given.method is None else _name_of(method)
    table["method"] = {"name": name} | method.model_dump(mode="json", exclude_none=True)
    table["partition"]["kind"] = _plain(experiment.partition.kind)
    if given.model is not None:
        head = {"head": experiment.model.head} if experiment.model.head else {}
        table["model"] = {"name": f"<{type(given.model).__name__}>"} | head
    elif not usercode.names_a_file(experiment.model.name):
        options = experiment.model.architecture().model_dump(mode="json")
        table["model"] |= {"name": _plain(experiment.model.name)} | options
    if given.data is not None:
        table["data"].pop("source", None)
    return parse(Experiment, table)


def _plain(name: str) -> str:
    return name if usercode.names_a_file(name) else name.strip().lower()


def _name_of(method: Method) -> str:
    known = (name for name, kind in METHODS.items() if kind is type(method))
    return next(known, f"<{type(method).__name__}>")


def _digests(experiment: Experiment, given: Given, world: World) -> dict[str, str]:
    digests = {"data": world.dataset.digest()}
    parts: dict[str, list[Any]] = {"model": [], "method": []}
    for section, name in (("model", experiment.model.name), ("method", experiment.method.name)):
        if usercode.names_a_file(name):
            parts[section] += usercode.sources(f"{section}.name", name).values()
    if given.model is not None:
        code = usercode.digest_of_classes(map(type, given.model.modules()))
        layers = [
            (type(m).__name__, m.extra_repr(), _plain_values(m)) for m in given.model.modules()
        ]
        parts["model"] += [f"{code}{layers}".encode(), encode(world.model.initial)]
    if experiment.method.name.startswith("<"):
        parts["method"].append(usercode.digest_of_classes(map(type, world.methods)).encode())
    return digests | {k: hashlib.sha256(b"\0".join(v)).hexdigest() for k, v in parts.items() if v}


def _plain_values(module: nn.Module) -> dict[str, Any]:
    values = vars(module).items()
    return {k: v for k, v in values if isinstance(v, int | float | str) and k != "training"}
