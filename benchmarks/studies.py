"""Runs parts of a study, keeps their results in docs/results, and writes the manual's tables.

python benchmarks/studies.py baselines global-0.1 [--data NAME=PATH] [--out runs]
python benchmarks/studies.py              # only the tables
"""

import argparse
import json
import platform
import re
import time
from pathlib import Path
from typing import Any

import study_pictures
import study_tables

import fedloom
from fedloom.studies.papers import STUDIES

_BULKY = "_difference", "rivals", "runs"


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    return float(f"{value:.9g}") if isinstance(value, float) else value


def _processor() -> str:
    names = Path("/proc/cpuinfo").read_text().split("model name")[1:]
    return names[0].splitlines()[0].strip("\t :") if names else platform.machine()


def record(study: str, part: str, summary: dict[str, Any], results: Path) -> None:
    """What the tables need: the figures by seed, and the definition that they were measured by."""
    kept = {
        "definition": study_tables.definition(study, part),
        "measured": f"{time.strftime('%Y-%m-%d')}, {_processor()}",
        **{key: summary[key] for key in ("metric", "seeds", "classes", "notes") if key in summary},
    }
    # Notes name files by their paths, which are this machine's.
    kept["notes"] = [re.sub(r"(?<!\S)/\S*/", "", note) for note in kept.get("notes", ())]
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in kept.items()]
    if "methods" in summary:
        rows = (
            json.dumps({name: _shortened({k: v for k, v in own.items() if not k.endswith(_BULKY)})})
            for name, own in summary["methods"].items()
        )
        lines.append(' "methods": {\n' + ",\n".join(f"  {row[1:-1]}" for row in rows) + "\n }")
    else:
        lines.append(f' "claims": {json.dumps(summary["claims"])}')
    (results / study).mkdir(parents=True, exist_ok=True)
    (results / study / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", choices=list(STUDIES))
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--data", action="append", default=[], metavar="NAME=PATH")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="For the runs.")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    files = dict(each.split("=", 1) for each in options.data)
    for part in options.parts:
        out = options.out / options.study
        found = fedloom.reproduce(
            options.study, out, only=[part], data=files, workers=options.workers
        )
        record(options.study, part, found[part].summary, study_tables.RESULTS)
    for page, text in study_tables.pages().items():
        page.write_text(text, encoding="utf-8")
    for file in study_pictures.stale():
        study_pictures.draw(file)


if __name__ == "__main__":
    main()
