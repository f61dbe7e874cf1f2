"""Whether a client's message has the form that its method declares."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fedloom.engine.channels import Channel, Collect
from fedloom.engine.codec import Tree
from fedloom.engine.method import Method, channels_of
from fedloom.engine.node import Node
from fedloom.engine.parts import Part
from fedloom.engine.world import World

_FORBIDDEN = object()


def expected_form(
    world: World, author: Method | Part, client: Node, channel: Channel, payload: Tree
) -> Any:
    """An example of the payload, or ``...`` if nothing is known of it. ``author`` has the step."""
    if channel not in channels_of([author]):
        author = next(each for each in world.actors if channel in channels_of([each]))
    if channel in (declared := author.uploads(client)):
        return declared[channel]
    if channel.form == "protocol" and isinstance(channel, Collect):
        return ...
    authors = (kind for kind in type(author).__mro__ if "uploads" in vars(kind))
    if any(getattr(kind, channel.name, None) is channel for kind in authors):
        return _FORBIDDEN
    if channel.form == "other":
        return ...
    return client.model.initial.only(payload if isinstance(payload, Mapping) else ())


def misfit(value: Tree, form: Any, path: str) -> str:
    """The first way in which a payload that has arrived differs from the form, or ""."""
    if form is _FORBIDDEN:
        return f"it sends on '{path}', which is not in the method's uploads"
    if isinstance(form, range):
        return "" if type(value) is int and value in form else f"'{path}' is not in {form}"
    if isinstance(form, Tensor):
        fits = isinstance(value, Tensor) and (value.shape, value.dtype) == (form.shape, form.dtype)
        return "" if fits else f"'{path}' is not {form.dtype} of shape {tuple(form.shape)}"
    if type(value) is not type(form):
        return f"'{path}' is not of the type {type(form).__name__}"
    if isinstance(form, Mapping):
        needed = {key for key in form if isinstance(key, str)}
        if odd := (value.keys() - form.keys()) | (needed - value.keys()):
            return f"'{path}' lacks or should not have the name '{min(map(str, odd)):.80}'"
        inner = [(value[key], form[key], f"{path}/{key}") for key in value]
    elif isinstance(form, list | tuple):
        if len(value) != len(form):
            return f"'{path}' does not have {len(form)} items"
        inner = [(*pair, f"{path}/{n}") for n, pair in enumerate(zip(value, form, strict=True))]
    else:
        return ""
    return next(filter(None, (misfit(*each) for each in inner)), "")
