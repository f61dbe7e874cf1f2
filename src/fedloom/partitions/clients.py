"""The clients of a run, and the rows that each trains, validates and tests on."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedloom.data.dataset import Array, Dataset, Rows
from fedloom.data.labels import fold, natural_order, rows_by_name
from fedloom.data.stratify import held_out
from fedloom.errors import InputError
from fedloom.keys import Key
from fedloom.partitions.kinds import KINDS, Deal, Draw, Semantic
from fedloom.partitions.latest import cut_latest, follows_time
from fedloom.partitions.modelnet import modelnet_clients
from fedloom.partitions.overlap import Numbered
from fedloom.partitions.settings import PartitionSettings
from fedloom.partitions.strata import has_one_class_each, strata_in_words
from fedloom.settings import look_up, suggest


@dataclass(frozen=True)
class Clients:
    """Row numbers by client name. A client may lack a validation or a test share."""

    train: Mapping[str, Rows]
    validation: Mapping[str, Rows] = field(default_factory=dict)
    local_test: Mapping[str, Rows] = field(default_factory=dict)
    """Like ``train`` and ``validation``, these are rows of the training split."""
    group_test: Mapping[str, Rows] = field(default_factory=dict)
    """Rows of the test split."""
    empty: tuple[str, ...] = ()
    """Clients that were left with no data, and take no part."""
    roster: tuple[str, ...] = ()
    """Everyone that the partition made, in order, the empty and the excluded too."""
    planted: dict[str, int] = field(default_factory=dict)
    """Each client's planted group."""
    bases: dict[str, int] = field(default_factory=dict)
    """The cluster of classes that each client of ModelNet-S is built around."""

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.train)

    @property
    def everyone(self) -> tuple[str, ...]:
        return self.roster or self.names

    def size(self, name: str) -> int:
        """A node's training samples, which are drawn only if they must be."""
        if name not in self.train:
            return 0
        return self.train.size(name) if isinstance(self.train, Numbered) else len(self.train[name])

    def class_counts(self, dataset: Dataset, some: slice = slice(None)) -> Rows:
        """Training samples, with a row for each client and a column for each class."""
        labels, counts = dataset.train.labels, dataset.task.counts
        return np.stack([counts(labels[self.train[name]]) for name in self.names[some]])


def find_clients(key: str, asked: Iterable[str | int], names: Iterable[str]) -> list[str]:
    """The clients that the setting ``key`` names, in any letter case."""
    known = {fold(name): name for name in names}
    for name in map(str, asked):
        if fold(name) not in known:
            raise InputError(f"{key}: there is no client '{name}'. {suggest(name, known.values())}")
    return [known[fold(str(name))] for name in asked]


def make_clients(
    dataset: Dataset, settings: PartitionSettings, key: Key, means: Callable[[], Array]
) -> Clients:
    """``means`` gives each class's mean embedding."""
    kind = look_up("partition.kind", settings.kind, KINDS)
    strata, together = dataset.task.strata_of(dataset.train.labels), dataset.train.together
    plain = together is None and "balanced" in kind.keys
    if settings.balanced and not (plain and has_one_class_each(dataset)):
        raise InputError(
            "partition.balanced: this is for the kinds iid and classes, with one class for each "
            "sample and no data.keep_together"
        )
    tests: Mapping[str, Rows] = {}
    bases: dict[str, int] = {}
    aside: Mapping[str, Mapping[str, Rows]] = {}
    if isinstance(kind, Semantic):
        drawn, tested, aside, clusters = modelnet_clients(dataset, settings, key("modelnet"), means)
        tests = tested or {}
        bases = {name: int(c) for name, c in zip(drawn, clusters, strict=True) if c >= 0}
        if not (
            settings.exclude or settings.withdrawn or settings.local_test or settings.validation
        ):
            return Clients(drawn, group_test=tests, roster=tuple(drawn), bases=bases)
        hands = dict(drawn)
    elif isinstance(kind, Draw):
        lazy = kind.read(dataset, settings, key("draw"))
        if not (settings.exclude or settings.withdrawn):
            return Clients(lazy, roster=tuple(lazy))
        hands = dict(lazy)
    elif isinstance(kind, Deal):
        try:
            hands = _dealt(kind, strata, together, settings, key)
        except InputError as error:
            raise InputError(" ".join([str(error), *strata_note(dataset, settings)])) from None
    else:
        hands = kind.read(dataset, settings)
    if settings.kind.strip().lower() in ("group", "file"):
        there = set(map(fold, hands))
        deleted = [str(name) for name in settings.withdrawn if fold(str(name)) not in there]
        hands = {name: hands.get(name, strata[:0]) for name in natural_order([*hands, *deleted])}
    roster = tuple(hands)
    gone = find_clients("partition.withdrawn", settings.withdrawn, roster)
    for name in find_clients("partition.exclude", settings.exclude, roster) + gone:
        hands.pop(name, None)
    train = {name: np.sort(rows) for name, rows in hands.items() if len(rows)}
    if not train:
        raise InputError("partition: no client with data is left")
    sizes = {name: len(rows) for name, rows in train.items()}
    # The test share is cut first, so that asking for a validation share leaves it as it was.
    if (spans := dataset.train.spans) and follows_time(together, train):
        local_test, validation = cut_latest(spans, train, settings)
    else:
        wanted = ("test", settings.local_test), ("validation", settings.validation)
        local_test, validation = (
            _cut({n: round(share * s) for n, s in sizes.items()}, train, strata, together, key(use))
            if share and not aside
            else {}
            for use, share in wanted
        )
    for shares, setting in (local_test, "local_test"), (validation, "validation"):
        if setting in aside:
            shares.update({name: rows for name in train if len(rows := aside[setting][name])})
    group_test = {name: tests[name] for name in train if name in tests}
    if settings.kind.strip().lower() == "group" and dataset.test.groups is not None:
        tests = {fold(name): rows for name, rows in rows_by_name(dataset.test.groups).items()}
        group_test = {name: tests[fold(name)] for name in train if fold(name) in tests}
    empty = tuple(name for name in hands if name not in train)
    return Clients(train, validation, local_test, group_test, empty, roster, bases=bases)


def strata_note(dataset: Dataset, settings: PartitionSettings) -> list[str]:
    kind, words = look_up("partition.kind", settings.kind, KINDS), strata_in_words(dataset.task)
    if not (words and isinstance(kind, Deal) and kind.by_class):
        return []
    return [f"The {settings.kind} partition takes the {words} for its classes."]


def _dealt(
    kind: Deal, strata: Rows, together: Array | None, settings: PartitionSettings, key: Key
) -> dict[str, Rows]:
    """Rows that are kept together are dealt as one, by the class of the first."""
    blocks = None if together is None else list(rows_by_name(together).values())
    labels = strata if blocks is None else strata[[rows[0] for rows in blocks]]
    if settings.clients > len(labels):
        units = "training samples" if blocks is None else "values of data.keep_together"
        raise InputError(
            f"partition.clients: {settings.clients} clients are more than the {len(labels)} "
            f"{units}. Lower it."
        )
    hands = kind.deal(labels, settings, key("deal").numpy())
    if blocks is not None:
        hands = [np.concatenate([blocks[block] for block in hand]) for hand in hands]
    return {str(number): rows for number, rows in enumerate(hands)}


def _cut(
    sizes: dict[str, int], train: dict[str, Rows], strata: Rows, together: Array | None, key: Key
) -> dict[str, Rows]:
    """Move a share of each client's rows out of ``train``. Every client keeps something."""
    shares = {}
    for name, rows in train.items():
        own = None if together is None else together[rows]
        held, kept = held_out(strata[rows], sizes[name], own, key(name).numpy())
        shares[name], train[name] = rows[held], rows[kept]
    if together is not None:
        # A patient of two sites cannot be tested at one while the other trains on them.
        trained = set(together[np.concatenate(list(train.values()))].tolist())
        for name, rows in shares.items():
            back = np.array([value in trained for value in together[rows].tolist()], bool)
            shares[name], train[name] = (
                rows[~back],
                np.sort(np.concatenate([train[name], rows[back]])),
            )
    return {name: rows for name, rows in shares.items() if len(rows)}
