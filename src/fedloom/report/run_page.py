"""The page of one run."""

from fedloom.report.blocks import Block, Code, Fold, Page, Table, Verdict
from fedloom.report.classes import class_results, confusion, weak_classes
from fedloom.report.clients import client_spread, split
from fedloom.report.curves import Curve, learning_curves
from fedloom.report.graph import peers
from fedloom.report.metrics import (
    ACCURACY,
    LOCAL,
    METRICS,
    WORST,
    Metric,
    hundredths,
)
from fedloom.report.panels import panels
from fedloom.report.records import Entry, Record
from fedloom.report.text import duration, outcome, percent, seconds, size
from fedloom.report.traffic import run_traffic


def run_page(run: Record) -> Page:
    summary, alone = run.summary, Entry("", 0, {}, [run])
    figures = {metric.label: hundredths(summary.get(key)) for key, metric in METRICS.items()}
    figures |= {"Bytes": size(summary["bytes"]["total"]), "Time": duration(summary["seconds"])}
    if transfer := summary.get("transfer_seconds"):
        figures["Estimated time to send"] = seconds(transfer["total"])
    facts = (
        f"{summary['parameters']:,} parameters. Trainer: {summary['trainer']}. "
        f"Device: {summary['device']}. Fingerprint: {summary['fingerprint']}"
    )
    return Page(
        run.named("method"),
        f"{run.setting}, seed {run.settings['seed']}",
        [
            ("", [_verdict(run), Table(list(figures), [list(figures.values())], words=())]),
            ("Learning", [_learning(run)] if run.metrics else []),
            ("Classes", [*class_results(run), *weak_classes(run)]),
            ("Clients", client_spread(run)),
            ("Confusion", [] if run.multi_label else [confusion([alone])]),
            ("Bytes", run_traffic(run)),
            ("The split", split(run)),
            ("Peers", peers([alone])),
            *panels(alone),
            ("Notes", summary["notes"]),
            ("Settings", [facts, Fold("experiment.toml", Code(run.file))]),
        ],
    )


def _verdict(run: Record) -> Verdict:
    summary, sentences = run.summary, [outcome(run.summary)]
    if (metric := _metric(run)) is not ACCURACY:
        sentences.insert(0, f"{metric.title}: {percent(summary.get(metric.key))}.")
    if privacy := summary.get("privacy"):
        epsilon = privacy["epsilon"]
        sentences.append(
            "Client-level differential privacy: "
            + ("no bound on ε" if epsilon is None else f"ε = {epsilon:.3g}")
            + f" at δ = {privacy['delta']:g}, with noise {privacy['noise']:.3g}, clipping at "
            f"{privacy['clip']:g} and a sampling rate of {privacy['sampling_rate']:.3g}."
        )
    if receipt := run.receipt:
        sentences += receipt["statement"]
    if summary["left_out"]:
        sentences.append(f"Clients' results left out for NaN or infinity: {summary['left_out']:,}.")
    if summary.get("missed"):
        sentences.append(f"Times that a site missed a round: {summary['missed']:,}.")
    sentences.append("This is one seed. To tell a difference from noise, use fedloom compare.")
    return Verdict(sentences)


def _learning(run: Record) -> Block:
    shown = enumerate(dict.fromkeys((ACCURACY, LOCAL, WORST, _metric(run))))
    curves = [Curve(metric.title, index, metric.key, [run]) for index, metric in shown]
    curves.append(Curve("Backdoor success", len(curves), "backdoor_success", [run]))
    return learning_curves("accuracy", [c for c in curves if len(c.points()[0])], "Test result, %")


def _metric(run: Record) -> Metric:
    return METRICS[run.settings["evaluate"].get("metric", "accuracy")]
