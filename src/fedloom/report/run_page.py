"""The page of one run."""

from fedloom.data.prepare import NONE_HELD_OUT
from fedloom.report.blocks import Block, Code, Fold, Page, Table, Verdict
from fedloom.report.classes import class_results, confusion, weak_classes
from fedloom.report.clients import client_spread, split
from fedloom.report.course import remarks
from fedloom.report.curves import Curve, learning_curves
from fedloom.report.description_page import site_checks
from fedloom.report.exact_fit import statement
from fedloom.report.forest import coefficients
from fedloom.report.graph import peers
from fedloom.report.masks import mask_results
from fedloom.report.metrics import Metric, directions
from fedloom.report.panels import panels
from fedloom.report.persistence import persistence_table
from fedloom.report.records import Entry, Record
from fedloom.report.survival_curves import survival_curves
from fedloom.report.targets import by_target, run_fit
from fedloom.report.text import duration, outcome, seconds, size
from fedloom.report.threshold import threshold
from fedloom.report.time import run_time
from fedloom.report.traffic import run_traffic
from fedloom.report.validation import calibration, site_results


def run_page(run: Record) -> Page:
    summary, metrics, alone = run.summary, run.measured, Entry("", 0, {}, [run])
    cells = {metric.label: metric.cell(summary.get(metric.key)) for metric in metrics.every}
    cells |= {"Bytes": size(summary["bytes"]["total"]), "Time": duration(summary["seconds"])}
    if transfer := summary.get("transfer_seconds"):
        cells["Estimated time to send"] = seconds(transfer["total"])
    table = Table(list(cells), [list(cells.values())], directions(metrics.every), words=())
    facts = (
        f"{summary['parameters']:,} parameters. Trainer: {summary['trainer']}. "
        f"Device: {summary['device']}. Fingerprint: {summary['fingerprint']}"
    )
    return Page(
        run.named("method"),
        f"{run.setting}, seed {run.settings['seed']}",
        [
            ("", [_verdict(run), table]),
            ("Privacy statement", summary.get("privacy_statement", [])),
            ("Coefficients", coefficients(summary)),
            ("Survival", survival_curves(summary)),
            ("Against persistence", persistence_table(summary, metrics)),
            ("Masks", mask_results([alone])),
            ("Each site", site_results(run)),
            ("Missing and odd values", site_checks(summary)),
            ("Calibration", calibration(run)),
            ("Decision threshold", threshold(summary)),
            ("Learning", [] if "exact_fit" in summary else _learning(run)),
            ("Simulated time", run_time(run)),
            ("Classes", [*class_results(run), *weak_classes(run)]),
            ("Predictions", [*run_fit(run), *by_target([alone], metrics)]),
            ("Clients", client_spread(run)),
            ("Confusion", [confusion([alone])] if run.has_matrix else []),
            ("Bytes", run_traffic(run)),
            ("The split", split(run)),
            ("Peers", peers([alone], metrics)),
            *panels(alone),
            ("Notes", summary["notes"]),
            ("Settings", [facts, Fold("experiment.toml", Code(run.file))]),
        ],
    )


def _verdict(run: Record) -> Verdict:
    summary, headline = run.summary, run.measured.headline
    sentences = [outcome(summary | {"metric": headline.key})]
    if (metric := run.measured.chosen) != headline:
        sentences.insert(0, f"{metric.title}: {metric.text(summary.get(metric.key))}.")
    if (rounds := summary.get("averaged_rounds", ()))[1:]:
        sentences.append(
            f"The metrics are means of {len(rounds)} evaluations, from round {rounds[0]} to "
            f"{rounds[-1]}."
        )
    sentences += remarks(summary)
    if privacy := summary.get("privacy"):
        epsilon, level = privacy["epsilon"], privacy.get("level", "client").title()
        bound = "no bound on ε" if epsilon is None else f"ε = {epsilon:.3g}"
        terms = f"clipping at {privacy['clip']:g}"
        if "noise" in privacy:
            rate = f"a sampling rate of {privacy['sampling_rate']:.3g}"
            terms = f"noise {privacy['noise']:.3g}, {terms} and {rate}"
        bound += f" at δ = {privacy['delta']:g}"
        sentences.append(f"{level}-level differential privacy: {bound}, with {terms}.")
    if withheld := summary.get("secure_aggregation", {}).get("withheld"):
        sentences.append(f"Rounds in which a masked sum was not released: {withheld:,}.")
    if receipt := run.receipt:
        sentences += receipt["statement"]
    if summary["left_out"]:
        sentences.append(f"Clients' results left out for NaN or infinity: {summary['left_out']:,}.")
    if summary.get("missed"):
        sentences.append(f"Times that a site missed a round: {summary['missed']:,}.")
    sentences += [NONE_HELD_OUT] * (NONE_HELD_OUT in summary["notes"])
    if exact := statement(summary):
        return Verdict([*exact, *sentences])
    sentences.append("This is one seed. To tell a difference from noise, use fedloom compare.")
    return Verdict(sentences)


def _learning(run: Record) -> list[Block]:
    """Shares are drawn together. Any other metric has a plot of its own, with its local form."""
    metrics, blocks, plots = run.measured, list[Block](), dict[str, list[Metric]]()
    for metric in metrics.brief:
        if metric.share or metric.name in (metrics.headline.name, metrics.chosen.name):
            plots.setdefault("%" if metric.share else metric.name, []).append(metric)
    for first, *others in plots.values():
        curves = [Curve(m.title, index, m.key, [run]) for index, m in enumerate((first, *others))]
        if first == metrics.headline:
            curves.append(Curve("Backdoor success", len(curves), "backdoor_success", [run]))
        blocks += learning_curves(first, curves, "Test result, %" * first.share)
    return blocks
