"""A pooled profile from masked sums, so that no site's own is ever seen."""

import secrets
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.dataset import Array
from fedloom.data.profile import ColumnProfile, Profile, Variable, column_profile
from fedloom.engine.ledger import Ledger
from fedloom.engine.rounds import Engine, Progress
from fedloom.engine.topology import SERVER
from fedloom.errors import RunError
from fedloom.experiment.assemble import Given
from fedloom.experiment.description.pooled_columns import BINS, NAME, moments
from fedloom.experiment.description.profiles import Profiles, variables_of
from fedloom.experiment.file import read_experiment
from fedloom.experiment.hosts import Host, Launch
from fedloom.experiment.observer import Observer
from fedloom.experiment.settings import Experiment
from fedloom.keys import Key


def masked_profiles(
    host: Host, experiment: Experiment, given: Given, minimum: int, observer: Observer
) -> Profiles:
    assembly = host.assemble(read_experiment(experiment, {"method.name": NAME}), given)
    world, progress = replace(assembly.world, secret=Key(secrets.token_bytes(32))), Progress()
    described = variables_of(experiment, world.dataset)
    if experiment.data.split:
        observer.note("Under secure aggregation, only the training rows are described.")
    with tempfile.TemporaryDirectory(prefix="describe-") as folder:
        ledger = Ledger(world.topology, {}, lambda line: None)
        launch = Launch(assembly.experiment, world, Path(folder), ledger, observer)
        with host.engaged(launch) as (runtime, _):
            engine = Engine(world, runtime, progress, lambda line: None)
            for key in "counted", "binned":
                missed = engine.round().get("missed", ())
                if key not in (state := progress.states[SERVER].open().get("method", {})):
                    who = f" No answer came from {', '.join(missed)}." * bool(missed)
                    raise RunError(f"A masked description needs every site.{who}")
    every = zip(described, state["counted"], state["binned"], state["reach"], strict=True)
    rows, columns = state["counted"][0][0], [_column(*each, minimum) for each in every]
    pooled = Profile(rows=(rows, rows), columns=columns * (rows >= minimum))
    return Profiles(described, {}, pooled, masked_sites=len(world.clients.names))


def _column(
    variable: Variable, counted: Any, binned: Any, reach: tuple[float, float], minimum: int
) -> ColumnProfile:
    """From values that would give these counts."""
    rows, known, _, _, counts = counted
    if counts.sum() == known:
        values: Array = np.repeat(np.arange(len(counts)), counts)
    else:
        edges = np.linspace(*reach, BINS + 1)
        values = np.repeat((edges[1:] + edges[:-1]) / 2, binned)
    column = column_profile(
        np.append(values, [np.nan] * (rows - known)), variable.categories, minimum
    )
    mean, sd = moments(counted)
    exact = {"mean": mean, "sd": sd, "quantiles": {}}
    return column.model_copy(update=exact) if column.slices else column
