"""What privacy costs: DP-SGD beside an outside figure and on a clinical trial, and masking."""

from pathlib import Path
from typing import Any

from fedloom.studies.study import Drift, Study, StudyPart

Table = dict[str, Any]
_FILE = Path(__file__).with_suffix(".toml")
_FEDAVG = {"method": {"name": "fedavg"}}
_MASKED = {"secure_aggregation": {"threshold": 0.67}}

_OPACUS: Table = {
    "rounds": 15,
    "data": {
        "source": "mnist",
        "schema": {"classes": list("0123456789"), "mean": [33.3], "std": [78.6]},
    },
    "partition.clients": 1,
    "model.name": f"{_FILE.with_name('opacus_network.py')}:network",
    "train": {"optimizer": "sgd", "lr": 0.25, "batch_size": 240},
    "privacy": {"level": "record", "noise": 1.3, "clip": 1.5},
}

# Round figures that a clinician would know, since epsilon does not cover the schema.
_NUMBERS = {"age": (70, 12), "systolic_bp": (160, 30), "delay_hours": (24, 12)}
_SIGNS = "arm_deficit", "leg_deficit", "dysphasia", "hemianopia", "visuospatial"
_CATEGORIES = {
    "conscious": ["D", "F", "U"],
    "sex": ["F", "M"],
    "atrial_fibrillation": ["N", "Y"],
    "stroke_type": ["LACS", "OTH", "PACS", "POCS", "TACS"],
    **{name: ["C", "N", "Y"] for name in _SIGNS},
}
_SCALING = [*_NUMBERS.values(), *((0, 1) for own in _CATEGORIES.values() for _ in own)]
_STROKE: Table = {
    "rounds": 20,
    "data": {
        "source": "stroke",
        "label": "dead_6m",
        "group": "country",
        "skip_unlabelled": True,
        "inputs": [*_NUMBERS, *_CATEGORIES],
        "schema": {
            "classes": ["0", "1"],
            "columns": [
                *({"name": name} for name in _NUMBERS),
                *({"name": name, "categories": own} for name, own in _CATEGORIES.items()),
            ],
            "mean": [mean for mean, _ in _SCALING],
            "std": [std for _, std in _SCALING],
        },
    },
    "model.name": "logistic",
    "train": {"lr": 0.5, "batch_size": 256, "steps": 3, "schedule": "cosine"},
    "evaluate.metric": "auc",
    "variants": {
        "plain": _FEDAVG,
        "masked": _FEDAVG | _MASKED,
        **{
            f"epsilon-{e}": _FEDAVG | {"privacy": {"level": "record", "epsilon": e}}
            for e in (8, 3, 1)
        },
        "client-level-8": _FEDAVG | _MASKED | {"privacy": {"epsilon": 8}},
    },
}
_DROPOUTS: Table = {
    "rounds": 20,
    "failure_rate": 0.3,
    "data": {"source": "mnist", "train_limit": 10_000},
    "partition": {"kind": "dirichlet", "clients": 30},
    "model": {"name": "mlp", "hidden": [64]},
    "variants": {"plain": _FEDAVG, "masked": _FEDAVG | {"secure_aggregation": {"threshold": 0.51}}},
}

PRIVACY = Study(
    parts={
        "opacus": StudyPart(_FILE, ("fedavg",), (), _OPACUS, seeds=1),
        "stroke": StudyPart(_FILE, tuple(_STROKE["variants"]), (), _STROKE),
        "dropouts": StudyPart(
            _FILE,
            ("plain", "masked"),
            (
                Drift(
                    "Masks change accuracy by at most 0.1 point",
                    "ours",
                    "masked",
                    "plain",
                    ("accuracy",),
                    0.001,
                ),
            ),
            _DROPOUTS,
        ),
    },
    seeds=3,
    paper_scale={},
)
