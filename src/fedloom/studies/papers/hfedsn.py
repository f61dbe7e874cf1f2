"""H-FedSN: what masks save in each direction, what they cost, and whether sharing them helps."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedloom.studies.study import Claim, Level, Saving, Study, StudyPart

_FILE = Path(__file__).with_suffix(".toml")
_MASKS = "hfedsn", "hfedsn-counts"
_METHODS = "local", "masks-alone", *_MASKS, "hierfavg", "hier-fedper", "hier-topk", "fedcams"
_UNTUNED: dict[str, Any] = {"tune": None, "variants": None}
_ALL_SHARED = {"shared_layers": ["fc1", "head"], "scores": "cloud"}
_SIMILAR = -0.02
"""The paper says "similar accuracy". We read that as within two points."""


def _beats(method: str, other: str, published: str = "not tested") -> Claim:
    return Claim(f"{method} beats {other}", published, method, other, "local_accuracy")


def _accuracy(overrides: dict[str, Any], methods: tuple[str, ...] = _METHODS) -> StudyPart:
    similar = [
        Claim(
            f"{name} is within 2 points of {dense}",
            "similar",
            name,
            dense,
            "local_accuracy",
            _SIMILAR,
        )
        for name in _MASKS
        for dense in ("hierfavg", "hier-fedper")
    ]
    shared = [_beats(name, alone) for name in _MASKS for alone in ("masks-alone", "local")]
    return StudyPart(_FILE, methods, (*similar, *shared), overrides)


def _small(overrides: dict[str, Any], methods: tuple[str, ...]) -> StudyPart:
    return replace(_accuracy(overrides, methods), scales=False)


_ABLATIONS: dict[str, dict[str, Any]] = {
    "plain-mean": {"reset_every": 1},
    "reset-5": {"reset_every": 5},
    "prior-2": {"prior": 2.0},
    "share-less": {"shared_layers": ["conv1", "conv2"]},
    "share-more": {"shared_layers": ["conv1", "conv2", "conv3", "conv4", "fc1", "fc2"]},
    "masks-alone": {"shared_layers": []},
}

HFEDSN = Study(
    parts={
        "e2c5": _accuracy({}),
        "e5c50": _accuracy(
            {
                "partition.clients": 50,
                "topology.edges": [20, 10, 10, 5, 5],
                "model.width": 8,
                "train.batch_size": 18,
                "data.test_limit": 500,
                "evaluate.every": 20,
            },
            _METHODS[:-2],
        ),
        "small-clients": _small(
            {
                "rounds": 25,
                "data.train_limit": 1000,
                "partition": {"kind": "iid", "clients": 50},
                "topology.edges": [20, 10, 10, 5, 5],
                "model": {"name": "mlp", "hidden": [64]},
                "train.batch_size": 20,
                "train.epochs": 2,
                "evaluate.every": 25,
                **{f"variants.{name}.method": _ALL_SHARED for name in _MASKS},
            },
            _METHODS[:-2],
        ),
        "wisdm": _accuracy(
            {
                "data": {"source": "wisdm", "train_limit": 3800, "test_limit": 100},
                "partition": {"kind": "group", "local_test": 0.3},
                "topology.edges": 5,
                "model.width": 8,
                "train.batch_size": 30,
            }
        ),
        "bytes": StudyPart(
            _FILE,
            ("hierfavg", *_MASKS),
            (
                Saving("hfedsn uploads 225x less", "238.8x", "hfedsn", "hierfavg", 225, False),
                Saving(
                    "hfedsn sends 58x less in all",
                    "58x to 238x, up only",
                    "hfedsn",
                    "hierfavg",
                    58,
                    True,
                ),
                Saving(
                    "hfedsn-counts sends 80x less in all",
                    "ours",
                    "hfedsn-counts",
                    "hierfavg",
                    80,
                    True,
                ),
            ),
            # Bytes depend on the full-size network, and not on the amount of data.
            _UNTUNED
            | {
                "model": {"name": "conv4"},
                "rounds": 10,
                "data.train_limit": 60,
                "data.test_limit": 20,
            },
        ),
        "defaults": StudyPart(
            _FILE,
            _MASKS,
            (
                Level("hfedsn reaches 93%", "ours", "hfedsn", 0.93, "local_accuracy"),
                Level("hfedsn-counts reaches 95%", "ours", "hfedsn-counts", 0.95, "local_accuracy"),
                _beats("hfedsn-counts", "hfedsn", "ours"),
            ),
            _UNTUNED | {"data.train_limit": 7500, "data.test_limit": 2000},
        ),
        "ablations": StudyPart(
            _FILE,
            ("hfedsn", *_ABLATIONS),
            tuple(_beats("hfedsn", name) for name in _ABLATIONS),
            _UNTUNED
            | {"variants": {k: {"method": {"name": "hfedsn", **v}} for k, v in _ABLATIONS.items()}},
        ),
    },
    seeds=3,
    paper_scale={
        "rounds": 100,
        "data.train_limit": None,
        "data.test_limit": None,
        "model.width": 64,
        "model.bias": True,
    },
)
