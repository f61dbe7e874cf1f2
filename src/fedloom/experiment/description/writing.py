"""A description's folder, and the short one that a run's summary has."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.dataset import Array, Dataset
from fedloom.data.profile import DIGITS, QUANTILES, ColumnProfile, Profile, Variable
from fedloom.errors import InputError
from fedloom.experiment.clients import partition_of
from fedloom.experiment.description.findings import findings, missing_shares
from fedloom.experiment.description.profiles import (
    Profiles,
    local_profiles,
    mass,
    middle,
    moments,
    quantiles,
)
from fedloom.experiment.file import read_experiment
from fedloom.experiment.folder import claimed
from fedloom.experiment.inventory import Inventory
from fedloom.experiment.settings import Experiment
from fedloom.notebook import Reported
from fedloom.partitions.clients import Clients

FORMAT, MARK = 1, "fedloom_description_format"
MINIMUM = 5
_BINS = 16
_MOST_IN_A_RUN = 25, 100
"""Sites and columns. Past these, a run leaves the checks to `describe`."""


@dataclass(frozen=True)
class Description(Reported):
    path: Path
    summary: dict[str, Any] = field(repr=False)
    """The content of ``summary.json``."""


def to_describe(experiment: Experiment) -> Experiment:
    """Only what decides who has which rows, with none held out."""
    full = experiment.table(defaults=False)
    kept = "seed", "task", "data", "partition", "sites", "secure_aggregation"
    table: dict[str, Any] = {key: full[key] for key in kept if key in full}
    table.get("data", {}).pop("test_group", None)
    whole = {"data.test_share": 0, "partition.validation": 0, "partition.local_test": 0}
    exact = {"data.schema.dtype": "float64"} if experiment.data.declared.columns else {}
    kind = {"partition.kind": "group"} if partition_of(experiment).kind == "group" else {}
    return read_experiment(table, whole | exact | kind)


def write_description(profiles: Profiles, minimum: int, out: Path) -> Description:
    if not profiles.pooled.columns:
        raise InputError(
            f"--minimum: no site has {minimum} rows, so all would be hidden. Choose larger sites "
            "in data.group, or a lower minimum."
        )
    small = [name for name, site in profiles.sites.items() if not site.columns]
    told = sum(site.rows[0] for site in profiles.sites.values() if site.columns)
    summary = {
        MARK: FORMAT,
        "minimum": minimum,
        "rows": profiles.pooled.rows[0],
        "sites": {name: site.rows[0] for name, site in profiles.sites.items() if site.columns},
        "small_sites": small,
        "small_sites_pooled": bool(small) and profiles.pooled.rows[0] > told,
        **({"masked_sites": profiles.masked_sites} if profiles.masked_sites else {}),
        "findings": [each._asdict() for each in findings(profiles)],
        "columns": {each.name: _column(profiles, n) for n, each in enumerate(profiles.variables)},
    }
    text = json.dumps(summary, ensure_ascii=False)
    with claimed(out, MARK, FORMAT):
        Inventory(out).remove("report.html", "figures")
        Inventory(out).write({"summary.json": text})
    return Description(out, json.loads(text))


def site_checks(experiment: Experiment, dataset: Dataset, clients: Clients) -> dict[str, Any]:
    """For the summary of a run on a few sites' tables, if anything is missing or odd."""
    sizes = len(clients.names), len(dataset.schema.columns or ())
    suits = all(1 < size <= most for size, most in zip(sizes, _MOST_IN_A_RUN, strict=True))
    private = experiment.privacy or experiment.secure_aggregation
    if private or experiment.partition.kind != "group" or not (suits and dataset.train):
        return {}
    profiles = local_profiles(experiment, dataset, clients, MINIMUM)
    found, shares = findings(profiles), missing_shares(profiles)
    if not found and not any(map(any, shares.values())):
        return {}
    names = [each.name for each in profiles.variables]
    missing = {site: dict(zip(names, own, strict=True)) for site, own in shares.items()}
    return {"site_checks": {"findings": [each._asdict() for each in found], "missing": missing}}


def _column(profiles: Profiles, place: int) -> dict[str, Any]:
    variable, pooled = profiles.variables[place], profiles.pooled.columns[place]
    edges = _edges(pooled) if pooled.slices else None
    used = [n for n, count in enumerate(pooled.counts or ()) if count[1]]

    def figures(profile: Profile) -> dict[str, Any]:
        return _figures(variable, profile.columns[place], profile.rows[0], used, edges)

    return {
        "outcome": variable.outcome,
        **({} if edges is None else {"bin_edges": edges.tolist()}),
        "pooled": figures(profiles.pooled),
        "sites": {name: figures(site) for name, site in profiles.sites.items() if site.columns},
    }


def _edges(pooled: ColumnProfile) -> Array:
    low, high = quantiles(pooled, (0.005, 0.995))
    return np.histogram_bin_edges([low, high], _BINS)


def _figures(
    variable: Variable, column: ColumnProfile, rows: int, used: list[int], edges: Array | None
) -> dict[str, Any]:
    """A hidden count is a pair, of the least and the most that it can be."""

    def told(count: tuple[int, int]) -> int | tuple[int, int]:
        return count if count[0] < count[1] else count[0]

    figures: dict[str, Any] = {"count": told(column.known), "missing": told(column.missing)}
    figures["missing_share"] = middle(column.missing) / rows
    values, weights = mass(column)
    if column.counts and edges is None:
        names = variable.categories or DIGITS
        figures["counts"] = {names[n]: told(column.counts[n]) for n in used}
        figures["shares"] = {
            names[n]: middle(column.counts[n]) / max(1, weights.sum()) for n in used
        }
    if variable.categories is None and len(values):
        figures["mean"], figures["sd"] = moments(column)
        estimates = zip(map(str, QUANTILES), quantiles(column, QUANTILES).tolist(), strict=True)
        figures["quantiles"] = dict(estimates) | column.quantiles
        figures["exact_quantiles"] = list(column.quantiles)
        if edges is not None:
            counts = np.histogram(values.clip(edges[0], edges[-1]), edges, weights=weights)[0]
            figures["histogram"] = (counts / counts.sum()).tolist()
    return figures
