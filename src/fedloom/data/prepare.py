"""From a source to a checked data set with a test split and a schema."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedloom.data.dataset import Array, Dataset, Rows, Split, row_blocks, task_of
from fedloom.data.fields import check_fields, fields_of
from fedloom.data.labels import as_class_names, fold, rows_by_name, with_numbers, with_targets
from fedloom.data.masks import with_masks
from fedloom.data.review import review
from fedloom.data.schema import Schema
from fedloom.data.settings import DataSettings
from fedloom.data.source import Source
from fedloom.data.stratify import held_out, stratified_split
from fedloom.data.survival import with_times
from fedloom.data.unseen import with_test_group
from fedloom.errors import InputError
from fedloom.keys import Key
from fedloom.settings import parse
from fedloom.tasks.task import Task

_Read = tuple[dict[str, Split], dict[str, Any], list[str]]
"""The splits with their targets, what the schema says of those, and notes."""
_FLOAT32_MAX = float(np.finfo(np.float32).max)
STRATIFIED = "a seeded, stratified sample"
"""How the notes describe a test split that depends on the order of the rows."""
NONE_HELD_OUT = (
    "No samples are held out, so the test metrics are those of the training samples, and are too "
    "good. To judge predictions, set data.test_share or data.split."
)
_ONE_HOT = (
    "Every row of the labels has exactly one 1, so they are read as one-hot classes. For a "
    'multi-label task, set data.schema.task = "multi-label".'
)


def prepare(
    source: Source, settings: DataSettings, key: Key, kept: Mapping[str, Rows] | None = None
) -> Dataset:
    """``kept`` has the rows of each split that a table's encoding may be learnt from."""
    if not len(source.splits["train"]):
        raise InputError(f"{source.origin} has no training samples")
    source = replace(
        source, splits={name: split.renumbered() for name, split in source.splits.items() if split}
    )
    _check_inputs(source)
    declared, notes = settings.declared, list(source.notes)
    splits, described, remarks = _reader(source, declared)(source, settings)
    schema, notes = source.schema.model_copy(update=described), notes + remarks
    task = task_of(schema)
    _check_apart(splits, settings)
    if settings.test_group:
        splits, note = with_test_group(splits, settings.test_group)
        notes.append(note)
    if "test" not in splits and not settings.test_share:
        splits["test"] = splits["train"]
        notes.append(NONE_HELD_OUT)
    if "test" not in splits:
        by_id = _by_id(splits["train"], settings, key)
        splits["test"], splits["train"] = by_id or _made_test(splits["train"], task, settings, key)
        count, together = len(splits["test"]), settings.keep_together
        how = f"{STRATIFIED} of {count:,} is held out"
        if by_id:
            how = (
                f"{count:,} rows are held out by a seeded hash of '{together or settings.test_by}'"
            )
        apart = f", keeping rows of one {together} together" if together else ""
        notes.append(f"The data has no test split, so {how}{apart}.")
    splits = {name: replace(split, ids=None) for name, split in splits.items()}
    for name, limit in (("train", settings.train_limit), ("test", settings.test_limit)):
        if limit is not None and limit < len(splits[name]):
            strata = task.strata_of(splits[name].labels)
            splits[name] = splits[name][
                stratified_split(strata, limit, key("limit", name).numpy())[0]
            ]
    dataset = Dataset(splits["train"], splits["test"], splits.get("val"), schema, tuple(notes))
    dataset = source.finish(dataset.only(kept or {}))
    if settings.augment and len(dataset.shape) != 3:
        raise InputError(
            f"data.augment: this is for images, and the samples have shape {dataset.shape}"
        )
    classes = schema.classes or ()
    learnt = ["classes"] * bool(
        classes and not source.schema.classes and not settings.declared.classes
    )
    learnt += ["columns"] * (dataset.schema.columns is not None and not settings.declared.columns)
    return replace(
        dataset,
        notes=(*dataset.notes, *review(dataset, settings)),
        schema=_agreed(dataset, settings.declared),
        augment=settings.augment,
        source_rows=len(source.splits["train"]),
        superclasses=source.superclasses * (classes == source.schema.classes or _numbered(classes)),
        learnt=tuple(learnt),
    )


def _with_classes(source: Source, settings: DataSettings) -> _Read:
    declared = settings.declared
    single, notes = declared.task == "single-label", []
    splits, classes = with_targets(as_class_names(source) if single else source, declared.classes)
    if (single or (settings.one_hot and not declared.task)) and _is_one_hot(splits):
        splits = {n: replace(split, labels=split.labels.argmax(1)) for n, split in splits.items()}
        notes += [_ONE_HOT] * (not single)
    kind = "multi-label" if splits["train"].labels.ndim == 2 else "single-label"
    return splits, {"classes": classes, "task": kind}, notes


def _with_numbers(source: Source, settings: DataSettings) -> _Read:
    declared = settings.declared
    splits, targets = with_numbers(source, declared.targets)
    if len(declared.target_std or (0,)) not in (1, len(targets)):
        raise InputError(f"data.schema.target_std: give 1 value or {len(targets)}")
    scaling = declared.model_dump(include={"target_mean", "target_std"})
    return splits, {"classes": None, "targets": targets, "task": "regression"} | scaling, []


def _with_texts(source: Source, settings: DataSettings) -> _Read:
    """The targets follow from the text, once it has become tokens."""
    if not settings.texts:
        raise InputError("data.text: a language model learns from a table's text. Name its column")
    return source.splits, {"task": "language-model"}, []


_READERS: dict[str | None, Callable[[Source, DataSettings], _Read]] = {
    "regression": _with_numbers,
    "survival": with_times,
    "segmentation": with_masks,
    "language-model": _with_texts,
}


def _reader(source: Source, declared: Schema) -> Callable[[Source, DataSettings], _Read]:
    if all(split.labels.ndim < 3 for split in source.splits.values()):
        return _READERS.get(declared.task, _with_classes)
    if declared.task not in (None, "segmentation"):
        raise InputError(
            f"task.kind: the labels of {source.origin} are masks, and this task is "
            f'{declared.task}. Set it to "segmentation".'
        )
    return with_masks


def _numbered(classes: tuple[str, ...]) -> bool:
    return classes == tuple(map(str, range(len(classes))))


def check_finite(inputs: Any, what: str) -> None:
    for name in inputs.dtype.names or ():
        check_finite(inputs[:][name], f"{what}, '{name}'")
    for rows in row_blocks(inputs) if inputs.dtype.kind == "f" else ():
        block = inputs[rows]
        sound = np.abs(block) <= _FLOAT32_MAX if block.itemsize > 4 else np.isfinite(block)
        if not sound.all():
            place = np.unravel_index(sound.argmin(), block.shape)
            raise InputError(
                f"{what}: row {rows.start + place[0]} holds {block[place]}. Every value must be a "
                "finite number that fits in float32."
            )


def _check_inputs(source: Source) -> None:
    train = source.splits["train"].inputs
    for name, split in source.splits.items():
        inputs = split.inputs
        # Pixels of two types would not share one fixed scaling.
        if inputs.shape[1:] != train.shape[1:] or (
            source.schema.bits and inputs.dtype != train.dtype
        ):
            raise InputError(
                f"{source.origin}: {name} samples are {inputs.shape[1:]} of {inputs.dtype}, but "
                f"train samples are {train.shape[1:]} of {train.dtype}"
            )
        check_fields(f"{source.origin}: {name}", inputs.dtype, fields_of(train.dtype))
        check_finite(inputs, f"{source.origin}: the {name} samples")


def _check_apart(splits: dict[str, Split], settings: DataSettings) -> None:
    train, test = splits["train"].together, splits["test"].together if "test" in splits else None
    if train is not None and test is not None and len(both := np.intersect1d(train, test)):
        raise InputError(
            f"data.keep_together: '{both[0]}' has rows in both the training and the test split. "
            "Mend the split, or remove the setting."
        )


def _is_one_hot(splits: Mapping[str, Split]) -> bool:
    return all(s.labels.ndim == 2 and (s.labels.sum(1) == 1).all() for s in splits.values())


def _by_id(train: Split, settings: DataSettings, key: Key) -> tuple[Split, Split] | None:
    """Each id draws a number, which decides its side and its place, whatever the other rows are."""
    if train.ids is None:
        return None

    def drawn(names: Array) -> Array:
        draws = {name: key("test split", fold(name)).uniform() for name in set(names.tolist())}
        return np.array([draws[name] for name in names.tolist()])

    places = drawn(train.ids)
    sides = places if train.together is None else drawn(train.together)
    if sides.min() == sides.max():
        return None
    # However few the rows, each side gets one.
    tested = (sides == sides.min()) | ((sides < settings.test_share) & (sides < sides.max()))
    order = np.argsort(places, kind="stable")
    return train[order[tested[order]]], train[order[~tested[order]]]


def _made_test(train: Split, task: Task, settings: DataSettings, key: Key) -> tuple[Split, Split]:
    strata = task.strata_of(train.labels)
    if train.groups is not None and len(test := _by_site(train, train.groups, task, settings, key)):
        return train[test], train[np.setdiff1d(np.arange(len(train)), test)]
    if train.groups is not None:
        strata = np.unique(train.groups, return_inverse=True)[1] * (strata.max() + 1) + strata
    size = round(settings.test_share * len(train))
    test, rest = held_out(strata, size, train.together, key("test split").numpy())
    if not len(test):
        cause = (
            "data.keep_together: all rows share one value"
            if train.together is not None
            else "data: one sample is too few"
        )
        raise InputError(f"{cause}, so none can be held out for testing")
    return train[test], train[rest]


def _by_site(train: Split, groups: Array, task: Task, settings: DataSettings, key: Key) -> Rows:
    """Each site holds out its own, so that no site's data decides another's split.

    There are none if rows that must stay together span sites.
    """
    sites, together = rows_by_name(groups), train.together
    blocks = 0 if together is None else sum(len(np.unique(together[r])) for r in sites.values())
    if together is not None and blocks > len(np.unique(together)):
        return np.empty(0, np.int64)
    test = [np.empty(0, np.int64)]
    for name, rows in sites.items():
        rng, own = (
            key("test split", fold(name)).numpy(),
            None if together is None else together[rows],
        )
        if size := int(settings.test_share * len(rows) + rng.random()):
            test.append(rows[held_out(task.strata_of(train.labels[rows]), size, own, rng)[0]])
    return np.sort(np.concatenate(test))


def _agreed(dataset: Dataset, declared: Schema) -> Schema:
    """The data's own schema, checked against the declared one, with the declared scaling."""
    found = dataset.schema.model_copy(update={"shape": dataset.shape})
    for name in ("shape", "task", "bits"):
        theirs, ours = getattr(declared, name), getattr(found, name)
        if theirs is not None and theirs != ours:
            raise InputError(f"data.schema.{name}: {theirs} is declared, but the data has {ours}")
    if declared.is_text != ((dtype := dataset.train.inputs.dtype).kind == "O"):
        raise InputError("data.schema.dtype: text goes with data.text. Name the column there")
    fields = declared.fields or fields_of(dtype)
    check_fields("data.schema.fields", dtype, fields)
    if fields:
        return parse(
            Schema,
            dict(found) | declared.model_dump(include={"mean", "std"}) | {"fields": fields},
            "data.schema",
        )
    mean, std = declared.mean or found.mean, declared.std or found.std
    if std is None and found.bits:
        mean, std = (0.0,), (2.0**found.bits - 1,)
    for name, values in (("mean", mean), ("std", std)):
        if values is not None and len(values) not in (1, dataset.shape[0]):
            raise InputError(
                f"data.schema.{name}: give 1 value or {dataset.shape[0]}, not {len(values)}"
            )
    return found.model_copy(update={"mean": mean, "std": std, "dtype": declared.dtype})
