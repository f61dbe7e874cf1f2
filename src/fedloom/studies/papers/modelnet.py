"""ModelNet: are its splits what it says, and do they change what training achieves?"""

from collections.abc import Iterable, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.audits.zoo import audit_zoo
from fedloom.embeddings.settings import EmbeddingSettings
from fedloom.embeddings.vectors import class_means
from fedloom.experiment.clients import split_data
from fedloom.experiment.file import read_experiment
from fedloom.experiment.partition import measures
from fedloom.experiment.partition.writing import write_partition
from fedloom.experiment.results import Run
from fedloom.experiment.settings import Experiment
from fedloom.keys import Key
from fedloom.partitions.semantic import Clusters, draw_classes
from fedloom.studies.runs import Runner
from fedloom.studies.study import AnyClaim, Claim, Level, MeasuredPart, Study, StudyPart
from fedloom.zoos.build import build

_FILE = Path(__file__).with_suffix(".toml")
_SEEDS = 3
_KINDS = "modelnet-r", "modelnet-d", "modelnet-s"
_ALONE = "local", "local-lda"
_USUAL = "fedavg", "fedprox", "fedavg-finetune", "fedgraph"
_OURS = "label-prior", "class-means", "class-lda"
_SWEEPS: dict[str, dict[str, Any]] = {
    **{f"{count} clusters": {"clusters": count} for count in (5, 10, 15, 20, 30)},
    **{f"{count} pooled": {"pooled_clusters": count} for count in (0, 1, 6, 10)},
    "even": {"even": True},
}
_DIAL = -1, -0.5, 0, 0.5, 1
_EPSILONS = 8, 10_000
Summary = dict[str, Any]
Row = dict[str, str]


def _row(text: str, measure: str, ours: str, holds: bool, published: str = "not tested") -> Row:
    row = {"text": text, "measure": measure, "published": published, "ours": ours}
    return row | {"verdict": "holds" if holds else "does not hold"}


def _level(
    text: str,
    measure: str,
    by_seed: Iterable[float],
    floor: float,
    style: str = ".1%",
    below: bool = False,
    published: str = "not tested",
) -> Row:
    judged = Level(text, published, "", floor, below=below).judge({"": {"accuracy": [*by_seed]}})
    mean, low, high = (format(judged["difference"][key], style) for key in ("mean", "low", "high"))
    row = _row(text, measure, f"{mean} (95% interval {low} to {high})", False, published)
    return row | {"verdict": judged["verdict"]}


def _survey(experiment: Experiment, folder: Path, runner: Runner) -> Summary:
    return write_partition(experiment, None, folder).summary


def _on_the_survey(summary: Summary) -> list[Row]:
    found, rows = summary["modelnet"], []
    variants, oracles = found["variants"], found["oracles"]
    for key, words, published, style in (
        ("diversity", "the backbone", "0.15, 0.14, 0.10", ".3f"),
        ("variance", "variance", "about 193, 174, 132", ".0f"),
        ("second_diversity", "a second backbone", "not tested", ".3f"),
        ("superclasses", "superclasses", "not tested", ".1f"),
    ):
        if key in found["ordered"]:
            ours = ", ".join(format(variants[v][key]["mean"], style) for v in "DRS")
            sizes = (found["pairs"][pair]["effect_sizes"][key] or 0 for pair in ("D-R", "R-S"))
            ours += " (Cohen's d {:.1f}, {:.1f})".format(*sizes)
            holds = found["ordered"][key]
            rows.append(_row(f"D > R > S by {words}", "splits", ours, holds, published))
    d, r, s = (variants[v]["coverage"] for v in "DRS")
    ours = ", ".join(f"{each['mean']:.0f}" for each in (d, r, s))
    widest = d["low"] > max(r["high"], s["high"])
    rows.append(_row("D covers more than R and S", "splits", ours, widest, "about 93, 86, 87"))
    d, r, s = (variants[v]["redundancy"]["median"] for v in "DRS")
    text = "The median overlap of two clients is least in S"
    rows.append(_row(text, "splits", f"{d}, {r}, {s}", s < min(d, r), "3, 2, 0"))
    shared = [found["pairs"][f"{a}-{b}"]["jaccard"]["mean"] for a, b in combinations("DRS", 2)]
    text, ours = "Variants' clients have a Jaccard index under 0.1", "{:.3f} to {:.3f}"
    ours = ours.format(min(shared), max(shared))
    rows.append(_row(text, "splits", ours, max(shared) < 0.1, "0.084 to 0.090"))
    most = max(variants["D"]["occurrence"])
    text, ours = "In D, some class is at half of the clients", f"{most:,} of {found['clients']:,}"
    rows.append(_row(text, "splits", ours, 2 * most >= found["clients"], "over 2,500 of 5,000"))
    for name, gap in found["null"]["gaps"].items():
        ours = "{mean:+.4f} ({low:+.4f} to {high:+.4f}), against {real:+.4f}".format(**gap)
        gone = gap["low"] <= 0 and gap["p"] < 0.05
        rows.append(_row(f"Permuted embeddings remove the gap {name}", "splits", ours, gone))
    overlap = variants["R"]["redundancy"]
    close = abs(overlap["mean"] / oracles["overlap"] - 1) < 0.01
    text = f"R's mean overlap is within 1% of {oracles['overlap']:g}"
    ours = f"{overlap['mean']:.3f}, median {overlap['median']}"
    return [*rows, _row(text, "splits", ours, close, "median 2")]


def _sweep(experiment: Experiment, folder: Path, runner: Runner) -> Summary:
    """For each setting and each point on the dial, by seed, figures of the clients' classes."""
    summary, (dataset, _) = _survey(experiment, folder, runner), split_data(experiment)
    means = class_means(dataset, experiment.embedding or EmbeddingSettings())

    def figures(changes: Mapping[str, Any], dial: float, seed: int) -> tuple[float, float]:
        own = experiment.partition.model_copy(update={**changes, "dial": dial})
        hands, _ = draw_classes(
            len(means), Clusters.of(means, own, Key()(seed)), own, Key()(seed, str(dial))
        )
        held = measures.membership(hands, len(means))
        return float(measures.diversity(held, means).mean()), float(held.mean(0).max())

    seeds = range(experiment.seed, experiment.seed + 2 * _SEEDS)
    sweeps = {name: (changes, (1, 0, -1)) for name, changes in _SWEEPS.items()}
    summary["sweeps"] = {
        name: [[figures(changes, dial, seed) for seed in seeds] for dial in dials]
        for name, (changes, dials) in (sweeps | {"dial": ({}, _DIAL)}).items()
    }
    return summary


def _on_the_sweep(summary: Summary) -> list[Row]:
    def falling(text: str, by_dial: Any) -> Row:
        row = _level(text, "diversity", (-np.diff(by_dial, axis=0)).min(0), 0, "+.3f")
        levels = ", ".join(f"{mean:.3f}" for mean in by_dial.mean(1))
        return row | {"ours": f"{levels}; the least gap is {row['ours']}"}

    found = {name: np.array(each) for name, each in summary["sweeps"].items()}
    rows = [falling(f"D > R > S with {name}", found[name][..., 0]) for name in _SWEEPS]
    rows.append(falling("Diversity falls at dial = 1, 0.5, 0, -0.5, -1", found["dial"][::-1, :, 0]))
    for variant, place in ("D", 0), ("S", 2):
        for name in "15 clusters", "even":
            text = f"In {variant} with {name}, no class is at over 20% of the clients"
            rows.append(_level(text, "commonest class", found[name][place, :, 1], 0.2, below=True))
    return rows


def _zoos(experiment: Experiment, folder: Path, runner: Runner) -> Summary:
    """A zoo for each seed, and one for each epsilon, since releases of one zoo add up."""
    private = experiment.zoo and "private" in experiment.zoo.release
    changes = [{"zoo.epsilon": epsilon} for epsilon in _EPSILONS] if private else [{}]
    found: list[list[Summary]] = []
    runner.observer.plan(len(changes) * _SEEDS)
    runner.observer.watch("accuracy")
    for place, own in enumerate(changes):
        found.append([])
        for seed in range(experiment.seed, experiment.seed + _SEEDS):
            out = folder / "runs" / f"{place}-seed-{seed}" if any(found) else folder
            settings = read_experiment(experiment, own | {"seed": seed})
            runner.observer.next_run(f"zoo, seed {seed}")
            zoo = build(settings, runner.given, out, runner.observer, runner.host, restart=True)
            forms = audit_zoo(out, out / "audit").summary["forms"]
            found[-1].append(zoo.summary | {"forms": {form["name"]: form for form in forms}})
    return found[0][0] | {"zoos": found}


def _reading(text: str, zoos: list[Summary], form: str, published: str = "not tested") -> Row:
    """That the audit reads under 5 points more of a client's classes than chance."""
    shares, chance = (z["forms"][form]["read"]["mean"] for z in zoos), zoos[0]["forms"][form]
    limit = chance["chance"] + 0.05
    row = _level(text, "classes read", shares, limit, below=True, published=published)
    return row | {"ours": f"{row['ours']}; chance is {chance['chance']:.0%}"}


def _on_the_zoo(summary: Summary) -> list[Row]:
    [zoos] = summary["zoos"]
    text, cosines = "Models are nearer if clients share classes", (z["spearman"] for z in zoos)
    told = [zoo["classification"]["variant"]["accuracy"]["mean"] for zoo in zoos]
    return [
        _level("Models beat a guess among 15", "accuracy", (z["accuracy"] for z in zoos), 1 / 15),
        _level(text, "Spearman correlation", cosines, 0, ".2f"),
        _level("A forest tells R, D and S better than one in three", "accuracy", told, 1 / 3),
        _reading("Models hide a client's classes", zoos, "original"),
    ]


def _on_releases(summary: Summary) -> list[Row]:
    text = "Shuffled ids hide a client's classes"
    rows = [_reading(text, summary["zoos"][0], "shuffled", "asserted, with no figure")]
    for epsilon, zoos in zip(_EPSILONS, summary["zoos"], strict=True):
        kept = (zoo["releases"]["private"]["accuracy"] / zoo["accuracy"] for zoo in zoos)
        rows += [
            _reading(f"A release at ε = {epsilon:,} hides a client's classes", zoos, "private"),
            _level(f"At ε = {epsilon:,} it keeps half the accuracy", "share kept", kept, 0.5),
        ]
    return rows


def _beats(name: str, other: str, published: str = "not tested", points: int = 0) -> Claim:
    text = f"{name} beats {other}" + f" by {points} points" * bool(points)
    return Claim(text, published, name, other, "local_accuracy", points / 100)


def _recovery(name: str, run: Run, runner: Runner) -> dict[str, Any]:
    return {key: run.summary[key] for key in ("group_recovery",) if key in run.summary}


_BY_3 = tuple(_beats("class-lda", other, "ours", 3) for other in _ALONE)
_TRAINING = (
    *_BY_3,
    *(_beats(name, "local-lda", "ours") for name in ("label-prior", "class-means")),
    *(_beats(name, "local") for name in (*_USUAL, "label-prior")),
    _beats("fedprox", "fedavg"),
    _beats("fedgraph", "fedavg"),
    _beats("fedgraph", "fedavg-finetune"),
)
_PLANTED: tuple[AnyClaim, ...] = (
    *(_beats("fedgraph", other, "ours") for other in (*_ALONE, "fedavg", "ifca")),
    *(
        Level(f"{n} recovers the groups", "ours", n, 0.9, "group_recovery")
        for n in ("fedgraph", "ifca")
    ),
)
_SPLITS = {"partition": {"kind": "modelnet-d", "clients": 5000}, "embedding.features": False}
_ZOO = {"zoo.variants": _KINDS, "train.epochs": 12, "train.lr": 0.3}


def _closed_form(overrides: Mapping[str, Any]) -> StudyPart:
    methods = "local-lda", "class-means", "class-lda"
    return StudyPart(_FILE, methods, _BY_3[1:], {"rounds": 1, **overrides})


MODELNET = Study(
    parts={
        "measures": MeasuredPart(_FILE, _survey, _on_the_survey, _SPLITS),
        "measures-224": MeasuredPart(
            _FILE,
            _survey,
            _on_the_survey,
            _SPLITS | {"embedding": {"size": 224, "per_class": 8, "second": ""}},
        ),
        "sensitivity": MeasuredPart(
            _FILE,
            _sweep,
            _on_the_sweep,
            {
                "partition": {"kind": "modelnet-dial", "clients": 500},
                "embedding.features": False,
                "embedding.second": "",
            },
        ),
        **{
            kind[-1]: StudyPart(
                _FILE, (*_ALONE, *_USUAL, *_OURS), _TRAINING, {"partition.kind": kind}
            )
            for kind in _KINDS
        },
        "even": _closed_form({"partition.kind": "modelnet-d", "partition.even": True}),
        "dial": _closed_form({"partition.kind": "modelnet-dial", "partition.dial": -0.5}),
        "plenty": _closed_form({"partition.samples_per_class": 50}),
        "shift": _closed_form(
            {
                "data.train_limit": 4000,
                "partition.planted": 2,
                "partition.plant": "rotations",
                "partition.local_test": 0.25,
            }
        ),
        "planted": StudyPart(
            _FILE,
            (*_ALONE, "fedavg", "ifca", "fedgraph"),
            _PLANTED,
            {
                "data.train_limit": 6000,
                "partition": {"kind": "iid", "clients": 15, "planted": 3},
                "variants.local.train.lr": 1.0,
                "variants.fedgraph.train.lr": 1.0,
            },
            _recovery,
        ),
        "zoo": MeasuredPart(_FILE, _zoos, _on_the_zoo, _ZOO),
        "fine-tuned": MeasuredPart(
            _FILE,
            _zoos,
            _on_the_zoo,
            _ZOO
            | {
                "data.schema": {"mean": [124, 116, 104], "std": [58, 57, 57]},
                "partition.clients": 4,
                "embedding.features": False,
                "model": {"name": "resnet18", "stem": "imagenet"},
                "model.weights": "timm/resnet18.a1_in1k",
                "train": {"optimizer": "adam", "lr": 0.001, "batch_size": 50, "epochs": 4},
            },
        ),
        "private": MeasuredPart(
            _FILE,
            _zoos,
            _on_releases,
            _ZOO | {"zoo": {"release": ["shuffled", "private"]}},
        ),
    },
    seeds=_SEEDS,
    paper_scale={
        "rounds": 50,
        "data.train_limit": None,
        "data.test_limit": None,
        "embedding.size": 224,
        "embedding.per_class": 75,
        "partition.samples_per_class": None,
        "tune": {"train.lr": [0.1, 0.3, 1.0]},
        **{f"variants.{name}.train": {} for name in ("local", *_USUAL, "label-prior", "ifca")},
    },
)
