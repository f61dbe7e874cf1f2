"""A pretrained base: tensors that a run holds by reference, and never copies, sends or saves."""

from torch import Tensor, nn


class OnBase(nn.Module):
    """Within such a module, the buffers that its state dict leaves out are the base."""


def is_pretrained(module: nn.Module) -> bool:
    return any(isinstance(layer, OnBase) for layer in module.modules())


def base_tensors(module: nn.Module) -> dict[str, Tensor]:
    ids = {
        id(layer._buffers.get(name))
        for part in module.modules()
        if isinstance(part, OnBase)
        for layer in part.modules()
        for name in layer._non_persistent_buffers_set
    }
    return {n: tensor for n, tensor in module.named_buffers() if id(tensor) in ids} if ids else {}


def make_base(network: nn.Module) -> None:
    """Of the frozen parameters, and of all buffers. Tied weights stay tied."""
    buffers: dict[Tensor, Tensor] = {}
    for layer in network.modules():
        layer._non_persistent_buffers_set.update(layer._buffers)
        for name, parameter in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            if not parameter.requires_grad:
                delattr(layer, name)
                layer.register_buffer(name, buffers.setdefault(parameter, parameter.data), False)
