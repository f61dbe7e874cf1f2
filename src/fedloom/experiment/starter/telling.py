"""What the data was taken for, in words."""

from pathlib import Path

import numpy as np

from fedloom.data.dataset import Dataset
from fedloom.data.folders import folder_roles
from fedloom.data.labels import rows_by_name
from fedloom.data.loading import is_image_folder, is_table
from fedloom.data.pairs import pair_roles
from fedloom.data.prepare import NONE_HELD_OUT
from fedloom.data.questions import some
from fedloom.data.settings import DataSettings
from fedloom.data.site_files import SiteFiles
from fedloom.experiment.clients import ONE_CLIENT, partition_of
from fedloom.experiment.settings import Experiment

_OUTPUTS = {
    "single-label": ("classes", "Classes"),
    "multi-label": ("labels", "Labels, any number to a sample"),
    "regression": ("targets", "Targets"),
    "survival": ("targets", "Time and event"),
    "segmentation": ("classes in the masks", "Classes, with the images that have them"),
}


def roles_of(source: Path | str | SiteFiles, settings: DataSettings, dataset: Dataset) -> list[str]:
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
    test = dataset.test if _holds_out(dataset) else None
    splits = filter(None, (dataset.train, test, dataset.validation))
    task, labels = dataset.task, np.concatenate([split.labels for split in splits])
    names = [f"{name} ({n:,})" for name, n in zip(task.classes, task.counts(labels), strict=True)]
    for name, values in zip(task.targets, labels.T, strict=False):
        names.append(f"{name} (from {values.min():.7g} to {values.max():.7g})")
    return [*lines, f"{_OUTPUTS[task.reads][1]}: {some(names, 100)}"]


def clients_of(experiment: Experiment, dataset: Dataset) -> list[str]:
    partition, groups = partition_of(experiment), dataset.train.groups
    if partition.kind == "group" and groups is not None:
        count = len(names := list(rows_by_name(groups)))
        line = f"Clients: {count:,}, one for each group: {some(names, 10)}"
    else:
        count = partition.clients
        line = f"Clients: {count:,}, simulated by the {partition.kind} partition"
    return [line, *[ONE_CLIENT] * (count == 1)]


def description_of(dataset: Dataset) -> str:
    groups = dataset.train.groups
    sites = "" if groups is None else f", from {len(np.unique(groups)):,} groups"
    what = "texts" if dataset.schema.is_text else f"samples of shape {dataset.shape}"
    test = f" training and {len(dataset.test):,} test" if _holds_out(dataset) else ""
    sizes = f"{len(dataset.train):,}{test} {what}"
    if dataset.schema.task == "language-model":
        return f"{sizes}, for a language model{sites}."
    count, kind = len(dataset.classes or dataset.task.targets), _OUTPUTS[dataset.task.reads][0]
    return f"{sizes}, with {count} {kind.removesuffix('s' * (count == 1))}{sites}."


def _holds_out(dataset: Dataset) -> bool:
    return NONE_HELD_OUT not in dataset.notes
