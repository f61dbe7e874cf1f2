"""Reading an experiment from a file or a table, with overrides."""

import copy
import json
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedloom import usercode
from fedloom.data.catalogue import in_catalogue
from fedloom.data.loading import grouped
from fedloom.embeddings.settings import is_a_model, is_own
from fedloom.engine.graphs import names_a_graph_file
from fedloom.errors import InputError
from fedloom.experiment.code import rename_files
from fedloom.experiment.settings import Experiment
from fedloom.models.hub.settings import in_folder, source_of
from fedloom.models.pretrained import names_a_path
from fedloom.settings import parse

ExperimentLike = Experiment | Mapping[str, Any] | Path | str
MAX_FILE_BYTES = 16 << 20
MAX_NESTING = 32
_TOO_DEEP = f"lists and tables may be nested at most {MAX_NESTING} deep"
_TOO_LARGE = "a whole number must be less than 2^63 in size"
_KEY_PART = re.compile(r'(?:^|\.)("(?:[^"\\]|\\.)*+"|[^.]*)')
_ENDLESS_KEY = re.compile(r"^(?:[^.=#,\n]*+\.){1000}", re.MULTILINE)
"""The TOML parser's memory grows with the square of the number of a key's parts."""


def read_experiment(
    source: ExperimentLike, overrides: Mapping[str, Any] | None = None
) -> Experiment:
    """Paths in a file are relative to it. All others are relative to the working directory."""
    if isinstance(source, Experiment):
        table = source.table(defaults=False)
    elif isinstance(source, Mapping):
        _check_limits(source)
        table = copy.deepcopy(dict(source))
    else:
        table = _read_toml(Path(source))
        _check_limits(table)
        variants = table.get("variants")
        for each in (table, *(variants.values() if isinstance(variants, dict) else ())):
            if isinstance(each, dict):
                _anchor_paths(each, Path(source).parent)
                if isinstance(each.get("tune"), dict):
                    _anchor_paths(each["tune"], Path(source).parent)
    _check_limits(overrides or {})
    for key, value in (overrides or {}).items():
        assign(table, key, value)
    _anchor_paths(table, Path())
    experiment = parse(Experiment, table)
    data = grouped(experiment.data)
    return experiment if data is experiment.data else experiment.model_copy(update={"data": data})


def parse_assignment(text: str) -> tuple[str, Any]:
    """``key=value``, where the value is TOML, or else a plain string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise InputError(f"--set takes key=value, as in --set train.lr=0.01, not '{text}'")
    return key, _checked_value(key, value)


def parse_grid(text: str) -> tuple[str, list[Any]]:
    """``key=a,b``."""
    key, equals, values = (part.strip() for part in text.partition("="))
    if not (key and equals and values):
        raise InputError(
            f"--grid takes key=a,b, as in --grid partition.alpha=0.1,0.5, not '{text}'"
        )
    return key, _checked_value(key, f"[{values}]")


def _checked_value(key: str, text: str) -> Any:
    try:
        value = _value(text)
    except (RecursionError, ValueError) as error:
        raise _past_the_parser(key, error) from None
    _check_limits({key: value})
    return value


def _past_the_parser(where: str, error: Exception) -> InputError:
    """Python itself refuses very deep nesting, and numbers of thousands of digits."""
    return InputError(f"{where}: {_TOO_DEEP if isinstance(error, RecursionError) else _TOO_LARGE}")


def _check_limits(value: Any, key: str = "", depth: int = 0) -> None:
    """The limits that hold for every setting. Those of single settings stand with their fields."""
    if depth > MAX_NESTING:
        raise InputError(f"{key:.80}: {_TOO_DEEP}")
    if isinstance(value, Mapping):
        for name, each in value.items():
            inner = f"{key}.{name}" if key else str(name)
            _check_limits(each, inner, depth + 1 + (0 if key else inner.count(".")))
    elif isinstance(value, list | tuple):
        for each in value:
            _check_limits(each, key, depth + 1)
    elif isinstance(value, int) and abs(value) >= 2**63:
        raise InputError(f"{key}: {_TOO_LARGE}")


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        # A shell removes the quotes from ["a", "b"].
        listed = text.startswith("[") and text.endswith("]")
        return [_value(item.strip()) for item in text[1:-1].split(",")] if listed else text


def assign(table: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = _parts(key)
    for section in sections:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise InputError(f"{key}: '{section}' is a value, and has no keys under it")
    table[last] = copy.deepcopy(value)


def _parts(key: str) -> list[str]:
    """As in TOML, a part in double quotes may hold dots."""
    parts = _KEY_PART.findall(key)
    try:
        return [json.loads(part) if part[:1] == '"' else part for part in parts]
    except ValueError:
        raise InputError(f"{key}: a quote in this key is not closed") from None


def _read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file() or path.suffix.lower() in (".csv", ".tsv", ".parquet", ".npz"):
        raise InputError(f"{path} is not an experiment file. `fedloom init DATA` writes one.")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path} is over {MAX_FILE_BYTES >> 20} MiB: is it an experiment file?"
            )
        text = path.read_text(encoding="utf-8-sig")
        if _ENDLESS_KEY.search(text):
            raise InputError(f"{path}: {_TOO_DEEP}")
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"The experiment file {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        number = str(error).rpartition("(at line ")[2].partition(",")[0]
        line = f"\n    {text.split(chr(10))[int(number) - 1][:200]}" if number.isdigit() else ""
        raise InputError(f"{path} is not valid TOML: {error}{line}") from None
    except (RecursionError, ValueError) as error:
        raise _past_the_parser(str(path), error) from None


def _names_a_backbone_file(text: str, folder: Path) -> bool:
    return is_own(text) or (is_a_model(text) and names_a_path(text, folder))


def _anchor_paths(table: dict[str, Any], folder: Path) -> None:
    is_path: dict[str, Callable[[str], bool]] = {
        "data.source": lambda text: not in_catalogue(text),
        "partition.file": lambda text: True,
        "embedding.backbone": lambda text: _names_a_backbone_file(text, folder),
        "embedding.second": lambda text: _names_a_backbone_file(text, folder),
        "clock.devices": lambda text: True,
        "topology.graph": names_a_graph_file,
        "model.name": usercode.names_a_file,
        "model.weights": lambda text: names_a_path(text, folder),
        "method.name": usercode.names_a_file,
        "task.loss": usercode.names_a_file,
    }

    def anchored(dotted: str, value: Any) -> Any:
        if isinstance(value, list):
            return [each if isinstance(each, list) else anchored(dotted, each) for each in value]
        if isinstance(value, dict) and dotted == "data.source":
            return {
                site: str((folder / Path(file).expanduser()).absolute())
                if isinstance(file, Path | str)
                else file
                for site, file in value.items()
            }
        if isinstance(value, str) and dotted == "model.name" and source_of(value):
            return in_folder(value, folder)
        if isinstance(value, Path) or (isinstance(value, str) and value and is_path[dotted](value)):
            return str((folder / Path(value).expanduser()).absolute())
        return value

    rename_files(table, lambda _, name: (folder / Path(name).expanduser()).absolute())
    for dotted in is_path:
        section, name = dotted.split(".")
        for values, key in ((table, dotted), (table.get(section), name)):
            if isinstance(values, dict) and key in values:
                values[key] = anchored(dotted, values[key])
