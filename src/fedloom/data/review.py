"""Warnings of what looks like a mistake in a data set. None of them changes the data."""

import difflib
import re
from collections.abc import Iterator, Sequence

import numpy as np

from fedloom.data.dataset import Array, Dataset
from fedloom.data.labels import fold
from fedloom.data.leaks import Input, leaks_of_classes, leaks_of_measurement
from fedloom.data.questions import Question, classes_or_regression, flags, some
from fedloom.data.settings import DataSettings
from fedloom.data.survival import splits_without_events
from fedloom.keys import Key

_ROWS, _VALUES, _COLUMNS = 5000, 500_000, 2000
"""The size of the sample that is searched for leaks."""
_MOST_GRADES = 20
_MOST_COMPARED = 300
_NUMBER = re.compile(r"[+-]?\d{1,30}(\.\d+)?", re.ASCII)
_CODES = 0, -1, -9, -99, -999, -9999, 99, 999, 9999


def review(dataset: Dataset, settings: DataSettings) -> list[str]:
    found: list[str] = []
    single = dataset.schema.task == "single-label"
    if single:
        counts = np.bincount(dataset.train.labels, minlength=len(dataset.classes))
        if question := regression_question(dataset, settings):
            found.append(str(question))
        else:
            found += [
                *_lookalikes("classes", dataset.classes, counts),
                *_untrained(dataset, counts),
            ]
    if dataset.train.groups is not None:
        found += _lookalikes("groups", np.unique(dataset.train.groups).tolist(), None)
    for column in dataset.schema.columns or ():
        found += _lookalikes(f"categories of '{column.name}'", column.categories or (), None)
    found += _of_targets(dataset, settings)
    if len(dataset.shape) == 1 and not settings.texts:
        found += _of_inputs(dataset, settings, single)
    elif dataset.train.spans:
        # The search for leaks needs independent samples, and windows overlap.
        found += _of_codes(_inputs(dataset, _some_rows(dataset)), settings)
    return [f"Warning: {text}" for text in found]


def regression_question(dataset: Dataset, settings: DataSettings) -> Question | None:
    """If the classes look like a measurement, and the user has not said that they are classes."""
    if settings.declared.task or settings.declared.classes or _measurement(dataset) is None:
        return None
    label = f"'{settings.label}'" if isinstance(settings.label, str) else "The label"
    rows = sum(len(split) for split in (dataset.train, dataset.test, dataset.validation) if split)
    return classes_or_regression(
        f"{label} has {len(dataset.classes):,} different numbers in {rows:,} rows"
    )


def _measurement(dataset: Dataset) -> Array | None:
    """The classes as numbers, if they look like a measurement's values."""
    classes = dataset.classes
    if dataset.schema.task != "single-label" or not all(map(_NUMBER.fullmatch, classes)):
        return None
    values = np.array(classes, float)
    if (values != values.round()).any():
        return values if len(values) > 2 else None
    counts = np.bincount(dataset.train.labels, minlength=len(values))
    # Numbered classes run from 0 or 1 without a gap. So may a count of days, but it thins out.
    numbered = values.min() in (0, 1) and np.ptp(values) == len(values) - 1
    uneven = dataset.schema.columns is not None and counts.max() > 10 * max(1, counts.min())
    codes = len(dataset.shape) > 1 and counts.min() >= 10
    return values if len(values) > _MOST_GRADES and (uneven or not (numbered or codes)) else None


def _lookalikes(what: str, names: Sequence[str], counts: Array | None) -> Iterator[str]:
    """With ``counts``, also a rare name that is one letter away from a common one."""
    first: dict[str, str] = {}
    pairs = []
    for name in names:
        # A sign or a decimal mark means something: A+ is not A-, and 1.5 is not 15.
        stem = re.sub(r"(?<!\d)[.,_]|[.,_](?!\d)|(?<=\D)-(?=\w)|[\s;:!?*'\"`]", "", fold(name))
        stem = "".join(filter(str.isprintable, stem))
        if first.setdefault(stem, name) != name:
            pairs.append((first[stem], name))
    if counts is not None and len(names) <= _MOST_COMPARED:
        for rare, common in np.argwhere(counts >= 10 * counts.clip(1)[:, None]).tolist():
            if _is_typo(fold(names[rare]), fold(names[common])):
                pairs.append((names[common], names[rare]))
    shown = {frozenset(pair): f"{pair[0]!r} and {pair[1]!r}" for pair in pairs}
    if shown:
        yield (
            f"These {what} differ only by a stray character: {some(list(shown.values()))}. "
            "If they mean the same, mend the spelling in the data."
        )


def _is_typo(name: str, usual: str) -> bool:
    words = [(a, b) for a, b in zip(name.split(), usual.split(), strict=False) if a != b]
    if len(words) != 1 or abs(len(name) - len(usual)) > 1:
        return False
    [(a, b)] = words
    opposite = f"a{b}" == a or f"a{a}" == b
    return (a + b).isalpha() and not opposite and difflib.SequenceMatcher(None, a, b).ratio() > 0.8


def _untrained(dataset: Dataset, counts: Array) -> Iterator[str]:
    if (lacking := counts[dataset.test.labels] == 0).any():
        names = [repr(dataset.classes[c]) for c in np.unique(dataset.test.labels[lacking])]
        yield (
            f"{lacking.sum():,} of the {len(lacking):,} test samples are of classes that training "
            f"lacks, so the model cannot get them right: {some(names)}."
        )


def _some_rows(dataset: Dataset) -> Array:
    size = min(len(dataset.train), _ROWS, max(300, _VALUES // dataset.shape[0]))
    return Key()("review").numpy().choice(len(dataset.train), size, replace=False)


def _of_inputs(dataset: Dataset, settings: DataSettings, single: bool) -> Iterator[str]:
    rows = _some_rows(dataset)
    inputs, labels = _inputs(dataset, rows), dataset.train.labels[rows]
    if dataset.schema.task == "survival":
        leaking = leaks_of_measurement(inputs, labels[:, 0])
        leaking += leaks_of_classes(inputs, labels[:, 1].astype(np.int64), "")
    elif dataset.schema.targets:
        searched = labels.T[: max(1, _COLUMNS // len(inputs))]
        leaking = [name for each in searched for name in leaks_of_measurement(inputs, each)]
    elif not single:
        leaking = [
            name
            for number, label in enumerate(dataset.classes[: max(1, _COLUMNS // len(inputs))])
            for name in leaks_of_classes(inputs, labels[:, number], label)
        ]
    elif (values := _measurement(dataset)) is not None:
        leaking = leaks_of_measurement(inputs, values[labels])
    else:
        leaking = leaks_of_classes(inputs, labels, str(settings.label or ""))
    table = dataset.schema.columns is not None
    if leaking := list(dict.fromkeys(leaking)):
        change = (
            {"data.inputs": [n for n in settings.inputs if fold(n) not in map(fold, leaking)]}
            if settings.inputs
            else {"data.ignore": [*settings.ignore, *leaking]}
        )
        remedy = f" To leave them out, run `fedloom init` again with {flags(change)}"
        yield (
            f"These inputs may give the label away (target leakage): {some(leaking, 20)}. If they "
            "are not known at the time of a prediction, the scores will be too good."
            + remedy
            * (table and len(leaking) <= 20 and len(leaking) < len(inputs))
        )
    yield from _of_codes(inputs, settings) if table else ()


def _of_codes(inputs: dict[str, Input], settings: DataSettings) -> Iterator[str]:
    for name, column in inputs.items():
        if not column.categorical and (code := _missing_code(column.values)) is not None:
            yield _not_measured(settings, name, column.values, code)


def _of_targets(dataset: Dataset, settings: DataSettings) -> Iterator[str]:
    survival = dataset.schema.task == "survival"
    yield from splits_without_events(dataset) if survival else ()
    for number, name in enumerate((dataset.schema.targets or ())[: 1 if survival else _COLUMNS]):
        values = dataset.train.labels[:, number]
        if values.min() == values.max():
            yield f"The target '{name}' is {values[0]:g} in every training sample."
        elif settings.labels and (code := _missing_code(values)) is not None:
            yield _not_measured(settings, name, values, code)


def _not_measured(settings: DataSettings, name: str, values: Array, code: int) -> str:
    return (
        f"Column '{name}' is {code} in {np.mean(values == code):.1%} of the training rows, far "
        "from all its other values. If that means not measured, run `fedloom init` again with "
        f"{flags(_with_code(settings, name, code))}"
    )


def _with_code(settings: DataSettings, name: str, code: int) -> dict[str, object]:
    words = [*settings.missing_in(name), code]
    plain = name.isidentifier() and (isinstance(settings.missing, dict) or not settings.missing)
    if plain:
        return {f"data.missing.{name}": words}
    if isinstance(settings.missing, dict):
        return {"data.missing": settings.missing | {name: words}}
    return {"data.missing": {"*": settings.missing, name: [code]}}


def _inputs(dataset: Dataset, rows: Array) -> dict[str, Input]:
    features = np.asarray(dataset.train[rows].last_rows(), np.float64)
    if (columns := dataset.schema.columns) is None:
        return {f"feature {n}": Input(values) for n, values in enumerate(features.T[:_COLUMNS])}
    inputs, start = {}, 0
    for column in columns[:_COLUMNS]:
        own = features[:, start : (start := start + len(column.numeric))]
        if column.categories is None:
            inputs[column.name] = Input(own[:, 0])
        elif column.categories:
            inputs[column.name] = Input(np.where(own.any(1), own.argmax(1), np.nan), True)
    return inputs


def _missing_code(values: Array) -> int | None:
    """A round number at one end of a measurement, such as a blood pressure of 0."""
    known = values[~np.isnan(values)]
    for code in (code for code in _CODES if len(known) and code in (known.min(), known.max())):
        others = known[known != code]
        if len(known) - len(others) >= 3 and len(np.unique(others)) > _MOST_GRADES:
            deviation = others.std()
            apart = np.abs(others - code).min() > deviation
            if apart and abs(others.mean() - code) > 3 * deviation:
                return code
    return None
