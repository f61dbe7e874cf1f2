"""Fed-FBD: its cost in accuracy, whether it isolates an attacker, and what forgetting leaves."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedloom.audits import membership
from fedloom.audits.run import members_of
from fedloom.experiment.forget import Request, forget
from fedloom.experiment.observer import Observer
from fedloom.experiment.reopen import reopen_with_data
from fedloom.experiment.results import Run
from fedloom.studies.runs import Runner
from fedloom.studies.study import AnyClaim, Claim, Drift, Level, Study, StudyPart

_FILE = Path(__file__).with_suffix(".toml")
_PLANS = "fedfbd", "fedfbd-sealed"
_ATTACKS = "label-flip", "random-labels", "noise", "sign-flip", "scale", "backdoor"
_CLEAN = "colour_3_auc", "colour_4_auc", "colour_5_auc"
"""On both plans, client 0 owns colours 0, 1 and 2."""
_RESNET = {"model": {"name": "resnet18", "width": 8}, "rounds": 12, "train.lr": 0.001}
_SETS = "bloodmnist", "pneumoniamnist", "breastmnist", "retinamnist", "cifar10"


def _close(margin: float, published: str) -> tuple[AnyClaim, ...]:
    return tuple(
        Claim(
            f"{name} is within {margin} points of fedavg",
            said,
            name,
            "fedavg",
            margin=-margin / 100,
        )
        for name, said in zip(_PLANS, (published, "ours"), strict=True)
    )


def _accuracy(source: str, alpha: float | None, samples: int = 3000) -> StudyPart:
    split = {} if alpha is None else {"kind": "dirichlet", "alpha": alpha, "min_samples": 20}
    claims = {None: _close(3.1, "0.3 to 3.1"), 1.0: _close(4.0, "0.8 to 4.0")}
    settings: dict[str, Any] = {"data.source": source, "data.train_limit": samples}
    settings |= {f"partition.{key}": value for key, value in split.items()}
    return StudyPart(_FILE, ("fedavg", *_PLANS), claims.get(alpha, _close(4.0, "wider")), settings)


def _attacks(plan: str, bound: float, published: str) -> StudyPart:
    variants = {kind: {"method": {"name": plan}, "attack": {"kind": kind}} for kind in _ATTACKS}
    claims = tuple(
        Drift(
            f"{kind} moves clean colours by at most {bound} AUC",
            published,
            kind,
            plan,
            _CLEAN,
            bound,
        )
        for kind in _ATTACKS
    )
    settings = {"data.train_limit": 3000, "rounds": 12, "variants": variants, "evaluate.every": 1}
    return StudyPart(_FILE, (plan, *variants), claims, settings)


def _defences() -> StudyPart:
    defences: dict[str, dict[str, Any]] = {
        "mean": {"method": {"name": "fedavg"}},
        "median": {"method": {"name": "fedavg"}, "aggregate": {"kind": "median"}},
        "krum": {"method": {"name": "fedavg"}, "aggregate": {"kind": "krum"}},
        "colours": {"method": {"name": "fedfbd"}},
    }
    variants = {
        f"{kind}/{name}": own | {"attack": {"kind": kind}}
        for kind in _ATTACKS
        for name, own in defences.items()
    }
    claims = [
        Claim(f"Under {kind}, fedfbd beats the {n}", "not tested", f"{kind}/colours", f"{kind}/{n}")
        for kind in _ATTACKS
        for n in ("mean", "median", "krum")
    ]
    settings = {"data.train_limit": 3000, "rounds": 12, "variants": variants}
    return StudyPart(_FILE, ("fedavg", *variants), tuple(claims), settings)


def _forgetting(audited: bool) -> Any:
    def follow_up(name: str, run: Run, runner: Runner) -> dict[str, float]:
        """Forget client 0 in each way, and ask whether its samples can still be recognised."""
        runs = {"before": run}
        for mode in ("exact", "replace") * (name in _PLANS) + ("retrain",) * audited:
            request = Request(run.path, 0, mode, runner.given, None)
            out = run.path.with_name(f"{run.path.name}-{mode}")
            runs[mode] = forget(request, out, Observer(), runner.host)
        found = {f"{mode}_accuracy": each.summary["accuracy"] for mode, each in runs.items()}
        for mode, each in runs.items() if audited else ():
            again = reopen_with_data(each.path, runner.given)
            members = members_of(again, runner.given, 0)
            found[f"{mode}_membership"] = membership.by_loss(again.world, again.progress, members)
        return found

    return follow_up


def _after(mode: str, name: str, than: str, text: str) -> Claim:
    published = "ours" if mode == "exact" else "not stated"
    words = f"{name}: after {mode}, accuracy is within 3 points of {text}"
    return Claim(words, published, name, name, f"{mode}_accuracy", -0.03, f"{than}_accuracy")


_WAYS = tuple(
    Claim(
        f"{words} is within 3 points of the mean of probabilities",
        "not stated",
        "fedfbd",
        "fedfbd",
        f"{way}_accuracy",
        -0.03,
        "accuracy",
    )
    for way, words in (
        ("colour_0", "One colour"),
        ("weights", "The mean of the weights"),
        ("hybrids", "A vote of hybrids"),
    )
)
_KEPT = tuple(_after(m, n, "before", "before") for n in _PLANS for m in ("exact", "replace"))
_MEMBERSHIP = tuple(
    Level(
        f"{name}: membership AUC is below 55% {'before' if mode == 'before' else 'after ' + mode}",
        "at chance" if name == "fedfbd" else "not tested",
        name,
        0.55,
        f"{mode}_membership",
        below=True,
    )
    for name in ("fedavg", *_PLANS)
    for mode in ("before", *("replace", "exact") * (name in _PLANS), "retrain")
)

FEDFBD = Study(
    parts={
        "iid": StudyPart(
            _FILE,
            ("fedavg", *_PLANS),
            (*_close(3.1, "0.3 to 3.1"), *_WAYS, *_KEPT),
            follow_up=_forgetting(audited=False),
        ),
        "resnet": StudyPart(
            _FILE, ("fedavg", "fedfbd"), (_close(3.1, "0.3 to 3.1")[0], *_WAYS), _RESNET
        ),
        "attacks": _attacks("fedfbd", 0.01, "0.01"),
        "attacks-sealed": _attacks("fedfbd-sealed", 0, "ours"),
        "defences": _defences(),
        "forgetting": StudyPart(
            _FILE,
            ("fedavg", *_PLANS),
            (*_MEMBERSHIP, *(_after("exact", name, "retrain", "retraining") for name in _PLANS)),
            # With few samples and many epochs, models remember, and there is something to forget.
            {"data.train_limit": 1800, "train.epochs": 3, "train.batch_size": 32},
            _forgetting(audited=True),
        ),
        **{
            f"{source.removesuffix('mnist')}-{alpha or 'iid'}": _accuracy(source, alpha)
            for source in _SETS
            for alpha in (None, 1.0, 0.25)
        },
        **{
            f"samples-{n}": replace(_accuracy("bloodmnist", 0.25, 6 * n), scales=False)
            for n in (50, 150)
        },
    },
    seeds=3,
    paper_scale={
        "rounds": 30,
        "data.train_limit": None,
        "data.test_limit": None,
        "model": {"name": "resnet18"},
        "train.lr": 5e-4,
        "train.batch_size": 128,
        "train.epochs": 1,
    },
)
