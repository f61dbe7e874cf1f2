"""Evaluation in a simulation, on all workers. Nothing here changes the run's state."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial, reduce
from itertools import chain
from typing import Annotated, Any, Self

import numpy as np
from pydantic import ConfigDict, Field, PositiveInt, model_validator

from fedloom.data.dataset import Rows
from fedloom.data.samples import Samples
from fedloom.engine.codec import encoded_size
from fedloom.engine.node import Node
from fedloom.engine.outputs import further_predictors
from fedloom.engine.rounds import Progress
from fedloom.engine.runtime import Runtime
from fedloom.engine.world import World
from fedloom.evaluation.agreement import disagreement
from fedloom.evaluation.by_site import MOST_SITES, SiteResult, by_site, site_result, tested_sites
from fedloom.evaluation.persistence import persistence_metrics, score_persistence
from fedloom.evaluation.predictors import (
    Owner,
    adapters,
    fingerprint,
    for_each,
    logits_of,
    owners,
)
from fedloom.evaluation.scores import Scores
from fedloom.evaluation.scoring import (
    Held,
    Names,
    further_metrics,
    held_kinds,
    held_samples,
    held_shares,
    known,
    on_own_share,
    score,
    score_further,
)
from fedloom.settings import Settings, key_error
from fedloom.tasks.forms import split_form
from fedloom.tasks.metric import Metrics
from fedloom.tasks.task import MANY_OUTPUTS, Counts, Stats
from fedloom.training.trainer import even_pieces

_SAMPLES_AT_ONCE, _CLIENTS_IN_A_JOB, _EXHIBITED, _MOST_PROBED = 1024, 64, 1000, 2000
_COUNTS_AT_ONCE = 1 << 22
_COUNTED_IN_A_JOB, _PIECES_IN_A_JOB = 2000, 8


class EvaluateSettings(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    every: PositiveInt = 1
    """Rounds between evaluations. The last round is always evaluated."""
    samples: PositiveInt | None = None
    """In a simulation, rounds before the last are scored on at most this many test samples, which
    are drawn once. By default a run takes all, and a comparison 1,000, or 100 for each class."""
    clients: PositiveInt = 100
    """Above this many clients, personalised models are evaluated on a seeded sample of them."""
    metric: str = "accuracy"
    """What tuning and comparisons go by. By default, the task's first metric."""
    target: float | None = None
    """With [clock], the value of the metric to which a comparison gives each method's time."""
    patience: PositiveInt | None = None
    """Stop once so many evaluations in a row have not bettered the metric on validation data."""
    average: Annotated[int, Field(gt=0, le=100)] | None = None
    """Report the mean of the last so many evaluations, in place of the last alone."""
    positive: str | None = None
    """Of two classes, the one that sensitivity and the threshold are for. By default the second."""
    sensitivity: Annotated[float, Field(gt=0, le=1)] | None = None
    """Choose the threshold for at least this on validation data, and not by Youden's index."""
    specificity: Annotated[float, Field(gt=0, le=1)] | None = None
    """Likewise, in place of sensitivity."""
    overlays: bool | None = None
    """false keeps a segmentation's test images out of the run folder and the report."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sensitivity and self.specificity:
            raise key_error("specificity", "a threshold can fix this or sensitivity, but not both")
        if self.samples and (self.average or 1) > 1:
            raise key_error("samples", "evaluate.average needs the whole test set in every round")
        return self


class Evaluator:
    def __init__(self, world: World, runtime: Runtime, settings: EvaluateSettings) -> None:
        self._world, self._runtime, self._task = world, runtime, world.dataset.task
        self.watched = {self._task.headline, split_form(settings.metric)[1]}
        """The metrics that each client is scored by before the last evaluation."""
        self._averaged = (settings.average or 1) > 1
        self._most = (
            settings.samples if (settings.samples or math.inf) < len(world.dataset.test) else None
        )
        self.clients = names = world.clients.names
        if (world.method.personal or world.personalises) and len(names) > settings.clients:
            drawn = world.key("evaluated").numpy().choice(len(names), settings.clients, False)
            self.clients = tuple(names[i] for i in sorted(drawn))

    @property
    def notes(self) -> list[str]:
        sampled = len(self.clients) < len(self._world.clients.names)
        notes = [f"The metrics are means over a sample of {len(self.clients)} clients."] * sampled
        return [*notes, on_curves(self._most)] if self._most else notes

    def scores(self, progress: Progress, last: bool) -> dict[Held, Scores]:
        return {held: self._score(progress, held, last) for held in held_kinds(self._world)}

    def fingerprint(self, progress: Progress) -> str:
        return fingerprint(self._world, self._runtime, progress)

    def holdings(self) -> dict[str, Any]:
        """A table of counts that is too large lists each client's pairs of a class and a count."""
        sizes = list(self._sizes.values())
        if self._counts_fit:
            counts = self._class_counts
            return {"sizes": sizes} | ({"class_counts": counts.tolist()} if counts.size else {})
        rows = (row for block in self._count_blocks() for row in block)
        pairs = [np.column_stack([row.nonzero()[0], row[row > 0]]).tolist() for row in rows]
        return {"sizes": sizes, "class_counts": pairs}

    def example(self, progress: Progress) -> tuple[Node, Samples] | None:
        """A client and some test samples, for a method's report."""
        world = self._world
        # The size of a client's second largest class says whether it has classes to tell apart.
        second = [np.sort(block)[:, -2:-1].sum(1) for block in self._count_blocks()]
        name = world.clients.names[int(np.concatenate(second).argmax())]
        client = Node(world, name, world.clock(progress.rounds)[0], progress.states.get(name))
        return client, held_samples(world, "test").shuffled(world.key("exhibits"))[:_EXHIBITED]

    def _each(self, function: Callable[[World, Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        return for_each(self._world, self._runtime, function, items)

    def _score(self, progress: Progress, held: Held, last: bool) -> Scores:
        world, headline = self._world, self._task.headline
        absent = world.topology.absent(progress.rounds)
        late = [name for name in world.topology.joins if name in world.clients.train]
        present = [name for name in dict.fromkeys((*self.clients, *late)) if name not in absent]
        present = present or [next(name for name in world.clients.names if name not in absent)]
        models = owners(world, progress, present)
        judge = self._personal if world.method.personal else self._one
        every_metric = last or self._averaged
        wanted = tuple(self._task.directions if every_metric else self.watched)
        most = None if last or held != "test" else self._most
        scores = judge(models, held, wanted, most)
        if last and world.personalises:
            items = [(client, held, wanted) for client in adapters(world, progress, present)]
            scores.set_local(dict(zip(present, self._each(_adapted, items), strict=True)))
        if held_shares(world, held):
            own = "local_test" if world.clients.local_test else "group test samples"
            scores.local_source = own if held == "test" else "validation"
        local = scores.by_client(headline) if late else {}
        if newcomers := [local[name] for name in late if name in local]:
            scores.measures[f"newcomer_{headline}"] = math.fsum(newcomers) / len(newcomers)
        if held == "test" and world.method.personal:
            measured, traffic = disagreement(world, models)
            scores.measures, scores.traffic = scores.measures | measured, scores.traffic + traffic
        elif held == "test":
            names = list(further_predictors(world, models[0].node(world), last))
            scored = self._each(_further, [(models[0], name, last) for name in names])
            scores.further = dict(zip(names, scored, strict=True))
        scores.complete(self._task, self._sizes)
        if last:
            scores.persistence = persistence_metrics(self._task, score_persistence(world, held))
        if last and held == "test":
            scores.by_site = self._by_site(progress, present, scores.stats)
        if held == "test" and (probes := _probes(world)):
            each = list(self._each(_probed, models))
            scores.measures |= {n: math.fsum(own[n] for own in each) / len(each) for n in probes}
        return scores

    def _by_site(self, progress: Progress, present: list[str], stats: Stats) -> dict[str, Any]:
        world, rows = self._world, tested_sites(self._world)[1]
        count, own_models = len(rows), world.method.personal or world.personalises
        if own_models:
            names = [name for name in present if name in rows]
            models = (adapters if world.personalises else owners)(world, progress, names)
            items = [(model, {model.name: rows[model.name]}, count) for model in models]
        else:
            [server] = owners(world, progress, ())
            groups = even_pieces(list(rows), -(-count // _CLIENTS_IN_A_JOB)) if rows else []
            items = [(server, {name: rows[name] for name in group}, count) for group in groups]
        if not items or count > MOST_SITES:
            return {}
        results = {name: own for some in self._each(_sites, items) for name, own in some.items()}
        return by_site(self._task, results, None if own_models else stats)

    @cached_property
    def _sizes(self) -> dict[str, int]:
        clients = self._world.clients
        return {name: clients.size(name) for name in clients.names}

    @cached_property
    def _class_counts(self) -> Any:
        starts = range(0, len(self._world.clients.names), _COUNTED_IN_A_JOB)
        return np.concatenate(list(self._each(_counted, starts)))

    @property
    def _counts_fit(self) -> bool:
        classes, clients = len(self._task.classes), len(self._world.clients.names)
        return classes <= MANY_OUTPUTS or clients * classes <= _COUNTS_AT_ONCE

    def _count_blocks(self) -> Iterable[Counts]:
        """The class counts of all clients in order, for as many at a time as fit."""
        if self._counts_fit:
            counts = self._class_counts
            return np.array_split(counts, 1 + 4 * counts.size // _COUNTS_AT_ONCE)
        labels, shares = self._world.dataset.train.labels, self._world.clients.train.values()
        return (self._task.counts(labels[rows])[None] for rows in shares)

    def _one(
        self, models: list[Owner], held: Held, wanted: Iterable[str], most: int | None
    ) -> Scores:
        world, task, [server], names = self._world, self._task, models, tuple(wanted)
        count = len(held_samples(world, held, most))
        apart = task.per_sample and (task.vocabulary or task.outputs <= MANY_OUTPUTS)
        step = _SAMPLES_AT_ONCE if apart else count
        pieces = [slice(at, at + step) for at in range(0, count, step)]
        shares = even_pieces(pieces, max(self._runtime.workers, len(pieces) // _PIECES_IN_A_JOB))
        jobs = [(server, held, most, share, step == count) for share in shares]
        stats = reduce(task.add, chain.from_iterable(self._each(_pieces, jobs)))
        scores = Scores(task.summarise(stats), stats)
        if clients := list(held_shares(world, held)):
            groups = even_pieces(clients, -(-len(clients) // _CLIENTS_IN_A_JOB))
            each = self._each(_local, [(server, held, group, names) for group in groups])
            scores.set_local({name: own for some in each for name, own in some.items()})
            exchange = encoded_size(server.sent(world)) + encoded_size((0, 0))
            scores.traffic = len(clients) * exchange
        else:
            blocks = [task.expected(stats, block, names) for block in self._count_blocks()]
            scores.clients = world.clients.names
            scores.local = {
                n: np.concatenate([b[n] for b in blocks]) for n in blocks[0] if n in names
            }
        return scores

    def _personal(
        self, clients: list[Owner], held: Held, wanted: Iterable[str], most: int | None
    ) -> Scores:
        task, every, shown, local, traffic = self._task, [], None, {}, 0
        published = clients[0].published.open()[0]
        # Only some clients' confusion matrices are in memory at a time.
        step = max(self._runtime.workers, _COUNTS_AT_ONCE // task.outputs**2)
        for start in range(0, len(clients), step):
            items = [(client, held, tuple(wanted)) for client in clients[start : start + step]]
            for item, (metrics, stats, own, sent) in zip(
                items, self._each(partial(_own, most=most), items), strict=True
            ):
                every.append({key: np.array(value, float) for key, value in metrics.items()})
                shown, local[item[0].name] = stats if shown is None else task.add(shown, stats), own
                traffic += sent + (0 if published is None else encoded_size(published))
        means = task.averaged({key: np.array([each[key] for each in every]) for key in every[0]})
        scores = Scores(means, shown or {}, traffic=traffic)
        scores.set_local(local)
        return scores


def on_curves(most: int) -> str:
    return (
        f"Rounds before the last are scored on {most:,} of the test samples (evaluate.samples). "
        "The results are from all of them."
    )


def _pieces(world: World, item: tuple[Owner, Held, int | None, list[slice], bool]) -> list[Stats]:
    server, held, most, pieces, whole = item
    predictor, samples = server.predictor(world), held_samples(world, held, most)
    return [score(world, predictor, samples[rows], whole=whole) for rows in pieces]


def _local(world: World, item: tuple[Owner, Held, list[str], Names]) -> dict[str, dict[str, float]]:
    server, held, clients, names = item
    task, predictor, shares = world.dataset.task, server.predictor(world), held_shares(world, held)
    test = held_samples(world, "test")
    # One pass over the test set may be less work than these clients' shares of it.
    overlap = shares is world.clients.group_test and sum(len(shares[c]) for c in clients) > len(
        test
    )
    if not overlap or task.outputs > MANY_OUTPUTS:
        return {name: on_own_share(world, predictor, held, name, names) for name in clients}
    output, y = logits_of(predictor, test, world), test.y

    def on(rows: Any) -> Stats:
        return task.score(lambda: [(output[rows], y[rows])], names, True)

    return {name: known(task, on(shares[name]), names) for name in clients}


def _sites(world: World, item: tuple[Owner, dict[str, Rows], int]) -> dict[str, SiteResult]:
    (owner, shares, count), split = item, tested_sites(world)[0]
    local = owner.local_predictor(world)
    predictor = owner.predictor(world) if local is None else local
    return {name: site_result(world, predictor, split, own, count) for name, own in shares.items()}


def _own(
    world: World, item: tuple[Owner, Held, Any], most: int | None
) -> tuple[Metrics, Stats, Any, int]:
    """A personalised model's metrics, the statistics to show, its local metrics and the bytes."""
    client, held, _ = item
    task, predictor = world.dataset.task, client.predictor(world)
    samples = held_samples(world, held, most)
    stats = score(world, predictor, samples, whole=True)
    metrics, local = task.summarise(stats), client.local_predictor(world)
    if local is None:
        own = _on_own_data(world, item, predictor, stats)
    else:
        own = _on_own_data(world, item, local)
    shown = {each.key: stats[each.key] for each in task.shown}
    return metrics, shown, own, encoded_size(task.reply(stats, metrics))


def _adapted(world: World, item: tuple[Owner, Held, Any]) -> dict[str, float]:
    return _on_own_data(world, item, item[0].local_predictor(world))


def _on_own_data(
    world: World, item: tuple[Owner, Held, Any], predictor: Any, stats: Stats | None = None
) -> dict[str, float]:
    """Where clients hold nothing out, the ``stats`` of all samples are weighed by label shares."""
    (client, held, names), task = item, world.dataset.task
    if shares := held_shares(world, held):
        name = client.name
        return on_own_share(world, predictor, held, name, names) if name in shares else {}
    stats = stats or score(world, predictor, held_samples(world, held), names, whole=True)
    counts = task.counts(world.dataset.train.labels[world.clients.train[client.name]])
    return {n: v[0] for n, v in task.expected(stats, counts[None], names).items() if n in names}


def _further(world: World, item: tuple[Owner, str, bool]) -> Metrics:
    server, name, last = item
    further = further_predictors(world, server.node(world), last)[name]
    return further_metrics(world.dataset.task, score_further(world, further, True), further.classes)


def _probes(world: World) -> dict[str, Samples]:
    if not world.parts:
        return {}
    test = held_samples(world, "test").shuffled(world.key("probes"))[:_MOST_PROBED]
    return {n: own for part in world.parts for n, own in part.probes(world.context, test).items()}


def _probed(world: World, owner: Owner) -> dict[str, float]:
    task, predictor = world.dataset.task, owner.predictor(world)
    each = {n: score(world, predictor, own, [task.headline]) for n, own in _probes(world).items()}
    return {name: task.summarise(stats)[task.headline] for name, stats in each.items()}


def _counted(world: World, first: int) -> Counts:
    return world.clients.class_counts(world.dataset, slice(first, first + _COUNTED_IN_A_JOB))
