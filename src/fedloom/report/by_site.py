"""Each site's own results, in words and as a table. The terminal and the page share them."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.report.metrics import Metric, Metrics

Result = Mapping[str, Any]
"""A site's entry in the summary's ``by_site``."""
_MOST_WARNINGS = 5
_MARKS = {"clear": "far worse", "far_below": "may be far worse"}


class Sites:
    def __init__(self, summary: Mapping[str, Any]) -> None:
        found, known = summary["by_site"], Metrics(summary).by_key
        self.results: dict[str, Result] = found["sites"]
        self.pooled: Result = found["pooled"]
        self.pooled_name = "Pooled" if found["pooled_as"] == "all samples" else "Mean of sites"
        self.metrics = [known.get(name, Metric(name)) for name in self.pooled["metrics"]]
        self.warnings: Sequence[Mapping[str, Any]] = found["warnings"]
        self.flagged = list(dict.fromkeys(warning["site"] for warning in self.warnings))
        self.classes: Sequence[str] = summary["classes"]
        self.positive: str | None = summary.get("positive")

    @property
    def has_intervals(self) -> bool:
        scores = (each for own in self.results.values() for each in own["metrics"].values())
        return any(each and each["low"] is not None for each in scores)

    def shown(self, most: int) -> list[str]:
        """Those with a warning and then the largest, in the sites' own order."""
        largest = sorted(self.results, key=lambda name: -self.results[name]["samples"])
        kept = set(list(dict.fromkeys((*self.flagged, *largest)))[:most])
        return [name for name in self.results if name in kept]

    def rows(self, names: Sequence[str]) -> list[list[str]]:
        """The headings, those sites, and all of them together."""
        counted = [f"Of class {self.positive}"] if self.positive else []
        rows = [["Site", "Test samples", *counted, *(m.label for m in self.metrics), ""]]
        for name in names:
            own = [each for each in self.warnings if each["site"] == name]
            marks = (word for key, word in _MARKS.items() if any(each[key] for each in own))
            mark = next(marks, "too few to judge" * bool(own))
            rows.append([name, *self._cells(self.results[name], [name]), mark])
        return [*rows, [self.pooled_name, *self._cells(self.pooled, list(self.results)), ""]]

    def positives(self, name: str) -> int:
        counts = self.results[name].get("class_counts", (0, 0))
        return int(counts[self.classes.index(self.positive)])

    def _cells(self, result: Result, names: Sequence[str]) -> list[str]:
        counts = [result["samples"], *([sum(map(self.positives, names))] if self.positive else [])]
        intervals = (with_interval(m, result["metrics"].get(m.name)) for m in self.metrics)
        return [*(f"{count:,}" for count in counts), *intervals]

    def sentences(self) -> list[str]:
        ranked = sorted(self.warnings, key=lambda each: (not each["clear"], not each["far_below"]))
        more = len(ranked) - _MOST_WARNINGS
        rest = f"Warnings about further sites or metrics, under by_site in summary.json: {more}."
        return [*map(self._sentence, ranked[:_MOST_WARNINGS]), *[rest] * (more > 0)]

    def _sentence(self, warning: Mapping[str, Any]) -> str:
        metric = next(each for each in self.metrics if each.name == warning["metric"])
        name, result = warning["site"], self.results[warning["site"]]
        overall = metric.text(self.pooled["metrics"][metric.name]["value"])
        overall = f"the {'pooled' if self.pooled_name == 'Pooled' else 'average'} {overall}"
        figure = f"its {metric.words} is unknown"
        if own := result["metrics"].get(metric.name):
            figure = f"its {metric.words} is {metric.text(own['value'])}"
            if own["low"] is not None:
                figure += f" (95% interval {metric.cell(own['low'])} to {metric.cell(own['high'])})"
        way = "below" if metric.higher_is_better else "above"
        far = f"Warning: The model does worse at {name}: {figure}, far {way} {overall}."
        if warning["clear"]:
            return far
        count, rare = min(zip(result["class_counts"], self.classes, strict=True))
        few = f"{f'only {count}' if count else 'none'} of its {result['samples']:,} test samples"
        few += f" {'are' if count > 1 else 'is'} of class {rare}"
        if warning["far_below"]:
            return f"{far.replace('does', 'may do', 1)} This is uncertain, because {few}."
        return f"Warning: {name} cannot be judged by {overall}: {few}, and {figure}."


def with_interval(metric: Metric, interval: Mapping[str, Any] | None) -> str:
    if interval is None:
        return "n/a"
    value = interval["value"]
    if interval["low"] is None:
        return metric.cell(value)
    low, high = (metric.cell(interval[end], value) for end in ("low", "high"))
    return f"{metric.cell(value)} [{low}, {high}]"
