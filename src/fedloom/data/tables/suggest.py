"""Settings that suit a table, judged from its columns' names and cells."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedloom.data.labels import fold
from fedloom.data.settings import DataSettings
from fedloom.data.tables.features import MAX_CATEGORIES
from fedloom.data.tables.kinds import kind_of
from fedloom.data.tables.names import names_of
from fedloom.data.tables.numbers import cells_of, is_typed_number
from fedloom.data.tables.read import read_table
from fedloom.data.tables.roles import SPLITS, named_columns
from fedloom.data.tables.table import Table, bare
from fedloom.errors import InputError

# The likelier names come first.
_LABELS = "label labels target class diagnosis outcome y species activity category result"
_GROUPS = "site hospital client centre center clinic institution facility silo"
_PERSONS = "patient subject participant person user writer case"
_IDS = "id uid uuid index row record sample image"
_SPLITS = "split set subset partition fold"
_SUFFIX = "(id|name|code|no|nr|number)?"
_IMAGE = r".*\.(png|jpe?g|bmp|tiff?|webp|gif)"


def suggest_settings(path: Path, settings: DataSettings) -> dict[str, Any]:
    """Keys to add to ``[data]``. Of the user's own, only ``ignore`` may come back, extended."""
    named = named_columns(settings)
    table = read_table(path, settings, [name for name, _ in named], training=True)
    named += [(name, "data.categorical") for name in settings.categorical]
    taken = {table.find(name, key) for name, key in named}
    free = {name: bare(name) for name in table.columns if name not in taken}
    found: dict[str, Any] = {}

    def choose(key: str, patterns: list[str], suits: Callable[[str], bool]) -> None:
        likely = (n for p in map(re.compile, patterns) for n, b in free.items() if p.fullmatch(b))
        if not getattr(settings, key) and (name := next(filter(suits, likely), None)):
            found[key] = name
            del free[name]

    def count(name: str) -> int:
        return len(names_of(table, name, settings.missing).names)

    def repeats(name: str) -> bool:
        return 1 < count(name) < len(table)

    def is_split(name: str) -> bool:
        values = set(map(fold, names_of(table, name, settings.missing).names))
        return values <= SPLITS.keys() and any(SPLITS[value] == 0 for value in values)

    def is_image(name: str) -> bool:
        return _is_text(table, name) and cells_of(table, name, ()).match(_IMAGE).mean() > 0.5

    choose("label", [*_patterns(_LABELS), ".*(label|target|diagnosis|outcome)"], repeats)
    if not settings.label and "label" not in found:
        names = list(table.columns)
        listed = names if len(names) <= 60 else [*names[:50], "...", *names[-10:]]
        raise InputError(
            f"{path}: no column is evidently the label. Pass --label with one of: "
            f"{', '.join(listed)}."
        )
    choose("split", [*_patterns(_SPLITS), ".*split.*"], is_split)
    choose("image", [".*(image|img|file|path|photo|picture|scan).*"], is_image)
    choose("group", _patterns(_GROUPS), repeats)
    choose("keep_together", _patterns(_PERSONS), repeats)
    ids = [name for name in free if _is_id(table, name, settings)]
    choose("id", [*_patterns(_IDS), ".*"], lambda name: name in ids and count(name) == len(table))
    if not settings.image and "image" not in found:
        unfit = [name for name in free if name in ids or _is_unfit(table, name, settings)]
        if unfit:
            found["ignore"] = [*settings.ignore, *unfit]
    return found


def _patterns(words: str) -> list[str]:
    return [word + _SUFFIX for word in words.split()]


def _is_text(table: Table, name: str) -> bool:
    kind = table.columns[name].type
    return not is_typed_number(table, name) and not kind.num_fields


def _is_id(table: Table, name: str, settings: DataSettings) -> bool:
    """Text shows it by its cells. A number is taken for an id only if its name says so."""
    by_name = re.search(r"(^|[ _.-])(?i:id)$|[a-z]I[dD]$", name) or re.fullmatch(
        f"(patient|subject|participant|uid|uuid|index|row|record|sample){_SUFFIX}", bare(name)
    )
    if by_name:
        return 2 * len(names_of(table, name, settings.missing).names) > len(table)
    return _is_text(table, name) and kind_of(cells_of(table, name, settings.missing)) == "id"


def _is_unfit(table: Table, name: str, settings: DataSettings) -> bool:
    # A spreadsheet may have saved its dates as serial numbers, so the name counts too.
    if re.search(r"(^|[ _.-])(date|timestamp)($|[ _.-])", fold(name)):
        return True
    if not _is_text(table, name):
        return not is_typed_number(table, name)
    cells = cells_of(table, name, settings.missing)
    kind = kind_of(cells)
    return kind == "date" or (kind == "category" and len(cells.text) > MAX_CATEGORIES)
