"""Copies of a module that train as the module itself would.

`copy.deepcopy` drops the hooks of tensors, fails on tensors that were computed from weights, and
leaves closures pointing at the original.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fedloom.models.base import base_tensors

TensorHooks = list[tuple[str, str, Callable[..., Any]]]
"""A parameter's name, the method that registers a hook on it, and the hook."""
_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}


def copied(module: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """``memo`` is filled with the copy of each object, by the original's ``id``.

    A pretrained base is not copied.
    """
    memo = {} if memo is None else memo
    for tensor in base_tensors(module).values():
        memo.setdefault(id(tensor), tensor)
    hooks = tensor_hooks(module)
    held, functions = list(held_by(module, hooks)), []
    for value in held:
        if isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
        elif isinstance(value, FunctionType) and _may_hold_layers(value):
            cells = tuple(memo.setdefault(id(c), CellType()) for c in value.__closure__ or ())
            memo[id(value)] = FunctionType(value.__code__, value.__globals__, None, None, cells)
            functions.append(value)
    # A scripted module would otherwise copy its parameters as computed tensors.
    with torch.no_grad():
        twin, hooks = copy.deepcopy((module, hooks), memo)
    for old, new in zip(module.parameters(), twin.parameters(), strict=True):
        new.requires_grad = old.requires_grad
    for value in held if functions else ():
        if memo.get(id(value), value) is not value:
            _replace_functions(memo[id(value)], memo)
    for function in functions:
        own = memo[id(function)]
        own.__defaults__ = tuple(memo.get(id(each), each) for each in function.__defaults__ or ())
        own.__kwdefaults__, own.__dict__ = function.__kwdefaults__, function.__dict__
        for cell in _filled_cells(function):
            memo[id(cell)].cell_contents = memo.get(id(cell.cell_contents), cell.cell_contents)
    register(twin, hooks)
    return twin


def _replace_functions(holder: object, memo: dict[int, Any]) -> None:
    """Since Python 3.14, ``deepcopy`` keeps a function even if the memo has a copy of it."""

    def own(value: Any) -> Any:
        if type(value) is tuple and any(own(item) is not item for item in value):
            return tuple(map(own, value))
        return memo.get(id(value), value) if isinstance(value, FunctionType) else value

    holder = vars(holder) if isinstance(holder, nn.Module) else holder
    if isinstance(holder, dict | list):
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if (replaced := own(value)) is not value:
                holder[key] = replaced


def tensor_hooks(module: nn.Module) -> TensorHooks:
    return [
        (name, method, hook)
        for name, tensor in module.named_parameters()
        if not nn.parameter.is_lazy(tensor)
        for field, method in _HOOKS.items()
        for hook in (getattr(tensor, field) or {}).values()
    ]


def register(module: nn.Module, hooks: TensorHooks) -> None:
    for name, method, hook in hooks:
        tensor = module.get_parameter(name)
        trained = tensor.requires_grad
        getattr(tensor.requires_grad_(), method)(hook)
        tensor.requires_grad_(trained)


def held_by(*values: object) -> Iterator[object]:
    """Every object that these reach through layers, containers and closures, once each."""
    waiting, seen = list(values), {}
    while waiting:
        value = waiting.pop()
        if isinstance(value, str | int | float) or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, nn.Module):
            waiting += [*vars(value).values(), *value.children(), *value.parameters(False)]
        elif isinstance(value, dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, FunctionType):
            waiting += [cell.cell_contents for cell in _filled_cells(value)]


def _may_hold_layers(function: FunctionType) -> bool:
    """One that can be imported, such as ``F.relu``, does not, and is known by its identity."""
    imported = getattr(sys.modules.get(function.__module__), function.__name__, None)
    return imported is not function and bool(function.__closure__ or function.__defaults__)


def _filled_cells(function: FunctionType) -> list[CellType]:
    return [cell for cell in function.__closure__ or () if cell != CellType()]
