"""A finished comparison, as its folder holds it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedloom.errors import InputError
from fedloom.notebook import Reported

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, init=False)
class Comparison(Reported):
    """``Comparison(folder)`` opens the ``--out`` folder of `fedloom compare`."""

    path: Path
    summary: dict[str, Any] = field(repr=False)
    """The content of ``summary.json``."""

    def __init__(self, path: Path | str, summary: dict[str, Any] | None = None) -> None:
        from fedloom.report.records import COMPARISON, read_summary

        if summary is None and COMPARISON not in (summary := read_summary(Path(path))):
            raise InputError(f"{path} is not a comparison. Give the --out of `fedloom compare`.")
        object.__setattr__(self, "path", Path(path))
        object.__setattr__(self, "summary", summary)

    def cells(self) -> "list[tuple[dict[str, Any], Comparison]]":
        """For a grid, each cell's settings and comparison. Otherwise this one alone."""
        if "grid" not in self.summary:
            return [({}, self)]
        return [
            (cell["settings"], read_comparison(self.path / cell["folder"]))
            for cell in self.summary["grid"]
        ]

    def frame(self) -> "pandas.DataFrame":
        """A row for each method, setting of the grid and seed.

        The columns are ``method``, the grid's keys, ``seed``, each metric and cost, the values that
        tuning chose, and ``run``, the folder. A diverged run has NaN, and a cause in ``failure``.
        """
        import pandas

        return pandas.DataFrame(
            [row for settings, cell in self.cells() for row in cell._rows(settings)]
        )

    def _rows(self, settings: dict[str, Any]) -> list[dict[str, Any]]:
        rows, seeds = [], self.summary["seeds"]
        for name, results in self.summary["methods"].items():
            by_seed = {key: own for key, own in results.items() if _by_seed(key, own, len(seeds))}
            for place, (seed, run) in enumerate(zip(seeds, results["runs"], strict=True)):
                identity = {"method": name, **_hashable(settings), "seed": seed}
                values = {key: own[place] for key, own in by_seed.items() if key not in identity}
                rows.append(
                    identity
                    | {key: float("nan") if v is None else v for key, v in values.items()}
                    | {f"tuned.{key}": value for key, value in _hashable(results["tuned"]).items()}
                    | {"run": run and str((self.path / run).resolve())}
                    | {"failure": results["failed"].get(str(seed))}
                )
        return rows


def _by_seed(key: str, values: Any, seeds: int) -> bool:
    """Whether this is one number for each seed. Where all diverged, only the key can tell."""
    return (
        isinstance(values, list)
        and len(values) == seeds
        and all(isinstance(value, int | float | None) for value in values)
        and not (key == "runs" or key.startswith(("per_class", "per_target")))
    )


def _hashable(settings: dict[str, Any]) -> dict[str, Any]:
    """pandas cannot group by a list or a table, so these become JSON."""
    return {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in settings.items()}


def read_comparison(path: Path) -> Comparison:
    return Comparison(path, json.loads((path / "summary.json").read_bytes()))
