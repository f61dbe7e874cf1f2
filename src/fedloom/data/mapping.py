"""How one site's table differs from what all have agreed on: a ``[data.sites.NAME]`` table."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from fedloom.data.labels import bare
from fedloom.settings import Settings

MAX_HEADER_LINE = 100_000
EVERY_ROW = "*"
"""Stands for the site's name in settings that are for its table alone."""
LAYOUT = "separator", "decimal", "header", "sheet", "header_line", "encoding"


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_lists(words) for name, words in value.items()}
    return [value] if isinstance(value, str | int | float) else value


def _not_zero(factor: float) -> float:
    if not factor:
        raise ValueError("a factor of 0 would erase the column")
    return factor


Cell = Annotated[str, BeforeValidator(lambda v: str(v).lower() if isinstance(v, bool) else v)]
Missing = Annotated[tuple[str, ...] | dict[str, tuple[str, ...]], BeforeValidator(_as_lists)]
Recode = dict[str, dict[Cell, Cell]]
Scale = dict[str, Annotated[float, AfterValidator(_not_zero)]]


class SiteMapping(Settings):
    """Columns go by their agreed names, except as the keys of ``rename``."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    rename: dict[str, str] | None = None
    """From the site's name of a column to the agreed one."""
    absent: Annotated[tuple[str, ...] | None, BeforeValidator(_as_lists)] = None
    """Columns that the site does not have. They are read as empty."""
    missing: Missing | None = None
    """Cells that mean an empty one at this site, besides those of data.missing."""
    recode: Recode | None = None
    """By column, from the site's values to the agreed ones."""
    scale: Scale | None = None
    """By column, the factor from the site's unit to the agreed one."""

    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """As data.separator, for this site's file."""
    decimal: Literal[".", ","] | None = None
    """As data.decimal, for this site's file."""
    header: bool | None = None
    """As data.header, for this site's file."""
    sheet: str | None = None
    """As data.sheet, for this site's file."""
    header_line: Annotated[int, Field(gt=0, le=MAX_HEADER_LINE)] | None = None
    """As data.header_line, for this site's file."""
    encoding: str | None = None
    """As data.encoding, for this site's file."""


def missing_words(missing: Missing | None, column: str) -> tuple[str, ...]:
    if not isinstance(missing, dict):
        return missing or ()
    return sum((words for name, words in missing.items() if bare(name) in ("*", bare(column))), ())


def site_key(site: str, *parts: str) -> str:
    """The dotted key of a site's setting, with quotes where TOML needs them."""
    spelt = (
        part if re.fullmatch(r"[\w-]+", part, re.ASCII) else json.dumps(part, ensure_ascii=False)
        for part in (site, *parts)
    )
    return ".".join(["data.sites", *spelt])
