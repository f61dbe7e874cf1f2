"""Time to accuracy, with stragglers and on slow links."""

from pathlib import Path
from typing import Any

from fedloom.experiment.results import Run
from fedloom.studies.runs import Runner
from fedloom.studies.study import Sooner, Study, StudyPart
from fedloom.studies.times import course_of

_LINKS = Path(__file__).with_suffix(".toml")
_STRAGGLERS = Path(__file__).with_name("stragglers.toml")
_MASKS = "hierfavg", "hfedsn", "hfedsn-mean"
_OTHERS = (
    *("hier-topk", "fedavg", "fedbuff", "fedper", "label-prior", "fedfbd", "pkd", "gossip"),
    *("drdfl", "local"),
)
_TARGET = 0.8
_CLAIMED = "3.3x the efficiency"
"""By Nguyen et al. (2022), against synchronous training. Here it is counted in client updates."""


def _updates(name: str, run: Run, runner: Runner) -> dict[str, Any]:
    """The updates that clients have computed by the target, those of stragglers included."""
    count = 0
    each = sum(group["used"] for group in run.details["clock"]["by_speed"]) / run.summary["rounds"]
    for line in run.metrics:
        count += round(each) + len(line.get("stragglers", ()))
        if line.get("accuracy", 0) >= _TARGET:
            return {"updates_to_target": count}
    return {"updates_to_target": None}


def _to_85(name: str, run: Run, runner: Runner) -> dict[str, Any]:
    """A lower target, which H-FedSN as published reaches too."""
    times = (time for time, value in course_of(run, "local_accuracy") if value >= 0.85)
    return {"seconds_to_85%": next(times, None)}


def _on_links(up: float, methods: tuple[str, ...] = _MASKS) -> StudyPart:
    claims = tuple(
        Sooner(f"{name} is sooner than hierfavg", "ours", name, "hierfavg") for name in _MASKS[1:]
    )
    links = {"client_up": up, "client_down": 5 * up, "peer": up, "latency_ms": 50}
    return StudyPart(_LINKS, methods, claims, {"links": links}, _to_85)


TIME = Study(
    parts={
        "stragglers": StudyPart(
            _STRAGGLERS,
            ("fedavg", "over-selection", "fedavgm", "fedbuff", "fedasync"),
            (
                *(
                    Sooner(f"FedBuff is sooner than {name}", "not stated", "fedbuff", name)
                    for name in ("fedavg", "over-selection", "fedavgm")
                ),
                *(
                    Sooner(
                        f"FedBuff is 3.3 times as efficient as {name}",
                        _CLAIMED,
                        "fedbuff",
                        name,
                        3.3,
                        "updates_to_target",
                    )
                    for name in ("fedavg", "fedavgm")
                ),
            ),
            {"evaluate.target": _TARGET},
            _updates,
        ),
        "links-0.1": _on_links(0.1, (*_MASKS, *_OTHERS)),
        **{f"links-{up}": _on_links(up) for up in (1, 10, 100)},
    },
    seeds=3,
    paper_scale={},
)
