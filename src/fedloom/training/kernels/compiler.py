"""Turns LLVM's assembly into a function for this processor, which Python can call."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding


class Kernel(NamedTuple):
    raw: Callable[..., None]
    """Takes addresses in the place of tensors."""
    address: int
    numbers: int
    engine: object
    """It owns the machine code."""

    def __call__(self, *arguments: Any) -> None:
        arrays = arguments[self.numbers :]
        assert all(array.is_contiguous() and array.is_cpu for array in arrays)
        self.raw(*arguments[: self.numbers], *(array.data_ptr() for array in arrays))


def compiled(source: str, numbers: int, arrays: int) -> Kernel:
    """``source`` defines ``kernel``, of some whole numbers and then some arrays."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=2, jit=True
    )
    module = binding.parse_assembly(source)
    # The loops are written as they should run. Full optimisation only takes longer.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    address = engine.get_function_address("kernel")
    kind = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * numbers, *[ctypes.c_void_p] * arrays)
    return Kernel(kind(address), address, numbers, engine)
