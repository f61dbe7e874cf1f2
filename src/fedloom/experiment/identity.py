"""Whether a folder's run is the one that is being asked for."""

import copy
from collections.abc import Container
from pathlib import PurePath
from typing import Any

from fedloom.engine.method import Method
from fedloom.experiment.code import rename_files
from fedloom.experiment.settings import Experiment, finishing_parts, flattened
from fedloom.settings import parse

_FREE = (
    "rounds",
    "data.source",
    "partition.file",
    "model.weights",
    "embedding.backbone",
    "embedding.second",
    "evaluate.every",
    "evaluate.samples",
    "evaluate.metric",
    "evaluate.target",
    "evaluate.positive",
    "evaluate.sensitivity",
    "evaluate.specificity",
    "evaluate.overlays",
)
"""Settings that may change when a run goes on. Files are compared by their content."""
_READS = {
    "evaluate.patience": ("evaluate.every", "evaluate.metric"),
    "evaluate.average": ("evaluate.every",),
}
"""Settings that make some of those decide the result."""
_CONTENT = {
    "data": "the data",
    "partition": "the clients' rows",
    "start": "the starting weights (call torch.manual_seed before you build a module)",
}


def differences(
    old: dict[str, Any],
    old_digests: dict[str, str],
    new: dict[str, Any],
    digests: dict[str, str],
    free: Container[str],
) -> list[str]:
    # A setting that a later version added is absent from an older record, and has its default.
    before, after = comparable(parse(Experiment, old).table(defaults=True)), comparable(new)
    unset = "not set"
    found = [
        f"{key} was {before.get(key, unset)!s:.200} and is now {after.get(key, unset)!s:.200}"
        for key in before | after
        if before.get(key) != after.get(key) and key not in free
    ]
    keys = (key for key in old_digests | digests if old_digests.get(key) != digests.get(key))
    changed = [_CONTENT.get(key, f"the {key.partition('-')[0]}'s code") for key in keys]
    # Another seed or limit draws other data, which is then no news.
    moved = old_digests.get("sites") != digests.get("sites")
    return ["it has other sites, or none"] * moved or found or [f"{w} changed" for w in changed]


def afterwards(table: dict[str, Any], method: Method) -> dict[str, Any]:
    """The settings that matter only once the rounds are over, by dotted key."""
    own = {f"method.{key}": table["method"].get(key) for key in method.afterwards}
    for part in finishing_parts():
        values = table.get(part.section) or {}
        own |= {f"{part.section}.{key}": values.get(key) for key in part.afterwards}
    return own


def later_defaults(old: dict[str, Any], method: Method) -> set[str]:
    """The method's settings that a record is too old to have, and that are left as they come."""
    fields = type(method).model_fields
    unchanged = (key for key, value in method if value == fields[key].default)
    return {f"method.{key}" for key in unchanged if key not in old["method"]}


def comparable(table: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide a result, apart from the rounds, by dotted key."""
    table = copy.deepcopy(table)
    rename_files(table, lambda _, name: PurePath(name).name)
    settings = flattened(table)
    if "model.sha256" in settings:
        settings["model.name"] = PurePath(settings["model.name"]).name
    free = set(_FREE).difference(*(keys for key, keys in _READS.items() if key in settings))
    tables = "sites.", "data.source.", *["links."] * ("clock" not in table)
    return {k: v for k, v in settings.items() if k not in free and not k.startswith(tables)}
