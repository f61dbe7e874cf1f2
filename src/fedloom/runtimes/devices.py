"""The processor or GPU that a process trains on, and the settings under which results repeat."""

import ctypes
import os
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from fedloom.errors import InputError


def check_device(name: str) -> str:
    if name not in ("auto", "cpu", "cuda", "mps"):
        raise InputError(f"--device: choose auto, cpu, cuda or mps, not '{name}'")
    return name


def choose_device(name: str, note: Callable[[str], None] = warnings.warn) -> torch.device:
    """``note`` hears of a GPU that ``auto`` passes over. Apple's is taken only when asked for."""
    if check_device(name) == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("--device: PyTorch finds no Apple GPU here. Use --device cpu.")
        return torch.device("mps")
    if name == "cpu" or not torch.cuda.is_available():
        if name == "cuda":
            raise InputError("--device: PyTorch finds no CUDA device here. Use --device cpu.")
        return torch.device("cpu")
    try:
        _try_gpu()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0]
        problem = f"PyTorch {torch.__version__} cannot run on this GPU ({cause})"
        if name == "cuda":
            raise InputError(f"--device: {problem}. Use --device cpu, or another build.") from None
        note(f"The CPU is used, because {problem}.")
        return torch.device("cpu")
    return torch.device("cuda")


def _try_gpu() -> None:
    """``is_available`` only counts devices. A build without code for one fails at its first use."""
    torch.ones(1, device="cuda").add(1).item()


def other_gpus() -> list[str]:
    """As ``CUDA_VISIBLE_DEVICES`` names them. A GPU of another kind would round differently."""
    own, kinds = torch.cuda.current_device(), range(torch.cuda.device_count())
    kind, visible = torch.cuda.get_device_name, os.environ.get("CUDA_VISIBLE_DEVICES")
    alike = [number for number in kinds if number != own and kind(number) == kind(own)]
    return [visible.split(",")[number].strip() if visible else str(number) for number in alike]


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Sums round differently on different numbers of threads, so results always come from one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _deterministic_gpu() if device.type == "cuda" else nullcontext():
            yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _deterministic_gpu() -> Iterator[None]:
    """An operator with no deterministic form still runs, and PyTorch warns of it."""
    # cuBLAS repeats its results only with a fixed workspace.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    asked = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=lenient or not asked)
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield
    finally:
        torch.use_deterministic_algorithms(asked, warn_only=lenient)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)
