"""ModelNet: are its splits what it says, and do they change what training achieves?"""

from pathlib import Path
from typing import Any

from fedloom.experiment.results import Run
from fedloom.studies.runs import Runner
from fedloom.studies.study import AnyClaim, Claim, Level, SplitPart, Study, StudyPart

_FILE = Path(__file__).with_suffix(".toml")
_METHODS = "local", "fedavg", "fedprox", "fedavg-finetune", "fedgraph"


def _beats(name: str, other: str, published: str = "not tested") -> Claim:
    return Claim(f"{name} beats {other}", published, name, other, "local_accuracy")


def _recovery(name: str, run: Run, runner: Runner) -> dict[str, Any]:
    return {key: run.summary[key] for key in ("group_recovery",) if key in run.summary}


def _measures(found: dict[str, Any]) -> list[dict[str, str]]:
    def row(text: str, published: str, ours: str, holds: bool) -> dict[str, str]:
        verdict = "holds" if holds else "does not hold"
        return {
            "text": text,
            "measure": "splits",
            "published": published,
            "ours": ours,
            "verdict": verdict,
        }

    variants, oracles, rows = found["variants"], found["oracles"], []
    for key, words, published in (
        ("diversity", "the backbone", "0.15, 0.14, 0.10"),
        ("second_diversity", "a second backbone", "not tested"),
        ("superclasses", "superclasses", "not tested"),
    ):
        if key in found["ordered"]:
            ours = ", ".join(f"{variants[v][key]['mean']:.3f}" for v in "DRS")
            rows.append(row(f"D > R > S by {words}", published, ours, found["ordered"][key]))
    for name, gap in found["null"]["gaps"].items():
        ours = "{mean:+.4f} ({low:+.4f} to {high:+.4f}), against {real:+.4f}".format(**gap)
        gone = gap["low"] <= 0 and gap["p"] < 0.05
        rows.append(row(f"Permuted embeddings remove the gap {name}", "not tested", ours, gone))
    overlap = variants["R"]["redundancy"]
    close = abs(overlap["mean"] / oracles["overlap"] - 1) < 0.01
    text = f"R's mean overlap is within 1% of {oracles['overlap']:g}"
    return [
        *rows,
        row(text, "median 2", f"{overlap['mean']:.3f}, median {overlap['median']}", close),
    ]


def _training(kind: str) -> StudyPart:
    claims = [_beats(name, "local") for name in _METHODS[1:]]
    claims += [_beats("fedprox", "fedavg"), _beats("fedgraph", "fedavg")]
    claims += [_beats("fedgraph", "fedavg-finetune")]
    return StudyPart(_FILE, _METHODS, tuple(claims), {"partition.kind": kind})


_PLANTED: tuple[AnyClaim, ...] = (
    *(_beats("fedgraph", other, "ours") for other in ("local", "fedavg", "ifca")),
    *(
        Level(f"{n} recovers the groups", "ours", n, 0.9, "group_recovery")
        for n in ("fedgraph", "ifca")
    ),
)

MODELNET = Study(
    parts={
        "measures": SplitPart(
            _FILE,
            _measures,
            {"partition": {"kind": "modelnet-d", "clients": 5000}, "embedding.features": False},
        ),
        **{kind[-1]: _training(kind) for kind in ("modelnet-r", "modelnet-d", "modelnet-s")},
        "planted": StudyPart(
            _FILE,
            ("local", "fedavg", "ifca", "fedgraph"),
            _PLANTED,
            {
                "partition": {"kind": "iid", "clients": 30, "planted": 3},
                "variants.ifca.method.clusters": 3,
            },
            _recovery,
        ),
    },
    seeds=3,
    paper_scale={
        "rounds": 50,
        "data.train_limit": None,
        "data.test_limit": None,
        "embedding.size": 224,
        "embedding.per_class": 75,
        "partition.samples_per_class": None,
    },
)
