"""The public interface of whichever fedloom is imported, as plain data."""

import dataclasses
import importlib
import inspect
import tempfile
import typing
from contextlib import suppress
from unittest import mock

import pydantic
import typer

import fedloom
import fedloom.cli

from .cases import QUIET

_MODULES = {
    "fedloom": None,
    "fedloom.engine.contract": None,
    "fedloom.methods.fedavg": ["FedAvg"],
    "fedloom.cli": ["main"],
    "fedloom.sites.apps": ["client", "server"],
}
_BUILT_BY_FEDLOOM = {"Batch", "BoundModel", "Net", "Node"}
"""Users are handed these, and never call their constructors."""


def describe():
    """A flat table. An entry of the release must be there today, with the same value."""
    return dict([*_names(), *_commands(), *_keys(fedloom.Experiment, ""), *_listed(), *_handed()])


def _names():
    for home, names in _MODULES.items():
        module = importlib.import_module(home)
        for name in names or module.__all__:
            value, path = getattr(module, name), f"{home}.{name}"
            yield f"name {path}", True
            if inspect.isfunction(value):
                yield from _arguments(path, value)
            elif inspect.isclass(value):
                yield from _members(path, value)


def _members(path, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("fedloom")]
    for base in kind.__mro__[1:]:
        if base.__module__ == "builtins" or base.__name__ in fedloom.__all__:
            yield f"base {base.__name__} of {path}", True
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(names):
        value = inspect.getattr_static(kind, name, None)
        operator = name.startswith("__") and inspect.isfunction(value) and name != "__init__"
        if name.startswith(("_", "model_")) and not (operator and issubclass(kind, dict)):
            continue
        yield f"name {path}.{name}", True
        if inspect.isroutine(value) and callable(getattr(kind, name)) and not operator:
            yield from _arguments(f"{path}.{name}", getattr(kind, name))
        elif isinstance(value, str | bool | tuple) and issubclass(kind, fedloom.Method):
            yield f"default {path}.{name}", repr(value)
    constructed = inspect.isfunction(kind.__init__) and not issubclass(kind, pydantic.BaseModel)
    if own and constructed and kind.__name__ not in _BUILT_BY_FEDLOOM:
        yield from _arguments(path, kind)


def _arguments(path, function):
    parameters = inspect.signature(function).parameters.values()
    for place, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"argument {path}({each.kind.description})", True
            continue
        if each.kind != each.KEYWORD_ONLY:
            yield f"argument {path}({place})", each.name
        if each.kind != each.POSITIONAL_ONLY:
            yield f"argument {path}({each.name}=)", True
        if each.default is each.empty:
            yield f"required {path}({each.name})", True
        else:
            yield f"default {path}({each.name})", repr(each.default)


def _commands():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        fedloom.cli.main([])
    for name, command in typer.main.get_command(call.call_args.args[0]).commands.items():
        yield f"command {name}", True
        places = (f"argument {place}" for place in range(len(command.params)))
        for each in command.params:
            for flag in each.opts if each.param_type_name == "option" else [next(places)]:
                shape = [each.type.name, each.multiple, getattr(each, "is_flag", False)]
                yield f"flag {name} {flag}", shape
                if each.required:
                    yield f"required {name} {flag}", True
                else:
                    yield f"default {name} {flag}", str(each.default)


def _keys(table, prefix):
    for name, field in table.model_fields.items():
        key, kinds = prefix + (field.alias or name), list(_within(field.annotation))
        yield f"key {key}", True
        if field.is_required():
            yield f"required {key}", True
        elif not isinstance(default := field.get_default(call_default_factory=True), _MODEL):
            yield f"default {key}", repr(default)
        for kind in kinds:
            if inspect.isclass(kind) and issubclass(kind, _MODEL) and kind is not table:
                yield from _keys(kind, f"{key}.")
            elif isinstance(kind, str):
                yield f"choice {key} = {kind}", True
            elif kind is str:
                yield f"any text in {key}", True


_MODEL = pydantic.BaseModel


def _within(annotation):
    yield annotation
    for each in typing.get_args(annotation):
        yield from _within(each)


def _listed():
    for section, entries in fedloom.catalogue().items():
        for name, entry in entries.items():
            yield f"{section} {name}", True
            for key, (default, _) in entry.settings.items():
                yield f"default {section} {name} {key}", repr(default)


def _handed():
    """The members of what a method is handed. Many exist only on an instance."""
    found = {}

    def note(**objects):
        for name, value in objects.items():
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            members = [*dir(value), *(field.name for field in fields)]
            found.update({f"member {name}.{m}": True for m in members if not m.startswith("_")})

    class Probe(fedloom.FedAvg):
        def round(self, net):
            note(net=net)
            return super().round(net)

        def fit(self, client, start):
            note(node=client)
            note(**{f"documented {name}": getattr(client, name) for name in ("data", "model")})
            note(**{"documented task": client.task, "documented key": client.key("any")})
            return fedloom.Fit(start, client.data, loss=self.loss)

        def loss(self, model, batch):
            note(bound=model, batch=batch)
            return model(batch.x).square().mean()

        def aggregate(self, server):
            note(**{"documented total": server.total(self.update)})
            raise _Seen

    experiment = {"data": {"source": "digits", "train_limit": 40}, "partition": {"clients": 2}}
    with tempfile.TemporaryDirectory() as folder, suppress(_Seen):
        fedloom.run(experiment, folder, method=Probe(), **QUIET)
    return found.items()


class _Seen(BaseException):
    pass
