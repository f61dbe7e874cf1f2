"""Writes the manual's reference pages from the code. A test fails if they are out of date."""

import ast
import inspect
import json
import re
import textwrap
import types
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer.main
from pydantic import BaseModel
from pydantic.fields import FieldInfo

import fedloom
from fedloom.cli import app
from fedloom.models.hub.settings import HubSettings

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
_MARK = "<!-- tools/reference.py writes this page from the code. -->"
_KINDS = {bool: "true or false", int: "whole number", float: "number", str: "text"}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def _prose(text: str | None) -> str:
    """A docstring as Markdown, which would take the signs of a formula for emphasis or tags."""
    pieces = (text or "").replace("``", "`").split("`")
    pieces[::2] = [re.sub(r"([*\[])", r"\\\1", p).replace("<", "&lt;") for p in pieces[::2]]
    return "`".join(pieces)


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    cells = [
        [" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in (header, *rows)
    ]
    lines = [f"| {' | '.join(row)} |" for row in cells]
    return "\n".join([lines[0], "|---" * len(cells[0]) + "|", *lines[1:]]) if cells[1:] else ""


def _page(title: str, blocks: Iterable[str]) -> str:
    return "\n\n".join([f"# {title}", _MARK, *filter(None, blocks)]) + "\n"


def commands() -> Iterator[str]:
    yield "Each is also [a Python call](python.md). `fedloom COMMAND --help` prints the same."
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        shown = [each for each in command.params if not each.hidden]
        usage = " ".join(_usage(each) for each in shown if each.required or not _is_option(each))
        yield f"## fedloom {name}\n\n{_prose(command.help)}"
        yield f"```text\n{f'fedloom {name} {usage}'.strip()}\n```"
        rows = ([f"`{_usage(p)}`", _default_of(p), _prose(p.help)] for p in shown)
        yield _table(["Argument", "Default", "Meaning"], rows)


def _is_option(parameter: Any) -> bool:
    return bool(parameter.opts[0].startswith("-"))


def _usage(parameter: Any) -> str:
    if not _is_option(parameter):
        word = parameter.name.upper() + "..." * (parameter.nargs == -1)
        return str(word if parameter.required else f"[{word}]")
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    value = (parameter.metavar or parameter.name.upper()).replace("|", "/")
    return flags if parameter.is_flag else f"{flags} {value}"


def _default_of(parameter: Any) -> str:
    default = parameter.default
    if parameter.required or default is None or default is False or default == "":
        return "required" * parameter.required
    return f"`{default.as_posix() if isinstance(default, Path) else default}`"


def keys() -> Iterator[str]:
    yield (
        "Every key of an [experiment file](../guides/experiments.md). With `--set`, join a table's "
        "name and its key by a dot, as in `train.lr=0.01`. A method may change the defaults of "
        "`[train]`. Where no default is shown, the key is not set."
    )
    yield from _settings(fedloom.Experiment, "")
    catalogue = fedloom.catalogue()
    for section, table in ("methods", "method"), ("models", "model"):
        yield f"## {section.capitalize()}\n\nThese keys go in `[{table}]`, beside its `name`."
        for name, entry in catalogue[section].items():
            if entry.settings:
                yield f"### {name}\n\n{_prose(entry.description)}"
                rows = (
                    [f"`{key}`", _as_toml(default), _prose(meaning)]
                    for key, (default, meaning) in entry.settings.items()
                )
                yield _table(["Key", "Default", "Meaning"], rows)
    yield "### hf:NAME\n\nA [pretrained model](../guides/pretrained.md)."
    yield _fields(HubSettings)


def _settings(kind: type[BaseModel], path: str) -> Iterator[str]:
    yield f"## {path or 'The top of the file'}"
    yield _fields(kind, path)
    for name, field in _by_key(kind).items():
        for inner, suffix in _tables_in(field.annotation):
            if inner is not kind:
                yield from _settings(inner, f"{path}.{name}{suffix}".lstrip("."))


def _tables_in(annotation: Any) -> Iterator[tuple[type[BaseModel], str]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation, ""
    for each in get_args(annotation):
        named = ".NAME" * (get_origin(annotation) is dict)
        yield from ((inner, named + suffix) for inner, suffix in _tables_in(each))


def _by_key(kind: type[BaseModel]) -> dict[str, FieldInfo]:
    kind.model_rebuild()
    return {field.alias or name: field for name, field in kind.model_fields.items()}


def _links(kind: type[BaseModel], field: FieldInfo, path: str) -> Iterator[str]:
    for inner, suffix in _tables_in(field.annotation):
        if inner is not kind:
            title = f"{path}{suffix}".lstrip(".")
            yield f"See [{title}](#{title.replace('.', '').lower()})."


def _fields(kind: type[BaseModel], path: str = "") -> str:
    rows = (
        [
            f"`{name}`",
            _values(field.annotation, field.metadata),
            "required" if field.is_required() else _as_toml(field.default),
            " ".join([_prose(field.description), *_links(kind, field, f"{path}.{name}")]),
        ]
        for name, field in _by_key(kind).items()
    )
    return _table(["Key", "Values", "Default", "Meaning"], rows)


def _values(annotation: Any, metadata: Iterable[Any] = ()) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _values(arguments[0], [*arguments[1:], *metadata])
    if origin is Literal:
        return ", ".join(map(_as_toml, arguments))
    if origin in (Union, types.UnionType):
        each = (_values(one, metadata) for one in arguments if one is not types.NoneType)
        return " or ".join(dict.fromkeys(each))
    limits = [one for m in metadata for one in (m.metadata if isinstance(m, FieldInfo) else [m])]
    # Bounds that only keep a number within its type would tell a reader nothing.
    bounds = [
        f"{words} {value:,}" if isinstance(value, int) else f"{words} {value:g}"
        for limit in limits
        for key, words in _BOUNDS.items()
        if (value := getattr(limit, key, None)) is not None and value < 1e15
    ]
    kind = "list" if origin in (tuple, list) else _KINDS.get(annotation, "table")
    return f"{kind} {' and '.join(bounds)}".strip()


def _as_toml(value: Any) -> str:
    plain = isinstance(value, bool | int | float | str | tuple | list)
    return f"`{json.dumps(value)}`" if plain else ""


def python() -> Iterator[str]:
    yield (
        "These are the names in `fedloom`. The built-in methods' classes are in `fedloom.methods`. "
        "[Write your own method](../guides/own-method.md) shows how the classes fit together."
    )
    public = {name: getattr(fedloom, name) for name in fedloom.__all__}
    yield "## Functions"
    for name, value in public.items():
        if inspect.isfunction(value):
            yield f"### {name}\n\n{_signature(f'fedloom.{name}', value)}"
            yield _prose(inspect.getdoc(value))
    yield "## Classes"
    for name, value in public.items():
        if inspect.isclass(value) and value.__module__.startswith("fedloom"):
            yield f"### {name}\n\n{_prose(inspect.cleandoc(vars(value).get('__doc__') or ''))}"
            members = _members(value, public.values()) if value is not fedloom.Experiment else ()
            yield _table(["Member", "Meaning"], (row for row in members if row[1]))


def _signature(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    parts = [str(each) for each in signature.parameters.values()]
    if keywords := sum(each.kind is each.KEYWORD_ONLY for each in signature.parameters.values()):
        parts.insert(-keywords, "*")
    text = "".join(f"    {part},\n" for part in parts)
    result = inspect.formatannotation(signature.return_annotation)
    text = re.sub(r"\b[a-z_]\w*\.(?:\w+\.)*(?=[A-Z])", "", f"(\n{text}) -> {result}")
    return f"```text\n{name}{text if parts else text.replace(chr(10), '')}\n```"


def _members(kind: type, documented: Iterable[Any]) -> Iterator[list[str]]:
    """A class's own, and those that it inherits from a class that has no entry."""
    seen, others = set[str](), [each for each in documented if each is not kind]
    for owner in kind.__mro__:
        if owner in others or not owner.__module__.startswith("fedloom"):
            return
        for name, meaning in _attributes(owner).items():
            if not name.startswith("_") and name not in {*seen, "model_config"}:
                seen.add(name)
                yield [f"`{name}`", _prose(meaning)]
        for name, value in dict(vars(owner)).items():
            function = getattr(value, "__func__", value)
            if name.startswith("_") or name in seen:
                continue
            seen.add(name)
            if isinstance(value, property | cached_property):
                yield [f"`{name}`", _prose(value.__doc__)]
            elif inspect.isfunction(function) and function.__module__ == owner.__module__:
                arguments = [p for p in inspect.signature(function).parameters if p != "self"]
                yield [f"`{name}({', '.join(arguments)})`", _prose(function.__doc__)]


def _attributes(kind: type) -> dict[str, str]:
    """Python keeps no attribute's docstring, so they are read from the source."""
    found: dict[str, str] = {}
    tree: Any = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0]
    starts = [each.body for each in tree.body if getattr(each, "name", "") == "__init__"]
    for body in tree.body, *starts:
        for statement, after in zip(body, [*body[1:], None], strict=True):
            text = getattr(getattr(after, "value", None), "value", "")
            text = text if isinstance(after, ast.Expr) and isinstance(text, str) else ""
            for target in getattr(statement, "targets", [getattr(statement, "target", None)]):
                for each in getattr(target, "elts", [target]):
                    if name := getattr(each, "id" if body is tree.body else "attr", None):
                        found[name] = text
    return found


def pages() -> dict[Path, str]:
    return {
        FOLDER / "commands.md": _page("Commands", commands()),
        FOLDER / "keys.md": _page("Experiment keys", keys()),
        FOLDER / "python.md": _page("The Python interface", python()),
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
