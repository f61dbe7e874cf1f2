"""A table's rows as samples: to train on, or to be labelled by a finished run."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fedloom.data.dataset import Array, Dataset, Selection, Split
from fedloom.data.images import read_images
from fedloom.data.questions import rows_named
from fedloom.data.schema import Column, Schema
from fedloom.data.settings import DataSettings
from fedloom.data.source import Source
from fedloom.data.tables import roles
from fedloom.data.tables.features import Features, declared_features, found_features
from fedloom.data.tables.mapped import check_columns
from fedloom.data.tables.numbers import Numbers
from fedloom.data.tables.pictures import Pictures
from fedloom.data.tables.read import TableLike, read_table
from fedloom.data.tables.series import Series, windows_to_label
from fedloom.data.tables.table import Table
from fedloom.data.tables.texts import drop_empty_texts, read_texts
from fedloom.errors import InputError
from fedloom.settings import suggest


def table_source(table: TableLike, settings: DataSettings, needs_groups: bool = True) -> Source:
    """Until ``finish`` has run, the inputs are row numbers, unless they are images or text."""
    named, names = settings.named_columns(), settings.labels
    declared = settings.declared.columns
    expected = [name for name, _ in named] + [column.name for column in declared or ()]
    expected += settings.inputs or ()
    content = read_table(table, settings, expected, training=True)
    if not needs_groups and settings.group and content.get(settings.group) is None:
        settings = settings.model_copy(update={"group": None})
        named = settings.named_columns()
    roles.check_survival_columns(content, settings)
    if settings.models_language and (names or not settings.texts):
        raise InputError(
            "data.label: a language model has none. Remove it, or name it in data.response"
            if names
            else f"data.text: name the column of {content.origin} that holds the text"
        )
    if not names and not settings.models_language:
        raise InputError(
            f"data.label: name the column of {content.origin} that holds the labels. "
            f"{suggest('label', content.columns)}"
        )
    taken = {content.find(name, key): key for name, key in reversed(named)}
    if needs_groups:
        check_columns(content, settings, "data")
    series = settings.window and Series.of(content, settings, settings.window)
    if settings.skip_unlabelled and names:
        roles.drop_unlabelled(content, settings)
    if settings.texts:
        drop_empty_texts(content, settings)
    numbers, labels = Numbers(content, settings, training=True), None
    if settings.models_language:
        schema, labels = Schema(), np.zeros(len(content), np.int64)
    elif settings.numeric_labels:
        schema = Schema(targets=roles.target_names(settings))
        numbers.add_targets()
    else:
        labels = roles.read_labels(content, settings)
        schema = Schema(classes=names if labels.ndim == 2 else None)
    owners = [roles.read_owners(content, settings, key) for key in ("group", "keep_together")]
    parts = roles.read_split(content, settings, settings.split) if settings.split else None
    source = Source(content.origin, {}, schema)
    if settings.image:
        inputs = _images(table, content, settings.image, settings.declared)
        schema = source.schema.model_copy(update={"bits": 8 * inputs.dtype.itemsize})
        source = replace(source, schema=schema)
    elif settings.texts:
        inputs = read_texts(content, settings, training=True)
    else:
        inputs = np.arange(len(content))[:, None]
        features = _features(content, settings, taken, numbers)
        source = replace(source, finish=partial(_encoded, features, declared))
    if labels is None:
        labels = roles.read_targets(content, settings, numbers)
    ids = None if series or (parts and len(parts["test"])) else roles.read_ids(content, settings)
    whole = Split(inputs, labels, owners[0], owners[1], ids=ids)
    if series:
        return series.source(source, whole, parts, features)
    splits = {name: whole[rows] for name, rows in parts.items()} if parts else {"train": whole}
    splits = {name: split for name, split in splits.items() if split or name == "train"}
    return replace(source, splits=splits, notes=tuple(content.notes))


def table_targets(frame: pd.DataFrame, settings: DataSettings) -> tuple[Split, Schema, list[str]]:
    """For samples whose inputs are elsewhere. The split's inputs are the rows that have targets."""
    content = read_table(frame, settings, (), training=False)
    if settings.skip_unlabelled:
        roles.drop_unlabelled(content, settings)
    numbers = Numbers(content, settings, training=True).add_targets()
    split = Split(content.places, roles.read_targets(content, settings, numbers))
    return split, Schema(targets=roles.target_names(settings)), content.notes


def table_inputs(
    table: Path | pd.DataFrame, settings: DataSettings, schema: Schema
) -> tuple[list[str], Array | Selection, tuple[str, ...]]:
    """The rows' ids, their unscaled inputs as ``schema`` encodes them, and notes."""
    expected = [settings.image] if settings.image else [c.name for c in schema.columns or ()]
    expected += settings.texts[:1]
    if not expected:
        raise InputError("This run was not trained on a table. Give it input like its own data.")
    expected += [settings.window.order] if settings.window and settings.window.order else []
    content = read_table(table, settings, expected, training=False)
    naming = filter(None, (content.get(name) for name in (settings.id, settings.image) if name))
    column = next(naming, None)
    ids = content.text(column) if column else list(map(str, range(len(content))))
    if settings.image:
        inputs = _images(table, content, settings.image, schema)
    elif settings.texts:
        inputs = read_texts(content, settings, training=False)
        if empty := [ids[row] for row in np.flatnonzero(inputs[:, 0] == "")]:
            content.notes.append(f"Warning: The text is empty in {rows_named(empty)}.")
    else:
        numbers = Numbers(content, settings, training=False)
        features = declared_features(content, schema.columns or (), settings, numbers)
        inputs, notes = features.encode(schema.columns or (), np.arange(len(content)))
        content.notes += notes
        if window := settings.window:
            return *windows_to_label(content, settings, window, schema, inputs), (*content.notes,)
        if empty := [ids[row] for row in np.flatnonzero(features.empty_rows())]:
            content.notes.append(
                f"Warning: Every input is empty in {rows_named(empty)}, so the prediction says "
                "nothing about the case."
            )
    return ids, inputs, tuple(content.notes)


def _features(
    content: Table, settings: DataSettings, taken: dict[str, str], numbers: Numbers
) -> Features:
    if settings.forecasts:
        ignored = set(map(content.get, settings.ignore))
        taken = {n: key for n, key in taken.items() if key != "data.label" or n in ignored}
    if (declared := settings.declared.columns) is None:
        listed = dict.fromkeys(content.find(name, "data.inputs") for name in settings.inputs or ())
        names = [name for name in listed or content.columns if name not in taken]
        return found_features(content, names, settings, numbers)
    for column in declared:
        if taken.get(content.get(column.name) or "") in ("data.label", "data.time", "data.event"):
            raise InputError(
                f"data.schema.columns: '{column.name}' is the label, so it is no input"
            )
    return declared_features(content, declared, settings, numbers)


def _images(table: TableLike, content: Table, name: str, schema: Schema) -> Array:
    folder = Path() if isinstance(table, pd.DataFrame) else table.parent
    paths = Pictures(folder).paths(content, content.find(name, "data.image"))
    images, notes = read_images(paths, schema, content.origin)
    content.notes += notes
    return images


def _encoded(features: Features, declared: tuple[Column, ...] | None, dataset: Dataset) -> Dataset:
    columns, notes = (declared, []) if declared else features.fit(dataset.train.inputs[:][:, 0])

    def encode(split: Split, name: str) -> Split:
        inputs, unseen = features.encode(columns, split.inputs[:][:, 0])
        notes.extend(f"In the {name} split: {note}" for note in unseen)
        return replace(split, inputs=inputs)

    return replace(
        dataset,
        train=encode(dataset.train, "training"),
        test=encode(dataset.test, "test"),
        validation=encode(dataset.validation, "validation") if dataset.validation else None,
        schema=dataset.schema.model_copy(update={"columns": columns}),
        notes=(*dataset.notes, *notes),
    )
