"""The page of a comparison, and that of a grid of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fedloom.report.blocks import Block, Code, Fold, Link, Page, Table, Verdict
from fedloom.report.changes import class_changes, overall_changes
from fedloom.report.classes import confusion, label_results
from fedloom.report.clients import split, spread_by_method
from fedloom.report.curves import Curve, learning_curves
from fedloom.report.findings import against_baseline, needs_table, rivals
from fedloom.report.graph import peers
from fedloom.report.masks import mask_results
from fedloom.report.metrics import Metric, Metrics, directions
from fedloom.report.panels import panels
from fedloom.report.records import Comparison, Entry
from fedloom.report.tables import Cell, results_table
from fedloom.report.targets import by_target, fit_by_method
from fedloom.report.text import setting
from fedloom.report.time import time_by_method
from fedloom.report.traffic import traffic_by_method


def comparison_page(comparison: Comparison) -> Page:
    summary, entries = comparison.summary, comparison.entries
    metrics, seeds = comparison.measured, len(summary["seeds"])
    others = [entry.name for entry in entries[1:]]
    title = ", ".join(others) if len(others) <= 3 else f"{len(others)} methods"
    subtitle = f"{seeds} seed{'s' * (seeds > 1)}"
    sections: list[tuple[str, Sequence[Block]]] = [
        ("", _verdict(comparison)),
        ("Claims", claims_table(summary.get("claims", []))),
    ]
    if ran := [entry for entry in entries if entry.runs]:
        first = ran[0].runs[0]
        subtitle = f"{first.setting}, {first.summary['rounds']:,} rounds, {subtitle}"
        # A variant may have data of its own, with other classes.
        alike = [e for e in ran if e.runs[0].summary["classes"] == first.summary["classes"]]
        matrices = [entry for entry in alike if entry.runs[0].has_matrix]
        sections += [
            ("Learning", _learning(ran, metrics)),
            ("Simulated time", time_by_method(ran, metrics, summary.get("target"))),
            ("Differences", _differences(entries, metrics)),
            ("Classes", class_changes(_single_models(entries), summary["classes"])),
            ("Predictions", [*fit_by_method(ran), *by_target(ran, metrics)]),
            ("Masks", mask_results(ran)),
            ("Clients", spread_by_method(ran, metrics)),
            ("Labels", [label_results(alike)] if first.by_label else []),
            ("Confusion", [confusion(matrices)] if matrices else []),
            ("Bytes", traffic_by_method(ran)),
            ("The split", split(first, f", for {ran[0].name} at seed {first.settings['seed']}")),
            ("Peers", peers(ran, metrics)),
            *(section for entry in _one_of_each_method(ran) for section in panels(entry)),
        ]
    sections += [
        ("Each method against its rivals", rivals(summary, metrics)),
        ("Notes", summary["notes"]),
        ("Failed runs", _failures(entries)),
        ("Tuning", _trials(entries, metrics.chosen)),
        ("Settings", _settings(comparison)),
    ]
    return Page(f"{title} against " * bool(others) + entries[0].name, subtitle, sections)


def grid_page(cells: Sequence[Cell], folders: Sequence[str]) -> Page:
    sections = [
        (
            _assignments(settings),
            [*_verdict(comparison), Link("The full report", f"{folder}/report.html")],
        )
        for (settings, comparison), folder in zip(cells, folders, strict=True)
    ]
    return Page("A grid of comparisons", f"Over {', '.join(cells[0][0])}", sections)


def _one_of_each_method(entries: Sequence[Entry]) -> list[Entry]:
    """An ablation would repeat a method's panels a dozen times. Each run's own report has them."""
    first = {entry.runs[0].named("method"): entry for entry in reversed(entries)}
    return [entry for entry in entries if entry in first.values()]


def _verdict(comparison: Comparison) -> list[Block]:
    summary = comparison.summary
    needs = needs_table(summary, comparison.measured)
    return [Verdict(summary["verdict"]), *needs, results_table([({}, comparison)])]


def _differences(entries: Sequence[Entry], metrics: Metrics) -> list[Block]:
    """A figure for each metric that methods are judged by. That of the chosen one is first."""
    baseline, *others = entries
    judged = {entry.name: against_baseline(entry.results, metrics)[0] for entry in others}
    shown = sorted({*judged.values()} or {metrics.chosen}, key=lambda m: m != metrics.chosen)
    plots = [
        overall_changes([baseline, *(e for e in others if m.local or judged[e.name] == m)], m)
        for m in shown
    ]
    return [plots[0], *(replace(plot, name=f"local-{plot.name}") for plot in plots[1:])]


def _single_models(entries: Sequence[Entry]) -> list[Entry]:
    """The baseline, and the methods that aim at every class of the whole test set."""
    return [e for e in entries if e is entries[0] or e.results.get("role") != "personalised"]


def claims_table(claims: list[dict[str, str]]) -> list[Block]:
    keys = "text", "measure", "published", "ours", "verdict"
    rows = [[claim[key] for key in keys] for claim in claims]
    header = ["Claim", "Metric", "Published", "Ours", "Verdict"]
    return [Table(header, rows, words=range(len(keys)))] if rows else []


def _learning(entries: Sequence[Entry], metrics: Metrics) -> list[Block]:
    blocks: list[Block] = []
    for metric in dict.fromkeys((metrics.chosen, metrics.headline)):
        curves = [Curve(entry.name, entry.index, metric.key, entry.runs) for entry in entries]
        blocks += learning_curves(metric, curves)
    return blocks


def _failures(entries: Sequence[Entry]) -> list[Block]:
    rows = [
        [entry.name, str(seed), message]
        for entry in entries
        for seed, message in entry.results["failed"].items()
    ]
    return [Table(["Method", "Seed", "What happened"], rows, words=(0, 2))] if rows else []


def _trials(entries: Sequence[Entry], metric: Metric) -> list[Block]:
    rows = [
        [
            entry.name,
            _assignments(trial["settings"]),
            "failed" if trial["validation"] is None else metric.cell(trial["validation"]),
            str(trial["seeds"]),
            "chosen" * (trial["settings"] == entry.results["tuned"]),
        ]
        for entry in entries
        for trial in entry.results["trials"]
    ]
    header = ["Method", "Trial", metric.label, "Seeds", ""]
    caption = f"Trials are scored on validation data. {directions([metric])}".strip()
    return [Table(header, rows, caption, (0, 1, 4))] if rows else []


def _settings(comparison: Comparison) -> list[Block]:
    differences, entries = comparison.summary["differences"], comparison.entries
    rows = []
    for entry in entries:
        own = {key: values.get(entry.name) for key, values in differences.items()}
        rows.append([entry.name, _assignments({k: v for k, v in own.items() if v is not None})])
    caption = "Every setting in which the methods differ."
    table = Table(["Method", "Settings"], rows, caption, (0, 1))
    files = [
        Fold(f"experiment.toml of {entry.name}", Code(entry.runs[0].file))
        for entry in entries
        if entry.runs
    ]
    return [table if differences else "The methods differ in no setting.", *files]


def _assignments(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {setting(value)}" for key, value in settings.items())
