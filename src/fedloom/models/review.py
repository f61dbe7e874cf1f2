"""Refuses a module that a copy of it cannot stand for, and warns of one that looks mistaken."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.overrides import TorchFunctionMode

from fedloom.data.fields import Fields
from fedloom.errors import InputError
from fedloom.keys import Key, seeded
from fedloom.models.copying import copied, held_by
from fedloom.models.model import Model
from fedloom.models.signature import own_output
from fedloom.models.state import other_state, tensor_bytes, tensors_by_name

_RESHAPING = "View", "Squeeze", "Unsqueeze", "Clone", "Alias", "Select", "Reshape"


def review(module: nn.Module, model: Model, takes_logits: bool = True) -> list[str]:
    """``model`` was made from ``module``. Raises `InputError`, or returns warnings."""
    with seeded(Key()("review")):
        if problem := _shared_memory(module) or _stale_reads(module, model) or _unfaithful(model):
            raise InputError(f"model: {problem}")
        return [*_converted(module, model), *_lost_state(model), *_doubts(model, takes_logits)]


class Reads(TorchFunctionMode):
    """Tells of each watched tensor whose values an operator uses."""

    _OF_SHAPE_ALONE = frozenset({"size", "dim", "numel", "__len__", "is_floating_point"})

    def __init__(self, watched: dict[int, str], tell: Callable[[str], None]) -> None:
        super().__init__()
        self._watched, self._tell = watched, tell

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name not in self._OF_SHAPE_ALONE and (name != "__get__" or isinstance(result, Tensor)):
            for value in held_by(args, kwargs):
                if id(value) in self._watched:
                    self._tell(self._watched[id(value)])
        return result


def _shared_memory(module: nn.Module) -> str:
    by_storage: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors_by_name(module).items():
        if not nn.parameter.is_lazy(tensor) and tensor.numel():
            by_storage[tensor.untyped_storage().data_ptr()][name] = tensor
    for sharing in (each for each in by_storage.values() if len(each) > 1):
        first = next(iter(sharing.values()))
        taken = torch.zeros(first.untyped_storage().nbytes() // first.itemsize, dtype=torch.bool)
        for name, tensor in sharing.items():
            own = taken.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            if own.any() and any(each.requires_grad for each in sharing.values()):
                return (
                    f"'{name}' shares its memory with '{next(iter(sharing))}', and in a copy it "
                    "would not. To tie weights, use the one parameter in both places."
                )
            own.fill_(True)
    return ""


def _stale_reads(module: nn.Module, model: Model) -> str:
    memo: dict[int, Any] = {}
    network, own = copied(module, memo).cpu().float().train(), tensors_by_name(module)
    watched = {
        id(tensor): f"a copy of it still reads '{name}' of the original, through a global variable "
        "or another object. Reach the tensor through self."
        for name, tensor in own.items()
    }
    computed = (each for each in held_by(module) if isinstance(each, Tensor) and not each.is_leaf)
    watched |= {
        id(memo[id(value)]): "it reads a tensor that was computed from a parameter when the module "
        "was built, and would never be updated. Compute it in forward, or make it an nn.Parameter."
        for value in computed
    }
    found: list[str] = []
    with torch.no_grad(), Reads(watched, found.append):
        own_output(network, model.probe(2))
    return found[0] if found else ""


def check_causal(model: Model) -> None:
    """A network that can see the next token would seem to predict it."""
    network, x = model.build(model.perturbed()), model.probe(1)
    changed = Fields(x, input_ids=x["input_ids"].index_fill(1, torch.tensor(-1), 2))
    with torch.no_grad(), seeded(Key()):
        first = network(x)[:, :-1]
    with torch.no_grad(), seeded(Key()):
        second = network(changed)[:, :-1]
    if (first - second).abs().max() > 1e-5 * first.abs().max():
        raise InputError(
            "model: its output at a token depends on later tokens, which it is meant to predict. "
            "A language model must be causal, as GPT-2 is and BERT is not."
        )


def _unfaithful(model: Model) -> str:
    network = model.build(model.perturbed())
    for name in (name for name in model.initial if not model.initial[name].isfinite().all()):
        return f"its parameter '{name}' is not finite"
    before = {name: tensor_bytes(t) for name, t in network.named_parameters()}
    own = dict(network.train().named_parameters())
    for name in (name for name in own if tensor_bytes(own[name]) != before.get(name)):
        return f"train() changes '{name}', which then has no one value to share. Merge no weights."
    try:
        output = network(model.probe(2))
        if model.parameters and not output.requires_grad:
            return "its output has no gradient with respect to any parameter"
        if model.parameters:
            output.sum().backward()
    except Exception as error:
        return f"a training step failed: {type(error).__name__}: {error}"
    for name in (
        name for name, tensor in network.named_parameters() if own.get(name) is not tensor
    ):
        return f"forward makes a new parameter '{name}', which no optimiser would know"
    return ""


def _converted(module: nn.Module, model: Model) -> list[str]:
    types = {str(t.dtype) for t in module.parameters() if t.is_floating_point()} - {"torch.float32"}
    notes = [f"The model's {', '.join(sorted(types))} weights are trained in float32."] * bool(
        types
    )
    modes = {path: layer.training for path, layer in model.build().train().named_modules()}
    switched = [
        path
        for path, layer in module.named_modules()
        if isinstance(layer, _NormBase | _DropoutNd) and not layer.training and modes[path]
    ]
    if switched and module.training:
        notes.append(
            f"The model's layer '{switched[0]}' was in evaluation mode, and training switches it "
            "back, as model.train() does. To keep it frozen, override train()."
        )
    return notes


def _lost_state(model: Model) -> list[str]:
    """A second pass on the same samples changes only what counts or accumulates."""
    network, states = model.build().train(), []
    for _ in range(2):
        with seeded(Key()), torch.no_grad():
            network(model.probe(2))
        states.append(other_state(network, model.initial))
    layers = model.layers()
    changing = [
        name
        for name, content in states[1].items()
        for path, _, attribute in [name.rpartition(".")]
        if content != states[0].get(name) and not isinstance(layers.get(path), _NormBase)
        if attribute != "weight" and not attribute.startswith("_flat_weight")
    ]
    note = (
        "The model changes '{}' as it trains. That is not among its weights, so it starts afresh "
        "for each client in each round. Keep lasting values in floating-point buffers."
    )
    return [note.format(name) for name in changing[:1]]


def _doubts(model: Model, takes_logits: bool) -> list[str]:
    network, notes = model.build(model.perturbed()), []
    loose = {id(each) for each in held_by(network) if isinstance(each, nn.Parameter)}
    if loose - set(map(id, network.parameters())):
        notes.append(
            "The model keeps layers or parameters in a plain list or dict, and those are never "
            "trained. Use nn.ModuleList, nn.ModuleDict or nn.ParameterList."
        )
    if not takes_logits:
        return notes
    output = own_output(network, model.probe(4))
    output = output if output.ndim == 4 and output.shape[2:] != (1, 1) else output.reshape(4, -1)
    last = output.grad_fn
    while last is not None and last.name().startswith(_RESHAPING):
        last = last.next_functions[0][0]
    sums_to_one = output.shape[1] > 1 and (output.sum(1) - 1).abs().max() < 1e-4
    if output.min() >= 0 and (sums_to_one or (last and last.name().startswith("Sigmoid"))):
        notes.append(
            f"The model ends in a {'softmax' if sums_to_one else 'sigmoid'}, but must return "
            "logits: the loss applies its own. It will learn poorly, and its probabilities will "
            "be wrong. Remove that last step."
        )
    return notes
