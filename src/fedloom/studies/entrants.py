"""The methods of a comparison: each one's settings, and the values that it is tuned over."""

import itertools
import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedloom import usercode
from fedloom.engine.method import channels_of
from fedloom.errors import InputError
from fedloom.experiment.file import read_experiment
from fedloom.experiment.settings import PARTS, Experiment, flattened
from fedloom.keys import Key
from fedloom.methods import METHODS
from fedloom.settings import suggest

MAX_CANDIDATES = 10_000
_FIXED = "seed", "data", "partition", "evaluate"
"""Tuning these would change what the candidates are scored on."""


@dataclass(frozen=True)
class Entrant:
    name: str
    experiment: Experiment
    own: frozenset[str]
    """The keys that its variant sets."""
    lists: dict[str, list[Any]]
    notes: tuple[str, ...] = ()

    def candidates(self, budget: int | None = None) -> list[dict[str, Any]]:
        """Every combination of the listed values, or a keyed sample of them."""
        every = [
            dict(zip(self.lists, v, strict=True)) for v in itertools.product(*self.lists.values())
        ]
        kept = Key()("candidates").numpy().permutation(len(every))[:budget]
        return [every[i] for i in sorted(kept)]


def entrants_of(experiment: Experiment, names: Sequence[str], pinned: Set[str]) -> list[Entrant]:
    """``pinned`` has the keys of ``--grid`` and ``--set``, which must not be lost in silence."""
    if not names or not all(name.strip() for name in names):
        raise InputError("--methods: name at least one, as in --methods fedavg,fedprox")
    entrants: list[Entrant] = []
    for name in names:
        entrant = _entrant(experiment, name.strip())
        base, taken = entrant.name, {each.name for each in entrants}
        labels = itertools.chain([base], (f"{base} ({n})" for n in itertools.count(2)))
        entrants.append(replace(entrant, name=next(x for x in labels if x not in taken)))
    entrants = [_with_shared_lists(entrant, entrants) for entrant in entrants]
    return _pinning(pinned, experiment.method.name, entrants)


def _pinning(keys: Set[str], method: str, entrants: list[Entrant]) -> list[Entrant]:
    for key in sorted(keys - {"method.name"}):
        reached = [
            entrant
            for entrant in entrants
            if key not in entrant.own
            and (not key.startswith("method.") or entrant.experiment.method.name == method)
        ]
        if not reached:
            raise InputError(
                f"{key}: this would reach none of the methods. [method] is for {method} alone "
                "(--set method.name=... changes that), and a variant keeps the keys that it sets"
            )
        for place, entrant in enumerate(entrants):
            if entrant in reached:
                lists = {k: values for k, values in entrant.lists.items() if k != key}
                entrants[place] = replace(entrant, lists=lists)
            elif key in entrant.own:
                note = f"{entrant.name} keeps its own {key}."
                entrants[place] = replace(entrant, notes=(*entrant.notes, note))
    return entrants


def _entrant(experiment: Experiment, name: str) -> Entrant:
    table = experiment.table(defaults=False)
    variants, lists = table.pop("variants", {}), flattened(table.pop("tune", {}))
    filed, variant = table.pop("method", {}), dict(variants.get(name, {}))
    own_lists = variant.pop("tune", {})
    if not isinstance(own_lists, Mapping) or not isinstance(variant.get("method", {}), Mapping):
        raise InputError(
            f'variants.{name}: method and tune are tables, as in method = {{ name = "fedprox" }}'
        )
    overrides = flattened(variant)
    is_method = name.lower() in METHODS or usercode.names_a_file(name)
    if not is_method and name not in variants:
        raise InputError(
            f"--methods: '{name}' is no method or variant. {suggest(name, [*variants, *METHODS])}"
        )
    method = str(overrides.get("method.name", name if is_method else experiment.method.name))
    # [method], and the tuning of its keys, reach only the method that it names.
    if _same_method(method, experiment.method.name):
        table["method"] = filed
        overrides["method.name"] = experiment.method.name
    else:
        table["method"] = {"name": method}
        lists = {key: values for key, values in lists.items() if not key.startswith("method.")}
    if overrides.get("model.name", experiment.model.name) != experiment.model.name:
        table.pop("model", None)
    lists = {k: v for k, v in lists.items() if k not in overrides} | flattened(own_lists)
    where = f"variants.{name}." if name in variants else ""
    _check(where, overrides, lists)
    try:
        settings, notes = read_experiment(table, overrides), []
        if settings.method.build().personal and table.pop("class_bias", None) is not None:
            settings = read_experiment(table, overrides)
            notes.append(f"{name} has no global model, so it runs without class_bias.")
        silent = not channels_of([settings.method.build()])
        if silent and (parts := [key for key in PARTS if key in table]):
            settings = read_experiment(
                {k: v for k, v in table.items() if k not in parts}, overrides
            )
            notes.append(f"{name} sends nothing, so it runs without {' and '.join(parts)}.")
    except InputError as error:
        raise InputError(f"{where}{error}") from None
    if moved := [key for key in overrides if _is_fixed(key) and not key.startswith("evaluate")]:
        notes.append(
            f"{name} sets {', '.join(moved)}, so its data or its split is not the others'."
        )
    label = name.rpartition(":")[2] if name not in variants and ":" in name else name
    return Entrant(label, settings, frozenset(overrides), lists, tuple(notes))


def _same_method(a: str, b: str) -> bool:
    if usercode.names_a_file(a):
        return Path(a).expanduser().resolve() == Path(b).resolve()
    return a.lower() == b.lower()


def _is_fixed(key: str) -> bool:
    return key.partition(".")[0] in _FIXED and key != "data.augment"


def _check(where: str, overrides: Mapping[str, Any], lists: Mapping[str, Any]) -> None:
    for key in sorted(overrides.keys() & {"seed", "evaluate.metric"}):
        raise InputError(f"{where}{key}: all methods share this, so set it at the top of the file")
    for key, values in lists.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"{where}tune.{key}: give a list of values to try")
        if _is_fixed(key):
            raise InputError(f"{where}tune.{key}: this cannot be tuned. Use --grid to vary it.")
    if math.prod(map(len, lists.values())) > MAX_CANDIDATES:
        raise InputError(f"{where}tune: the lists make over {MAX_CANDIDATES:,} combinations")


def _with_shared_lists(entrant: Entrant, entrants: list[Entrant]) -> Entrant:
    """A tuned method would beat an untuned baseline for no merit of its own."""
    borrowed = {
        key: values
        for other in reversed(entrants)
        for key, values in other.lists.items()
        if key.startswith("train.") and key not in entrant.own | entrant.lists.keys()
    }
    if not borrowed:
        return entrant
    note = f"{entrant.name} is tuned over the others' values of {', '.join(borrowed)}."
    return replace(entrant, lists=entrant.lists | borrowed, notes=(*entrant.notes, note))
