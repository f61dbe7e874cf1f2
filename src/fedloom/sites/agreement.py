"""What a run may read at a site: only what the site's own copy of the agreement names."""

from collections.abc import Iterable
from typing import Any

from fedloom.data.labels import bare, fold
from fedloom.data.mapping import EVERY_ROW
from fedloom.data.schema import SCALING
from fedloom.data.settings import DataSettings
from fedloom.engine.graphs import names_a_graph_file
from fedloom.experiment.clients import split_key
from fedloom.experiment.settings import Experiment
from fedloom.sites.protocol import Refused

_FIXED = "group", "image", "separator", "header", "sheet", "header_line", "rename"
"""Each of these decides which cells a column's name stands for, or whose rows are read."""


def check_agreed(agreed: DataSettings, asked: DataSettings) -> None:
    """A run may use fewer columns, and may scale or encode them in another way."""
    allowed = _columns(agreed)
    allowed["data.test_by"] |= _names([agreed.id])
    for key, names in _columns(asked).items():
        if further := names - allowed[key]:
            raise Refused(f"{key} names '{min(further):.60}', which is not in its agreement")
        # Where these are not named, the reader would choose columns itself.
        if allowed[key] and not names and key in ("data.label", "data.text", "data.schema.columns"):
            raise Refused(f"{key} is not set, and is in its agreement")
    theirs = _fixed(asked)
    for key in (key for key, value in _fixed(agreed).items() if theirs[key] != value):
        raise Refused(f"data.{key} is not as in its agreement")


def check_self_contained(asked: Experiment) -> None:
    """fedloom's own coordinator sends none of these. They name a site's files, or pick its rows."""
    data, graph = asked.data, asked.topology.graph
    pinned = (asked.model.model_extra or {}).get("sha256")
    found = {
        "model.weights": asked.model.weights,
        "model.name without model.sha256": asked.model.pretrained and not pinned,
        "embedding": asked.embedding,
        "partition.file": asked.partition.file,
        "topology.graph as a file": isinstance(graph, str) and names_a_graph_file(graph),
        **{f"data.{k}": getattr(data, k) for k in ("train_limit", "test_limit", "test_group")},
    }
    for key in (key for key, value in found.items() if value):
        raise Refused(f"a coordinator cannot set {key}")


def check_same_split(agreed: Experiment, asked: Experiment) -> None:
    """Scores have no noise, so under a lifetime epsilon the held-out rows must never change."""
    free: Any = {"augment": True, "source": True, "sites": True, "declared": {*SCALING, "task"}}
    ours, theirs = (
        each.data.model_dump(exclude=free) | {"sites": each.data.mapping_of(EVERY_ROW)}
        for each in (agreed, asked)
    )
    changes = [
        f"data.{key} must be as in its agreement" for key in ours if ours[key] != theirs[key]
    ]
    if asked.data.declared.task not in (None, agreed.data.declared.task):
        changes.append("the task must be as in its agreement")
    if split_key(asked).digest != split_key(agreed).digest:
        changes.append(f"partition.seed must be {agreed.seed}")
    if asked.partition.validation or asked.partition.local_test:
        changes.append("partition.validation and local_test must be 0")
    for change in changes:
        change = change.replace("data.declared", "data.schema")
        raise Refused(
            f"its lifetime epsilon needs the same held-out rows in every run, so {change}"
        )


def columns_read(data: DataSettings) -> dict[str, list[str]]:
    """By the key that names them."""
    found = {"data.schema.columns": [column.name for column in data.declared.columns or ()]}
    for name, key in [*data.named_columns(), (data.test_by, "data.test_by")]:
        if name and key not in ("data.id", "data.ignore"):
            found.setdefault(key, []).append(name)
    return {key: names for key, names in found.items() if names}


def _columns(data: DataSettings) -> dict[str, set[str]]:
    window = data.window.named_columns() if data.window else ()
    inputs = (column.name for column in data.declared.columns or ())
    single = "response", "keep_together", "split", "test_by"
    return {
        "data.label": _names(data.labels),
        "data.text": _names(data.texts),
        "data.schema.columns": _names(inputs),
        "data.schema.fields": set(data.declared.fields or ()),
        "data.window": _names(name for name, _ in window),
        **{f"data.{key}": _names([getattr(data, key)]) for key in single},
    }


def _fixed(data: DataSettings) -> dict[str, Any]:
    own, group = data.mapping_of(EVERY_ROW), bare(data.group or "")
    tables: list[Any] = [data.recode, data.scale, own.recode, own.scale]
    recoded = [[v for name, v in (each or {}).items() if bare(name) == group] for each in tables]
    fixed = {key: getattr(data, key) for key in _FIXED}
    return fixed | {
        "rename": (data.rename or {}, own.rename or {}),
        "recode or scale of the group": recoded,
    }


def _names(names: Iterable[str | None]) -> set[str]:
    return {fold(name) for name in names if name}
