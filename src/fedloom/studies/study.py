"""A study: experiment files, and the claims that their comparisons settle."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedloom.studies.intervals import in_points, paired_difference
from fedloom.studies.summary import in_words


def _verdict(interval: Mapping[str, Any], margin: float) -> str:
    if interval["low"] is None or interval["low"] <= margin < interval["high"]:
        return "inconclusive"
    return "holds" if interval["low"] > margin else "does not hold"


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

    def judge(self, methods: Mapping[str, Any]) -> dict[str, Any]:
        unknown = [None] * len(methods[self.method]["accuracy"])
        ours, theirs = (methods[n].get(self.metric, unknown) for n in (self.method, self.against))
        difference = paired_difference(ours, theirs)
        return vars(self) | {
            "measure": in_words(self.metric),
            "ours": in_points(difference),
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

    def judge(self, methods: Mapping[str, Any]) -> dict[str, Any]:
        ours = methods[self.method][self.metric]
        level = paired_difference(ours, [0.0] * len(ours))
        return vars(self) | {
            "measure": in_words(self.metric),
            "ours": in_points(level).replace("+", "").replace(" points", "%"),
            "difference": level,
            "verdict": _verdict(level, self.floor),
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
            "ours": "no result" if ratio is None else f"{up:.1f}x up, {both:.1f}x both ways",
            "verdict": "inconclusive"
            if ratio is None
            else "holds"
            if ratio >= self.times
            else "does not hold",
        }


@dataclass(frozen=True)
class StudyPart:
    """A comparison, and its claims."""

    file: Path
    methods: tuple[str, ...]
    claims: tuple[Claim | Level | Saving, ...]
    overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Study:
    parts: Mapping[str, StudyPart]
    """The first is the headline. The files hold the settings of ``--scale cpu``."""
    seeds: int
    paper_scale: Mapping[str, Any]
    """What ``--scale paper`` changes. ``None`` removes a setting."""
