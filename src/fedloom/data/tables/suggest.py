"""Settings that suit a table, judged from its columns' names and cells."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.labels import bare, fold, natural_order
from fedloom.data.limits import MAX_CATEGORIES
from fedloom.data.questions import Question, some
from fedloom.data.settings import DataSettings
from fedloom.data.site_files import SiteFiles
from fedloom.data.tables.kinds import kind_of
from fedloom.data.tables.names import Names, names_of
from fedloom.data.tables.numbers import cells_of, is_typed_number
from fedloom.data.tables.pictures import Pictures
from fedloom.data.tables.read import read_table
from fedloom.data.tables.roles import SPLITS, check_survival_columns, label_gaps
from fedloom.data.tables.table import Table
from fedloom.data.tables.texts import is_prose
from fedloom.data.windows import WindowSettings

_SUFFIX = "(id|name|code|no|nr|number)?"
_LABELS = f"(labels?|target){_SUFFIX}"
_LIKELY_LABELS = f"(diagnosis|outcome|dx|species){_SUFFIX}|.*(label|target|diagnosis|outcome)"
_POSSIBLE_LABELS = f"(class|y|activity|category|result){_SUFFIX}"
"""Words that name an input as often as a label."""
_OUTCOMES = (
    "(is|has)?(surviv(ed|al)|alive|dead.*|death.*|died.*|mortality|event|status|disease|churn(ed)?"
    "|fraud|default(ed)?|spam|readmitted|response|relapse|malignant|approved|passed|quality)"
)
# The likelier names come first.
_GROUPS = "site hospital client centre center clinic institution facility silo"
_RECORDERS = "station sensor device meter machine"
_PERSONS = "patient subject participant person user writer speaker case"
_IDS = "id uid uuid index row record sample image"
_SPLITS = "split set subset partition fold"
_TEXTS = ".*text|sentence|message|review|tweet|document|content|body|utterance|sms|post"
_PROMPTS, _CONTEXTS = "instruction|prompt|question", "context|input"
_RESPONSES = "response|completion|answer|output"
_IMAGE = r".*\.(png|jpe?g|bmp|tiff?|webp|gif)"
_FEW = 20
"""Up to this many different values may be classes, and from this many a column names things."""
_ROWS_OF_A_CLIENT = 10


def suggest_settings(path: Path | SiteFiles, settings: DataSettings) -> dict[str, Any]:
    """Keys to add to ``[data]``. Of the user's own, only ``ignore`` may come back, extended.

    Raises `Question` where two readings are plausible.
    """
    named = settings.named_columns() + [(name, "data.inputs") for name in settings.inputs or ()]
    table = read_table(path, settings, [name for name, _ in named], training=True)
    if table.question:
        raise table.question
    check_survival_columns(table, settings)
    named += [(name, "data.categorical") for name in settings.categorical]
    taken = {table.find(name, key) for name, key in named}
    first = path if isinstance(path, Path) else next(iter(path.files.values()))
    return _Suggestion(table, settings, taken, Pictures(first.parent)).settings()


class _Suggestion:
    def __init__(
        self, table: Table, given: DataSettings, taken: set[str], pictures: Pictures
    ) -> None:
        self._table, self._given, self._pictures = table, given, pictures
        self._free = {name: bare(name) for name in table.columns if name not in taken}
        self._found: dict[str, Any] = {}
        self._names = cache(lambda name: names_of(table, name, given.missing_in(name)))

    def settings(self) -> dict[str, Any]:
        table, given = self._table, self._given
        label = None if self._choose_texts() else self._choose_label()
        self._choose("split", self._like([*_patterns(_SPLITS), ".*split.*"], self._is_split))
        if not (given.inputs or self._has_text):
            images = ".*(image|img|file|path|photo|picture|scan).*"
            self._choose("image", self._like([images], self._is_image))
        if given.window:
            self._choose_order(given.window)
        if table.owners.any():
            # Each site may number its rows from 1.
            numbered = [name for name in self._free if self._is_id(name) and self._is_own_id(name)]
            self._choose("id", self._like([*_patterns(_IDS), ".*"], numbered.__contains__))
        self._choose_owners(label)
        ids = [name for name in self._free if self._is_id(name)]
        unique = [name for name in ids if self._count(name) == len(table)]
        if not (given.inputs or self._has_text) and set(self._free) == set(unique):
            self._choose("image", list(filter(self._is_image, unique)))
        if set(self._free) == set(ids) and self._may_have_text:
            self._choose("text", list(filter(self._is_prose, ids)))
            unique = [name for name in unique if name in self._free]
        self._choose("id", self._like([*_patterns(_IDS), ".*"], unique.__contains__))
        if not (given.image or given.inputs or "image" in self._found or self._has_text):
            unfit = [name for name in self._free if name in ids or self._is_unfit(name)]
            if unfit:
                self._found["ignore"] = [*given.ignore, *unfit]
        return self._found

    @property
    def _has_text(self) -> bool:
        return bool(self._given.texts or "text" in self._found)

    @property
    def _may_have_text(self) -> bool:
        given = self._given
        other = given.inputs or given.image or given.window or "image" in self._found
        return not other and self._is_open("text")

    def _choose_texts(self) -> bool:
        """Returns whether the task is to model language, which needs no label."""
        given = self._given
        responses = [] if given.labels else self._like([_RESPONSES], self._is_response)
        if (
            self._may_have_text
            and responses
            and (prompts := self._like([_PROMPTS], self._is_prose))
        ):
            contexts = self._like([_CONTEXTS], self._is_flat)[:1]
            self._choose("response", responses)
            self._choose("text", prompts)
            self._found |= {"text": [prompts[0], *contexts]} if contexts else {}
            return True
        if self._may_have_text:
            self._choose(
                "text", self._like([_TEXTS, *[".*"] * given.models_language], self._is_prose)
            )
        return given.models_language

    def _choose_label(self) -> Names:
        table, given = self._table, self._given
        if not given.labels:
            self._choose("label", [self._label()])
        labels = [table.find(n, "data.label") for n in given.labels] or [self._found["label"]]
        label = self._names(labels[0])
        # Beside a single value, an empty cell is more likely the other class than a gap.
        empty = (label.codes < 0) & (len(labels) == 1 and len(label.names) > 1)
        if given.numeric_labels:
            empty = np.any(
                [*label_gaps(table, given.model_copy(update={"label": labels})).values()], 0
            )
        gaps = empty.any() and not empty.all()
        if gaps and given.skip_unlabelled is None and not given.window:
            self._found["skip_unlabelled"] = True
        if gaps and given.skip_unlabelled is not False:
            table.keep(~empty)
            self._names.cache_clear()
            label = self._names(labels[0])
        return label

    def _label(self) -> str:
        columns = list(self._free)
        ends = [name for name in columns[-1:] + columns[:1] if self._may_be_label(name)]
        likely = self._like([_LABELS], self._varies)
        if not likely:
            likely = self._like([_LIKELY_LABELS], self._varies)
            possible = self._like([_POSSIBLE_LABELS], self._varies)
            # Beside another candidate, a y that is a measurement is a coordinate.
            plain = [n for n in possible if self._may_be_label(n) or self._free[n] != "y"]
            if likely:
                likely += [name for name in plain if name in ends]
            elif likely := plain or possible:
                likely += [] if set(likely) & set(ends) else ends
            likely += self._like([_OUTCOMES], self._may_be_label) if likely else []
        if len(likely := list(dict.fromkeys(likely))) == 1:
            return likely[0]
        problem = "more than one column may be the label"
        if not likely:
            problem = "no column is evidently the label"
            last = filter(self._varies, columns[-1:])
            likely = [*self._like([_OUTCOMES], self._varies), *last, *ends]
            likely += filter(self._may_be_label, columns[:-51:-1])
        listed = columns if len(columns) <= 60 else [*columns[:50], "...", *columns[-10:]]
        question = self._question(
            f"{problem}. Pass --label with one of: {', '.join(listed)}. Which is to be predicted?",
            "label",
            list(dict.fromkeys(likely))[:6],
        )
        following = {"the text itself, as a language model": {"task.kind": "language-model"}}
        raise Question(question.text, {**question.answers, **(following if self._has_text else {})})

    def _choose_order(self, window: WindowSettings) -> None:
        """Of a date and a time in two columns, neither alone orders the rows."""
        clocks = [name for name in self._free if self._kind(name) == "date"]
        clocks = clocks or self._like(["time(stamp)?"], lambda name: self._kind(name) == "number")
        if window.order is None and len(clocks) == 1:
            self._found["window"] = window.model_dump(exclude_unset=True) | {"order": clocks[0]}
            del self._free[clocks[0]]

    def _choose_owners(self, label: Names | None) -> None:
        sites = self._like(_patterns(_GROUPS), self._repeats)
        if self._given.window and not sites:
            sites = self._like(_patterns(_PERSONS), self._repeats)[:1]
            sites = sites or self._like(_patterns(_RECORDERS), self._repeats)
        # A site's name and its code say the same.
        rivals = [n for n in sites[1:] if self._count(n) != self._count(sites[0])]
        if rivals and self._is_open("group"):
            raise self._question("Which column names the clients?", "group", [sites[0], *rivals])
        self._choose("group", sites)
        persons = self._like(_patterns(_PERSONS), self._repeats)
        if persons and self._is_open("group"):
            person = self._names(persons[0])
            labels = label.codes if label else np.arange(len(self._table))
            count, pairs = len(person.names), np.unique([person.codes, labels], axis=1)
            # A person with one label would be recognised in the test rows, and not classified.
            rich = len(self._table) >= _ROWS_OF_A_CLIENT * count and pairs.shape[1] > count
            few = count < _FEW and len(self._table) > 2 * count
            if (rich or few) and person.codes.min() >= 0:
                self._choose("group", [persons.pop(0)])
        things = [
            name
            for name in self._free
            if _is_named_id(name) and self._repeats(name) and self._names(name).codes.min() >= 0
            if self._count(name) >= _FEW or 2 * self._count(name) > len(self._table)
        ]
        self._choose("keep_together", persons + sorted(things, key=self._count))

    def _question(self, text: str, key: str, columns: list[str]) -> Question:
        answers = {
            f"'{name}' ({some(natural_order(self._names(name).names))})": {f"data.{key}": name}
            for name in columns
        }
        return Question(f"{self._table.origin}: {text}", answers)

    def _is_open(self, key: str) -> bool:
        """An empty name is the user's way to say that there is no such column."""
        return getattr(self._given, key) is None and key not in self._found

    def _choose(self, key: str, names: list[str]) -> None:
        if names and (self._is_open(key) or key == "label"):
            self._found[key] = names[0]
            del self._free[names[0]]

    def _like(self, patterns: list[str], suits: Callable[[str], bool]) -> list[str]:
        likely = (n for p in patterns for n, b in self._free.items() if re.fullmatch(p, b))
        return list(filter(suits, dict.fromkeys(likely)))

    def _count(self, name: str) -> int:
        return len(self._names(name).names) if self._is_flat(name) else 0

    def _varies(self, name: str) -> bool:
        measured = self._count(name) > 1 and self._kind(name) == "number"
        return not _has_a_role(name) and (measured or self._repeats(name))

    def _repeats(self, name: str) -> bool:
        return 1 < self._count(name) < (self._names(name).codes >= 0).sum()

    def _may_be_label(self, name: str) -> bool:
        if _has_a_role(name):
            return False
        if self._given.numeric_labels:
            return self._varies(name) and self._kind(name) == "number"
        few = self._count(name) <= min(_FEW, len(self._table) / 2) or self._kind(name) == "category"
        return few and self._repeats(name)

    def _is_split(self, name: str) -> bool:
        values = set(map(fold, self._names(name).names))
        return values <= SPLITS.keys() and any(SPLITS[value] == 0 for value in values)

    def _is_image(self, name: str) -> bool:
        if not self._is_flat(name):
            return False
        if cells_of(self._table, name, ()).match(_IMAGE).mean() > 0.5:
            return True
        if 2 * self._count(name) <= len(self._table):
            return False
        cells = self._table.text(name)[:20]
        return 2 * sum(bool(self._pictures.named(cell)) for cell in cells) > len(cells)

    def _is_prose(self, name: str) -> bool:
        return self._kind(name) in ("id", "category") and is_prose(self._table, name)

    def _is_response(self, name: str) -> bool:
        """Many questions may have one answer."""
        return self._kind(name) in ("id", "category") and is_prose(self._table, name, _FEW)

    def _is_flat(self, name: str) -> bool:
        return not self._table.columns[name].type.num_fields

    def _kind(self, name: str) -> str:
        if is_typed_number(self._table, name):
            return "number"
        if not self._is_flat(name):
            return "nested"
        return kind_of(cells_of(self._table, name, self._given.missing_in(name)))

    def _is_id(self, name: str) -> bool:
        """Text shows it by its cells. A number is taken for an id only if its name says so."""
        words = f"(patient|subject|participant|uid|uuid|index|row|record|sample){_SUFFIX}"
        if _is_named_id(name) or re.fullmatch(words, bare(name)):
            return 2 * self._count(name) > len(self._table) or self._count(name) >= _FEW
        return self._kind(name) == "id"

    def _is_own_id(self, name: str) -> bool:
        pairs = np.unique([self._table.owners, self._names(name).codes], axis=1)
        return bool(pairs.shape[1] == len(self._table) > self._count(name))

    def _is_unfit(self, name: str) -> bool:
        # A spreadsheet may have saved its dates as serial numbers, so the name counts too.
        if re.search(r"(^|[ _.-])(date|timestamp)($|[ _.-])", fold(name)):
            return True
        kind = self._kind(name)
        many = kind == "category" and len(self._table.distinct(name)[0]) > MAX_CATEGORIES
        return many or kind in ("date", "nested")


def _patterns(words: str) -> list[str]:
    return [word + _SUFFIX for word in words.split()]


def _has_a_role(name: str) -> bool:
    return any(re.fullmatch(p, bare(name)) for p in _patterns(f"{_GROUPS} {_PERSONS} {_SPLITS}"))


def _is_named_id(name: str) -> bool:
    return bool(re.search(r"(^|[ _.-])(?i:id)$|[a-z]I[dD]$", name))
