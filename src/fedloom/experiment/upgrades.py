"""Runs that an earlier release started go on as they began, also where a default has changed."""

import copy
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedloom.data.prepare import STRATIFIED
from fedloom.experiment.file import assign, read_experiment
from fedloom.experiment.settings import Experiment, flattened
from fedloom.files import write_json

IMPLIED: dict[str, Any] = {
    "data.one_hot": False,
    "data.test_by": "",
    "model.send_frozen": True,
    "model.find_ids": False,
    "train.all_kernels": False,
}
"""By dotted key, the settings that came after format 1, with the values that its runs had."""
_RECORDS = "run.json", "zoo.json", "runs/*/*/run.json", "*/runs/*/*/run.json"
"""Of a run, a zoo, a comparison and a grid of comparisons."""


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of a format 1 record, with what they implied made explicit."""
    settings, recorded = copy.deepcopy(settings), flattened(settings)
    for key in IMPLIED.keys() - recorded.keys():
        assign(settings, key, IMPLIED[key])
    return settings


def predates_upgrades(settings: dict[str, Any]) -> bool:
    """For settings that were written with all their defaults, but with no format of their own."""
    data = settings.get("data")
    return isinstance(data, dict) and "test_share" in data and "one_hot" not in data


def inherited(experiment: Experiment, out: Path | None) -> Experiment:
    """The experiment, with the earlier defaults of the work that it goes on with.

    That is what the folder ``out`` holds, and the split that ``partition.file`` is part of.
    """
    asked = flattened(experiment.table(defaults=False))
    found: dict[str, Any] = {}
    if asked.get("data.test_by") == experiment.data.id:
        asked.pop("data.test_by", None)
    for settings in map(flattened, _recorded(out) if out else ()):
        found |= {key: value for key, value in IMPLIED.items() if settings.get(key) == value}
    file = experiment.partition.file
    for folder in filter(None, (out, file and Path(file).parent)):
        split = _read(Path(folder) / "summary.json")
        if "fedloom_split_format" in split and STRATIFIED in str(split.get("notes")):
            found |= {"data.test_by": ""} if experiment.data.id else {}
    found = {key: value for key, value in found.items() if key not in asked}
    return read_experiment(experiment, found) if found else experiment


def _recorded(out: Path) -> Iterator[dict[str, Any]]:
    for path in (path for pattern in _RECORDS for path in out.glob(pattern)):
        record = _read(path)
        if not isinstance(settings := record.get("settings"), dict):
            continue
        if path.name == "zoo.json" and predates_upgrades(settings):
            # A zoo's record has no format of its own, so it is migrated where it lies.
            with suppress(OSError):
                write_json(path, record | {"settings": upgraded(settings)})
        early = record.get("fedloom_format", 1) == 1 and predates_upgrades(settings)
        yield upgraded(settings) if early else settings


def _read(path: Path) -> dict[str, Any]:
    """Whoever opens the folder next reports a damaged file."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}
