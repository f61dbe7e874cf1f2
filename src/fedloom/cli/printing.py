"""What the commands ask, and what they print when they end."""

from collections import Counter
from typing import Any

import fedloom
from fedloom.data.questions import Question, flags
from fedloom.report.exact_fit import coefficient_rows, statement
from fedloom.report.text import REFERENCES, one_line, outcome, percent, printable, seconds, size

_MOST_SITES = 12


def ask(question: Question) -> dict[str, Any]:
    """The settings of the answer that the user picks. With no answer, the question is raised."""
    numbered = {str(number): answer for number, answer in enumerate(question.answers, 1)}
    print(printable(question.text))
    for number, answer in numbered.items():
        print(printable(f"  {number}. {answer}: {flags(question.answers[answer])}"))
    while True:
        try:
            reply = input(f"Choose from 1 to {len(numbered)}, or press Enter to stop: ").strip()
        except (EOFError, KeyboardInterrupt):
            reply = ""
        if not reply:
            raise question
        if reply in numbered:
            return dict(question.answers[numbered[reply]])


def conclude(finished: "fedloom.Run") -> None:
    for sentence in statement(finished.summary):
        print(one_line(sentence))
        if "coefficients" in finished.summary:
            print_table(coefficient_rows(finished.summary))
    _print_validation(finished.summary)
    for sentence in finished.summary.get("privacy_statement", ())[:1]:
        print(one_line(f"{sentence} The report has the whole privacy statement."))
    if finished.summary.get("missed"):
        counts = Counter(name for line in finished.metrics for name in line.get("missed", ()))
        for name, count in sorted(counts.items()):
            print(one_line(f"Site {name} missed {count} of {finished.summary['rounds']} rounds."))
    print(printable(f"{outcome(finished.summary)}\nReport: {finished.path / 'report.html'}"))


def _print_validation(summary: dict[str, Any]) -> None:
    from fedloom.data.prepare import NONE_HELD_OUT
    from fedloom.report.by_site import Sites
    from fedloom.report.threshold import threshold_rows, threshold_sentence

    if "by_site" in summary:
        names = (sites := Sites(summary)).shown(_MOST_SITES)
        count = len(sites.results)
        which = "Each site," if len(names) == count else f"{len(names)} of {count:,} sites, each"
        split = "training" if NONE_HELD_OUT in summary["notes"] else "test"
        print(f"{which} on its own {split} samples{', with 95% intervals' * sites.has_intervals}:")
        print_table(sites.rows(names))
    if "threshold" in summary:
        print(one_line(threshold_sentence(summary)))
        print_table(threshold_rows(summary))


def conclude_comparison(comparison: "fedloom.Comparison") -> None:
    if unseen := "leave_one_out" in comparison.summary:
        _print_unseen_sites(comparison.summary)
    for settings, cell in () if unseen else comparison.cells():
        heading = one_line(", ".join(f"{key}={value}" for key, value in settings.items()))
        print(heading and f"\n{heading}")
        _print_results(cell.summary)
        print(printable("\n".join(["", *cell.summary["verdict"], *cell.summary["notes"]])))
    print(printable(f"Report: {comparison.path / 'report.html'}"))


def _print_unseen_sites(summary: dict[str, Any]) -> None:
    from fedloom.report.unseen_sites import UnseenSites

    unseen = UnseenSites(summary)
    for metric in unseen.main:
        print(one_line(f"{metric.axis}, with 95% intervals:"))
        print_table(unseen.rows(metric, unseen.shown(_MOST_SITES)))
    print("\n".join(map(one_line, ["", *unseen.sentences(), *unseen.found["notes"]])))


def conclude_demo(demo: "fedloom.Comparison") -> None:
    from fedloom.tasks.metric import mean_of_known

    for need in demo.summary["demo"]:
        print(f"\n{need['title']} ({need['paper']}), by {need['metric']}")
        methods = need["methods"]
        print_table([[m["name"], percent(mean_of_known(m["values"])), m["cost"]] for m in methods])
        print("\n".join(need["verdict"]))
    print(printable(f"\nReport: {demo.path / 'report.html'}"))


def _print_results(summary: dict[str, Any]) -> None:
    # These load PyTorch, which --help does not wait for.
    from fedloom.report.metrics import Metrics, directions
    from fedloom.tasks.forms import WORST
    from fedloom.tasks.metric import mean_of_known

    metrics = Metrics(summary)
    needed = (metrics.by_key[need["metric"]] for need in summary.get("needs", {}).values())
    shown = list(dict.fromkeys((*metrics.brief, *needed)))
    short = {metrics.local: "Local", metrics.headline.in_form(WORST): "Worst client"}
    rows = [["Method", *(short.get(each, each.title) for each in shown), "Sent", "Time"]]
    for name, results in summary["methods"].items():
        means = (each.text(mean_of_known(results[each.key])) for each in shown)
        costs = (
            "n/a" if (mean := mean_of_known(results[key])) is None else in_words(mean)
            for key, in_words in (("bytes", size), ("seconds", seconds))
        )
        rows.append([name + " (reference)" * (results.get("role") in REFERENCES), *means, *costs])
    print_table(rows)
    if better := directions(shown):
        print(one_line(better))


def print_table(rows: list[list[str]]) -> None:
    rows = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
