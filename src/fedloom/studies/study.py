"""A study: experiment files, and the claims that their comparisons settle."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedloom.studies.intervals import paired_difference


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
        ours, theirs = (methods[name][self.metric] for name in (self.method, self.against))
        difference = paired_difference(ours, theirs)
        verdict = "inconclusive"
        if difference["low"] is not None and difference["low"] > self.margin:
            verdict = "holds"
        elif difference["high"] is not None and difference["high"] <= self.margin:
            verdict = "does not hold"
        return vars(self) | {"difference": difference, "verdict": verdict}


@dataclass(frozen=True)
class StudyPart:
    """A comparison, and its claims."""

    file: Path
    methods: tuple[str, ...]
    claims: tuple[Claim, ...]
    overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Study:
    parts: Mapping[str, StudyPart]
    """The first is the headline. The files hold the settings of ``--scale cpu``."""
    seeds: int
    paper_scale: Mapping[str, Any]
    """What ``--scale paper`` changes. ``None`` removes a setting."""
