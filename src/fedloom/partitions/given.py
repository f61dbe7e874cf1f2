"""Clients that exist already: the data's own groups, or index lists from another tool."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.dataset import Dataset, Rows
from fedloom.data.labels import fold, natural_order, rows_by_name
from fedloom.data.limits import check_size
from fedloom.data.npz import read_npz
from fedloom.errors import InputError
from fedloom.partitions.settings import PartitionSettings


def group(dataset: Dataset, settings: PartitionSettings) -> dict[str, Rows]:
    """One client for each site, subject or writer that the data names."""
    if dataset.train.groups is None:
        raise InputError(
            "partition.kind: group needs to know whose each sample is. Set data.group for a "
            "table, add train_groups to an .npz, or give each site a folder of class folders."
        )
    hands = rows_by_name(dataset.train.groups)
    if "" in hands:
        raise InputError(f"data: row {dataset.train.numbers[hands[''][0]]} has no group")
    return hands


def file(dataset: Dataset, settings: PartitionSettings) -> dict[str, Rows]:
    """Each client's training rows, counted from 0, as a JSON or .npz file lists them."""
    if settings.file is None:
        raise InputError("partition.file: name the JSON or .npz file that lists each client's rows")
    path, total = Path(settings.file), dataset.source_rows or len(dataset.train)
    # Rows that were held out for testing, or fell outside train_limit, belong to nobody.
    places = np.full(total, -1)
    places[dataset.train.numbers] = np.arange(len(dataset.train))
    hands = {}
    for name, listed in _read_lists(path).items():
        numbers = _row_numbers(listed, f"{path}: client '{name}'", total)
        hands[name.strip()] = places[numbers][places[numbers] >= 0]
    return {name: hands[name] for name in natural_order(hands)}


def _read_lists(path: Path) -> dict[str, Any]:
    def unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, count in Counter(fold(name) for name, _ in pairs).items():
            if count > 1 or not name:
                raise InputError(f"{path}: the client name '{name}' is empty or listed twice")
        return dict(pairs)

    try:
        check_size(str(path), path.stat().st_size, 1 << 30)
        if path.suffix.lower() == ".npz":
            return unrepeated(list(read_npz(path).items()))
        lists = json.loads(path.read_bytes(), object_pairs_hook=unrepeated)
    except OSError as error:
        raise InputError(f"partition.file: {path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"partition.file: {path} is neither JSON nor an .npz file ({error}). "
            "Write it as [[0, 4], [1, 2]]."
        ) from None
    if not isinstance(lists, list | dict) or not lists:
        raise InputError(
            f"partition.file: {path} must hold a list of lists, or lists by client name"
        )
    return lists if isinstance(lists, dict) else {str(i): rows for i, rows in enumerate(lists)}


def _row_numbers(listed: Any, what: str, total: int) -> Rows:
    values = listed.tolist() if isinstance(listed, np.ndarray) else listed
    if not isinstance(values, list):
        raise InputError(f"{what} needs a list of row numbers")
    for value in values:
        if type(value) not in (int, float) or not 0 <= value < total or value != int(value):
            raise InputError(f"{what} lists {value!r}, but the training rows are 0 to {total - 1}")
    return np.array(values, np.int64)
