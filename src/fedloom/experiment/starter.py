"""A first experiment file that suits some data."""

import copy
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from fedloom.data.catalogue import in_catalogue
from fedloom.data.dataset import Dataset
from fedloom.data.folders import folder_roles
from fedloom.data.labels import rows_by_name
from fedloom.data.loading import is_image_folder, is_table, load_data, locate
from fedloom.data.mapping import site_key
from fedloom.data.pairs import pair_roles
from fedloom.data.questions import Question, some
from fedloom.data.review import regression_question
from fedloom.data.samples import Samples
from fedloom.data.schema import Schema
from fedloom.data.settings import DataSettings
from fedloom.data.site_files import BY_FILE, SiteFiles
from fedloom.engine.method import Method
from fedloom.engine.scaling import moments, standardising, target_moments
from fedloom.errors import InputError
from fedloom.experiment.clients import ONE_CLIENT, partition_of, read_for, split_key
from fedloom.experiment.code import rename_files
from fedloom.experiment.file import assign, read_experiment
from fedloom.experiment.settings import Experiment
from fedloom.files import write_atomically
from fedloom.methods import METHODS
from fedloom.models.hub.settings import is_folder, source_of
from fedloom.tasks.choice import TaskSettings, chosen

_COMMENTS = {
    "clients_per_round": "drawn afresh in each round",
    "task.kind": 'see `fedloom list`, or name your own: "mine.py:MyTask"',
    "data.label": "the column to predict",
    "data.time": "to the event, or to censoring",
    "data.event": "1 for an event, and 0 for a censored row",
    "data.group": "whose row it is",
    "data.keep_together": "rows that share this value never straddle training and test",
    "data.split": "says train, val or test",
    "data.id": "names the row, and is no input",
    "data.image": "the column of image files",
    "data.text": "the only input",
    "data.response": "what the model learns to write",
    "adapter.kind": 'or "head", which trains nothing else',
    "adapter.head_scale": "how many times faster the new head learns",
    "train.group_by_length": "saves padding",
    "data.inputs": "the only columns that are inputs",
    "data.skip_unlabelled": "rows with an empty label are left out",
    "data.ignore": "columns that are not inputs",
    "data.window": "consecutive rows make a sample",
    "site.rename": "from this site's names to the agreed ones",
    "site.recode": "from this site's values to the agreed ones",
    "site.absent": "columns that this site does not have",
    "partition.kind": "iid, dirichlet, classes, shards, quantity, group or file",
    "partition.alpha": "smaller is more strongly non-IID",
    "model.name": 'see `fedloom list`, or name your own: "nets.py:MyNet"',
    "train.optimizer": "adam needs a far smaller lr than sgd",
    "train.epochs": "passes over a client's data in a round",
    "method.name": "see `fedloom list`. local and central are the controls",
    "evaluate.every": "the last round is always evaluated",
}
_OUTPUTS = {
    "single-label": ("classes", "Classes"),
    "multi-label": ("labels", "Labels, any number to a sample"),
    "regression": ("targets", "Targets"),
    "survival": ("targets", "Time and event"),
    "segmentation": ("classes in the masks", "Classes, with the images that have them"),
}
_FORECAST = {
    "model": {"name": "gru"},
    # Windows are many and alike, and noise in the last steps would undo a lead over persistence.
    "train": {
        "optimizer": "adam",
        "lr": 0.01,
        "schedule": "cosine",
        "batch_size": 128,
        "steps": 10,
    },
}
_SEGMENTATION = {
    # Sites' images differ widely, so their models drift apart within ten steps.
    "rounds": 200,
    "model": {"name": "unet"},
    "train": {
        "optimizer": "sgd",
        "lr": 0.3,
        "clip_norm": 1.0,
        "schedule": "cosine",
        "batch_size": 4,
        "steps": 2,
    },
    "evaluate": {"every": 20},
}
_LORA = {
    "rounds": 10,
    "adapter": {"kind": "lora", "rank": 8},
    "train": {
        "optimizer": "adamw",
        "lr": 0.002,
        "clip_norm": 1.0,
        "schedule": "cosine",
        "batch_size": 16,
    },
}
_NEW_HEAD = {"adapter": {"kind": "lora", "rank": 8, "head_scale": 10}}
_HEAD = {"rounds": 100, "train": {"optimizer": "adam", "lr": 0.01, "schedule": "cosine"}}
_CHARACTERS = {
    "rounds": 100,
    "train": {"optimizer": "sgd", "lr": 2.0, "clip_norm": 1.0, "batch_size": 16},
    "evaluate": {"every": 20},
}
_TEXT_MODEL = "hf:sentence-transformers/all-MiniLM-L6-v2"
_CHAT_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
_SCHEMA_COMMENT = """\
# Declared here, so that the run computes nothing from the clients' data but its training.
# These values were read from the data. Remove a key to have each run work it out.
# Privacy and forgetting do not cover them. For those, give values from public knowledge."""


def write_starter(source: str | dict[str, str], out: Path, overrides: Mapping[str, Any]) -> str:
    """Write the file, and return a description of the data."""
    if out.exists():
        raise InputError(f"{out} exists already. Remove it, or name another file with --out.")
    experiment = read_experiment({"data": {"source": source}}, overrides)
    built_in = experiment.method.name.strip().lower() in METHODS
    method = experiment.method.build() if built_in else Method()
    # A method may say how the data is read, as an exact fit does.
    implied = {key: value for key, value in method.defaults.items() if key not in overrides}
    if "task.kind" in implied and not experiment.task:
        return write_starter(source, out, {"task.kind": implied["task.kind"], **overrides})
    data, found = experiment.table(defaults=False)["data"], locate(experiment.data.source)
    choice = chosen(experiment.task or TaskSettings())
    if "data.test_by" not in overrides:
        data.pop("test_by", None)
    guesses: list[str] = []
    if isinstance(found, SiteFiles):
        from fedloom.data.tables.matching import match_sites

        matched, guesses = match_sites(found, experiment.data)
        overrides = {k: v for k, v in overrides.items() if not k.startswith("data.sites")}
        experiment = read_experiment(experiment, {f"data.{k}": v for k, v in matched.items()})
        data |= matched
    if not isinstance(found, str) and is_table(found):
        from fedloom.data.tables import suggest_settings

        data = (
            {"source": source} | data | suggest_settings(found, read_for(choice, experiment.data))
        )
    implied = {key: value for key, value in implied.items() if key.startswith("data.")}
    reading = read_experiment({"seed": experiment.seed, "data": data}, implied)
    settings = read_for(choice, reading.data)
    dataset = load_data(settings, split_key(reading)("data")).for_task(choice)
    if question := regression_question(dataset, settings):
        warnings = [n for n in dataset.notes if n.startswith("Warning") and question.text not in n]
        raise Question("\n".join([*warnings, question.text]), question.answers)
    roles = _roles(found, settings, dataset)
    table: dict[str, Any] = _settings(dataset) | (_FORECAST if settings.forecasts else {})
    table |= _SEGMENTATION if dataset.task.extent else {}
    table |= _for_text_or_pretrained(experiment, settings, "model.name" in overrides)
    table = copy.deepcopy(table) | {"data": data | {"schema": _schema(dataset)}}
    for key in () if method.needs_network else ("rounds", "clients_per_round", "model", "train"):
        table.pop(key, None)
    # The rate that suits most methods would cripple one that has its own.
    for key in (key for key in method.defaults if key.startswith("train.") and "train" in table):
        assign(table, key, method.defaults[key])
    for key, value in overrides.items():
        if key == "model.name":
            table["model"] = {}
        assign(table, key, value)
    written = read_experiment(table)
    rename_files(table, lambda _, name: _seen_from(out, name))
    if table["data"].get("group") == BY_FILE:
        del table["data"]["group"]
    if isinstance(source, dict):
        table["data"]["source"] = {site: _seen_from(out, file) for site, file in source.items()}
    elif not in_catalogue(source):
        path = _seen_from(out, Path(source).expanduser())
        table["data"]["source"] = f"./{path}" if in_catalogue(path) else path
    if source_of(name := written.model.name) and is_folder(source_of(name) or ""):
        table["model"]["name"] = name
    elif written.model.pretrained:
        guesses.append(f"Model: {name}, which the first run downloads if it is not here yet.")
    description = _description(dataset)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, f"# {description}\n{_commented(table)}")
    except OSError as error:
        raise InputError(f"--out: {out} cannot be written: {error.strerror}") from None
    notes = sorted(dataset.notes, key=lambda note: note.startswith("Warning"))
    return "\n".join([description, *roles, *guesses, *_clients(written, dataset), *notes])


def _for_text_or_pretrained(given: Experiment, data: DataSettings, named: bool) -> dict[str, Any]:
    suggested = _CHAT_MODEL if data.response else "lstm" if data.models_language else _TEXT_MODEL
    name = given.model.name if named or not data.texts else suggested
    if not source_of(name):
        own = _CHARACTERS if data.models_language else {}
        return {"model": {"name": name}, **own} if data.texts else {}
    head = given.adapter is not None and given.adapter.kind == "head"
    if head:
        return {"model": {"name": name}, **_HEAD}
    lora: dict[str, Any] = copy.deepcopy(_LORA | ({} if data.models_language else _NEW_HEAD))
    lora["train"] |= {"group_by_length": True} if data.texts else {}
    return {"model": {"name": name}, **lora}


def _seen_from(out: Path, path: Path | str) -> str:
    """An experiment file's paths are relative to it, unless they lead far away."""
    path, folder = Path(path).absolute(), out.absolute().parent
    nearby = path.is_relative_to(folder.parent)
    return Path(os.path.relpath(path, folder)).as_posix() if nearby else str(path)


def _roles(source: Path | str | SiteFiles, settings: DataSettings, dataset: Dataset) -> list[str]:
    """What each column or folder was taken for, and the classes or the targets."""
    lines = []
    if not isinstance(source, str) and is_table(source):
        columns = dataset.schema.columns or ()
        roles = {
            role: [name for name, key in settings.named_columns() if key == f"data.{role}"]
            for role in dict.fromkeys(key[5:] for _, key in settings.named_columns())
        } | {
            "inputs, as numbers": [c.name for c in columns if c.categories is None],
            "inputs, as categories": [c.name for c in columns if c.categories is not None],
        }
        lines = ["Columns:", *(f"  {r}: {some(names, 100)}" for r, names in roles.items() if names)]
        lines += ["  Any other column is not used."] * bool(
            settings.image or settings.inputs or settings.texts
        )
    elif isinstance(source, Path) and is_image_folder(source):
        lines = ["Folders:", *(pair_roles if dataset.task.extent else folder_roles)(source)]
    if settings.models_language:
        return lines
    splits = filter(None, (dataset.train, dataset.test, dataset.validation))
    task, labels = dataset.task, np.concatenate([split.labels for split in splits])
    names = [f"{name} ({n:,})" for name, n in zip(task.classes, task.counts(labels), strict=True)]
    for name, values in zip(task.targets, labels.T, strict=False):
        names.append(f"{name} (from {values.min():.7g} to {values.max():.7g})")
    return [*lines, f"{_OUTPUTS[task.reads][1]}: {some(names, 100)}"]


def _clients(experiment: Experiment, dataset: Dataset) -> list[str]:
    partition, groups = partition_of(experiment), dataset.train.groups
    if partition.kind == "group" and groups is not None:
        count = len(names := list(rows_by_name(groups)))
        line = f"Clients: {count:,}, one for each group: {some(names, 10)}"
    else:
        count = partition.clients
        line = f"Clients: {count:,}, simulated by the {partition.kind} partition"
    return [line, *[ONE_CLIENT] * (count == 1)]


def _settings(dataset: Dataset) -> dict[str, Any]:
    samples, groups = len(dataset.train), dataset.train.groups
    units = samples if dataset.train.together is None else len(set(dataset.train.together))
    clients = 0 if groups is None else len(rows_by_name(groups))
    partition: dict[str, Any] = {"kind": "group"}
    if clients < 2:
        clients = max(2 if units >= 4 else 1, min(10, units // 10))
        partition = {"kind": "dirichlet", "clients": clients, "alpha": 1.0}
    batch = 16 if samples / clients < 200 else 32
    return {
        "seed": 0,
        "rounds": 20,
        **({"clients_per_round": 50} if clients > 100 else {}),
        "partition": partition,
        "model": _model(dataset.shape),
        "train": {
            "optimizer": "adam",
            "lr": 0.001,
            "batch_size": batch,
            # Small clients get several passes, so that a round has about ten steps.
            "epochs": min(5, math.ceil(10 * batch * clients / samples)),
        },
        "method": {"name": "fedavg"},
        "evaluate": {"every": 1},
    }


def _model(shape: tuple[int, ...]) -> dict[str, Any]:
    if len(shape) not in (2, 3) or min(shape[1:]) < 8:
        return {"name": "mlp"}
    if len(shape) == 2:
        return {"name": "cnn1d"}
    if max(shape[1:]) <= 64:
        return {"name": "lenet5"}
    return {"name": "resnet18", "width": 16, "stem": "imagenet"}


def _schema(dataset: Dataset) -> dict[str, Any]:
    schema, samples = dataset.schema, Samples.of(dataset.train, dataset.schema)
    found: dict[str, tuple[float, ...]] = {}
    if "std" in schema.unscaled:
        found |= _rounded("", *standardising(moments(samples), schema))
    if "target_std" in schema.unscaled:
        found |= _rounded("target_", *standardising(target_moments(samples), Schema()))
    implied = {"dtype", "shape", "mean", "std"} if schema.is_text else None
    filled = schema.model_copy(update=found)
    return filled.model_dump(mode="json", exclude_defaults=True, exclude=implied)


def _rounded(prefix: str, mean: list[float], std: list[float]) -> dict[str, tuple[float, ...]]:
    """Three digits of the deviation serve as well as all, and tell less of any one sample."""
    digits = [2 - math.floor(math.log10(value)) for value in std]
    both = {"mean": mean, "std": std}
    return {prefix + key: tuple(map(round, values, digits)) for key, values in both.items()}


def _description(dataset: Dataset) -> str:
    groups = dataset.train.groups
    sites = "" if groups is None else f", from {len(np.unique(groups)):,} groups"
    what = "texts" if dataset.schema.is_text else f"samples of shape {dataset.shape}"
    sizes = f"{len(dataset.train):,} training and {len(dataset.test):,} test {what}"
    if dataset.schema.task == "language-model":
        return f"{sizes}, for a language model{sites}."
    count, kind = len(dataset.classes or dataset.task.targets), _OUTPUTS[dataset.task.reads][0]
    return f"{sizes}, with {count} {kind.removesuffix('s' * (count == 1))}{sites}."


def _commented(table: dict[str, Any]) -> str:
    schema, sites = table["data"].pop("schema"), table["data"].pop("sites", {})
    lines: list[str] = []
    for name in Experiment.model_fields:
        if isinstance(section := table.get(name), dict):
            lines += ["", f"[{name}]", *(_line(k, v, f"{name}.{k}") for k, v in section.items())]
        elif section is not None:
            lines.append(_line(name, section, name))
    for site, own in sites.items():
        lines += ["", f"[{site_key(site)}]", *(_line(k, v, f"site.{k}") for k, v in own.items())]
    lines += ["", _SCHEMA_COMMENT, "[data.schema]", *(_line(k, v, "") for k, v in schema.items())]
    return "\n".join(lines) + "\n"


def _line(key: str, value: Any, dotted: str) -> str:
    line = f"{key} = {_inline(value)}"
    return f"{line:27} # {_COMMENTS[dotted]}" if dotted in _COMMENTS else line


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{tomli_w.dumps({k: 0})[:-2]}{_inline(v)}" for k, v in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        if any(isinstance(item, dict) for item in value):
            return "[\n" + "".join(f"    {_inline(item)},\n" for item in value) + "]"
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"x": value})[4:-1]
