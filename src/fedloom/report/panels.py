"""The panels that a method adds to its report."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fedloom.report.blocks import Block, Fold, Plot, Table
from fedloom.report.curves import Curve, logged_curves
from fedloom.report.pictures import picture_rows, point_clouds
from fedloom.report.records import Entry, numbers
from fedloom.report.style import heatmap, name_ticks

_SHOWN_ROWS, _MOST_ROWS = 20, 500


def panels(entry: Entry) -> list[tuple[str, Sequence[Block]]]:
    """Curves are drawn over all seeds. The rest cannot be averaged, and is the first seed's."""
    sections: list[tuple[str, Sequence[Block]]] = []
    first = entry.runs[0]
    for number, panel in enumerate(first.details.get("panels", ()), 1):
        # A method's name may be no fit name for a file.
        name = f"method-{entry.index + 1}-" * bool(entry.name) + f"panel-{number}"
        title = f"{entry.name}: " * bool(entry.name) + panel["title"]
        seed = f"Seed {first.settings['seed']}." * (len(entry.runs) > 1)
        blocks: list[Block] = [f"{panel['text']} {seed}".strip()] if panel.get("text") else []
        keys = enumerate(panel.get("curves") or ())
        curves = [Curve(key.replace("_", " "), i, key, entry.runs) for i, key in keys]
        if curves := [curve for curve in curves if len(curve.points()[0])]:
            caption = f"{title}, by round." + " Bands span the seeds." * bool(seed)
            blocks.append(Plot(f"{name}-curves", logged_curves(curves), caption))
        if panel.get("table"):
            blocks.append(_table(panel["table"], seed))
        if np.size(panel.get("heatmap") or ()):
            blocks.append(Plot(f"{name}-heatmap", _heatmap(panel), f"{title}. {seed}".strip()))
        if panel.get("points"):
            clouds = point_clouds(panel["points"], first.summary["classes"])
            blocks.append(Plot(f"{name}-points", clouds, f"{title}. {seed}".strip()))
        if panel.get("pictures"):
            rows = picture_rows(panel["pictures"])
            blocks.append(Plot(f"{name}-pictures", rows, f"{title}. {seed}".strip()))
        sections.append((title, blocks))
    return sections


def _table(cells: list[list[Any]], caption: str) -> Block:
    header, *rows = ([_cell(cell) for cell in row] for row in cells[: _MOST_ROWS + 1])
    if len(cells) - 1 > len(rows):
        caption += f" The first {len(rows)} rows. All are in details.json."
    words = {i for row in cells[1:] for i, cell in enumerate(row) if isinstance(cell, str)}
    table = Table(header, rows, caption, sorted(words))
    return table if len(rows) <= _SHOWN_ROWS else Fold(f"{len(cells) - 1:,} rows", table)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"
    return "n/a" if value is None else str(value)


def _heatmap(panel: dict[str, Any]) -> Figure:
    values = np.ma.masked_invalid(numbers(panel["heatmap"])).filled(np.nan)
    height, width = values.shape
    figure = Figure(figsize=(min(7, 3.2 + 0.3 * width), min(5, 1.5 + 0.25 * height)))
    axes, known = figure.subplots(), np.nan_to_num(values)
    reach = abs(known).max()
    signed = {"cmap": "RdBu", "vmin": -reach, "vmax": reach} if known.min() < 0 else {"vmin": 0}
    written = "" if width > 12 or height > 20 else ".0f" if 100 <= reach < 1e5 else ".2g"
    figure.colorbar(heatmap(axes, values, written, **signed), aspect=25)
    for axis, key, count in (axes.yaxis, "rows", height), (axes.xaxis, "columns", width):
        name_ticks(axis, [str(name) for name in panel.get(key) or range(count)], room=45)
    return figure
