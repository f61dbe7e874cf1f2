"""Each class's mean embedding, and a data set as frozen features."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedloom.data.arrays import plain_key
from fedloom.data.dataset import Array, Dataset, Rows, Split
from fedloom.data.npz import read_npz
from fedloom.data.prepare import check_finite
from fedloom.data.schema import Embedded, Schema
from fedloom.embeddings.backbones import Backbone
from fedloom.embeddings.cache import embed
from fedloom.embeddings.settings import EmbeddingSettings, is_a_model, is_own
from fedloom.errors import InputError
from fedloom.keys import Key

_LENGTH = 16.0
"""Of every feature vector. It is scaled by itself, so no sample influences another."""


def class_means(dataset: Dataset, settings: EmbeddingSettings, second: str | None = None) -> Array:
    """A row for each class. A second backbone gets other samples, as far as there are any."""
    key, source = (
        ("embedding.second", second) if second else ("embedding.backbone", settings.backbone)
    )
    train, count = dataset.train, len(dataset.classes)
    # The draw does not depend on the seed, so that all seeds share one cached pass.
    order = Key()("embedded").numpy().permutation(len(train))[:: -1 if second else 1]
    labels = train.labels[order]
    chosen = [order[labels == c][: settings.per_class] for c in range(count)]
    rows = np.concatenate(chosen)
    if is_own(source):
        own = _own(key, Path(source), dataset)
        if len(own) == count:
            return own.astype(float)
        vectors = own[train.numbers[rows]]
    elif is_a_model(source):
        bits = _bits(key, dataset.schema)
        vectors = embed(Backbone(key, source, settings.size), train, rows, bits)
    elif dataset.schema.is_text:
        raise InputError(f"{key}: for text, name an .npz file of your own embeddings")
    else:
        vectors = np.nan_to_num(np.asarray(train.inputs[rows]).reshape(len(rows), -1))
    pieces = np.split(vectors, np.cumsum([len(each) for each in chosen])[:-1])
    return np.stack([piece.sum(0, dtype=float) / max(1, len(piece)) for piece in pieces])


def as_features(dataset: Dataset, settings: EmbeddingSettings) -> Dataset:
    if not is_a_model(settings.backbone):
        raise InputError("embedding.features: this needs a model. Give your own as data.source")
    if dataset.task.extent:
        raise InputError("embedding.features: one vector for an image cannot give its mask")
    if dataset.augment:
        raise InputError("data.augment: frozen features cannot be augmented. Remove this key")
    schema, bits = dataset.schema, _bits("embedding.backbone", dataset.schema)
    source = Embedded(
        backbone=settings.backbone, size=settings.size, shape=dataset.shape, bits=bits
    )
    splits = {"train": dataset.train, "test": dataset.test, "validation": dataset.validation}
    done = {n: replace(s, inputs=features(source, s)) for n, s in splits.items() if s is not None}
    shape = done["train"].inputs.shape[1:]
    kept = schema.model_dump(include={"task", "classes", "targets", "target_mean", "target_std"})
    described = Schema(shape=shape, mean=(0,), std=(1,), embedded=source, **kept)
    return replace(dataset, schema=described, **done)  # type: ignore[arg-type]


def features(source: Embedded, split: Split) -> Array:
    backbone = Backbone("embedding.backbone", source.backbone, source.size)
    rows: Rows = np.arange(len(split))
    vectors = embed(backbone, split, rows, source.bits)
    vectors *= _LENGTH / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors


def _bits(key: str, schema: Schema) -> int:
    shape = schema.shape or ()
    if not schema.bits or len(shape) != 3 or shape[0] not in (1, 3):
        raise InputError(
            f"{key}: a model needs grey or colour images of 8 or 16 bits. For other data, name an "
            '.npz file of your own embeddings, or "inputs" for the samples themselves.'
        )
    return schema.bits


def _own(key: str, path: Path, dataset: Dataset) -> Array:
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}")
    arrays = {plain_key(name): array for name, array in read_npz(path).items()}
    named = [arrays[name] for name in ("train_embeddings", "embeddings") if name in arrays]
    vectors = next(iter(named or (arrays.values() if len(arrays) == 1 else ())), None)
    lengths = dataset.source_rows or len(dataset.train), len(dataset.classes)
    if (
        vectors is None
        or vectors.dtype.kind not in "iuf"
        or vectors.ndim != 2
        or len(vectors) not in lengths
    ):
        has = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(
            f"{key}: {path} needs train_embeddings, with a row of numbers for each of the "
            f"{lengths[0]:,} training samples or of the {lengths[1]} classes. It has: {has}."
        )
    check_finite(vectors, f"{key}: {path}")
    return vectors
