"""Frozen, checked settings, and error messages that name the key."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from fedloom.errors import InputError

S = TypeVar("S", bound="Settings")
T = TypeVar("T")


class Settings(BaseModel):
    """A table of the experiment file. A field's docstring is its help in ``fedloom list``."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        for key, value in table.items() if isinstance(table, Mapping) else ():
            field = fields.get(key)
            if field is None and cls.model_config["extra"] == "forbid":
                raise key_error(key, f"unknown key. {cls._hint(key)}")
            if field and isinstance(value, bool) and "bool" not in str(field.annotation):
                raise key_error(key, "this is not a switch, so it cannot be true or false")
            if field and isinstance(value, str | int) and get_origin(field.annotation) is tuple:
                table = {**table, key: [value]}
        return table

    @classmethod
    def _hint(cls, key: str) -> str:
        """A key is often right, but stands above the heading of its table."""
        for name, field in cls.model_fields.items():
            if key in getattr(field.annotation, "model_fields", ()):
                return f"Did you mean '{name}.{key}'?"
        return suggest(key, (field.alias or name for name, field in cls.model_fields.items()))


def key_error(key: str, problem: str) -> PydanticCustomError:
    """The error for a validator to raise about one key of its table."""
    return PydanticCustomError("key", "{key}: {problem}", {"key": key, "problem": problem})


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    words = list(known)
    if nearest := difflib.get_close_matches(str(word).strip().lower(), words, n=1):
        return f"Did you mean '{nearest[0]}'?"
    if not words:
        return "There is nothing to set here."
    return f"Choose from: {', '.join(words[:30])}{', ...' if len(words) > 30 else ''}."


def look_up(key: str, name: str, known: Mapping[str, T]) -> T:
    """The entry that the setting ``key`` names, in any letter case."""
    if (entry := known.get(name.strip().lower())) is None:
        raise InputError(f"{key}: '{name}' is not known. {suggest(name, known)}")
    return entry


def parse(kind: type[S], table: Mapping[str, Any], section: str = "") -> S:
    """Check ``table`` against ``kind``. Keys in errors are dotted, under ``section``."""
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        problems = dict(_describe(detail, section) for detail in reversed(error.errors()))
        lines = [f"{key}: {problem}" for key, problem in reversed(problems.items())]
        raise InputError("\n".join(lines)) from None


def _describe(detail: ErrorDetails, section: str) -> tuple[str, str]:
    # A union adds the names of its members to the location.
    names = [p for p in detail["loc"] if isinstance(p, str) and p.isidentifier()]
    path = [section, *(name for name in names if name not in ("int", "float", "str", "bool"))]
    if detail["type"] == "key":
        path.append(detail["ctx"]["key"])
        problem = detail["ctx"]["problem"]
    elif detail["type"] == "missing":
        problem = "this key is required"
    elif detail["type"] == "model_type":
        problem = f"should be a table, as in [{path[-1]}], not {detail['input']!r}"
    elif detail["type"] == "tuple_type":
        problem = f"should be a list in square brackets, not {detail['input']!r}"
    elif detail["type"] == "value_error":
        problem = str(detail["ctx"]["error"])
    else:
        problem = f"{detail['msg'].removeprefix('Input ')}, not {detail['input']!r}"
    return ".".join(filter(None, path)), problem
