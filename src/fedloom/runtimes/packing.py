"""A run context as bytes, for workers that are not forked copies of the caller."""

import io
import mmap
import sys
import sysconfig
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from pickle import PickleBuffer
from typing import Any

import numpy as np
import torch

from fedloom.data.dataset import Array
from fedloom.engine.world import World


def for_this_machine(world: World, cloudpickle: Any, folder: Path) -> bytes:
    """Memory-mapped data stays in its file, which each worker maps for itself.

    A pretrained base is written to ``folder``, and is mapped likewise.
    """

    def mapped(array: Array) -> Any:
        np.save(path := folder / f"{uuid.uuid4().hex}.npy", array)
        return np.load(path, mmap_mode="r")

    return _dumps(world, cloudpickle, _by_file, None, mapped)


def for_a_cluster(world: World, cloudpickle: Any) -> tuple[bytes, list[Array]]:
    """The arrays come apart, as ``buffers`` for ``pickle.loads``, so that workers share them."""
    buffers: list[PickleBuffer] = []
    data = _dumps(world, cloudpickle, _as_plain_array, buffers.append, lambda array: array)
    return data, [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def _dumps(
    world: World,
    cloudpickle: Any,
    reduce: Callable[[Array], Any],
    apart: Any,
    shared: Callable[[Array], Array],
) -> bytes:
    base = {id(tensor) for tensor in world.model.base.values() if tensor.numel()}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return reduce(value)
            if id(value) in base:
                content = value.contiguous().view(-1).view(torch.uint8).numpy()
                return _on_memory_of, (shared(content), value.dtype, tuple(value.shape))
            if type(value) is cached_property:
                # In Python 3.11 it holds a lock, which cannot be pickled.
                return cached_property, (value.func,), {"attrname": value.attrname}
            return super().reducer_override(value)

    file = io.BytesIO()
    with _own_code_by_value(cloudpickle):
        # The copy leaves behind the cached trainer, whose compiled kernels cannot be sent.
        Pickler(file, protocol=5, buffer_callback=apart).dump(replace(world))
    return file.getvalue()


def _on_memory_of(content: Array, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(content).view(dtype).view(shape)


def _as_plain_array(array: Array) -> Any:
    """NumPy keeps an array out of the pickle only if it is contiguous and of no subclass."""
    if type(array) is np.ndarray and array.flags.c_contiguous:
        return NotImplemented
    order = np.argsort([-stride for stride in array.strides], kind="stable")
    stored = np.asarray(array.transpose(order), order="C")
    return np.transpose, (stored, np.argsort(order).tolist())


def _by_file(array: Array) -> Any:
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    mapped = isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)
    if not (mapped and whole.mode != "c" and whole.filename and Path(whole.filename).is_file()):
        return NotImplemented
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    return _mapped, (whole.filename, start, array.shape, array.dtype, array.strides)


def _mapped(
    path: str, start: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]
) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), start, strides).view(np.memmap)


@contextmanager
def _own_code_by_value(cloudpickle: Any) -> Iterator[None]:
    """Workers import installed packages. The user's other code travels with the world."""
    installed = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]
    own = [
        module
        for name, module in list(sys.modules.items())
        if (file := Path(getattr(module, "__dict__", {}).get("__file__") or "")).suffix == ".py"
        and name == module.__name__
        and not {"site-packages", "dist-packages"} & set(file.parts)
        and not any(map(file.is_relative_to, installed))
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
