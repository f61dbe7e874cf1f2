"""A partition on its own: its measures and its index lists, with no training."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.dataset import Dataset, Rows
from fedloom.data.loading import load_data
from fedloom.embeddings.settings import EmbeddingSettings
from fedloom.errors import InputError
from fedloom.experiment.clients import read_for, split_data, split_key
from fedloom.experiment.folder import claimed
from fedloom.experiment.inventory import Inventory
from fedloom.experiment.partition.survey import survey
from fedloom.experiment.settings import Experiment
from fedloom.keys import Key
from fedloom.notebook import Reported
from fedloom.partitions.skew import measure_skew
from fedloom.partitions.strata import strata_counts, strata_in_words
from fedloom.runtimes.devices import keep_freed_memory
from fedloom.tasks.choice import Choice

FORMAT = 1
_MARK = "fedloom_split_format"


@dataclass(frozen=True)
class Partition(Reported):
    path: Path
    summary: dict[str, Any] = field(repr=False)
    """The content of ``summary.json``."""


def write_partition(experiment: Experiment, data: object, out: Path) -> Partition:
    keep_freed_memory()
    plain = experiment.embedding and experiment.embedding.model_copy(update={"features": False})
    dataset, clients = split_data(experiment.model_copy(update={"embedding": plain}), data)
    if strata := strata_in_words(dataset.task):
        classes, counts = strata_counts(dataset, list(clients.train.values()))
    else:
        classes, counts = list(dataset.classes), clients.class_counts(dataset)
    sizes = np.array([len(rows) for rows in clients.train.values()])
    summary: dict[str, Any] = {
        _MARK: FORMAT,
        "skew": measure_skew(counts, sizes, Key()("skew").numpy()),
        "classes": classes,
        **({"strata": strata} if strata else {}),
        "clients": clients.names,
        "empty_clients": clients.empty,
        "sizes": sizes.tolist(),
        "class_counts": counts.tolist(),
        "notes": dataset.notes,
    }
    if clients.planted:
        summary["planted"] = clients.planted
    if experiment.partition.is_modelnet:
        summary |= _surveyed(experiment, data, dataset)
    with claimed(out, _MARK, FORMAT):
        Inventory(out).remove("tests.json", "report.html", "figures")
        files = {"clients.json": _listed(clients.train, dataset.train.numbers)}
        if clients.group_test:
            files["tests.json"] = _listed(clients.group_test, dataset.test.numbers)
        text = json.dumps(summary, ensure_ascii=False)
        Inventory(out).write({**files, "summary.json": text})
    return Partition(out, json.loads(text))


def _surveyed(experiment: Experiment, data: object, dataset: Dataset) -> dict[str, Any]:
    key, embedding = split_key(experiment), experiment.embedding or EmbeddingSettings()
    if experiment.partition.planted or experiment.partition.withdrawn:
        dataset = load_data(
            read_for(dataset.choice or Choice(), experiment.data), key("data"), data
        )
    try:
        found = survey(dataset, experiment.partition, embedding, key("partition")("modelnet"))
    except InputError as error:
        if experiment.embedding is not None:
            raise
        return {"notes": [*dataset.notes, f"ModelNet's measures are left out. {error}"]}
    return {"modelnet": found}


def _listed(shares: Mapping[str, Rows], numbers: Rows) -> bytes:
    """Client by client, because thousands of overlapping ones would make too many objects."""
    texts = np.array(list(map(str, numbers.tolist())), object)
    lines = (
        f"{json.dumps(name)}:[{','.join(texts[rows].tolist())}]".encode()
        for name, rows in shares.items()
    )
    return b"{" + b",\n".join(lines) + b"}\n"
