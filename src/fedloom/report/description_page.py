"""The page of a description, and the part of it that a run's page has."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from fedloom.experiment.inventory import Inventory
from fedloom.report.blocks import Block, Page, Plot, Verdict
from fedloom.report.markup import as_csv, as_latex, as_markdown
from fedloom.report.style import COLOURS, heatmap, legend, name_ticks, page_width, shortened
from fedloom.report.table_one import Summary, common_categories, flat, shown_sites, table_one
from fedloom.report.text import description_verdict

_MOST_SITES, _MOST_COLUMNS, _MOST_PANES, _MOST_BARS = 25, 30, 48, 6


def description_page(summary: Summary, folder: Path) -> Page:
    sites, columns = shown_sites(summary), summary["columns"]
    table = table_one(summary, sites)
    every = as_csv(flat(table_one(summary, list(summary["sites"]))))
    files = {"table1.csv": every, "table1.md": as_markdown(table), "table1.tex": as_latex(table)}
    Inventory(folder).write(files)
    missing = {
        site: {name: column["sites"][site]["missing_share"] for name, column in columns.items()}
        for site in shown_sites(summary, _MOST_SITES)
    }
    return Page(
        "The data, by site" if sites else "The pooled data",
        "From aggregates alone. The table is saved as table1.tex, table1.md and table1.csv.",
        [
            ("", [Verdict(description_verdict(summary))]),
            ("Missing and odd values", gaps(missing, summary["findings"])),
            ("Distributions", [_distributions(summary, sites)]),
            ("Table 1", [table]),
        ],
    )


def site_checks(summary: Summary) -> list[Block]:
    if not (checks := summary.get("site_checks")):
        return []
    return [*gaps(**checks), *(each["text"] for each in checks["findings"])]


def gaps(missing: Mapping[str, Mapping[str, float]], findings: Sequence[Summary]) -> list[Block]:
    sites, names = list(missing), list(next(iter(missing.values()), ()))
    odd = {(f["site"], name): f["kind"] for f in findings for name in f["columns"]}
    odd = {place: kind for place, kind in odd.items() if kind != "missing" and place[0] in sites}
    worst = {n: max(missing[site][n] + ((site, n) in odd) for site in sites) for n in names}
    kept = sorted(names, key=lambda name: -worst[name])[:_MOST_COLUMNS]
    if not (names := [name for name in names if name in kept and worst[name]]):
        return []
    shares = 100 * np.array([[missing[site][name] for name in names] for site in sites])
    figure = Figure(figsize=(min(page_width(), 2.4 + 0.5 * len(names)), 0.6 + 0.27 * len(sites)))
    axes = figure.add_subplot()
    image = heatmap(axes, np.where(shares > 0, shares.clip(1), 0), ".0f", vmin=0, vmax=100)
    figure.colorbar(image, label="Missing, %")
    name_ticks(axes.xaxis, names, room=round(9 * figure.get_figwidth()))
    name_ticks(axes.yaxis, sites)
    for (site, name), kind in odd.items():
        if name in names:
            x, y = names.index(name), sites.index(site)
            look: Any = {"fill": False, "color": COLOURS[1], "lw": 2, "clip_on": False}
            axes.add_patch(Rectangle((x - 0.46, y - 0.44), 0.92, 0.88, **look))
            if not shares[y, x]:
                word = {"placeholder": "missing?", "unit": "unit?"}.get(kind, "differs")
                axes.text(x, y, word, ha="center", va="center", color=COLOURS[1], size="x-small")
    caption = "The share of each site's rows that lack a value, in the columns with gaps or a "
    caption += "finding." + " A frame marks values that seem to differ from the others'." * bool(
        odd
    )
    data = [["site", *names], *([s, *row] for s, row in zip(sites, shares.tolist(), strict=True))]
    return [Plot("missing", figure, caption, data)]


def _distributions(summary: Summary, sites: Sequence[str]) -> Plot:
    columns = {
        n: c for n, c in summary["columns"].items() if c["pooled"].keys() & {"mean", "shares"}
    }
    odd = {name for f in summary["findings"] if f["kind"] != "missing" for name in f["columns"]}
    kept = sorted(columns, key=lambda n: not (n in odd or columns[n]["outcome"]))[:_MOST_PANES]
    across = max(1, min(4, len(kept)))
    down = -(-len(kept) // across)
    figure = Figure(figsize=(page_width(), 0.3 + 1.35 * down))
    for place, name in enumerate(name for name in columns if name in kept):
        axes = figure.add_subplot(down, across, place + 1)
        (_histogram if "bin_edges" in columns[name] else _bars)(axes, columns[name], sites)
        marked: Any = {"color": COLOURS[1], "weight": "bold"} if name in odd else {}
        axes.set_title(shortened(name), **marked)
    figure.supylabel("Share of known values, %")
    handles = [Line2D([], [], color=COLOURS[n]) for n in range(len(sites))]
    legend(figure, [*handles, Patch(color="#e5e7eb")], [*sites, "Pooled"], 1.5)
    caption = (
        "Histograms are of the means of sorted slices of rows, and their outer bins hold all that "
        "lies beyond. A hidden count is drawn at the middle of its range. A coloured title "
        "marks a column with a finding."
    )
    if len(kept) < len(columns):
        caption += f" These are {len(kept)} of the {len(columns):,} columns."
    return Plot("distributions", figure, caption)


def _histogram(axes: Axes, column: Summary, sites: Sequence[str]) -> None:
    edges = np.array(column["bin_edges"])
    axes.stairs(100 * np.array(column["pooled"]["histogram"]), edges, fill=True, color="#e5e7eb")
    for n, site in enumerate(sites):
        if shares := column["sites"][site].get("histogram"):
            axes.plot((edges[1:] + edges[:-1]) / 2, 100 * np.array(shares), c=COLOURS[n], lw=1)
    axes.locator_params(nbins=4)


def _bars(axes: Axes, column: Summary, sites: Sequence[str]) -> None:
    names = common_categories(column, _MOST_BARS)
    places, width = np.arange(len(names)), 0.8 / max(1, len(sites))
    axes.bar(
        places, [100 * column["pooled"]["shares"][name] for name in names], 0.9, color="#e5e7eb"
    )
    for n, site in enumerate(sites):
        if shares := column["sites"][site].get("shares"):
            heights = [100 * shares[name] for name in names]
            axes.bar(places - 0.4 + width * (n + 0.5), heights, 0.7 * width, color=COLOURS[n])
    slanted: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    crowded = len(names) * max(map(len, names)) > 18
    axes.set_xticks(places, [shortened(name, 10) for name in names], **(slanted if crowded else {}))
