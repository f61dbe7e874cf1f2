"""Fine-tuning pretrained models: what federation costs, and what the rules for LoRA change."""

from pathlib import Path
from typing import Any

from fedloom.studies.study import Claim, Level, Study, StudyPart

Table = dict[str, Any]
_FILE = Path(__file__).with_suffix(".toml")
_NON_IID = {"kind": "dirichlet", "clients": 10, "alpha": 0.5}
_BANKING: Table = {
    "rounds": 30,
    "data": {"source": "banking77", "text": "text", "label": "label", "split": "split"},
    "partition": _NON_IID,
    "model.name": "hf:sentence-transformers/all-MiniLM-L6-v2",
    "adapter": {"kind": "lora", "rank": 8, "targets": ["query", "value"], "head_scale": 30},
    "train.lr": 0.003,
    "train.batch_size": 16,
    "train.steps": 14,
    "train.group_by_length": True,
}
_BANKING_VARIANTS = {
    "central": {"adapter": {"head_scale": 2}},
    "head": {
        "method": {"name": "fedavg"},
        "adapter": {"kind": "head"},
        "train": {"lr": 0.3, "steps": 60, "group_by_length": False},
    },
}
_DOLLY: Table = {
    # The clients hold from 2 to 1,138 pairs, so a fixed number of steps would waste most of them.
    "rounds": 2,
    "data": {
        "source": "dolly",
        "text": ["instruction", "context"],
        "response": "response",
        "group": "category",
    },
    "model.name": "hf:distilbert/distilgpt2",
    "adapter": {"kind": "lora", "rank": 8},
    "train.lr": 0.002,
    "train.batch_size": 8,
    "train.group_by_length": True,
    "variants.start": {"method": {"name": "fedavg"}, "rounds": 1, "train": {"lr": 0, "steps": 1}},
}
_BLOOD: Table = {
    "rounds": 30,
    "data.source": "bloodmnist",
    "partition": _NON_IID,
    "variants.head": {
        "method": {"name": "fedavg"},
        "model": {"name": "hf:facebook/dinov2-small", "size": 84},
        "adapter": {"kind": "head"},
        "train": {"lr": 0.01},
    },
    "variants.scratch": {
        "method": {"name": "fedavg"},
        "model": {"name": "cnn", "width": 16, "hidden": 128},
        "rounds": 60,
        "train": {"lr": 0.003},
    },
}

PRETRAINED = Study(
    parts={
        "banking77": StudyPart(
            _FILE,
            ("fedavg", "central", "head"),
            (
                Level("LoRA reaches the 90% of TF-IDF on pooled data", "ours", "fedavg", 0.9),
                Claim(
                    "It is within 2 points of central", "ours", "fedavg", "central", margin=-0.02
                ),
            ),
            _BANKING | {"variants": _BANKING_VARIANTS},
        ),
        "banking77-rules": StudyPart(_FILE, ("ffa-lora", "fedsa-lora", "fedex-lora"), (), _BANKING),
        "dolly": StudyPart(_FILE, ("start", "fedavg", "central"), (), _DOLLY),
        "bloodmnist": StudyPart(
            _FILE,
            ("scratch", "head"),
            (Claim("A head on DINOv2 beats training from scratch", "ours", "head", "scratch"),),
            _BLOOD,
            seeds=3,
        ),
    },
    seeds=1,
    paper_scale={},
)
