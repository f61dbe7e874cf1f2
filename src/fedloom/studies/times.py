"""Time to accuracy: the simulated seconds that each method of a comparison takes to a target."""

from statistics import fmean
from typing import Any

from fedloom.errors import InputError
from fedloom.experiment.results import Run
from fedloom.report.metrics import Metrics
from fedloom.report.text import REFERENCES, seconds
from fedloom.studies.summary import Outcome


def course_of(run: Run, key: str) -> list[tuple[float, float]]:
    """The metric at each evaluation, with its simulated time. The last is the final result."""
    lines = [*run.metrics, run.summary] if "simulated_seconds" in run.summary else []
    return [(each["simulated_seconds"], each[key]) for each in lines if each.get(key) is not None]


def check_target(target: float | None, scoring: dict[str, Any]) -> None:
    if target is not None and (metric := Metrics(scoring).chosen).share and not 0 < target <= 1:
        raise InputError(f"evaluate.target: give the {metric.words} as a share, such as 0.9")


def add_times(summary: dict[str, Any], outcomes: dict[str, Outcome], target: float | None) -> None:
    """With no ``target``, it is the best value that every run of the contenders reaches."""
    metric, methods = Metrics(summary).chosen, summary["methods"]
    sign = 1 if metric.higher_is_better else -1
    courses = {
        name: [course_of(each.run, metric.key) if each.run else [] for each in own.attempts]
        for name, own in outcomes.items()
    }
    if not (timed := [name for name, own in courses.items() if any(own)]):
        return
    contenders = [name for name in timed if methods[name]["role"] not in REFERENCES] or timed
    chosen = target is None
    if target is None:
        best = (max(sign * v for _, v in own) for n in contenders for own in courses[n] if own)
        target = sign * min(best)
    for name in timed:
        reached = ((t for t, v in own if sign * v >= sign * target) for own in courses[name])
        methods[name]["seconds_to_target"] = [next(times, None) for times in reached]
        for key in "simulated_seconds", "staleness", "stragglers":
            methods[name][key] = [each.result(key) for each in outcomes[name].attempts]
    summary["target"] = target
    times = {name: methods[name]["seconds_to_target"] for name in contenders}
    means = {name: fmean(own) for name, own in times.items() if None not in own}
    order = [f"{name} {seconds(means[name])}" for name in sorted(means, key=means.__getitem__)]
    goal = f"{metric.words} {metric.text(target)}"
    sentences = [f"Mean simulated time to {goal}: {', '.join(order)}."] * bool(order)
    if missed := [name for name in times if name not in means]:
        sentences.append(f"Short of {goal} with at least one seed: {', '.join(missed)}.")
    summary["verdict"] += sentences
    if chosen:
        summary["notes"].append(
            f"The target of {goal} is the best that all runs reach. evaluate.target sets another."
        )
