"""A site's own data: read as the site says, and checked against what all have agreed on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.dataset import Array, Dataset
from fedloom.data.mapping import EVERY_ROW, LAYOUT
from fedloom.errors import InputError
from fedloom.experiment.file import ExperimentLike, read_experiment
from fedloom.experiment.settings import Experiment
from fedloom.experiment.upgrades import predates_upgrades, upgraded
from fedloom.models.hub.settings import source_of

_MAPPING_KEYS = "data.rename", "data.absent", "data.recode", "data.scale"
_OWN_KEYS = (*(f"data.{key}" for key in LAYOUT), "data.missing", *_MAPPING_KEYS, "model.name")
_FAR_DEVIATIONS = 3


@dataclass(frozen=True)
class SiteData:
    path: Path
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """How this file is written, and where a pretrained base is. The rest is agreed."""

    def __post_init__(self) -> None:
        for key in (key for key in self.overrides if ".".join(key.split(".")[:2]) not in _OWN_KEYS):
            raise InputError(
                f"--set: {key} is not for a site to choose. It can set {', '.join(_OWN_KEYS)}."
            )
        if not source_of(str(self.overrides.get("model.name", "hf:."))):
            raise InputError("--set: a site can name only its copy of a base, as model.name=hf:DIR")
        if not self.path.exists():
            raise InputError(f"--data: there is no file or folder {self.path}")

    def experiment(self, agreed: ExperimentLike, site: str = "") -> Experiment:
        """With the site's table under ``data.sites``, and then with what the site itself says."""
        if isinstance(agreed, dict) and predates_upgrades(agreed):
            agreed = upgraded(agreed)
        experiment = read_experiment(agreed, {"data.source": self.path})
        own = {
            f"data.sites.{EVERY_ROW}{key[4:]}" if key.startswith(_MAPPING_KEYS) else key: value
            for key, value in self.overrides.items()
            if key != "model.name" or experiment.model.pretrained
        }
        data = experiment.data.at_site(site)
        return read_experiment(experiment.model_copy(update={"data": data}), own)


def doubts(dataset: Dataset) -> list[str]:
    """A table's columns that fit the schema, and yet seem to mean something else at this site."""
    found = []
    for name, values, mean, std in _numbers(dataset):
        if not len(values := values[~np.isnan(values)]):
            found.append(f"Column '{name}' is empty in all training rows.")
        elif abs((median := np.median(values)) - mean) > _FAR_DEVIATIONS * std:
            found.append(
                f"Column '{name}' has a median of {median:.4g}, and the schema has a "
                f"mean of {mean:.4g} and a deviation of {std:.4g}. Is its unit the agreed one?"
            )
    return found


def _numbers(dataset: Dataset) -> Iterator[tuple[str, Array, float, float]]:
    """Each number column and each standardised target, with its agreed mean and deviation."""
    schema, start = dataset.schema, 0
    if schema.columns and schema.mean and schema.std:
        inputs = dataset.train.last_rows()
        means, stds = (np.broadcast_to(each, inputs.shape[1]) for each in (schema.mean, schema.std))
        for column in schema.columns:
            if column.categories is None:
                yield column.name, inputs[:, start], means[start], stds[start]
            start += len(column.numeric)
    if schema.targets and (scaling := dataset.task.scaling) != ((0,), (1,)):
        means, stds = (np.broadcast_to(each, len(schema.targets)) for each in scaling)
        yield from zip(schema.targets, dataset.train.labels.T, means, stds, strict=True)
