"""Methods on the same splits, starting weights and seeds, tuned alike on validation data."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedloom.data.loading import reading_once
from fedloom.engine.method import Method
from fedloom.errors import InputError, require_extra
from fedloom.evaluation.evaluator import on_curves
from fedloom.experiment.assemble import Assembly
from fedloom.experiment.file import read_experiment
from fedloom.experiment.folder import claimed
from fedloom.experiment.settings import MAX_ROUNDS, Experiment
from fedloom.files import write_json
from fedloom.report.metrics import Metrics
from fedloom.studies.comparison import Comparison, read_comparison
from fedloom.studies.entrants import Entrant, entrants_of, method_of
from fedloom.studies.runs import Attempt, Place, Runner, is_small
from fedloom.studies.summary import Outcome, summarise
from fedloom.studies.times import add_times, check_target
from fedloom.studies.tuning import Candidate, Tuning

FORMAT = 1
MAX_SEEDS = MAX_CELLS = 1000
_MARK = "fedloom_comparison_format"
_VALIDATION_SHARE = 0.1
_CURVE_SAMPLES, _CURVE_SAMPLES_A_CLASS = 1000, 100
_FURTHER_VALUES, _OPTUNA_RUNS = 4, 20


@reading_once()
def compare(
    experiment: Experiment,
    out: Path,
    methods: Sequence[str | Method],
    seeds: int,
    grid: Mapping[str, Sequence[Any]],
    runner: Runner,
    pinned: Iterable[str] = (),
) -> Comparison:
    """``pinned`` names the keys that the caller has set. Like the grid's, they are not tuned."""
    if not 1 <= seeds <= MAX_SEEDS:
        raise InputError(f"--seeds: give a number from 1 to {MAX_SEEDS}, not {seeds}")
    if not 1 <= math.prod(map(len, grid.values())) <= MAX_CELLS:
        raise InputError(f"--grid: the values must make from 1 to {MAX_CELLS} combinations")
    cells = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    keys = {*pinned, *grid}
    plans = [_Plan(read_experiment(experiment, c), methods, seeds, runner, keys) for c in cells]
    runner.observer.plan(sum(plan.runs for plan in plans))
    with claimed(out, _MARK, FORMAT):
        if not grid:
            return plans[0].carry_out(Place(out, out, {}))
        listed: list[dict[str, Any]] = []
        for number, (cell, plan) in enumerate(zip(cells, plans, strict=True), 1):
            folder = re.sub(r"[^\w.=,]+", "-", ",".join(f"{k}={v}" for k, v in cell.items()))[:80]
            folder += f"-{number}" * any(folder == each["folder"] for each in listed)
            with claimed(out / folder, _MARK, FORMAT):
                apart = {k: v for k, v in cell.items() if k.startswith(("links", "evaluate"))}
                plan.carry_out(Place(out / folder, out, apart))
            listed.append({"settings": cell, "folder": folder})
        write_json(out / "summary.json", {_MARK: FORMAT, "grid": listed})
    return read_comparison(out)


def _scoring(assembly: Assembly) -> dict[str, Any]:
    task, metric = assembly.world.dataset.task, assembly.experiment.evaluate.metric
    return {"task": task.name, "metric": metric, "higher_is_better": task.directions}


def _enough_for_curves(assembly: Assembly) -> int | None:
    """A sample of a large test set, unless a result depends on the rounds before the last."""
    experiment, dataset = assembly.experiment, assembly.world.dataset
    if experiment.evaluate.samples or experiment.evaluate.average or experiment.clock:
        return None
    most = max(_CURVE_SAMPLES, _CURVE_SAMPLES_A_CLASS * len(dataset.classes))
    curves = experiment.evaluate.every < experiment.rounds
    return most if curves and len(dataset.test) > 2 * most else None


def _common(scorings: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A variant may have a task of its own, but all are judged by one metric."""
    (baseline, first), *others = scorings.items()
    for name, own in others:
        if Metrics(own).chosen != Metrics(first).chosen:
            raise InputError(
                f"evaluate.metric: {baseline} goes by {first['metric']} and {name} by "
                f"{own['metric']}. Name a metric that both have. task.metrics can add one."
            )
        first["higher_is_better"] |= own["higher_is_better"] | first["higher_is_better"]
    return first


class _Tuned(NamedTuple):
    settings: Candidate
    trials: list[dict[str, Any]]
    at_an_end: list[str]
    """The keys whose best value is still at an end of those that were tried."""


class _Plan:
    """One comparison. Making it checks every method's settings, so that none fails hours later."""

    def __init__(
        self,
        experiment: Experiment,
        methods: Sequence[str | Method],
        seeds: int,
        runner: Runner,
        pinned: Set[str],
    ) -> None:
        self._runner = runner
        self._seeds = list(range(experiment.seed, experiment.seed + seeds))
        entrants = entrants_of(experiment, methods, pinned)
        self._notes = [note for entrant in entrants for note in entrant.notes]
        self._sampler = experiment.tune_sampler
        self._check_sampler(entrants)
        self._budget = experiment.tune_budget or max(
            _OPTUNA_RUNS if self._is_searched(e) else len(e.candidates()) for e in entrants
        )
        first, further = experiment.tune_seed, experiment.tune_extend
        self._tuning_seed = experiment.seed if first is None else first
        self._further = _FURTHER_VALUES if further is None else further
        if self._budget > 1 and any(len(entrant.candidates()) > 1 for entrant in entrants):
            entrants = self._with_validation(experiment, entrants)
        elif any(len(entrant.candidates()) > 1 for entrant in entrants):
            self._notes.append("With a budget of 1, nothing was tuned: each method ran one draw.")
        self._entrants = entrants
        self.runs, self._small, scorings = 0, True, {}
        self._sampled: dict[str, int] = {}
        for entrant in entrants:
            candidates = entrant.candidates(self._budget)
            try:
                for candidate in candidates:
                    method_of(read_experiment(entrant.experiment, candidate), entrant.given)
                scorings[entrant.name] = _scoring(run := self._assembled(entrant, candidates[0]))
            except InputError as error:
                hint = f"\nA table [variants.{entrant.name}] can give it settings of its own."
                raise InputError(f"{entrant.name}: {error}{hint * (not entrant.given)}") from None
            self._small &= is_small(run) and not entrant.given
            if most := _enough_for_curves(run):
                self._sampled[entrant.name] = most
            del run
            self.runs += seeds + self._tuning_runs(entrant)
        self._notes += map(on_curves, set(self._sampled.values()))
        self._scoring = _common(scorings)
        self._metric = Metrics(self._scoring).chosen
        check_target(experiment.evaluate.target, self._scoring)

    def _check_sampler(self, entrants: list[Entrant]) -> None:
        if self._sampler == "grid" and any(entrant.has_ranges for entrant in entrants):
            raise InputError("tune_sampler: a grid needs lists. A range is searched by optuna.")
        asked = self._sampler == "optuna" or any(entrant.has_ranges for entrant in entrants)
        if asked:
            require_extra("tune: Optuna", "tune", "optuna")

    def _is_searched(self, entrant: Entrant) -> bool:
        return entrant.has_ranges or (self._sampler == "optuna" and len(entrant.candidates()) > 1)

    def _assembled(self, entrant: Entrant, settings: dict[str, Any]) -> Assembly:
        runner, experiment = _prepared(self._runner, entrant, settings)
        return runner.host.assemble(experiment, runner.given)

    def _with_validation(self, experiment: Experiment, entrants: list[Entrant]) -> list[Entrant]:
        spent = {entrant.name: self._tuning_runs(entrant) for entrant in entrants}
        fewer = [f" {name} had {n}." for name, n in spent.items() if 0 < n < self._budget]
        self._notes.append(
            f"Each tuned method had {self._budget} runs, scored on validation data. "
            f"One with fewer candidates spent them on further seeds.{''.join(fewer)}"
        )
        if self._further:
            self._notes[-1] += (
                f" Where its best value was at an end of a list, each could try up to "
                f"{self._further} more."
            )
        if untuned := [name for name, count in spent.items() if not count]:
            self._notes.append(f"Not tuned, which may count against them: {', '.join(untuned)}.")
        held_out = (
            experiment.partition.validation
            or self._assembled(entrants[0], {}).world.dataset.validation
        )
        if held_out and experiment.tune_validation:
            raise InputError("tune_validation: there is validation data already. Remove this key")
        if experiment.tune_validation:
            self._notes.append(
                f"In each tuning run, each client held out {experiment.tune_validation:.0%} of its "
                "samples for validation. The reported runs trained on those too."
            )
        if held_out or experiment.tune_validation:
            return entrants
        self._notes.append(
            f"The data has no validation split, so in every run each client holds out "
            f"{_VALIDATION_SHARE:.0%} of its samples as one."
        )
        share = {"partition.validation": _VALIDATION_SHARE}
        return [replace(e, experiment=read_experiment(e.experiment, share)) for e in entrants]

    def _trials(self, entrant: Entrant) -> int:
        return self._budget if entrant.has_ranges else len(entrant.candidates(self._budget))

    def _repeats(self, entrant: Entrant) -> int:
        """The seeds on which each of its candidates is scored."""
        return self._budget // count if (count := self._trials(entrant)) > 1 else 0

    def _tuning_runs(self, entrant: Entrant) -> int:
        return self._trials(entrant) * self._repeats(entrant)

    def carry_out(self, place: Place) -> Comparison:
        entrants, each = self._entrants, partial(self._runner.each, small=self._small)
        searched = [entrant for entrant in entrants if self._repeats(entrant)]
        found = each([partial(self._tune, place, entrant) for entrant in searched])
        chosen = {e.name: _Tuned(e.candidates(self._budget)[0], [], []) for e in entrants}
        chosen |= {entrant.name: own for entrant, own in zip(searched, found, strict=True)}
        jobs = [
            partial(self._attempt, place, entrant, chosen[entrant.name].settings, seed, False)
            for entrant in entrants
            for seed in self._seeds
        ]
        attempts, ends = iter(each(jobs)), {name: own.at_an_end for name, own in chosen.items()}
        outcomes = {
            name: Outcome([next(attempts) for _ in self._seeds], own.settings, own.trials)
            for name, own in chosen.items()
        }
        notes = self._notes + _cautions(outcomes, ends)
        summary = summarise(place.out, outcomes, self._seeds, self._scoring, notes)
        add_times(summary, outcomes, self._entrants[0].experiment.evaluate.target)
        for name, keys in ends.items():
            summary["methods"][name]["tuned_at_an_end"] = keys
        write_json(place.out / "summary.json", {_MARK: FORMAT} | summary)
        return read_comparison(place.out)

    def _tune(self, place: Place, entrant: Entrant, runner: Runner) -> _Tuned:
        candidates, metric = entrant.candidates(self._budget), self._metric
        seeds = range(self._tuning_seed, self._tuning_seed + self._repeats(entrant))

        def score(candidate: Candidate) -> float | None:
            attempts = [self._attempt(place, entrant, candidate, s, True, runner) for s in seeds]
            scores = [attempt.result(f"validation_{metric.key}") for attempt in attempts]
            if all(attempt.run for attempt in attempts) and None in scores:
                raise InputError(
                    f"partition.validation: too few samples are held out to score {metric.key}"
                )
            if any(attempt.result("left_out") for attempt in attempts):
                tuning.unstable.append(candidate)
            return None if None in scores else math.fsum(scores) / len(scores)

        def allows(candidate: Candidate) -> bool:
            try:
                self._assembled(entrant, candidate)
            except InputError:
                return False
            return True

        tuning = Tuning(entrant.lists, score, allows, metric.higher_is_better)
        if entrant.has_ranges or (
            self._is_searched(entrant) and len(entrant.candidates()) > self._budget
        ):
            tuning.search(self._budget, self._tuning_seed)
        else:
            for candidate in candidates:
                tuning.trial(candidate)
        planned = len(tuning.tried)
        while len(tuning.tried) < planned + self._further and (further := tuning.further()):
            runner.observer.more(len(seeds))
            tuning.trial(further)
        runner.observer.note(f"{entrant.name} is tuned to {_written(tuning.best)}.")
        trials = [
            {"settings": each, "validation": value, "seeds": len(seeds)}
            for each, value in tuning.tried
        ]
        return _Tuned(tuning.best, trials, tuning.at_an_end())

    def _attempt(
        self,
        place: Place,
        entrant: Entrant,
        settings: Candidate,
        seed: int,
        tuning: bool,
        runner: Runner,
    ) -> Attempt:
        share = entrant.experiment.tune_validation if tuning else None
        own = {"seed": seed} | ({"partition.validation": share} if share else {})
        runner, experiment = _prepared(runner, entrant, settings | own)
        evaluate, reported = experiment.evaluate, not tuning or (seed in self._seeds and not share)
        # Only the last evaluation of a tuning run is read.
        if not (reported or evaluate.patience or evaluate.average):
            experiment = read_experiment(experiment, {"evaluate.every": MAX_ROUNDS})
        elif entrant.name in self._sampled and not evaluate.average:
            experiment = read_experiment(
                experiment, {"evaluate.samples": self._sampled[entrant.name]}
            )
        label = f"{entrant.name}, seed {seed}" + f", tuning {_written(settings)}" * tuning
        runner.observer.watch("validation_" * tuning + self._metric.key)
        return runner.attempt(place, entrant.name, experiment, label)


def _prepared(runner: Runner, entrant: Entrant, settings: Candidate) -> tuple[Runner, Experiment]:
    experiment = read_experiment(entrant.experiment, settings)
    method = entrant.given and method_of(experiment, entrant.given)
    return replace(runner, given=replace(runner.given, method=method)), experiment


def _written(settings: Candidate) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def _cautions(outcomes: dict[str, Outcome], ends: dict[str, list[str]]) -> list[str]:
    notes = [
        f"{name}: the best {key}, {outcomes[name].tuned[key]}, is at an end of the values tried, "
        "so it may do better still. Widen its list or range, or raise tune_extend."
        for name, keys in ends.items()
        for key in keys
    ]
    notes += [
        f"{name}: every candidate had the same score on validation data, so tuning told nothing."
        for name, outcome in outcomes.items()
        if outcome.trials and len({trial["validation"] for trial in outcome.trials}) == 1
        if outcome.trials[0]["validation"] is not None
    ]
    rising = [
        name
        for name, outcome in outcomes.items()
        if 2 * sum(bool(each.result("still_improving")) for each in outcome.attempts)
        > len(outcome.attempts)
    ]
    if rising:
        notes.append(
            f"Still improving in the last round, with most seeds: {', '.join(rising)}. "
            "More rounds may change the order."
        )
    return notes
