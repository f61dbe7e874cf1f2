"""A first experiment file that suits some data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedloom.data.catalogue import in_catalogue
from fedloom.data.loading import is_table, load_data, locate
from fedloom.data.mapping import site_key
from fedloom.data.questions import Question
from fedloom.data.review import regression_question
from fedloom.data.site_files import BY_FILE, SiteFiles
from fedloom.engine.method import Method
from fedloom.errors import InputError
from fedloom.experiment.clients import read_for, split_key
from fedloom.experiment.code import rename_files
from fedloom.experiment.file import assign, read_experiment
from fedloom.experiment.settings import Experiment
from fedloom.experiment.starter.suited import schema_to_declare, suited_settings
from fedloom.experiment.starter.telling import clients_of, description_of, roles_of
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
_SCHEMA_COMMENT = """\
# Declared here, so that the run computes nothing from the clients' data but its training.
# These values were read from the data. Remove a key to have each run work it out.
# Privacy and unlearning do not cover them. For those, give values from public knowledge."""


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
    roles = roles_of(found, settings, dataset)
    table = suited_settings(experiment, settings, dataset, "model.name" in overrides)
    table["data"] = data | {"schema": schema_to_declare(dataset)}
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
    description = description_of(dataset)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, f"# {description}\n{_commented(table)}")
    except OSError as error:
        raise InputError(f"--out: {out} cannot be written: {error.strerror}") from None
    notes = sorted(dataset.notes, key=lambda note: note.startswith("Warning"))
    return "\n".join([description, *roles, *guesses, *clients_of(written, dataset), *notes])


def _seen_from(out: Path, path: Path | str) -> str:
    """An experiment file's paths are relative to it, unless they lead far away."""
    path, folder = Path(path).absolute(), out.absolute().parent
    nearby = path.is_relative_to(folder.parent)
    return Path(os.path.relpath(path, folder)).as_posix() if nearby else str(path)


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
