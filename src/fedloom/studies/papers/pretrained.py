"""Fine-tuning pretrained models: what federation costs, and what the rules for LoRA change."""

from pathlib import Path
from typing import Any

from fedloom.studies.study import Study, StudyPart

Table = dict[str, Any]
_FILE = Path(__file__).with_suffix(".toml")
_NON_IID = {"kind": "dirichlet", "clients": 10, "alpha": 0.5}
_BANKING: Table = {
    "rounds": 30,
    "data": {"source": "banking77", "text": "text", "label": "label", "split": "split"},
    "partition": _NON_IID,
    "model.name": "hf:sentence-transformers/all-MiniLM-L6-v2",
    "adapter.targets": ["query", "value"],
    "adapter.head_scale": 30,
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

PRETRAINED = Study(
    parts={
        "banking77": StudyPart(
            _FILE, ("fedavg", "central", "head"), (), _BANKING | {"variants": _BANKING_VARIANTS}
        ),
        "banking77-rules": StudyPart(_FILE, ("ffa-lora", "fedsa-lora", "fedex-lora"), (), _BANKING),
    },
    seeds=1,
    paper_scale={},
)
