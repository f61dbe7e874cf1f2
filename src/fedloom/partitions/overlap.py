"""Populations that are larger than the data: rows are drawn anew whenever they are needed."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedloom.data.dataset import Dataset, Rows
from fedloom.errors import InputError
from fedloom.keys import Key
from fedloom.partitions.settings import PartitionSettings

MAX_CLIENTS = 1_000_000
_REMEMBERED = 256


class Numbered(Mapping[str, Rows]):
    """Rows by client, for clients that are named by their numbers."""

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {str(number): number for number in range(len(self))}

    @cached_property
    def _recent(self) -> dict[str, Rows]:
        """A round asks for each client's rows several times."""
        return {}

    @abstractmethod
    def _draw(self, name: str) -> Rows: ...

    def size(self, name: str) -> int:
        return len(self[name])

    def __getitem__(self, name: str) -> Rows:
        if name not in self._recent:
            if len(self._recent) >= _REMEMBERED:
                self._recent.clear()
            self._recent[name] = self._draw(name)
        return self._recent[name]

    def __contains__(self, name: object) -> bool:
        return name in self._numbers

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)


@dataclass(frozen=True, eq=False)
class _Uniform(Numbered):
    clients: int
    samples: int
    each: int
    key: Key

    def _draw(self, name: str) -> Rows:
        rng = self.key(self._numbers[name]).numpy()
        return np.sort(rng.choice(self.samples, self.each, replace=False, shuffle=False))

    def size(self, name: str) -> int:
        return self.each

    def __len__(self) -> int:
        return self.clients


def check_population(settings: PartitionSettings) -> None:
    if settings.clients > MAX_CLIENTS:
        raise InputError(f"partition.clients: the limit is {MAX_CLIENTS:,}")


def overlap(dataset: Dataset, settings: PartitionSettings, key: Key) -> Mapping[str, Rows]:
    """Each client draws its samples uniformly, whatever the others have drawn."""
    check_population(settings)
    samples, each = len(dataset.train), settings.samples_per_client
    if each > samples:
        raise InputError(f"partition.samples_per_client: {each} is more than the {samples} samples")
    if settings.local_test or settings.validation:
        raise InputError(
            "partition.kind: overlapping clients would train on each other's held-out samples. "
            "Remove partition.local_test and partition.validation."
        )
    return _Uniform(settings.clients, samples, each, key)
