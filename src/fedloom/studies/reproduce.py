"""Running a study, and setting each claim beside what was measured."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from fedloom.experiment.file import read_experiment
from fedloom.files import write_json
from fedloom.settings import look_up
from fedloom.studies.compare import Comparison, compare
from fedloom.studies.intervals import in_points
from fedloom.studies.papers import STUDIES
from fedloom.studies.runs import Runner
from fedloom.studies.summary import in_words


def reproduce(
    paper: str,
    out: Path,
    scale: str,
    only: Sequence[str],
    seeds: int | None,
    overrides: Mapping[str, Any],
    runner: Runner,
) -> Iterator[tuple[str, Comparison]]:
    """Each part's name and comparison. Its summary gains ``claims``."""
    study = look_up("PAPER", paper, STUDIES)
    if scale not in ("cpu", "paper"):
        raise InputError(f"--scale: choose cpu or paper, not '{scale}'")
    names = list(study.parts) if "all" in only else list(only) or list(study.parts)[:1]
    parts = {name.strip().lower(): look_up("--only", name, study.parts) for name in names}
    for name, part in parts.items():
        scaled = study.paper_scale if scale == "paper" else {}
        experiment = read_experiment(part.file, {**part.overrides, **scaled, **overrides})
        folder = out / f"{name}-{scale}"
        done = compare(
            experiment, folder, part.methods, study.seeds if seeds is None else seeds, {}, runner
        )
        claims = [claim.judge(done.summary["methods"]) for claim in part.claims]
        changed = [f"{key}={value}" for key, value in overrides.items()]
        notes = [f"This is not the study as it is defined: {', '.join(changed)}."] * bool(changed)
        summary = done.summary | {"claims": claims, "notes": notes + done.summary["notes"]}
        write_json(folder / "summary.json", summary)
        yield name, Comparison(folder, summary)


def claim_rows(claims: list[dict[str, Any]]) -> list[list[str]]:
    return [["Claim", "Metric", "Published", "Ours", "Verdict"]] + [
        [c["text"], in_words(c["metric"]), c["published"], in_points(c["difference"]), c["verdict"]]
        for c in claims
    ]
