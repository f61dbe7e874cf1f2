"""The sites' profiles, from data on this machine, and a pooled one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedloom.data.dataset import Array, Dataset
from fedloom.data.labels import rows_by_name
from fedloom.data.profile import (
    MOST_SLICES,
    ColumnProfile,
    Count,
    Profile,
    Variable,
    cells,
    column_profile,
    distinct_splits,
    profile_of,
    variables,
)
from fedloom.experiment.settings import Experiment
from fedloom.partitions.clients import Clients

_COVER = 3
"""A pooled count is exact only if none, or at least this many, of its parts are hidden."""


@dataclass(frozen=True)
class Profiles:
    variables: list[Variable]
    sites: dict[str, Profile]
    pooled: Profile
    masked_sites: int = 0
    """Those that are in the pooled profile, under secure aggregation."""


def variables_of(experiment: Experiment, dataset: Dataset) -> list[Variable]:
    return variables(dataset.schema, *experiment.data.labels[:1])


def local_profiles(
    experiment: Experiment, dataset: Dataset, clients: Clients, minimum: int
) -> Profiles:
    """Groups are described with all their rows, and other clients by their training samples."""
    described = variables_of(experiment, dataset)
    splits, rows = [dataset.train], clients.train
    if experiment.partition.kind == "group":
        splits = [split for split in distinct_splits(dataset) if split.groups is not None]
        rows = rows_by_name(np.concatenate([np.asarray(split.groups) for split in splits]))
    every = cells(splits, dataset.schema)
    own = {name: every[rows[name]] for name in clients.names}
    sites = {name: profile_of(values, described, minimum) for name, values in own.items()}
    pooled = _sharpened(merged(described, sites), described, sites, own, minimum)
    return Profiles(described, sites, pooled)


def merged(described: Sequence[Variable], sites: Mapping[str, Profile]) -> Profile:
    """From the profiles alone. It leaves out the sites that are too small to have one."""
    told = [site for site in sites.values() if site.columns]
    if not told:
        return Profile(rows=(0, 0), columns=[])
    columns = [_merged([site.columns[n] for site in told]) for n in range(len(described))]
    return Profile(rows=_total([site.rows for site in told]), columns=columns)


def middle(count: Count) -> float:
    return sum(count) / 2


def mass(column: ColumnProfile) -> tuple[Array, Array]:
    """A column of numbers as values in order, and the rows that each stands for."""
    if column.counts is None:
        slices = np.array(column.slices)
        return slices, np.full(len(slices), middle(column.known) / max(1, len(slices)))
    weights = np.array(list(map(middle, column.counts)))
    return weights.nonzero()[0].astype(float), weights[weights > 0]


def moments(column: ColumnProfile) -> tuple[float, float]:
    """The mean and the standard deviation of a column that has some `mass`."""
    if column.mean is not None and column.sd is not None:
        return column.mean, column.sd
    values, weights = mass(column)
    mean = float(np.average(values, weights=weights))
    return mean, float(weights @ (values - mean) ** 2 / max(1, weights.sum() - 1)) ** 0.5


def quantiles(column: ColumnProfile, shares: Sequence[float]) -> Array:
    values, weights = mass(column)
    if column.counts is not None:
        return np.asarray(np.quantile(values, shares, weights=weights, method="inverted_cdf"))
    return _between(values, weights, np.array(shares))


def _between(values: Array, weights: Array, shares: Array) -> Array:
    """A slice's mean stands at the middle of its ranks."""
    return np.asarray(np.interp(shares, (weights.cumsum() - weights / 2) / weights.sum(), values))


def _total(counts: Sequence[Count]) -> Count:
    return sum(low for low, _ in counts), sum(high for _, high in counts)


def _merged(columns: Sequence[ColumnProfile]) -> ColumnProfile:
    missing, known = _total([c.missing for c in columns]), _total([c.known for c in columns])
    pooled = ColumnProfile(missing=missing, known=known)
    if not (told := [column for column in columns if column.counts or column.slices]):
        return pooled
    if not any(column.slices for column in told):
        counts = zip(*(column.counts or () for column in told), strict=True)
        return pooled.model_copy(update={"counts": list(map(_total, counts))})
    values, weights = (np.concatenate(each) for each in zip(*map(mass, told), strict=True))
    sizes = np.array([mass(column)[1].sum() for column in told])
    means, sds = np.array(list(map(moments, told))).T
    mean = float(np.average(means, weights=sizes))
    squares = (sizes - 1) @ sds**2 + sizes @ (means - mean) ** 2
    # Each new slice is the mean of an equal share of the sites' slices.
    order, count = values.argsort(), min(MOST_SLICES, len(values))
    ranks = np.append(0, weights[order].cumsum())
    sums = np.append(0, ((values - mean) * weights)[order].cumsum())
    ends = np.linspace(0, ranks[-1], count + 1)
    slices = mean + np.diff(np.interp(ends, ranks, sums)) / np.diff(ends)
    sd = float(squares / max(1, sizes.sum() - 1)) ** 0.5
    return pooled.model_copy(update={"mean": mean, "sd": sd, "slices": slices.tolist()})


def _sharpened(
    pooled: Profile,
    described: Sequence[Variable],
    sites: Mapping[str, Profile],
    own: Mapping[str, Array],
    minimum: int,
) -> Profile:
    """With all rows at hand, pooled figures are exact wherever subtraction shows nothing hidden."""
    told = [site for site in sites.values() if site.columns]
    small = [name for name, site in sites.items() if not site.columns]
    covered = len(small) >= _COVER and sum(len(own[name]) for name in small) >= minimum
    if not told:
        return pooled
    every = np.concatenate([own[name] for name in sites if covered or name not in small])

    def sharp(exact: Count, parts: Sequence[Count]) -> Count:
        hiding = sum(low != high for low, high in parts)
        return exact if covered or not 0 < hiding < _COVER else _total(parts)

    columns = []
    for n, (variable, blurred) in enumerate(zip(described, pooled.columns, strict=True)):
        parts = [site.columns[n] for site in told]
        exact = column_profile(every[:, n], variable.categories, minimum)
        silent = sum(not (c.counts or c.slices) and c.known[1] > 0 for c in parts)
        if not covered and (0 < silent < _COVER or bool(exact.counts) != bool(blurred.counts)):
            columns.append(blurred)
            continue
        counted = zip(exact.counts or (), *(c.counts for c in parts if c.counts), strict=False)
        update = {
            "missing": sharp(exact.missing, [c.missing for c in parts]),
            "known": sharp(exact.known, [c.known for c in parts]),
            "counts": exact.counts and [sharp(first, rest) for first, *rest in counted],
        }
        columns.append(exact.model_copy(update=update))
    return Profile(rows=(len(every), len(every)), columns=columns)
