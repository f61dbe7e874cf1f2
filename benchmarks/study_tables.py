"""The manual's tables of the studies' results.

A page asks for one with a comment, and the table replaces all up to the closing comment:

    <!-- results: KIND STUDY PARTS [COLUMNS [METHODS]] -->
    <!-- /results -->

Lists are separated by commas, and a part's name may hold a *. KIND is one of:

methods    A row for each method, and a column for each part and each of COLUMNS.
parts      A row for each part, and a column for each method and each of COLUMNS.
claims     Each claim with its verdict.
published  The same, for only the claims that the paper makes.
settings   Each part's data, clients, rounds and seeds.
classes    Of one part, a row for each class: the first method's accuracy, and the others' changes.
           It takes METHODS and no COLUMNS.
matrix     Of one part, one column and one method: a table of classes by classes, over the seeds.

A column is a figure of a method, such as accuracy or bytes, or tuned, or a paired difference, as in
accuracy:fedavg.
"""

import json
import re
import statistics
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fedloom.experiment.code import rename_files
from fedloom.experiment.file import read_experiment
from fedloom.report.text import size
from fedloom.studies.intervals import paired_difference
from fedloom.studies.papers import STUDIES
from fedloom.studies.reproduce import source_name
from fedloom.studies.verdicts import in_words

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs" / "results"
_TABLE = re.compile(r"(<!-- results: (.*?) -->\n).*?(<!-- /results -->)", re.DOTALL)
_NO_CLAIM = "ours", "not tested", "not stated", "none for this setting"
_UNMEASURED = "This has not been measured yet.\n"
Rows = list[list[str]]


def definition(study: str, name: str) -> dict[str, Any]:
    """All that decides a part's result, apart from the code and the data."""
    part = STUDIES[study].parts[name]
    experiment = read_experiment(part.file, part.overrides)
    table = experiment.table(defaults=False)
    rename_files(table, lambda _, name: Path(name).name)
    if source := source_name(experiment):
        table["data"]["source"] = source
    methods = list(getattr(part, "methods", ()))
    variants = {key: own for key, own in table.pop("variants", {}).items() if key in methods}
    seeds = getattr(part, "seeds", None) or STUDIES[study].seeds
    return {"experiment": table, "variants": variants, "methods": methods, "seeds": seeds}


def recorded(study: str, patterns: str = "*") -> dict[str, Any]:
    """The results of the parts that have been run."""
    parts = STUDIES[study].parts
    names = [name for each in patterns.split(",") for name in parts if fnmatchcase(name, each)]
    files = {name: RESULTS / study / f"{name}.json" for name in names}
    return {name: json.loads(file.read_bytes()) for name, file in files.items() if file.exists()}


def _title(column: str) -> str:
    key, _, other = column.partition(":")
    words = {"bytes": "sent", "bytes_up": "sent up", "tuned": "tuned to"}.get(key) or in_words(key)
    return f"{words} less `{other}`'s" if other else words


def _cell(methods: dict[str, Any], name: str, column: str) -> str:
    key, _, other = column.partition(":")
    if key not in methods.get(name, {}) or name == other:
        return ""
    values = methods[name][key]
    if key == "tuned":
        return ", ".join(f"{k.partition('.')[2]} {value}" for k, value in values.items())
    if not (known := [value for value in values if value is not None]):
        return "never" * ("_to_" in key)
    lost = f", {len(known)} of {len(values)} seeds" * (len(known) < len(values))
    if other:
        gap = paired_difference(values, methods[other][key])
        mean, *ends = (
            f"{100 * gap[k]:+.1f}" for k in ("mean", "low", "high") if gap[k] is not None
        )
        return mean + f" ({' to '.join(ends)})" * bool(ends) + lost
    if key.startswith("bytes"):
        return size(statistics.fmean(known))
    if "_to_" in key or key == "simulated_seconds":
        mean = statistics.fmean(known)
        return (f"{mean:,.0f}" if mean >= 100 else f"{mean:.3g}") + lost
    if key == "passes":
        return f"{statistics.fmean(known) / 1e6:.2f} million"
    if key.endswith(("seconds", "perplexity", "epsilon", "staleness")):
        return f"{statistics.fmean(known):.3g}"
    spread = f" ± {100 * statistics.stdev(known):.1f}" if known[1:] else ""
    return f"{100 * statistics.fmean(known):.1f}{spread}{lost}"


def _header(first: str, groups: list[str], columns: list[str]) -> list[str]:
    titles = [
        ": ".join([f"`{group}`"] * (len(groups) > 1) + [_title(column)])
        for group in groups
        for column in columns
    ]
    return [first, *(title[0].upper() + title[1:] for title in titles)]


def _figures(kind: str, parts: dict[str, Any], columns: str, methods: str = "") -> Rows:
    every = dict.fromkeys(name for part in parts.values() for name in part["methods"])
    names, keys = methods.split(",") if methods else list(every), columns.split(",")
    if kind == "methods":
        return [_header("Method", list(parts), keys)] + [
            [f"`{name}`", *(_cell(p["methods"], name, key) for p in parts.values() for key in keys)]
            for name in names
        ]
    pairs = [(name, key) for name in names for key in keys if key.partition(":")[2] != name]
    return [["Part", *(f"`{name}`: {_title(key)}" for name, key in pairs)]] + [
        [f"`{title}`", *(_cell(part["methods"], name, key) for name, key in pairs)]
        for title, part in parts.items()
    ]


def _classes(parts: dict[str, Any], methods: str) -> Rows:
    [part], (first, *others) = parts.values(), methods.split(",")
    rows = [["Class", *(f"`{name}`" for name in (first, *others))]]
    for c, title in enumerate(part["classes"]):
        own = {
            name: {"recall": [row and row[c] for row in figures["per_class_accuracy"]]}
            for name, figures in part["methods"].items()
        }
        changes = (_cell(own, name, f"recall:{first}") for name in others)
        rows.append([title, _cell(own, first, "recall"), *changes])
    return rows


def _matrix(parts: dict[str, Any], column: str, method: str) -> Rows:
    [part] = parts.values()
    by_class = zip(part["classes"], *part["methods"][method][column], strict=True)
    return [["", *part["classes"]]] + [
        [title, *(f"{statistics.fmean(cell):.2f}" for cell in zip(*seeds, strict=True))]
        for title, *seeds in by_class
    ]


def _claims(study: str, parts: dict[str, Any], only_published: bool) -> Rows:
    rows = [["Part", "Claim", "Metric", "Published", "Ours", "Verdict"]]
    for name, part in parts.items():
        defined: Any = STUDIES[study].parts[name]
        claims = part.get("claims") or [claim.judge(part["methods"]) for claim in defined.claims]
        rows += [
            [f"`{name}`", *(each[k] for k in ("text", "measure", "published", "ours", "verdict"))]
            for each in claims
            if not (only_published and each["published"] in _NO_CLAIM)
        ]
    return rows


def _settings(parts: dict[str, Any]) -> Rows:
    rows = [["Part", "Data", "Clients", "Rounds", "Seeds"]]
    for name, part in parts.items():
        experiment = read_experiment(part["definition"]["experiment"])
        data, split = experiment.data, experiment.partition
        files = (re.search(r"read from (.*)\.$", note) for note in part["notes"])
        source = next((f"`{found[1]}`" for found in files if found), data.source)
        limit = f", at most {data.train_limit:,} samples" if data.train_limit else ""
        alpha = f" {split.alpha}" * (split.kind == "dirichlet")
        clients = f"{split.clients or 'all'}, {split.kind}{alpha}"
        counts = (experiment.rounds, len(part["seeds"])) if "seeds" in part else ("", "")
        rows.append([f"`{name}`", f"{source}{limit}", clients, *map(str, counts)])
    return rows


def table(request: str) -> str:
    kind, study, patterns, *rest = request.split()
    if not (parts := recorded(study, patterns)):
        return _UNMEASURED
    if kind in ("claims", "published"):
        header, *rows = _claims(study, parts, kind == "published")
    elif kind in ("classes", "matrix"):
        header, *rows = (_classes if kind == "classes" else _matrix)(parts, *rest)
    else:
        header, *rows = _settings(parts) if kind == "settings" else _figures(kind, parts, *rest)
    if not rows:
        return _UNMEASURED
    lines = (f"| {' | '.join(row)} |".replace("|  |", "| |") for row in (header, *rows))
    return "\n".join([next(lines), "|---" * len(header) + "|", *lines, ""])


def pages() -> dict[Path, str]:
    """Each page that has such tables, as it should be."""
    texts = {page: page.read_text(encoding="utf-8") for page in (ROOT / "docs").rglob("*.md")}
    return {
        page: _TABLE.sub(lambda found: f"{found[1]}\n{table(found[2])}\n{found[3]}", text)
        for page, text in texts.items()
        if _TABLE.search(text)
    }
