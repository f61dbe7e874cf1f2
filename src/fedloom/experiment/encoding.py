"""From samples as they were read to what the network trains on: tokens, or frozen features."""

import hashlib
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from fedloom.data.dataset import Array, Dataset, Split, row_blocks
from fedloom.data.samples import Samples
from fedloom.data.schema import Schema
from fedloom.embeddings.cache import EMBEDDING_DEVICE, computed_once
from fedloom.errors import InputError
from fedloom.experiment.settings import Experiment
from fedloom.models.catalogue import ModelSettings
from fedloom.models.hub.files import Base, find_base
from fedloom.models.hub.network import Pretrained, check_inputs, for_features, head_and_features
from fedloom.models.model import probe_of
from fedloom.models.tokens import USUAL_LENGTH, HubTokeniser, Tokeniser
from fedloom.training.reference import HEAVY_BATCH

_SPLITS = {"train": "training", "test": "test", "validation": "validation"}


def tokeniser_of(model: ModelSettings) -> Tokeniser:
    return HubTokeniser(find_base(model)) if model.pretrained else Tokeniser()


def encoded(dataset: Dataset, experiment: Experiment) -> Dataset:
    """A data set that has been encoded already comes back as it is."""
    model, schema, head = experiment.model, dataset.schema, experiment.trains_head_alone
    if schema.features_of:
        return dataset
    if model.pretrained:
        check_inputs(find_base(model), schema)
    if schema.is_text and not schema.vocabulary:
        dataset = _tokenised(dataset, experiment)
    return _as_features(dataset, find_base(model)) if head else dataset


def encoded_inputs(inputs: Any, schema: Schema, model: ModelSettings) -> tuple[Any, list[str]]:
    """New samples for a trained model, with notes."""
    source, notes = schema.features_of or schema, []
    if source.is_text:
        [length] = source.shape or ()
        inputs, cut = tokeniser_of(model).to_classify(inputs, length)
        notes = _on_cuts(cut, f"the {len(inputs):,} texts", length)
    if schema.features_of:
        inputs = _Features(find_base(model), source).computed(Split(inputs, np.zeros(len(inputs))))
    return inputs, notes


def _on_cuts(cut: int, among: str, length: int) -> list[str]:
    return [f"{cut:,} of {among} are cut to {length:,} tokens (data.max_length)."] * bool(cut)


def _splits(dataset: Dataset) -> dict[str, Split]:
    return {name: split for name in _SPLITS if (split := getattr(dataset, name)) is not None}


def _tokenised(dataset: Dataset, experiment: Experiment) -> Dataset:
    tokeniser, data = tokeniser_of(experiment.model), experiment.data
    if (length := data.max_length or min(tokeniser.limit, USUAL_LENGTH)) > tokeniser.limit:
        raise InputError(f"data.max_length: the model reads at most {tokeniser.limit:,} tokens")
    done: dict[str, Any] = {}
    notes = [tokeniser.note] * bool(tokeniser.note)
    for name, split in _splits(dataset).items():
        texts, labels = np.asarray(split.inputs[:]).reshape(-1, 2), split.labels
        if dataset.schema.task == "language-model":
            tokens, labels, cut = tokeniser.to_model(texts, length, bool(data.response))
        else:
            tokens, cut = tokeniser.to_classify(texts, length)
        done[name] = replace(split, inputs=tokens, labels=labels)
        notes += _on_cuts(cut, f"the {len(split):,} {_SPLITS[name]} texts", length)
    schema = dataset.schema.model_copy(update={"shape": (length,), "vocabulary": tokeniser.size})
    return replace(dataset, schema=schema, notes=(*dataset.notes, *notes), **done)


class _Features:
    """What a pretrained model's last layer reads."""

    def __init__(self, base: Base, schema: Schema) -> None:
        self._base, self._schema = base, schema
        self._network = cache(self._load)

    def _load(self) -> Pretrained:
        loaded = for_features(self._base, self._schema, 2, self._base.settings.dtype)
        return Pretrained(self._base, self._schema, loaded.network, frozen=True).eval()

    def computed(self, split: Split) -> Array:
        batches = Samples.of(split, self._schema).batches(HEAVY_BATCH)
        network = self._network().to(device := EMBEDDING_DEVICE.get())
        each = [head_and_features(network, batch.x.to(device))[1].cpu() for batch in batches]
        return torch.cat(each).numpy()

    def of(self, split: Split, what: str) -> Array:
        """Kept in the data folder, for other runs and for resuming."""
        if not split:
            return head_and_features(self._network().cpu(), probe_of(self._schema, 1))[1][
                :0
            ].numpy()
        settings = self._base.settings.model_dump(include={"sha256", "dtype", "size"})
        form = self._schema.bits, split.inputs.shape, torch.__version__
        digest = hashlib.sha256(f"{settings}{form}".encode())
        for rows in row_blocks(split.inputs):
            digest.update(np.ascontiguousarray(split.inputs[rows]).data)
        order = Samples.of(split, self._schema).by_length_order()
        title = f"Computing the features of {len(split):,} {what} samples"
        vectors = computed_once(
            digest.hexdigest(), lambda rows: self.computed(split[order[rows]]), len(split), title
        )
        return vectors[np.argsort(order)]


def _as_features(dataset: Dataset, base: Base) -> Dataset:
    if (source := dataset.schema).task == "language-model":
        raise InputError('adapter.kind: a language model gets no new head. Set it to "lora"')
    if dataset.augment:
        raise InputError("data.augment: the head's features are computed once. Remove this key")
    features = _Features(base, source)
    done: dict[str, Any] = {
        name: replace(split, inputs=features.of(split, _SPLITS[name]))
        for name, split in _splits(dataset).items()
    }
    kept = source.model_dump(include={"task", "classes", "targets", "target_mean", "target_std"})
    shape = done["train"].inputs.shape[1:]
    schema = Schema(shape=shape, mean=(0,), std=(1,), features_of=source, **kept)
    note = f"Only a last layer is trained, on {shape[0]:,} features from {base.source}."
    return replace(dataset, schema=schema, notes=(*dataset.notes, note), **done)
