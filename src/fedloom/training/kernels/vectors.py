"""A few words in which to write loops over vector registers, and their compilation."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir
from torch import Tensor

Value = Any
_FLOAT, _INDEX, _BYTE, _WORD = ir.FloatType(), ir.IntType(64), ir.IntType(8), ir.IntType(32)


class Array:
    """A contiguous array. An index is a number, a loop's counter, or a tuple of them to add."""

    def __init__(self, code: "Code", pointer: Value, item: Any, shape: tuple[int, ...]) -> None:
        self._code, self._item, self._shape = code, item, shape
        self._pointer = code.emit.bitcast(pointer, item.as_pointer())

    def __getitem__(self, indices: tuple[Any, ...]) -> Value:
        return self._code.emit.load(self._address(indices), align=1)

    def __setitem__(self, indices: tuple[Any, ...], value: Value) -> None:
        self._code.emit.store(value, self._address(indices), align=1)

    def _address(self, indices: tuple[Any, ...]) -> Value:
        emit, offset, constant, stride = self._code.emit, _INDEX(0), 0, 1
        for index, size in zip(reversed(indices), reversed(self._shape), strict=True):
            for term in index if isinstance(index, tuple) else (index,):
                if isinstance(term, int):
                    constant += term * stride
                else:
                    offset = emit.add(offset, emit.mul(term, _INDEX(stride)))
            stride *= size
        # The constant goes last, where it becomes the displacement of an instruction.
        return emit.gep(emit.gep(self._pointer, [offset]), [_INDEX(constant)])


class Code:
    """One function of ``count``, a number, and some arrays."""

    def __init__(self, lanes: int, arrays: int) -> None:
        self._module, self.lanes = ir.Module(), lanes
        signature = ir.FunctionType(ir.VoidType(), [_INDEX, *[_BYTE.as_pointer()] * arrays])
        function = ir.Function(self._module, signature, "kernel")
        self.count, *self._pointers = function.args
        for pointer in self._pointers:
            pointer.add_attribute("noalias")
        self._arrays = iter(self._pointers)
        self._entry = ir.IRBuilder(function.append_basic_block())
        self._body = function.append_basic_block()
        self.emit = ir.IRBuilder(self._body)
        self._vector = vector = ir.VectorType(_FLOAT, lanes)
        self._bytes = ir.VectorType(_BYTE, lanes)
        self.zero = vector([0.0] * lanes)
        fma = ir.FunctionType(vector, [vector] * 3)
        self._fma = ir.Function(self._module, fma, f"llvm.fma.v{lanes}f32")

    def vectors(self, *shape: int) -> Array:
        """The next argument, with a vector of floats at each index."""
        return Array(self, next(self._arrays), self._vector, shape)

    def byte_vectors(self, *shape: int) -> Array:
        return Array(self, next(self._arrays), self._bytes, shape)

    def floats(self, *shape: int) -> Array:
        return Array(self, next(self._arrays), _FLOAT, shape)

    def bytes_of(self, number: int) -> Value:
        return self._bytes([number] * self.lanes)

    @contextmanager
    def loop(self, stop: int | Value, step: int = 1) -> Iterator[Value]:
        """Counts from 0. The body runs at least once."""
        emit, before = self.emit, self.emit.block
        body = emit.append_basic_block()
        emit.branch(body)
        emit.position_at_end(body)
        counter = emit.phi(_INDEX)
        counter.add_incoming(_INDEX(0), before)
        yield counter
        following, after = emit.add(counter, _INDEX(step)), emit.append_basic_block()
        counter.add_incoming(following, emit.block)
        limit = _INDEX(stop) if isinstance(stop, int) else stop
        emit.cbranch(emit.icmp_signed("<", following, limit), body, after)
        emit.position_at_end(after)

    @contextmanager
    def if_within(self, index: Value, size: int) -> Iterator[None]:
        with self.emit.if_then(self.emit.icmp_unsigned("<", index, _INDEX(size))):
            yield

    def register(self, start: Value) -> Value:
        register = self._entry.alloca(self._vector)
        self.emit.store(start, register)
        return register

    def add_product(self, register: Value, a: Value, b: Value) -> None:
        self.emit.store(self.emit.call(self._fma, [a, b, self.emit.load(register)]), register)

    def spread(self, number: Value) -> Value:
        """A float in every lane."""
        vector = self.emit.insert_element(self.zero, number, _WORD(0))
        return self._shuffled(vector, [0] * self.lanes)

    def lane_sum(self, vector: Value) -> Value:
        width = self.lanes
        while width > 1:
            width //= 2
            low, high = list(range(width)), list(range(width, 2 * width))
            vector = self.emit.fadd(self._shuffled(vector, low), self._shuffled(vector, high))
        return self.emit.extract_element(vector, _WORD(0))

    def _shuffled(self, vector: Value, lanes: list[int]) -> Value:
        return self.emit.shuffle_vector(vector, vector, ir.VectorType(_WORD, len(lanes))(lanes))

    def compile(self) -> Callable[..., None]:
        self._entry.branch(self._body)
        self.emit.ret_void()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine(
            binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=2, jit=True
        )
        module = binding.parse_assembly(str(self._module))
        # The loops are written as they should run. Full optimisation only takes longer.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        pointers = [ctypes.c_void_p] * len(self._pointers)
        function = ctypes.CFUNCTYPE(None, ctypes.c_int64, *pointers)(
            engine.get_function_address("kernel")
        )

        def call(count: int, *arrays: Tensor, owner: object = engine) -> None:
            assert all(array.is_contiguous() and array.is_cpu for array in arrays)
            function(count, *(array.data_ptr() for array in arrays))

        return call
