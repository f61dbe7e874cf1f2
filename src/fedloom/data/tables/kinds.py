"""What a column holds, judged from its cells."""

from typing import Literal

import numpy as np

from fedloom.data.dataset import Array
from fedloom.data.tables.numbers import Cells

Kind = Literal["empty", "number", "date", "id", "category"]

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = (
    r"([a-z]+,? )?(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?(\d\d|\d{4})"
    r"|(19|20)\d\d[-/][01]\d|[01]?\d/(19|20)\d\d|\d\d?:\d\d(:\d\d(\.\d+)?)?"
    rf"|\d\d?[-/. ]*{_MONTH}[-/, ]*\d{{2,4}}|{_MONTH}[- ]\d\d?(st|nd|rd|th)?,? ?\d{{2,4}})"
    r"([t, ].*)?"
)
# With a bound, a currency or a unit it is still a number, though not one that can be read.
_QUANTITY = (
    r"[<>=≤≥~≈$€£¥('+\- ]*[.,]?\d[\d.,' ]*(e[+-]?\d+)?(\D{0,12}|\D{0,12}m[23^])|[+-]?inf(inity)?"
)
_GRADE = r"\d+(st|nd|rd|th|[a-d])"
_FEWEST_IDS = 10


def kind_of(cells: Cells) -> Kind:
    counts = np.bincount(cells.codes) * ~cells.empty
    rows, values = counts.sum(), np.count_nonzero(counts)

    def most(marked: Array) -> bool:
        return bool(2 * counts[marked].sum() >= rows or 2 * marked.sum() >= values)

    if not rows:
        return "empty"
    if most(cells.match(DATE)):
        return "date"
    if most(cells.match(_QUANTITY) & ~cells.match(_GRADE)):
        return "number"
    return "id" if rows >= _FEWEST_IDS and values >= 0.9 * rows else "category"
