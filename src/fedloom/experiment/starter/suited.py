"""Settings that suit some data, for a first run."""

import copy
import math
from typing import Any

from fedloom.data.dataset import Dataset
from fedloom.data.labels import rows_by_name
from fedloom.data.samples import Samples
from fedloom.data.schema import Schema
from fedloom.data.settings import DataSettings
from fedloom.engine.scaling import moments, standardising, target_moments
from fedloom.experiment.settings import Experiment
from fedloom.models.hub.settings import source_of

_FORECAST = {
    "model": {"name": "gru"},
    # Windows are many and alike, and noise in the last steps would undo a lead over persistence.
    "train": {
        "optimizer": "adam",
        "lr": 0.01,
        "schedule": "cosine",
        "batch_size": 128,
        "steps": 10,
    },
}
_SEGMENTATION = {
    # Sites' images differ widely, so their models drift apart within ten steps.
    "rounds": 200,
    "model": {"name": "unet"},
    "train": {
        "optimizer": "sgd",
        "lr": 0.3,
        "clip_norm": 1.0,
        "schedule": "cosine",
        "batch_size": 4,
        "steps": 2,
    },
    "evaluate": {"every": 20},
}
_LORA = {
    "rounds": 10,
    "adapter": {"kind": "lora", "rank": 8},
    "train": {
        "optimizer": "adamw",
        "lr": 0.002,
        "clip_norm": 1.0,
        "schedule": "cosine",
        "batch_size": 16,
    },
}
_NEW_HEAD = {"adapter": {"kind": "lora", "rank": 8, "head_scale": 10}}
_HEAD = {"rounds": 100, "train": {"optimizer": "adam", "lr": 0.01, "schedule": "cosine"}}
_CHARACTERS = {
    "rounds": 100,
    "train": {"optimizer": "sgd", "lr": 2.0, "clip_norm": 1.0, "batch_size": 16},
    "evaluate": {"every": 20},
}
_TEXT_MODEL = "hf:sentence-transformers/all-MiniLM-L6-v2"
_CHAT_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def suited_settings(
    given: Experiment, data: DataSettings, dataset: Dataset, model_named: bool
) -> dict[str, Any]:
    table: dict[str, Any] = _settings(dataset) | (_FORECAST if data.forecasts else {})
    table |= _SEGMENTATION if dataset.task.extent else {}
    table = copy.deepcopy(table | _for_text_or_pretrained(given, data, model_named))
    # The user's measure of local training takes the place of the suggested one.
    if given.train.model_fields_set & {"epochs", "steps"} and "train" in table:
        table["train"] = {k: v for k, v in table["train"].items() if k not in ("epochs", "steps")}
    return table


def _for_text_or_pretrained(given: Experiment, data: DataSettings, named: bool) -> dict[str, Any]:
    suggested = _CHAT_MODEL if data.response else "lstm" if data.models_language else _TEXT_MODEL
    name = given.model.name if named or not data.texts else suggested
    if not source_of(name):
        own = _CHARACTERS if data.models_language else {}
        return {"model": {"name": name}, **own} if data.texts else {}
    head = given.adapter is not None and given.adapter.kind == "head"
    if head:
        return {"model": {"name": name}, **_HEAD}
    lora: dict[str, Any] = copy.deepcopy(_LORA | ({} if data.models_language else _NEW_HEAD))
    lora["train"] |= {"group_by_length": True} if data.texts else {}
    return {"model": {"name": name}, **lora}


def _settings(dataset: Dataset) -> dict[str, Any]:
    samples, groups = len(dataset.train), dataset.train.groups
    units = samples if dataset.train.together is None else len(set(dataset.train.together))
    clients = 0 if groups is None else len(rows_by_name(groups))
    partition: dict[str, Any] = {"kind": "group"}
    if clients < 2:
        clients = max(2 if units >= 4 else 1, min(10, units // 10))
        partition = {"kind": "dirichlet", "clients": clients, "alpha": 1.0}
    batch = 16 if samples / clients < 200 else 32
    return {
        "seed": 0,
        "rounds": 20,
        **({"clients_per_round": 50} if clients > 100 else {}),
        "partition": partition,
        "model": _model(dataset.shape),
        "train": {
            "optimizer": "adam",
            "lr": 0.001,
            "batch_size": batch,
            # Small clients get several passes, so that a round has about ten steps.
            "epochs": min(5, math.ceil(10 * batch * clients / samples)),
        },
        "method": {"name": "fedavg"},
        "evaluate": {"every": 1},
    }


def _model(shape: tuple[int, ...]) -> dict[str, Any]:
    if len(shape) not in (2, 3) or min(shape[1:]) < 8:
        return {"name": "mlp"}
    if len(shape) == 2:
        return {"name": "cnn1d"}
    if max(shape[1:]) <= 64:
        return {"name": "lenet5"}
    return {"name": "resnet18", "width": 16, "stem": "imagenet"}


def schema_to_declare(dataset: Dataset) -> dict[str, Any]:
    schema, samples = dataset.schema, Samples.of(dataset.train, dataset.schema)
    found: dict[str, tuple[float, ...]] = {}
    if "std" in schema.unscaled:
        found |= _rounded("", *standardising(moments(samples), schema))
    if "target_std" in schema.unscaled:
        found |= _rounded("target_", *standardising(target_moments(samples), Schema()))
    implied = {"dtype", "shape", "mean", "std"} if schema.is_text else None
    filled = schema.model_copy(update=found)
    return filled.model_dump(mode="json", exclude_defaults=True, exclude=implied)


def _rounded(prefix: str, mean: list[float], std: list[float]) -> dict[str, tuple[float, ...]]:
    """Three digits of the deviation serve as well as all, and tell less of any one sample."""
    digits = [2 - math.floor(math.log10(value)) for value in std]
    both = {"mean": mean, "std": std}
    return {prefix + key: tuple(map(round, values, digits)) for key, values in both.items()}
