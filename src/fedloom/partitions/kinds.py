"""The ways to partition samples. Each returns the rows of every client, and none retries."""

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from fedloom.data.dataset import Dataset, Rows
from fedloom.errors import InputError
from fedloom.keys import Key
from fedloom.partitions import given
from fedloom.partitions.overlap import overlap
from fedloom.partitions.settings import PartitionSettings

Rng = np.random.Generator


def iid(labels: Rows, settings: PartitionSettings, rng: Rng) -> list[Rows]:
    """Equal shares, drawn uniformly."""
    if settings.balanced:
        everyone = list(range(settings.clients))
        return _balanced([(rows, everyone) for rows in _by_class(labels, rng)], labels, settings)
    return np.array_split(rng.permutation(len(labels)), settings.clients)


def dirichlet(labels: Rows, settings: PartitionSettings, rng: Rng) -> list[Rows]:
    """Each class is shared out in proportions drawn from Dirichlet(alpha)."""
    owners = np.empty(len(labels), np.int64)
    for rows in _by_class(labels, rng):
        shares = rng.dirichlet(np.full(settings.clients, settings.alpha))
        owners[rows] = np.repeat(np.arange(settings.clients), rng.multinomial(len(rows), shares))
    return _topped_up(rows_by_owner(owners, settings.clients, rng), settings)


def classes(labels: Rows, settings: PartitionSettings, rng: Rng) -> list[Rows]:
    """Each client holds a few classes, and a class is shared equally among its holders."""
    by_class = _by_class(labels, rng)
    count, each = len(by_class), settings.classes_per_client
    if each > count:
        raise InputError(f"partition.classes_per_client: {each} is more than the {count} classes")
    if each * settings.clients < count:
        raise InputError(
            f"partition.classes_per_client: {settings.clients} clients with {each} classes each "
            f"cannot cover all {count} classes. Raise it, or partition.clients."
        )
    holders: list[list[int]] = [[] for _ in by_class]
    load = np.zeros(count)
    for client in range(settings.clients):
        chosen = np.argsort(load + rng.random(count))[:each]
        load[chosen] += 1
        for c in chosen:
            holders[c].append(client)
    if settings.balanced:
        return _balanced(list(zip(by_class, holders, strict=True)), labels, settings)
    owners = np.empty(len(labels), np.int64)
    for rows, clients in zip(by_class, holders, strict=True):
        if len(rows) < len(clients):
            raise InputError(
                f"partition.clients: class {labels[rows[0]]} has {len(rows)} samples for its "
                f"{len(clients)} holders. Lower it, or partition.classes_per_client."
            )
        owners[rows] = np.resize(clients, len(rows))
    return rows_by_owner(owners, settings.clients, rng)


def shards(labels: Rows, settings: PartitionSettings, rng: Rng) -> list[Rows]:
    """The samples are sorted by class and cut into equal shards, and each client draws a few."""
    count = settings.clients * settings.shards_per_client
    if count > len(labels):
        raise InputError(
            f"partition.shards_per_client: {len(labels)} samples cannot fill {count} shards. "
            "Lower it, or partition.clients."
        )
    pieces = np.array_split(np.concatenate(_by_class(labels, rng)), count)
    hands = rng.permutation(count).reshape(settings.clients, -1)
    return [np.concatenate([pieces[piece] for piece in hand]) for hand in hands]


def quantity(labels: Rows, settings: PartitionSettings, rng: Rng) -> list[Rows]:
    """Uniform draws of unequal size: the clients' shares come from Dirichlet(alpha)."""
    shares = rng.dirichlet(np.full(settings.clients, settings.alpha))
    bounds = rng.multinomial(len(labels), shares).cumsum()[:-1]
    return _topped_up(np.split(rng.permutation(len(labels)), bounds), settings)


@dataclass(frozen=True)
class Deal:
    deal: Callable[[Rows, PartitionSettings, Rng], list[Rows]]
    keys: tuple[str, ...]
    """The settings that it reads."""
    by_class: bool = True


@dataclass(frozen=True)
class Lookup:
    read: Callable[[Dataset, PartitionSettings], dict[str, Rows]]
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Draw:
    read: Callable[[Dataset, PartitionSettings, Key], Mapping[str, Rows]]
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Semantic:
    description: str
    keys: tuple[str, ...]


_DRAWS = (
    *("clients", "classes_per_client", "samples_per_class", "test_per_class"),
    *("even", "disjoint", "set_aside"),
)
KINDS: dict[str, Deal | Draw | Lookup | Semantic] = {
    "iid": Deal(iid, ("clients", "balanced"), by_class=False),
    "dirichlet": Deal(dirichlet, ("clients", "alpha", "min_samples")),
    "classes": Deal(classes, ("clients", "classes_per_client", "balanced")),
    "shards": Deal(shards, ("clients", "shards_per_client")),
    "quantity": Deal(quantity, ("clients", "alpha", "min_samples"), by_class=False),
    "overlap": Draw(overlap, ("clients", "samples_per_client")),
    "group": Lookup(given.group, ()),
    "file": Lookup(given.file, ("file",)),
    "modelnet-r": Semantic("Each client's classes are drawn uniformly. Clients overlap.", _DRAWS),
    "modelnet-d": Semantic("Diverse: a class from each cluster of classes.", (*_DRAWS, "clusters")),
    "modelnet-s": Semantic(
        "Similar: classes from a few neighbouring clusters.",
        (*_DRAWS, "clusters", "pooled_clusters"),
    ),
    "modelnet-dial": Semantic(
        "Anywhere from similar to diverse.", (*_DRAWS, "clusters", "pooled_clusters", "dial")
    ),
}


def rows_by_owner(owners: Rows, count: int, rng: Rng) -> list[Rows]:
    shuffled = rng.permutation(len(owners))
    ordered = shuffled[np.argsort(owners[shuffled], kind="stable")]
    return np.split(ordered, np.bincount(owners, minlength=count).cumsum()[:-1])


def _by_class(labels: Rows, rng: Rng) -> list[Rows]:
    return [rows for rows in rows_by_owner(labels, 0, rng) if len(rows)]


def _balanced(
    classes: list[tuple[Rows, list[int]]], labels: Rows, settings: PartitionSettings
) -> list[Rows]:
    """``classes`` has each one's rows and holders."""
    rarest, holders = min(classes, key=lambda each: len(each[0]) // len(each[1]))
    if not (size := len(rarest) // len(holders)):
        raise InputError(
            f"partition.balanced: class {labels[rarest[0]]} has {len(rarest)} samples for its "
            f"{len(holders)} holders. Lower partition.clients."
        )
    hands: list[list[Rows]] = [[] for _ in range(settings.clients)]
    for rows, holders in classes:
        for place, client in enumerate(holders):
            hands[client].append(rows[place * size : (place + 1) * size])
    return [np.concatenate(hand) for hand in hands]


def _topped_up(hands: list[Rows], settings: PartitionSettings) -> list[Rows]:
    least, total = settings.min_samples, sum(map(len, hands))
    if least * len(hands) > total:
        raise InputError(
            f"partition.min_samples: {total} samples cannot give {len(hands)} clients {least} "
            "each. Lower it, or partition.clients."
        )
    donors = [(-len(rows), client) for client, rows in enumerate(hands) if len(rows) > least]
    heapq.heapify(donors)
    for client in range(len(hands)):
        while (missing := least - len(hands[client])) > 0:
            donor = heapq.heappop(donors)[1]
            keep = max(least, len(hands[donor]) - missing)
            hands[client] = np.concatenate([hands[client], hands[donor][keep:]])
            hands[donor] = hands[donor][:keep]
            if keep > least:
                heapq.heappush(donors, (-keep, donor))
    return hands
