"""Results against simulated time, staleness, and the clients that were left out."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedloom.report.blocks import Block, Fold, Plot, Table
from fedloom.report.curves import Curve
from fedloom.report.metrics import Metric, Metrics
from fedloom.report.records import Entry, Record, numbers
from fedloom.report.style import GREY, fit_scale, legend, look, page_width, widen_scale
from fedloom.report.text import percent, seconds

_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
_MOST_NAMED, _MOST_BARS = 30, 60


def run_time(run: Record) -> list[Block]:
    if not (clock := run.details.get("clock")):
        return []
    metric = run.measured.chosen
    blocks: list[Block] = [*_curves(metric, [Curve(metric.title, 0, metric.key, [run])], None)]
    if total := sum(each["used"] for each in clock["by_speed"]):
        rows = [
            [
                " to ".join(
                    dict.fromkeys(
                        f"{speed:,.3g}" if speed < 999 else f"{speed:,.0f}"
                        for speed in each["speeds"]
                    )
                ),
                *(f"{each[key]:,}" for key in ("clients", "used")),
                percent(each["used"] / total),
                *(f"{each[key]:,}" for key in ("left_out", "never_used")),
            ]
            for each in clock["by_speed"]
        ]
        header = ["Samples a second", "Clients", "Uploads used", "Share", "Left out", "Never used"]
        caption = "Clients by their devices' speed. A model leans towards those that it hears most."
        blocks.append(Table(header, rows, caption))
    if late := list(clock["left_out"].items())[:_MOST_NAMED]:
        rows = [[name, *map(str, counts)] for name, counts in late]
        table = Table(["Client", "Times left out", "Uploads used"], rows)
        blocks.append(Fold("The stragglers that were left out most often", table))
    if clock["staleness"]:
        blocks.append(_staleness(clock["staleness"], run.summary["staleness"]))
    return blocks


def time_by_method(entries: Sequence[Entry], metrics: Metrics, target: float | None) -> list[Block]:
    if target is None:
        return []
    metric, timed = metrics.chosen, [e for e in entries if "seconds_to_target" in e.results]
    rows = []
    for entry in timed:
        times, seeds = entry.values("seconds_to_target"), len(entry.results["runs"])
        span = f" ({seconds(min(times))} to {seconds(max(times))})" if times[1:] else ""
        stale = entry.values("staleness")
        rows.append(
            [
                entry.name,
                seconds(fmean(times)) + span if times else "never",
                f"{len(times)} of {seeds}",
                seconds(fmean(entry.values("simulated_seconds"))),
                f"{fmean(stale):.1f}" if stale else "",
                f"{fmean(entry.values('stragglers')):,.0f}",
            ]
        )
    header = ["Method", "To the target", "Seeds", "In all", "Staleness", "Stragglers left out"]
    caption = (
        f"Simulated time to the first evaluation with {metric.words} {metric.text(target)}: the "
        "mean and the range over the seeds that reach it. Staleness is in rounds."
    )
    curves = [Curve(entry.name, entry.index, metric.key, entry.runs) for entry in timed]
    return [*_curves(metric, curves, target), Table(header, rows, caption)]


def _curves(metric: Metric, curves: Sequence[Curve], target: float | None) -> list[Plot]:
    """Each seed has times of its own, so each has a line."""
    ends = [run.summary["simulated_seconds"] for curve in curves for run in curve.runs]
    unit, length = next((each for each in _UNITS if max(ends) >= 3 * each[1]), _UNITS[-1])
    figure = Figure(figsize=(page_width(), 3.2))
    axes, handles = figure.subplots(), []
    data: list[Sequence[Any]] = [["curve", "seed", "simulated_seconds", metric.key]]
    for curve in curves:
        for place, run in enumerate(curve.runs):
            lines = (
                each for each in (*run.metrics, run.summary) if each.get(curve.key) is not None
            )
            points = list(dict.fromkeys((e["simulated_seconds"], e[curve.key]) for e in lines))
            data += [[curve.name, run.settings["seed"], *point] for point in points]
            times, values = numbers(points).reshape(-1, 2).T
            faint: Any = {"alpha": 0.35, "marker": "", "linewidth": 0.8} if place else {}
            style = look(curve.index) | {"markevery": max(1, len(points) // 6)} | faint
            handles += axes.plot(times / length, metric.scale * values, **style)[: not place]
    if target is not None:
        axes.axhline(metric.scale * target, color=GREY, linewidth=0.8, linestyle=":")
    if not metric.share:
        fit_scale(axes, "y", numbers(row[3] for row in data[1:]))
    axes.set(xlabel=f"Simulated {unit}", ylabel=metric.axis)
    if max(ends) > 8 * min(ends) > 0:
        widen_scale(axes, "x", "log")
    else:
        axes.set_xlim(0, None)
    axes.grid(axis="y")
    legend(figure, handles, [curve.name for curve in curves])
    caption = (
        "Test results against simulated time.",
        "The first seed is drawn in full, and the others faintly."
        * any(c.runs[1:] for c in curves),
        "The dotted line is the target." * (target is not None),
    )
    return [Plot("time", figure, " ".join(filter(None, caption)), data)] if data[1:] else []


def _staleness(counts: list[list[int]], mean: float) -> Plot:
    ages, uploads = np.array(counts).T
    figure = Figure(figsize=(page_width(), 2.2))
    axes, width = figure.subplots(), 1 + ages.max() // _MOST_BARS
    edges = np.arange(0, ages.max() + width + 1, width) - 0.5
    axes.hist(ages, edges.tolist(), weights=uploads, color=look(0)["color"], rwidth=0.9)
    axes.set(xlabel="Staleness, rounds", ylabel="Uploads")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    caption = f"The rounds from a client's start to its upload's use. The mean is {mean:.1f}."
    return Plot("staleness", figure, caption, [["staleness", "uploads"], *counts])
