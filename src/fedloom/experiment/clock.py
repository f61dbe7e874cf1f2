"""From the ``[clock]`` table to a run's devices, and from its timeline to its results."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.labels import fold
from fedloom.data.settings import DataSettings
from fedloom.engine.devices import ClockSettings, Device
from fedloom.engine.timeline import Timeline
from fedloom.engine.world import World
from fedloom.errors import InputError
from fedloom.experiment.settings import Experiment
from fedloom.partitions.clients import find_clients
from fedloom.settings import parse, suggest

_GROUPS, _MOST_NAMED = 5, 1000


def with_devices_read(
    clock: ClockSettings, roster: tuple[str, ...]
) -> tuple[ClockSettings, list[str]]:
    """The file's rows take its place, so that the run's record holds them. With notes."""
    if not isinstance(clock.devices, str):
        return clock, []
    # pandas is slow to import, and most runs do without it.
    from fedloom.data.tables.numbers import Numbers
    from fedloom.data.tables.read import read_table

    if not (path := Path(clock.devices)).is_file():
        raise InputError(f"clock.devices: there is no file {path}")
    known, plain = ["client", *Device.model_fields], DataSettings(schema={"dtype": "float64"})  # type: ignore[arg-type]
    table = read_table(path, plain, known, training=True)
    columns = {own: key for key in known if (own := table.get(key))}
    unused = {name: suggest(name, known) for name in table.columns if name not in columns}
    notes = [f"clock.devices: the column '{n}' is not used. {hint}" for n, hint in unused.items()]
    if "client" not in columns.values() or len(columns) < 2:
        raise InputError(
            f"clock.devices: {path} needs the column client, and any of {', '.join(known[1:])}"
            + "".join(f". For '{name}': {hint}" for name, hint in list(unused.items())[:1])
        )
    listed, numbers = table.text(table.get("client") or ""), Numbers(table, plain, training=True)
    for name in (name for name, key in columns.items() if key != "client"):
        numbers.add(name)
    values = {columns[name]: own.tolist() for name, own in numbers.values().items()}
    # A spreadsheet may have saved the client 7 as 7.0.
    numbered = {f"{name}.0": name for name in roster if name.isdigit()} | {n: n for n in roster}
    listed, devices = [numbered.get(name, name) for name in listed], dict[str, Device]()
    for row, name in enumerate(find_clients(f"clock.devices: {path}", listed, roster)):
        if name in devices:
            raise InputError(f"clock.devices: {table.place(row)} lists client '{name}' again")
        given = {key: own[row] for key, own in values.items() if not math.isnan(own[row])}
        try:
            devices[name] = parse(Device, given)
        except InputError as error:
            raise InputError(f"clock.devices: {table.place(row)}, {error}") from None
    return clock.model_copy(update={"devices": devices}), notes


def review_clock(experiment: Experiment, world: World) -> list[str]:
    """Refuses what cannot go with the clock, and says what population was drawn."""
    if (devices := world.devices) is None:
        return []
    clock, method = devices.clock, world.method
    name, key = type(method).__name__, "deadline" if clock.deadline else "over_selection"
    if method.asynchronous and not world.topology.children.get(world.topology.server or ""):
        raise InputError(f"method.name: {name} is asynchronous, so it needs a server with clients")
    if clock.leaves_out and method.asynchronous:
        raise InputError(
            f"clock.{key}: this is for synchronous methods, and {name} waits for nobody"
        )
    if clock.leaves_out and not (world.topology.parents and method.needs_network):
        raise InputError(f"clock.{key}: {name} has no server that could go on without stragglers")
    record_level = experiment.privacy and experiment.privacy.level == "record"
    if method.asynchronous or clock.leaves_out:
        cause = f"{name} is asynchronous" if method.asynchronous else f"clock.{key} is set"
        if experiment.secure_aggregation:
            raise InputError(
                f"secure_aggregation: masks cancel only in a fixed cohort, and {cause}"
            )
        if experiment.privacy and (not record_level or experiment.privacy.epsilon):
            raise InputError(
                f"privacy: this budget is planned for a fixed rate of taking part, and {cause}. "
                'Use level = "record" with a fixed noise.'
            )
    speeds, links = (np.quantile(each, [0.1, 0.9]) for each in (devices.speed, devices.up))
    notes = [
        f"Time is simulated. The middle 80% of the devices train on {speeds[0]:.3g} to "
        f"{speeds[1]:.3g} samples a second, and upload at {links[0]:.3g} to {links[1]:.3g} Mbit/s."
    ]
    if isinstance(clock.devices, dict):
        listed = set(map(fold, clock.devices))
        if others := sum(fold(name) not in listed for name in world.clients.names):
            notes.append(f"clock.devices lacks {others:,} of the clients, so theirs are drawn.")
    if clock.over_selection and (world.cohort_size or math.inf) >= len(world.clients.names):
        notes.append(
            "There are no further clients to draw, so a round uses the first "
            f"{world.share_needed:.0%} of all that answer."
        )
    return notes


def time_results(
    world: World, timeline: Timeline
) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """For the summary and the details, and notes."""
    assert world.devices is not None
    counts, devices, names = timeline.counts, world.devices, world.clients.names
    used, late = (np.array([counts[k].get(n, 0) for n in names]) for k in ("used", "left_out"))
    stale = sorted((int(age), count) for age, count in counts["staleness"].items())
    summary: dict[str, Any] = {"simulated_seconds": timeline.elapsed, "stragglers": int(late.sum())}
    if world.method.asynchronous and stale:
        summary["staleness"] = sum(age * n for age, n in stale) / sum(n for _, n in stale)
    groups = np.array_split(np.argsort(devices.speed, kind="stable"), min(_GROUPS, len(names)))
    most = np.argsort(-late, kind="stable")[:_MOST_NAMED]
    details = {
        "staleness": stale * world.method.asynchronous,
        "by_speed": [
            {
                "speeds": [devices.speed[own[0]], devices.speed[own[-1]]],
                "clients": len(own),
                "used": int(used[own].sum()),
                "left_out": int(late[own].sum()),
                "never_used": int((used[own] == 0).sum()),
            }
            for own in groups
        ],
        "left_out": {names[i]: [int(late[i]), int(used[i])] for i in most if late[i]},
    }
    notes = []
    if late.any() and not used.any():
        notes.append("Warning: no client met clock.deadline, so nothing was learnt. Raise it.")
    elif lost := int(((late > 0) & (used == 0)).sum()):
        notes.append(
            f"{lost:,} of the clients were stragglers whenever they were drawn, so the model has "
            "learnt nothing from their data."
        )
    return summary, {"clock": details}, notes
