"""What a page is made of. Every string is plain text, and a bare one is a paragraph."""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Verdict:
    sentences: Sequence[str]


@dataclass(frozen=True)
class Plot:
    name: str
    """Of its files in ``figures/``."""
    figure: Figure
    caption: str


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    words: Sequence[int] = (0,)
    """The columns that hold words. The others hold numbers, and are set to the right."""


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Link:
    text: str
    path: str


@dataclass(frozen=True)
class Fold:
    """Hidden until its title is clicked."""

    title: str
    content: Table | Code


Block = str | Verdict | Plot | Table | Code | Link | Fold


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    sections: Sequence[tuple[str, Sequence[Block]]]
    """Each has a heading, which may be empty. One with no blocks is left out."""
