"""The clients of a run, and the rows that each trains, validates and tests on."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedloom.data.dataset import Dataset, Rows
from fedloom.data.stratify import stratified_order
from fedloom.errors import InputError
from fedloom.keys import Key
from fedloom.partitions.kinds import KINDS
from fedloom.partitions.settings import PartitionSettings
from fedloom.settings import look_up, suggest


@dataclass(frozen=True)
class Clients:
    """Row numbers by client name. A client may lack a validation or a test share."""

    train: dict[str, Rows]
    validation: dict[str, Rows] = field(default_factory=dict)
    local_test: dict[str, Rows] = field(default_factory=dict)
    """Like ``train`` and ``validation``, these are rows of the training split."""
    group_test: dict[str, Rows] = field(default_factory=dict)
    """Rows of the test split."""
    empty: tuple[str, ...] = ()
    """Clients that were left with no data, and take no part."""

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.train)

    def class_counts(self, dataset: Dataset) -> Rows:
        """Training samples, with a row for each client and a column for each class."""
        labels = dataset.train.labels
        return np.stack([dataset.task.counts(labels[rows]) for rows in self.train.values()])


def make_clients(dataset: Dataset, settings: PartitionSettings, key: Key) -> Clients:
    kind = look_up("partition.kind", settings.kind, KINDS)
    if settings.clients > len(dataset.train):
        raise InputError(
            f"partition.clients: {settings.clients} clients are more than the "
            f"{len(dataset.train)} training samples. Lower it."
        )
    strata = dataset.task.strata(dataset.train.labels)
    dealt = kind.deal(strata, settings, key("deal").numpy())
    hands = _without({str(i): rows for i, rows in enumerate(dealt)}, settings.exclude)
    clients = Clients({}, empty=tuple(name for name, rows in hands.items() if not len(rows)))
    for name, rows in hands.items():
        if len(rows):
            _hold_out(clients, name, np.sort(rows), strata, settings, key)
    if not clients.train:
        raise InputError("partition.exclude: no client with data is left")
    return clients


def _without(hands: dict[str, Rows], exclude: tuple[str | int, ...]) -> dict[str, Rows]:
    excluded = set(map(str, exclude))
    for name in sorted(excluded - hands.keys()):
        raise InputError(f"partition.exclude: there is no client '{name}'. {suggest(name, hands)}")
    return {name: rows for name, rows in hands.items() if name not in excluded}


def _hold_out(
    clients: Clients, name: str, rows: Rows, strata: Rows, settings: PartitionSettings, key: Key
) -> None:
    """The test share is cut first, so that asking for a validation share leaves it as it was."""
    size = len(rows)
    if settings.local_test or settings.validation:
        rows = rows[stratified_order(strata[rows], key("hold out", name).numpy())]
    shares = (settings.local_test, clients.local_test), (settings.validation, clients.validation)
    for share, held in shares:
        if share and (count := min(max(1, round(share * size)), len(rows) - 1)):
            held[name], rows = np.sort(rows[:count]), rows[count:]
    clients.train[name] = np.sort(rows)
