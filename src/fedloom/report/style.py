"""The look that all figures share."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from cycler import cycler
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from fedloom.report.text import printable

COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31"
"""Okabe and Ito's colours, which colour-blind readers can tell apart, with brown for yellow."""
GREY = "#6b7280"

_STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "font.size": 9,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 160,
    "pdf.fonttype": 42,
    # A class may be called $5 or a_b.
    "text.parse_math": False,
}


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def shortened(name: str, most: int = 22) -> str:
    name = printable(name).replace("\n", " ")
    return name if len(name) <= most else name[: most - 1] + "…"


def name_ticks(axis: Axis, names: Sequence[str], most: int = 30) -> bool:
    """Label each position with its name if there is room, and otherwise number some."""
    if len(names) > most:
        axis.set_major_locator(MaxNLocator(integer=True))
        return False
    slanted = axis.axis_name == "x" and sum(len(shortened(name)) + 2 for name in names) > 60  # type: ignore[attr-defined]
    options: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axis.set_ticks(range(len(names)), [shortened(name) for name in names], **options)
    return True
