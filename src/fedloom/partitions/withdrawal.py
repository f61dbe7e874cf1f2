"""The rows that are left when clients have withdrawn, and taken their data with them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedloom.data.dataset import Dataset, Rows
from fedloom.data.labels import fold
from fedloom.errors import InputError
from fedloom.partitions.clients import Clients
from fedloom.partitions.settings import PartitionSettings


def remaining(
    dataset: Dataset, clients: Clients, settings: PartitionSettings
) -> tuple[dict[str, Rows], Clients]:
    """The rows to keep of each split, and the clients with their rows renumbered to match."""
    shares = clients.train, clients.validation, clients.local_test
    kept = {"train": np.unique(np.concatenate([rows for each in shares for rows in each.values()]))}
    gone = {fold(str(name)) for name in settings.withdrawn}
    for name, split in ("test", dataset.test), ("validation", dataset.validation):
        if split is not None and split.groups is not None and settings.kind == "group":
            kept[name] = np.flatnonzero([fold(str(group)) not in gone for group in split.groups])
    if not len(kept.get("test", dataset.test)):
        raise InputError("partition.withdrawn: these clients hold all the test samples")

    def renumbered(shares: Mapping[str, Rows], split: str) -> dict[str, Rows]:
        if split not in kept:
            return dict(shares)
        return {name: np.searchsorted(kept[split], rows) for name, rows in shares.items()}

    return kept, replace(
        clients,
        train=renumbered(clients.train, "train"),
        validation=renumbered(clients.validation, "train"),
        local_test=renumbered(clients.local_test, "train"),
        group_test=renumbered(clients.group_test, "test"),
    )
