"""The look that all figures share."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from cycler import cycler
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont
from matplotlib.image import AxesImage
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from fedloom.errors import InputError
from fedloom.report.text import one_line
from fedloom.settings import suggest

_PALETTE = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31"
"""Okabe and Ito's colours, which colour-blind readers can tell apart, with brown for yellow."""
COLOURS = tuple(f"C{place}" for place in range(len(_PALETTE)))
"""Matplotlib's names for the colours of the style in force."""
GREY = "#6b7280"
WIDTH = 7
"""Inches: both columns of a paper."""
_COLUMN, _FONT = (3.3, 2.3), 9
_FONT_SIZES = {
    **dict.fromkeys(("font.size", "axes.titlesize", "figure.labelsize"), _FONT),
    **dict.fromkeys(("legend.fontsize", "xtick.labelsize", "ytick.labelsize"), 8),
}
_DASHES = "-", (0, (4, 1.5)), (0, (1, 1.2))
_MARKERS = "osD^vPX<>"

_STYLE: Any = {
    "axes.prop_cycle": cycler(color=_PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "figure.figsize": _COLUMN,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "figure.constrained_layout.wspace": 0.05,
    "savefig.dpi": 160,
}
_FIXED: Any = {
    # Publishers refuse Type 3 fonts.
    "pdf.fonttype": 42,
    # A class may be called $5 or a_b.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    # Legends are placed by this layout.
    "figure.constrained_layout.use": True,
    "figure.autolayout": False,
}
"""What no style changes."""


@contextmanager
def styled(style: Path | str | None = None) -> Iterator[None]:
    """``style`` is a Matplotlib style, by its file or its name, which is laid over fedloom's."""
    own = {} if style is None else _read_style(style)
    growth = own.get("font.size", _FONT) / _FONT
    sizes = {key: growth * size for key, size in _FONT_SIZES.items()}
    with matplotlib.style.context(_STYLE | sizes | own | _FIXED), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        if style is not None:
            _require_font()
        yield


def _read_style(style: Path | str) -> dict[Any, Any]:
    """Matplotlib's own look-up is not used, since it would also fetch addresses."""
    if not isinstance(style, str | Path):
        raise InputError(f"style: give a file or a name, not {type(style).__name__}")
    library, path = matplotlib.style.library, Path(style).expanduser()
    if not path.is_file():
        if str(style) in library:
            return dict(library[str(style)])
        raise InputError(
            f"--style: '{style}' is no file, and no style of Matplotlib's. "
            + suggest(str(style), matplotlib.style.available)
        )
    try:
        own = matplotlib.rc_params_from_file(path, fail_on_error=True, use_default_template=False)
    except (ValueError, OSError) as error:
        raise InputError(f"--style: {style}: {error}") from None
    if not own:
        raise InputError(f"--style: {style} has no settings. Write lines such as font.size: 8")
    return dict(own)


def _require_font() -> None:
    """Matplotlib would draw in another font, and say so once for every label."""
    try:
        findfont(FontProperties(), fallback_to_default=False)
    except ValueError:
        known: dict[Any, Any] = rcParams
        names = [n for each in known["font.family"] for n in known.get(f"font.{each}", [each])]
        raise InputError(
            f"--style: Matplotlib finds no font called {' or '.join(names)}. "
            "STIXGeneral, which is like Times, comes with it."
        ) from None


def page_width() -> float:
    """Of a wide figure, in inches: both columns of a paper, unless the style has a size."""
    size = tuple(rcParams["figure.figsize"])
    return WIDTH if size == _COLUMN else float(size[0])


def points(size: float) -> float:
    """A font size that grows with the style's."""
    return float(size * rcParams["font.size"] / _FONT)


def shortened(name: str, most: int = 22) -> str:
    name = one_line(name)
    return name if len(name) <= most else name[: most - 1] + "…"


def name_ticks(axis: Axis, names: Sequence[str], most: int = 30, room: int = 60) -> bool:
    """Label each position with its name if there is room, and otherwise number some.

    ``room`` is how many characters fit side by side."""
    if len(names) > most:
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        return False
    longest = max(len(shortened(name)) for name in names)
    slanted = axis is axis.axes.xaxis and len(names) * (longest + 1) > room
    place: Any = axis.axes.get_subplotspec()
    if slanted and place.is_last_row() and place.is_first_col():
        figure: Any = axis.figure
        figure.set_figheight(figure.get_figheight() + 0.04 * longest)
    options: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axis.set_ticks(range(len(names)), [shortened(name) for name in names], **options)
    return True


def look(index: int) -> dict[str, Any]:
    """Methods that share a colour differ in both dashes and marker."""
    cycle = list(rcParams["axes.prop_cycle"])
    lap, place = divmod(index, len(cycle))
    usual = {
        "color": rcParams["text.color"],
        "linestyle": _DASHES[lap % len(_DASHES)],
        "marker": _MARKERS[index % len(_MARKERS)],
    }
    given = ("color",) if lap else usual
    return usual | {key: value for key, value in cycle[place].items() if key in given}


def legend(figure: Figure, handles: Sequence[Any], names: Sequence[str], handle: float = 3) -> None:
    """Below the axes, in as many columns as fit. The figure grows to hold it."""
    # Matplotlib hides a label that starts with an underscore.
    labels = [" " * name.startswith("_") + shortened(name, 40) for name in names]
    font = FontProperties(size=rcParams["legend.fontsize"])
    size, pad, gap = font.get_size_in_points(), 0.5, 1.2
    widths = [
        text_to_path.get_text_width_height_descent(label, font, False)[0]
        + size * (handle + pad + gap)
        for label in labels
    ]
    for rows in range(1, len(labels) + 1):
        columns = -(-len(labels) // rows)
        if sum(map(max, np.array_split(widths, columns))) <= 72 * figure.get_figwidth():
            break
    figure.set_figheight(figure.get_figheight() + 0.17 * rows * size / 8)
    spacing: Any = {"handlelength": handle, "handletextpad": pad, "columnspacing": gap}
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, **spacing)


def fit_scale(axes: Axes, axis: str, values: Any) -> None:
    """A run that nearly diverges would flatten all the others on a linear axis."""
    known = np.asarray(values)[np.isfinite(values)]
    if len(known) and abs(known).max() > max(10, 50 * np.quantile(abs(known), 0.25)):
        widen_scale(axes, axis, "log" if known.min() > 0 else "symlog")


def widen_scale(axes: Axes, axis: str, scale: str) -> None:
    axes.set(**{f"{axis}scale": scale})
    # The usual labels are formulas, which the style turns off.
    ticks = getattr(axes, f"{axis}axis")
    ticks.set_major_formatter("{x:g}")
    ticks.set_minor_formatter("")
    axes.locator_params(axis=axis, numticks=6)  # type: ignore[arg-type]


def method_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [shortened(name, 30) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(left=False)
    axes.grid(axis="x")


def small_multiples(count: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    """Axes with the same limits, whose ticks are labelled only at the edges."""
    rows = -(-count // columns)
    figure = Figure(figsize=(page_width(), 0.7 + height * rows))
    every = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for place, axes in enumerate(every):
        axes.tick_params(labelleft=place % columns == 0, labelbottom=place + columns >= count)
    return figure, every


def heatmap(axes: Axes, values: Any, written: str = "", **options: Any) -> AxesImage:
    """``written`` is the format of the number in each cell. With none, the cells stay bare."""
    options = {"cmap": "Blues", "aspect": "auto", "interpolation": "nearest"} | options
    image = axes.imshow(values, **options)
    axes.spines[:].set(visible=True, color="#d1d5db")
    if written:
        light = image.to_rgba(values)[..., :3] @ (0.3, 0.6, 0.1)
        for (row, column), value in np.ndenumerate(values):
            if value and np.isfinite(value):
                colour = "white" if light[row, column] < 0.55 else "black"
                place: Any = {"ha": "center", "va": "center", "in_layout": False}
                axes.text(
                    column, row, format(value, written), color=colour, size=points(7), **place
                )
    return image
