"""Classes from the user's own files, named as ``nets.py:MyNet``."""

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

_sources: dict[str, dict[Path, bytes]] = {}
"""For each loaded module, the text of its file and of the neighbouring files that it imported."""


def names_a_file(name: str) -> bool:
    return ":" in name or name.endswith(".py")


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


def digest_of_classes(classes: Iterable[type]) -> str:
    """A hash that changes when the user edits one of these classes, or a base of one."""
    digest = hashlib.sha256()
    for kind in dict.fromkeys(base for each in classes for base in each.__mro__):
        if kind.__module__.partition(".")[0] in ("fedloom", "torch", "pydantic", "builtins", "abc"):
            continue
        for name, member in vars(kind).items():
            if inspect.isfunction(member):
                digest.update(name.encode() + _code_bytes(member.__code__))
    return digest.hexdigest()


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
    before, text = set(sys.modules), path.read_bytes()
    _sources.pop(name, None)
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
    _sources[name] = {path: text}
    for imported in sorted(set(sys.modules) - before):
        file = Path(vars(sys.modules[imported]).get("__file__") or "")
        top = path.parent / imported.partition(".")[0]
        beside = file == top.with_suffix(".py") or file.is_relative_to(top)
        if beside and top.name != "fedloom":
            _sources[name][file] = file.read_bytes()
            # Forgotten, so that the next file to import it reads it afresh and records it too.
            del sys.modules[imported]
    return module
