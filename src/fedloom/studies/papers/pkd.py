"""PKD: does it lift the weak classes, who pays, and is it the experts that do it?"""

from pathlib import Path
from typing import Any

from fedloom.experiment.results import Run
from fedloom.studies.runs import Runner
from fedloom.studies.study import Always, AnyClaim, Claim, Study, StudyPart

_FILE = Path(__file__).with_suffix(".toml")
_WORST = "worst_class_accuracy"
_GLOBAL_SHARE = 0.7
"""Of PKD's rounds, those that train the global model."""
_SMALL: dict[str, Any] = {
    "data.train_limit": 20_000,
    "data.test_limit": 4000,
    "partition.clients": 40,
}
_CIFAR = {"data": {"source": "cifar10"}, "partition.clients": 20, "train.lr": 0.05}


def _variants(rounds: int, **more: dict[str, Any]) -> dict[str, Any]:
    """The baselines get as many rounds as PKD's global model. fedavg-long gets the experts' too."""
    equal: dict[str, Any] = {"rounds": round(_GLOBAL_SHARE * rounds)}
    tables = dict.fromkeys(("fedavg", "class-bias", "focal", "fedprox"), equal)
    tables["reweighted"] = equal | {"method": {"by": "errors"}}
    return {"variants": tables | {"fedavg-long": {"method": {"name": "fedavg"}}} | more}


def _described(name: str, run: Run, runner: Runner) -> dict[str, Any]:
    """Classes by their numbers, which every copy of a data set has."""
    classes, summary = run.summary["classes"], run.summary
    groups = sorted([classes.index(name) for name in each] for each in summary.get("groups", ()))
    recalls = [1 if each is None else each for each in summary["per_class_accuracy"]]
    ranked = sorted(range(len(classes)), key=recalls.__getitem__)
    return {"groups": str(groups), "worst": str(ranked[0]), "weakest": str(sorted(ranked[:3]))}


def _lifts(name: str, points: int, loss: float, published: tuple[str, str]) -> list[AnyClaim]:
    return [
        Claim(
            f"{name} lifts the worst class by {points} points",
            published[0],
            name,
            "fedavg",
            _WORST,
            points / 100,
        ),
        Claim(
            f"{name} costs at most {loss} points", published[1], name, "fedavg", margin=-loss / 100
        ),
    ]


def _part(
    overrides: dict[str, Any],
    published: tuple[str, str] = ("not stated", "not stated"),
    others: tuple[str, ...] = (),
    more: tuple[AnyClaim, ...] = (),
    **options: Any,
) -> StudyPart:
    claims = (
        *more,
        *_lifts("pkd", 5, 0.5, published),
        *(
            Claim(f"pkd beats {n}", "not tested", "pkd", n, _WORST)
            for n in ("fedavg-long", *others)
        ),
        Claim("The first expert beats the warm model", "not tested", "pkd", "pkd", *_EXPERT),
        *_lifts("class-bias", 12, 0.5, ("ours", "ours")),
    )
    methods = "fedavg", "fedavg-long", "pkd", "class-bias", *others
    return StudyPart(_FILE, methods, claims, _variants(70) | overrides, _described, **options)


_EXPERT = "group_1_expert_accuracy", 0.0, "group_1_warm_accuracy"
_GROUPS = Always(
    "The groups are {T-shirt, shirt} and {pullover, coat, shirt}",
    "[[0, 6], [2, 4, 6]]",
    ("pkd",),
    "groups",
    "[[0, 6], [2, 4, 6]]",
)
_ABLATIONS: dict[str, dict[str, Any]] = {
    "global-teacher": {"method": {"teacher": "global", "warmup_rounds": 21}, "rounds": 49},
    "by-batch": {"method": {"normalise": "batch"}},
    **{f"lambda-{value}": {"method": {"strength": value}} for value in (0.3, 3)},
    "temperature-3": {"method": {"temperature": 3}},
    "short-warmup": {"method": {"warmup_rounds": 10}},
    "short-experts": {"method": {"expert_rounds": 7, "warmup_rounds": 21}, "rounds": 56},
    "with-bias": {"method": {}, "class_bias": {"accuracy_loss": 0.002}},
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "lenet5": {},
    "mlp": {"model": {"name": "mlp"}},
    "cnn": {"model": {"name": "cnn", "width": 8, "hidden": 64}},
    "dirichlet": {"partition": {"kind": "dirichlet", "balanced": False}},
}
_FEDAVG = {"method": {"name": "fedavg"}, "rounds": 49}

PKD = Study(
    parts={
        "fashion-100": _part({}, ("+10.7", "+0.06"), more=(_GROUPS,), seeds=5),
        "losses": _part(_SMALL, others=("focal", "reweighted", "fedprox")),
        "fashion-10": _part(
            _SMALL | {"partition.clients": 10, "data.train_limit": 6000}, ("+8.2", "+0.21")
        ),
        "dirichlet": _part(_SMALL | {"partition": {"kind": "dirichlet", "clients": 40}}),
        "few-classes": _part(
            _SMALL | {"partition.kind": "classes", "partition.classes_per_client": 4}
        ),
        "mnist": _part(_SMALL | {"data.source": "mnist"}),
        "cifar10": _part(_CIFAR | {"data.train_limit": 10_000, "data.test_limit": 2000}),
        "ablations": StudyPart(
            _FILE,
            ("fedavg", "pkd", *_ABLATIONS),
            tuple(Claim(f"pkd beats {n}", "not tested", "pkd", n, _WORST) for n in _ABLATIONS),
            _SMALL
            | _variants(
                70,
                **{k: v | {"method": v["method"] | {"name": "pkd"}} for k, v in _ABLATIONS.items()},
            ),
        ),
        "weak-classes": StudyPart(
            _FILE,
            tuple(_SETTINGS),
            (
                Always("The worst class is always the same", "6", tuple(_SETTINGS), "worst"),
                Always("So are the three weakest", "not stated", tuple(_SETTINGS), "weakest"),
            ),
            _SMALL | {"variants": {name: _FEDAVG | own for name, own in _SETTINGS.items()}},
            _described,
        ),
        "cifar100": _part({"data.source": "cifar100", "model": {"name": "cnn"}}, paper_only=True),
        "femnist": _part(
            {"data.source": "femnist", "partition": {"kind": "group"}}, paper_only=True
        ),
    },
    seeds=3,
    paper_scale={
        "rounds": 200,
        "data.train_limit": None,
        "data.test_limit": None,
        **{
            f"variants.{name}.rounds": 140
            for name in ("fedavg", "class-bias", "focal", "fedprox", "reweighted", *_SETTINGS)
        },
        "variants.global-teacher.rounds": 140,
        "variants.global-teacher.method.warmup_rounds": 60,
        "variants.short-experts.rounds": 147,
        "variants.short-experts.method.warmup_rounds": 60,
    },
)
