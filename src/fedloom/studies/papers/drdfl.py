"""DRDFL: does its exchange do anything, and does a simpler method on the same ring do more?"""

from pathlib import Path
from typing import Any

from fedloom.studies.study import AnyClaim, Claim, Saving, Study, StudyPart

_FILE = Path(__file__).with_suffix(".toml")
_RIVALS = "gossip", "dispfl", "dfedpgp"
_LOCAL = "local_accuracy"
_SMALLER = {"data.train_limit": 1600, "data.test_limit": 1000, "partition.clients": 8, "rounds": 15}
_CIFAR = {"data": {"source": "cifar10", "train_limit": 4000, "test_limit": 1000}, "rounds": 15}
_LESS = {"data.train_limit": 4000, "data.test_limit": 1000, "rounds": 15}
_SHARDS = {"partition.kind": "shards", "partition.shards_per_client": 4}

_CLAIMS: tuple[AnyClaim, ...] = (
    Claim(
        "drdfl's Local-T is within 2 points of local's", "above", "drdfl", "local", _LOCAL, -0.02
    ),
    Claim("drdfl's Global-T beats local's", "a little above", "drdfl", "local"),
    *(
        Claim(f"drdfl's Local-T beats {name}'s", "up to +3.28 points", "drdfl", name, _LOCAL)
        for name in _RIVALS
    ),
    *(
        Claim(
            f"gossip-prior's Global-T is 15 points above {n}'s",
            "ours",
            "gossip-prior",
            n,
            margin=0.15,
        )
        for n in ("local", "drdfl")
    ),
    Claim(
        "gossip-prior's Local-T is within 1 point of local's",
        "ours",
        "gossip-prior",
        "local",
        _LOCAL,
        -0.01,
    ),
    Saving("gossip-prior sends no more than drdfl", "ours", "gossip-prior", "drdfl", 1, True),
)


def _methods(overrides: dict[str, Any]) -> StudyPart:
    return StudyPart(_FILE, ("local", "drdfl", "gossip-prior", *_RIVALS), _CLAIMS, overrides)


def _ablation(
    variants: dict[str, dict[str, Any]], metrics: tuple[str, ...], **overrides: Any
) -> StudyPart:
    claims = tuple(
        Claim(f"drdfl beats {name}", "not tested", "drdfl", name, metric)
        for name in variants
        for metric in metrics
    )
    tables = {name: {"method": {"name": "drdfl", **own}} for name, own in variants.items()}
    settings = _SMALLER | {"evaluate.metric": _LOCAL, "variants": tables} | overrides
    return StudyPart(_FILE, ("local", "drdfl", *variants), claims, settings)


_BOTH = _LOCAL, "accuracy"
_ALONE = {"no-exchange": {"send_learngene": False, "send_statistics": False}}
_LOSSES = "mixture", "likelihood", "kl", "uniform", "adversary", "reconstruction", "real", "replay"
_DRIFT = {"partition.alpha": 0.05}

DRDFL = Study(
    parts={
        "fashion-0.1": _methods({}),
        "fashion-0.4": _methods(_LESS | {"partition.alpha": 0.4}),
        "fashion-shards": _methods(_LESS | _SHARDS),
        "cifar-0.1": _methods(_CIFAR),
        "cifar-0.4": _methods(_CIFAR | {"partition.alpha": 0.4}),
        "cifar-shards": _methods(_CIFAR | _SHARDS),
        "exchange": _ablation(
            _ALONE
            | {f"alpha-{alpha}": {"alpha": alpha} for alpha in (0.5, 0.9)}
            | {"on-latents": {"classifier": "latents"}},
            _BOTH,
        ),
        "losses": _ablation({f"no-{loss}": {loss: 0} for loss in _LOSSES}, (_LOCAL,)),
        "newcomer": _ablation(
            {"no-inheritance": {"inherit": False}},
            ("newcomer_accuracy",),
            topology={"joins": {"3": 13}},
        ),
        "drift": _ablation(_ALONE, _BOTH, **_DRIFT),
    },
    seeds=3,
    paper_scale={
        "rounds": 300,
        "data.train_limit": None,
        "data.test_limit": None,
        "partition.clients": 20,
        "evaluate.every": 25,
    },
)
