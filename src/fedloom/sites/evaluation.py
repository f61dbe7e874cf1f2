"""Federated evaluation: each site scores on its own held-out data, and sends statistics."""

import json
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import nn

from fedloom.engine.codec import encode
from fedloom.engine.outputs import further_predictors, packed, unpacked
from fedloom.engine.rounds import Progress
from fedloom.engine.runtime import InProcess
from fedloom.errors import InputError
from fedloom.evaluation.by_site import SiteResult, by_site
from fedloom.evaluation.evaluator import Evaluator
from fedloom.evaluation.persistence import persistence_metrics
from fedloom.evaluation.predictors import joint_hash, owners
from fedloom.evaluation.scores import Scores
from fedloom.evaluation.scoring import Held, further_metrics
from fedloom.experiment.folder import SITES
from fedloom.experiment.hosts import Launch
from fedloom.experiment.inventory import Inventory
from fedloom.files import as_json
from fedloom.keys import seeded
from fedloom.sites.checks import checked_local, checked_result, checked_stats
from fedloom.sites.exchange import Exchange
from fedloom.sites.protocol import Rejected, Reply, Scored, ScoreOrder
from fedloom.sites.runtime import state_name
from fedloom.tasks.task import Stats


@dataclass(frozen=True)
class _Answer:
    stats: dict[Held, Stats]
    local: dict[Held, dict[str, float]]
    further: dict[str, Stats]
    hash: str | None
    own: SiteResult | None
    persistence: dict[Held, Stats]


class SiteEvaluator(Evaluator):
    def __init__(self, launch: Launch, exchange: Exchange) -> None:
        """Every site that is new to the run checks its data."""
        world = launch.world
        super().__init__(world, InProcess(world), launch.experiment.evaluate)
        self._launch, self._exchange, self.clients = launch, exchange, world.clients.names
        self._hashes: dict[str, str] = {}
        self._models(Progress(), last=False)
        self._present = [name for name in self.clients if name not in exchange.departed]
        files = Inventory(launch.out)
        self._sizes = {} if files.fault(SITES) else json.loads((launch.out / SITES).read_bytes())
        asked: dict[str, dict[str, Any]] = {n: {} for n in self._present if n not in self._sizes}
        if asked:
            self._sizes |= exchange.ask(asked, _size, 0, "check", everyone=True)[0]
            files.write({SITES: as_json(self._sizes)})
        self._sizes = dict.fromkeys(exchange.departed, 0) | self._sizes

    @property
    def notes(self) -> list[str]:
        personal = (
            "Personalised models stay at their sites, so the metrics are those of each site's "
            "model on its own test samples."
        )
        return [
            "Each site scored its own held-out samples.",
            *[personal] * self._world.method.personal,
        ]

    def scores(self, progress: Progress, last: bool) -> dict[Held, Scores]:
        world, ledger = self._world, self._launch.ledger
        absent = world.topology.absent(progress.rounds)
        names = [name for name in self._present if last or name not in absent]
        models, published = (
            self._models(progress, last),
            owners(world, progress, names)[0].published,
        )
        orders = {
            name: ScoreOrder(
                rounds=progress.rounds,
                last=last,
                models=models,
                state=state_name(progress.states.get(name)),
                published=published.data(),
            )
            for name in names
        }
        before, asked = ledger.relayed()["total"], {n: {"score": o} for n, o in orders.items()}
        answers, missed = self._exchange.ask(asked, self._checked, progress.rounds, "evaluation")
        self._hashes = {name: each.hash for name, each in answers.items() if each.hash}
        present = {name: each for name, each in answers.items() if name not in absent} or answers
        kinds: tuple[Held, ...] = ("test", "validation")
        found = {held: scores for held in kinds if (scores := self._pooled(present, held))}
        test = found["test"]
        test.traffic, test.missed = ledger.relayed()["total"] - before, missed
        for name in filter(None, models):
            each = [answer.further[name] for answer in present.values() if name in answer.further]
            pooled = reduce(self._task.add, each) if each else None
            test.further[name] = further_metrics(self._task, pooled, models[name].classes)
        for scores in found.values():
            scores.complete(self._task, self._sizes)
        if results := {name: each.own for name, each in present.items() if each.own}:
            own_models = world.method.personal or world.personalises
            test.by_site = by_site(self._task, results, None if own_models else test.stats)
        return found

    def fingerprint(self, progress: Progress) -> str:
        if not self._world.method.personal:
            return super().fingerprint(progress)
        return joint_hash(self._hashes.get(name, "absent") for name in self.clients)

    def holdings(self) -> dict[str, Any]:
        """How many samples of each class a site trains on is its own business."""
        return {"sizes": [self._sizes[name] for name in self.clients]}

    def example(self, progress: Progress) -> None:
        return None

    def _models(self, progress: Progress, last: bool) -> dict[str, Scored]:
        """Only the models go out, and not the server's state that they are made from."""
        world = self._world
        if world.method.personal:
            return {}
        [server] = owners(world, progress, ())
        with seeded(world.key("predict")):
            others = further_predictors(world, server.node(world), last)
            return {"": Scored(model=self._portable(server.predictor(world)), classes=[])} | {
                name: Scored(model=self._portable(each.build().eval()), classes=list(each.classes))
                for name, each in others.items()
            }

    def _portable(self, module: nn.Module) -> bytes:
        model, outline = self._world.model, packed(self._world, module)
        try:
            again, probe = unpacked(self._world, outline), model.probe(2)
            with torch.no_grad():
                same = torch.allclose(again(probe), module(probe), equal_nan=True)
        except RuntimeError:
            same = False
        if not same:
            raise InputError(
                "method: sites can score the run's network, an ensemble of it or one with a class "
                "bias, and this predictor is none of those"
            )
        return encode(outline)

    def _checked(self, name: str, reply: Reply) -> _Answer:
        if (score := reply.score) is None or "test" not in score.stats:
            raise Rejected("it holds no scores")
        return _Answer(
            {held: checked_stats(sent, self._task) for held, sent in score.stats.items()},
            {held: checked_local(sent, self._task) for held, sent in score.local.items()},
            {key: checked_stats(sent, self._task) for key, sent in score.further.items()},
            score.hash,
            score.own and checked_result(score.own, self._task),
            {held: checked_stats(sent, self._task) for held, sent in score.persistence.items()},
        )

    def _pooled(self, answers: dict[str, _Answer], held: Held) -> Scores | None:
        if not (each := [own.stats[held] for own in answers.values() if held in own.stats]):
            return None
        stats = reduce(self._task.add, each)
        own = "local_test" if self._launch.experiment.partition.local_test else "group test samples"
        scores = Scores(self._task.summarise(stats), stats)
        scores.local_source = own if held == "test" else "validation"
        scores.set_local({name: a.local[held] for name, a in answers.items() if held in a.local})
        if each := [a.persistence[held] for a in answers.values() if held in a.persistence]:
            scores.persistence = persistence_metrics(self._task, reduce(self._task.add, each))
        return scores


def _size(name: str, reply: Reply) -> int:
    if reply.samples is None:
        raise Rejected("it does not count the site's samples")
    return reply.samples
