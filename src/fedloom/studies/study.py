"""A study: experiment files, and the claims that their comparisons settle."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from fedloom.data.dataset import Dataset
from fedloom.experiment.results import Run
from fedloom.experiment.settings import Experiment
from fedloom.studies.intervals import in_unit, paired_difference
from fedloom.studies.runs import Runner
from fedloom.studies.verdicts import in_words

_OPPOSITE = {"holds": "does not hold", "does not hold": "holds", "inconclusive": "inconclusive"}


def _verdict(interval: Mapping[str, Any], margin: float) -> str:
    if interval["low"] is None or interval["low"] <= margin < interval["high"]:
        return "inconclusive"
    return "holds" if interval["low"] > margin else "does not hold"


def _by_seed(figures: Mapping[str, Any], metric: str) -> list[Any]:
    return list(figures.get(metric) or [None] * len(figures.get("accuracy") or figures["loss"]))


@dataclass(frozen=True)
class Claim:
    """That ``method`` minus ``against``, in ``metric``, is above ``margin``."""

    text: str
    published: str
    """The source's own figure."""
    method: str
    against: str
    metric: str = "accuracy"
    margin: float = 0.0
    their_metric: str | None = None
    """If ``against`` is measured by another."""

    def judge(self, methods: Mapping[str, Any]) -> dict[str, Any]:
        difference = paired_difference(
            _by_seed(methods[self.method], self.metric),
            _by_seed(methods[self.against], self.their_metric or self.metric),
        )
        return vars(self) | {
            "measure": in_words(self.metric),
            "ours": in_unit(difference),
            "difference": difference,
            "verdict": _verdict(difference, self.margin),
        }


@dataclass(frozen=True)
class Level:
    """That the mean of ``method``'s ``metric`` is above ``floor``."""

    text: str
    published: str
    method: str
    floor: float
    metric: str = "accuracy"
    below: bool = False
    """Whether the claim is the opposite."""

    def judge(self, methods: Mapping[str, Any]) -> dict[str, Any]:
        ours = _by_seed(methods[self.method], self.metric)
        level = paired_difference(ours, [0.0] * len(ours))
        verdict = _verdict(level, self.floor)
        return vars(self) | {
            "measure": in_words(self.metric),
            "ours": in_unit(level).replace("+", "").replace(" points", "%"),
            "difference": level,
            "verdict": _OPPOSITE[verdict] if self.below else verdict,
        }


@dataclass(frozen=True)
class Within:
    """That the mean of ``method``'s ``metric`` is within two deviations of a published mean."""

    text: str
    method: str
    mean: float
    deviation: float
    metric: str = "accuracy"

    def judge(self, methods: Mapping[str, Any]) -> dict[str, Any]:
        values, ours, verdict = _by_seed(methods[self.method], self.metric), "no result", None
        if None not in values:
            mean, spread = fmean(values), f" ± {100 * stdev(values):.1f}" if values[1:] else ""
            near = abs(mean - self.mean) <= 2 * self.deviation
            ours, verdict = f"{100 * mean:.1f}{spread}%", "holds" if near else "does not hold"
        return vars(self) | {
            "published": f"{100 * self.mean:.1f} ± {100 * self.deviation:.1f}%",
            "measure": in_words(self.metric),
            "ours": ours,
            "verdict": verdict or "inconclusive",
        }


@dataclass(frozen=True)
class Drift:
    """That with every seed, each of ``metrics`` is within ``bound`` of that of ``against``."""

    text: str
    published: str
    method: str
    against: str
    metrics: tuple[str, ...]
    bound: float

    def judge(self, methods: Mapping[str, Any]) -> dict[str, Any]:
        ours, theirs = (
            [value for key in self.metrics for value in _by_seed(methods[name], key)]
            for name in (self.method, self.against)
        )
        pairs = list(zip(ours, theirs, strict=True))
        gaps = [abs(a - b) for a, b in pairs if a is not None and b is not None]
        held = "holds" if len(gaps) == len(pairs) else "inconclusive"
        return vars(self) | {
            "measure": "largest change",
            "ours": f"{max(gaps):.4f}" if gaps else "no result",
            "verdict": "does not hold" if max(gaps, default=0) > self.bound else held,
        }


@dataclass(frozen=True)
class Saving:
    """That ``method`` sends at least ``times`` fewer bytes than ``against``, with every seed."""

    text: str
    published: str
    method: str
    against: str
    times: float
    both_ways: bool

    def judge(self, methods: Mapping[str, Any]) -> dict[str, Any]:
        def least(key: str) -> float | None:
            pairs = zip(methods[self.against][key], methods[self.method][key], strict=True)
            return min((theirs / ours for theirs, ours in pairs if theirs and ours), default=None)

        up, both = least("bytes_up"), least("bytes")
        ratio = both if self.both_ways else up
        return vars(self) | {
            "measure": "bytes both ways" if self.both_ways else "bytes up",
            "ours": ", ".join(
                f"{r:.1f}x {way}" for r, way in ((up, "up"), (both, "both ways")) if r
            )
            or "no result",
            "verdict": "inconclusive"
            if ratio is None
            else "holds"
            if ratio >= self.times
            else "does not hold",
        }


@dataclass(frozen=True)
class Sooner:
    """That with every seed, ``method`` reaches the target ``times`` as soon as ``against``."""

    text: str
    published: str
    method: str
    against: str
    times: float = 1.0
    figure: str = "seconds_to_target"

    def judge(self, methods: Mapping[str, Any]) -> dict[str, Any]:
        ours, theirs = (
            _by_seed(methods[name], self.figure) for name in (self.method, self.against)
        )
        ratios = [b / a for a, b in zip(ours, theirs, strict=True) if a and b]
        text = f"{min(ratios):.3g}x to {max(ratios):.3g}x" if ratios else "no result"
        verdict = "inconclusive"
        if len(ratios) < len(ours):
            short = self.method if None in ours else self.against
            text = f"{short} misses the target" + f" with some seeds; {text}" * bool(ratios)
            verdict = "does not hold" if not any(ours) and all(theirs) else verdict
        elif min(ratios) >= self.times or max(ratios) < self.times:
            verdict = "holds" if min(ratios) >= self.times else "does not hold"
        return vars(self) | {"measure": in_words(self.figure), "ours": text, "verdict": verdict}


@dataclass(frozen=True)
class Always:
    """That in all runs of ``methods``, a figure in words is ``wanted``, or else is the same."""

    text: str
    published: str
    methods: tuple[str, ...]
    figure: str
    wanted: str | None = None

    def judge(self, methods: Mapping[str, Any]) -> dict[str, Any]:
        found = Counter(v for name in self.methods for v in _by_seed(methods[name], self.figure))
        held = len(found) == 1 and None not in found and self.wanted in (None, *found)
        return vars(self) | {
            "measure": in_words(self.figure),
            "ours": "; ".join(f"{v} in {n} of {found.total()}" for v, n in found.most_common()),
            "verdict": "holds" if held else "does not hold",
        }


AnyClaim = Always | Claim | Level | Drift | Saving | Sooner | Within


@dataclass(frozen=True)
class StudyPart:
    """A comparison, and its claims."""

    file: Path
    methods: tuple[str, ...]
    claims: tuple[AnyClaim, ...]
    overrides: Mapping[str, Any] = field(default_factory=dict)
    follow_up: Callable[[str, Run, Runner], Mapping[str, Any]] | None = None
    """Further figures for the claims, from a method's name and one of its finished runs."""
    seeds: int | None = None
    """If not the study's."""
    paper_only: bool = False
    """Too large for ``--scale cpu``."""
    scales: bool = True
    """False if being small is its point, so that ``--scale paper`` changes nothing."""
    prepare: Callable[[Dataset], Dataset] | None = None
    """What the paper's protocol does to the data, where no setting does."""


@dataclass(frozen=True)
class MeasuredPart:
    """Measures of a split or a zoo, in place of a comparison, and the claims that they settle."""

    file: Path
    measure: Callable[[Experiment, Path, Runner], dict[str, Any]]
    """Writes the folder, and gives its summary."""
    judge: Callable[[dict[str, Any]], list[dict[str, str]]]
    overrides: Mapping[str, Any]
    paper_only: bool = False
    scales: bool = True


@dataclass(frozen=True)
class Study:
    parts: Mapping[str, StudyPart | MeasuredPart]
    """The first is the headline. The files hold the settings of ``--scale cpu``."""
    seeds: int
    paper_scale: Mapping[str, Any]
    """What ``--scale paper`` changes. ``None`` removes a setting."""
