"""Samples that stay in a GPU's memory, so that a step sends it only their row numbers."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.data.dataset import Array
from fedloom.data.samples import Samples, standardise

_LEAST_BYTES, _MOST_SHARE = 1 << 20, 0.25
"""A smaller array is one client's own copy. The share is of the GPU's free memory."""
_copies: dict[int, Tensor | None] = {}


def inputs_on(device: torch.device, samples: Samples) -> Any:
    gathered = _gathered(device, [samples]) if device.type == "cuda" else None
    return samples.x.to(device) if gathered is None else gathered[0]


def stacked_inputs_on(device: torch.device, batches: Sequence[Samples]) -> Tensor:
    gathered = _gathered(device, batches) if device.type == "cuda" else None
    return torch.stack([each.x for each in batches]).to(device) if gathered is None else gathered


def _gathered(device: torch.device, batches: Sequence[Samples]) -> Tensor | None:
    stored = [each for batch in batches if (each := batch.stored())]
    if len(stored) < len(batches) or len({(id(a), id(schema)) for a, _, schema in stored}) > 1:
        return None
    array, _, schema = stored[0]
    if schema.dtype or schema.vocabulary or (copy := _copy_on(device, array)) is None:
        return None
    rows = torch.from_numpy(np.stack([own for _, own, _ in stored])).to(device, torch.int64)
    return torch.unflatten(standardise(copy[rows.flatten()].float(), schema), 0, rows.shape)


def _copy_on(device: torch.device, array: Array) -> Tensor | None:
    if array.dtype not in (np.uint8, np.float32) or array.nbytes < _LEAST_BYTES:
        return None
    if id(array) not in _copies:
        fits = array.nbytes <= _MOST_SHARE * torch.cuda.mem_get_info(device)[0]
        _copies[id(array)] = torch.tensor(array, device=device) if fits else None
        weakref.finalize(array, _copies.pop, id(array))
    return _copies[id(array)]
