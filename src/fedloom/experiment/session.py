"""The rounds of one launch, with their evaluations, checkpoints and notes."""

import json
import time
from pathlib import Path
from typing import Any

from fedloom.engine.rounds import Engine
from fedloom.errors import InputError
from fedloom.evaluation.evaluator import Evaluator
from fedloom.evaluation.scores import Scores
from fedloom.evaluation.scoring import Held
from fedloom.experiment.checkpoints import Checkpoints
from fedloom.experiment.course import Course
from fedloom.experiment.hosts import Launch
from fedloom.experiment.results import headline, write_results
from fedloom.parts.secure.part import MISFITS, WITHHELD

_MISFITS = (
    "Warning: some clients were left out of a masked sum, because their messages had other names, "
    f"shapes or types than the rest. In metrics.jsonl, {MISFITS} marks those rounds."
)


class Session:
    def __init__(
        self, launch: Launch, engine: Engine, evaluator: Evaluator, checkpoints: Checkpoints
    ) -> None:
        self._experiment, self._out, self._observer = launch.experiment, launch.out, launch.observer
        self._engine, self._evaluator = engine, evaluator
        self._checkpoints, self._notebook = checkpoints, checkpoints.notebook
        self._course = Course(launch.experiment, launch.world, checkpoints.notebook)
        self._notes: list[str] = []

    def run(self, where: str) -> None:
        engine, rounds = self._engine, self._experiment.rounds
        method, model = (
            Path(e.name).name for e in (self._experiment.method, self._experiment.model)
        )
        clients = f"{len(engine.world.clients.names):,} clients"
        description = f"{method} trains {model} with {clients}, on {where}"
        self._observer.limit(self._experiment.clock.until if self._experiment.clock else None)
        self._observer.start(engine.progress.rounds, rounds, description)
        self._tell_notes()
        scores = None
        while engine.progress.rounds < rounds and not (self._notebook.stopped or engine.done):
            if engine.exhausted:
                self._stop_at_budget()
                break
            scores = self._round()
        # Only a run's last planned round is scored in full.
        scores = scores if engine.progress.rounds == rounds else None
        if not self._notebook.finished:
            self._checkpoints.save()
            before = dict(engine.progress.states)
            self._count_left_out(engine.finish(), "the finishing steps")
            self._notebook.finished = True
            self._checkpoints.save()
            scores = scores if engine.progress.states == before else None
        self._tell_notes()
        scores = scores or self._scores(last=True)
        if lacking := scores["test"].missed:
            self._notes.append(
                f"The last metrics lack {', '.join(lacking)}. Run again to ask again."
            )
        self._checkpoints.seal_journals()
        scores, notes = self._course.concluded(engine.progress.rounds, scores, self._out)
        self._tell(notes)
        notes = write_results(
            self._out,
            engine,
            self._evaluator,
            scores,
            self._notebook,
            self._notes,
            self._experiment,
        )
        self._tell(notes)

    def _stop_at_budget(self) -> None:
        if not (done := self._engine.progress.rounds):
            raise InputError("privacy.epsilon: one round at this noise would spend more. Raise one")
        self._tell([f"The run stops after round {done}: another would pass privacy.epsilon."])

    def _round(self) -> dict[Held, Scores] | None:
        engine, checkpoints = self._engine, self._checkpoints
        start = time.perf_counter()
        # The first round is saved at once, so that a run that diverges early has something to keep.
        checkpoints.save() if engine.progress.rounds == 1 else checkpoints.save_if_due()
        logged = engine.round(checkpoints.save_if_due)
        number, seconds = engine.progress.rounds, time.perf_counter() - start
        self._notebook.seconds += seconds
        sent = engine.ledger.totals()["total"]
        line: dict[str, Any] = {"round": number, "seconds": seconds, "bytes": sent}
        if engine.timeline:
            line["simulated_seconds"] = engine.timeline.elapsed
        if len(engine.world.stages) > 1:
            line["stage"] = engine.world.clock(number)[0].stage
        scores, evaluate = None, self._experiment.evaluate
        if number % evaluate.every == 0 or number == self._experiment.rounds:
            scores = self._scores(number == self._experiment.rounds)
            self._course.record(number, scores)
            self._notebook.evaluation_bytes += sum(each.traffic for each in scores.values())
            watched = (f"local_{name}" for name in self._evaluator.watched)
            keys = {*engine.world.dataset.task.directions, *watched, evaluate.metric}
            line |= headline(scores, keys) | scores["test"].measures
            line |= {"unscored": scores["test"].missed} if scores["test"].missed else {}
        line |= {f"logged_{key}" if key in line else key: value for key, value in logged.items()}
        journal = checkpoints.journal("metrics.jsonl")
        journal.write(json.dumps(line))
        journal.flush()
        self._count_left_out(logged, f"round {number}")
        self._tell_notes()
        self._observer.round(line)
        return scores

    def _scores(self, last: bool) -> dict[Held, Scores]:
        scores = self._evaluator.scores(self._engine.progress, last)
        for name, reason in scores["test"].missed.items():
            self._observer.note(f"Site {name} missed an evaluation. {reason}.")
        return scores

    def _count_left_out(self, logged: dict[str, Any], when: str) -> None:
        for name, reason in logged.get("missed", {}).items():
            self._notebook.missed += 1
            self._observer.note(f"Site {name} missed {when}. {reason}.")
        if MISFITS in logged:
            self._tell([_MISFITS])
        if WITHHELD in logged:
            self._notebook.withheld += 1
            self._observer.note(
                f"In {when}, a masked sum was not released: too few clients stayed."
            )
        if names := logged.get("left_out"):
            self._notebook.left_out += len(names)
            shown = ", ".join(names[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")
            self._observer.note(f"In {when}, NaN or infinity came from client {shown}: left out.")

    def _tell_notes(self) -> None:
        world = self._engine.world
        notes = list(world.notes)
        if world.clients.empty:
            notes.append(f"{len(world.clients.empty)} clients have no data, and take no part.")
        if world.shared_influence:
            notes.append("The inputs' scaling was computed from all clients' training data.")
        notes += self._evaluator.notes + self._course.notes
        rounds = self._engine.progress.rounds if self._notebook.finished else None
        notes += [note for part in world.parts for note in part.notes(world.context, rounds)]
        for name, last in self._notebook.lost.items():
            notes.append(f"{name} was deleted, and lacks its lines up to round {last}.")
        if reason := self._engine.progress.trainers.get("reference"):
            notes.append(f"The reference trainer is used, because {reason}.")
        self._tell(notes)

    def _tell(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self._notes:
                self._notes.append(note)
                self._observer.note(note)
