"""Classes from the user's own files, named as ``nets.py:MyNet``."""

import functools
import hashlib
import inspect
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from fedloom.errors import InputError
from fedloom.settings import suggest

_LIBRARIES = sys.stdlib_module_names | {"fedloom", "torch", "numpy", "pydantic"}
_sources: dict[str, dict[Path, bytes]] = {}
"""For each loaded module, the text of its file and of the neighbouring files that it imported."""


def names_a_file(name: str) -> bool:
    return (":" in name or name.endswith(".py")) and not name.strip().lower().startswith("hf:")


def split_name(key: str, name: str) -> tuple[Path, str]:
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py") or not attribute.isidentifier():
        raise InputError(f"{key}: name a file and a class in it, as in 'mine.py:MyClass'")
    return Path(file), attribute


def load(key: str, name: str) -> Any:
    """The object that the setting ``key`` names."""
    path, attribute = split_name(key, name)
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}")
    module = _execute(key, path.resolve())
    if not hasattr(module, attribute):
        classes = [word for word, value in vars(module).items() if inspect.isclass(value)]
        raise InputError(f"{key}: {path.name} has no '{attribute}'. {suggest(attribute, classes)}")
    return getattr(module, attribute)


def sources(key: str, name: str) -> dict[Path, bytes]:
    """The files that `load` read for this name."""
    return _sources[_module_name(split_name(key, name)[0].resolve())]


def digest_of_classes(classes: Iterable[Any]) -> str:
    """A hash that changes when the user edits one of these classes, or something that they use."""
    digest = hashlib.sha256()
    found: list[Any] = list(dict.fromkeys(classes))
    for each in found:
        if (each.__module__ or "").partition(".")[0] in _LIBRARIES:
            continue
        if inspect.isclass(each):
            used: dict[Any, Any] = dict([*enumerate(each.__bases__), *vars(each).items()])
        else:
            digest.update(_code_bytes(each.__code__))
            names = sorted(_names_in(each.__code__) & each.__globals__.keys())
            used = {name: each.__globals__[name] for name in names}
            used.update(inspect.getclosurevars(each).nonlocals)
            used.update(enumerate(each.__defaults__ or ()))
        for name, value in used.items():
            value = getattr(value, "__func__", value)
            if inspect.isfunction(value) or inspect.isclass(value):
                found += [value] * (value not in found)
            elif isinstance(value, int | float | str) and not str(name).startswith("__"):
                digest.update(f"{name}={value!r}".encode())
    return digest.hexdigest()


def digest_of_object(thing: Any) -> str:
    """Of a function, a class, or an object's class and plain attributes."""
    if inspect.isfunction(thing) or inspect.isclass(thing):
        return digest_of_classes([thing])
    if isinstance(thing, functools.partial):
        return f"{digest_of_object(thing.func)} {thing.args} {thing.keywords}"
    own = getattr(thing, "__dict__", {}).items()
    plain = {key: v for key, v in own if isinstance(v, int | float | str | tuple) and key != "name"}
    return f"{digest_of_classes([type(thing)])} {plain}"


def _names_in(code: Any) -> set[str]:
    return set(code.co_names).union(*map(_names_in, filter(inspect.iscode, code.co_consts)))


def _code_bytes(code: Any) -> bytes:
    # Classes typed at a prompt have no source file, but they all have code.
    if isinstance(code, frozenset):
        return repr(sorted(map(repr, code))).encode()
    if not inspect.iscode(code):
        return repr(code).encode()
    return code.co_code + b"".join(map(_code_bytes, (*code.co_consts, *code.co_names)))


def _module_name(path: Path) -> str:
    return "fedloom_user_" + hashlib.sha256(bytes(path)).hexdigest()[:12]


def _execute(key: str, path: Path) -> ModuleType:
    name = _module_name(path)
    known = _sources.get(name, {})
    if known and all(file.is_file() and file.read_bytes() == text for file, text in known.items()):
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    text = path.read_bytes()
    _sources.pop(name, None)
    # Neighbours that the caller has imported are set aside, so that they are read and recorded too.
    aside = _forget_neighbours(path.parent)
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(text, path, "exec"), vars(module))
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f"{path.name}, line {lines[-1]}" if lines else path.name
        raise InputError(f"{key}: {where}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
        imported = _forget_neighbours(path.parent)
        sys.modules.update(aside)
    files = [Path(imported[each].__file__ or "") for each in sorted(imported)]
    _sources[name] = {path: text} | {file: file.read_bytes() for file in files}
    return module


def _forget_neighbours(folder: Path) -> dict[str, ModuleType]:
    """Take the modules that were imported from this folder out of ``sys.modules``."""
    here = {path.stem for path in folder.iterdir()} - _LIBRARIES - {"__main__"}
    found = {}
    for name in [name for name in sys.modules if name.partition(".")[0] in here]:
        file = Path(vars(sys.modules[name]).get("__file__") or "").resolve()
        top = folder / name.partition(".")[0]
        if file == top.with_suffix(".py") or file.is_relative_to(top):
            found[name] = sys.modules.pop(name)
    return found
