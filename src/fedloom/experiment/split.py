"""A partition on its own: its measures and its index lists, with no training."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.experiment.assemble import split_data
from fedloom.experiment.folder import claimed
from fedloom.experiment.settings import Experiment
from fedloom.files import write_atomically
from fedloom.keys import Key
from fedloom.partitions.skew import measure_skew

FORMAT = 1
_MARK = "fedloom_split_format"


@dataclass(frozen=True)
class Partition:
    path: Path
    summary: dict[str, Any]
    """The content of ``summary.json``."""


def write_partition(experiment: Experiment, data: object, out: Path) -> Partition:
    dataset, clients = split_data(experiment, data)
    counts = clients.class_counts(dataset)
    sizes = np.array([len(rows) for rows in clients.train.values()])
    summary = {
        _MARK: FORMAT,
        "skew": measure_skew(counts, sizes, Key()("skew").numpy()),
        "classes": dataset.classes,
        "clients": clients.names,
        "empty_clients": clients.empty,
        "sizes": sizes.tolist(),
        "class_counts": counts.tolist(),
        "notes": dataset.notes,
    }
    numbers = dataset.train.numbers
    lists = {name: numbers[rows].tolist() for name, rows in clients.train.items()}
    with claimed(out, _MARK, FORMAT):
        write_atomically(out / "summary.json", text := json.dumps(summary, ensure_ascii=False))
        write_atomically(out / "clients.json", json.dumps(lists, ensure_ascii=False))
    return Partition(out, json.loads(text))
