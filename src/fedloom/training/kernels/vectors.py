"""A few words in which to write loops over vector registers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from fedloom.training.kernels.compiler import Extent, Kernel, compiled

Value = Any
_FLOAT, _INDEX, _BYTE, _WORD = ir.FloatType(), ir.IntType(64), ir.IntType(8), ir.IntType(32)


class Lanes(NamedTuple):
    """One vector's worth of an axis, of which the last may be short."""

    start: Value
    mask: Value | None
    """``None`` if it is known to be whole."""
    whole: Value | None = None
    """Whether it is whole, where only the running kernel knows."""


class Array:
    """A contiguous array. An index is a number, a loop's counter, or a tuple of them to add."""

    def __init__(self, code: "Code", pointer: Value, item: Any, shape: tuple[Any, ...]) -> None:
        self._code, self._item, self._shape = code, item, shape
        self._pointer = code.emit.bitcast(pointer, item.as_pointer())

    def __getitem__(self, indices: tuple[Any, ...]) -> Value:
        return self._code.emit.load(self._address(indices), align=1)

    def __setitem__(self, indices: tuple[Any, ...], value: Value) -> None:
        self._code.emit.store(value, self._address(indices), align=1)

    def run(self, indices: tuple[Any, ...], count: int) -> Value:
        """Some numbers in a row, as a short vector of floats."""
        kind, emit = ir.VectorType(self._item, count), self._code.emit
        run = emit.load(emit.bitcast(self._address(indices), kind.as_pointer()), align=1)
        return run if self._item == _FLOAT else emit.uitofp(run, ir.VectorType(_FLOAT, count))

    def prefetch(self, indices: tuple[Any, ...]) -> None:
        self._code.prefetch(self._address(indices))

    def set_run(self, indices: tuple[Any, ...], run: Value) -> None:
        emit = self._code.emit
        emit.store(run, emit.bitcast(self._address(indices), run.type.as_pointer()), align=1)

    def at(self, index: Any) -> "Array":
        start = self._address((index, *[0] * len(self._shape[1:])))
        return Array(self._code, start, self._item, self._shape[1:])

    def floats(self) -> "Array":
        """The same memory, with the lanes as one more axis."""
        return Array(self._code, self._pointer, _FLOAT, (*self._shape, self._code.lanes))

    def _address(self, indices: tuple[Any, ...]) -> Value:
        offset, constant = _offset(self._code, indices, self._shape)
        # The constant goes last, where it becomes the displacement of an instruction.
        return self._code.emit.gep(self._code.emit.gep(self._pointer, [offset]), [_INDEX(constant)])


class Rows:
    """Floats with one more axis, which is read in vectors. Its length may be a variable."""

    def __init__(self, code: "Code", pointer: Value, length: Value, shape: tuple[Any, ...]) -> None:
        self._code, self._length, self._shape = code, length, shape
        self._pointer = code.emit.bitcast(pointer, _FLOAT.as_pointer())

    def load(self, indices: tuple[Any, ...], lanes: Lanes) -> Value:
        """With zeros past the end."""
        if lanes.mask is None:
            return self._code.emit.load(self._whole(indices, lanes), align=1)
        arguments = [self._address(indices, lanes), _WORD(4), lanes.mask, self._code.zero]
        return self._code.intrinsic("masked.load", self._code.zero.type, arguments, ".p0")

    def store(self, indices: tuple[Any, ...], lanes: Lanes, value: Value) -> None:
        if lanes.mask is None:
            self._code.emit.store(value, self._whole(indices, lanes), align=1)
        elif lanes.whole is not None and self._code.lanes == 8:
            # On AMD processors with AVX2, a masked store costs twenty plain ones.
            with self._code.emit.if_else(lanes.whole, likely=True) as branches:
                for branch, mask in zip(branches, (None, lanes.mask), strict=True):
                    with branch:
                        self.store(indices, Lanes(lanes.start, mask), value)
        else:
            arguments = [value, self._address(indices, lanes), _WORD(4), lanes.mask]
            self._code.intrinsic("masked.store", ir.VoidType(), arguments, ".p0")

    def prefetch(self, indices: tuple[Any, ...], lanes: Lanes) -> None:
        """Any address will do."""
        self._code.prefetch(self._address(indices, lanes))

    def floats(self) -> Array:
        """The same memory, to be read a number at a time. The length must be a number."""
        return Array(self._code, self._pointer, _FLOAT, (*self._shape, self._length))

    def at(self, index: Any) -> "Rows":
        return Rows(self._code, self.floats().at(index)._pointer, self._length, self._shape[1:])

    def _whole(self, indices: tuple[Any, ...], lanes: Lanes) -> Value:
        kind = self._code.zero.type.as_pointer()
        return self._code.emit.bitcast(self._address(indices, lanes), kind)

    def _address(self, indices: tuple[Any, ...], lanes: Lanes) -> Value:
        if isinstance(self._length, int):
            return self.floats()._address((*indices, lanes.start))
        emit, (offset, constant) = self._code.emit, _offset(self._code, indices, self._shape)
        row = emit.mul(emit.add(offset, _INDEX(constant)), self._length)
        return emit.gep(self._pointer, [emit.add(row, lanes.start)])


def _number(number: int | Value) -> Value:
    return _INDEX(number) if isinstance(number, int) else number


def _offset(code: "Code", indices: tuple[Any, ...], shape: tuple[Any, ...]) -> tuple[Value, int]:
    offset, constant, stride = _INDEX(0), 0, 1
    for index, size in zip(reversed(indices), reversed((1, *shape[1:])), strict=True):
        for term in index if isinstance(index, tuple) else (index,):
            if isinstance(term, int):
                constant += term * stride
            else:
                offset = code.emit.add(offset, code.times(term, stride))
        stride *= size
    return offset, constant


class Code:
    """One function of some whole numbers, and then some arrays.

    Each array is declared with its shape, against which every call is checked. A first axis may be
    one of the function's numbers, a tuple of them to multiply, or 0 if the array is not used.
    """

    def __init__(self, lanes: int, numbers: int, arrays: int) -> None:
        self._module, self.lanes = ir.Module(), lanes
        signature = ir.FunctionType(
            ir.VoidType(), [_INDEX] * numbers + [_BYTE.as_pointer()] * arrays
        )
        function = ir.Function(self._module, signature, "kernel")
        self.numbers, self._pointers = function.args[:numbers], function.args[numbers:]
        for pointer in self._pointers:
            pointer.add_attribute("noalias")
        self._extents: list[Extent] = []
        self._entry = ir.IRBuilder(function.append_basic_block())
        self._body = function.append_basic_block()
        self.emit = ir.IRBuilder(self._body)
        self._vector = vector = ir.VectorType(_FLOAT, lanes)
        self._bytes = ir.VectorType(_BYTE, lanes)
        self.zero = vector([0.0] * lanes)

    def _next(self, dtype: torch.dtype, length: Value, shape: tuple[Any, ...]) -> Value:
        first, *rest = shape
        axes = *(first if isinstance(first, tuple) else (first,)), *rest, length
        numbers = (self.numbers.index(axis) for axis in axes if not isinstance(axis, int))
        count = math.prod(axis for axis in axes if isinstance(axis, int))
        self._extents.append(Extent(dtype, count, tuple(numbers)))
        return self._pointers[len(self._extents) - 1]

    def vectors(self, *shape: Any) -> Array:
        """The next argument, with a vector of floats at each index."""
        return Array(self, self._next(torch.float32, self.lanes, shape), self._vector, shape)

    def byte_vectors(self, *shape: Any) -> Array:
        return Array(self, self._next(torch.uint8, self.lanes, shape), self._bytes, shape)

    def floats(self, *shape: Any) -> Array:
        return Array(self, self._next(torch.float32, 1, shape), _FLOAT, shape)

    def halves(self, *shape: Any) -> Array:
        """16 bits each, which `Array.run` reads with no sign."""
        return Array(self, self._next(torch.int16, 1, shape), ir.IntType(16), shape)

    def integers(self, *shape: Any) -> Array:
        return Array(self, self._next(torch.int64, 1, shape), _INDEX, shape)

    def found_at(self, address: Value, of_bytes: bool) -> Array:
        """A row of floats or of unsigned bytes."""
        pointer = self.emit.inttoptr(address, _BYTE.as_pointer())
        return Array(self, pointer, _BYTE if of_bytes else _FLOAT, (0,))

    def samples(self, length: Value, *shape: Any) -> Rows:
        return Rows(self, self._next(torch.float32, length, shape), length, shape)

    def lanes_of(self, block: Value, length: Value) -> Lanes:
        return self.lanes_from(self.times(block, self.lanes), length)

    def lanes_from(self, start: Value, length: Value) -> Lanes:
        left, words = (
            self.emit.trunc(self.emit.sub(length, start), _WORD),
            ir.VectorType(_WORD, self.lanes),
        )
        each = self._shuffled(
            self.emit.insert_element(words(None), left, _WORD(0)), [0] * self.lanes
        )
        mask = self.emit.icmp_signed("<", words(list(range(self.lanes))), each)
        return Lanes(start, mask, self.emit.icmp_signed(">=", left, _WORD(self.lanes)))

    def part(self, start: Any, shift: int, left: int) -> Lanes:
        """In an axis of a fixed length, the vector at start + shift, with ``left`` values to go."""
        mask = ir.VectorType(ir.IntType(1), self.lanes)([n < left for n in range(self.lanes)])
        return Lanes((start, shift), mask if left < self.lanes else None)

    def plus(self, index: Value, *terms: int | Value) -> Value:
        return reduce(self.emit.add, map(_number, terms), index)

    def below(self, index: Value, stop: Value) -> Value:
        """min(index, stop - 1)."""
        return self.emit.select(self.emit.icmp_signed("<", index, stop), index, self.plus(stop, -1))

    def within(self, index: Value, size: int | Value) -> tuple[Value, Value]:
        """The index, or 0 if it is outside range(size); and whether it is inside."""
        inside = self.emit.icmp_unsigned("<", index, _number(size))
        return self.emit.select(inside, index, _INDEX(0)), inside

    def constant(self, number: float) -> Value:
        return self._vector([number] * self.lanes)

    def as_floats(self, number: Value) -> Value:
        """A whole number in every lane."""
        return self.spread(self.emit.sitofp(number, _FLOAT))

    def first_lane(self, vector: Value) -> Value:
        return self.emit.extract_element(vector, _WORD(0))

    def as_exponent(self, vector: Value) -> Value:
        """The powers of two whose exponent bits are these floats' last bits."""
        words = ir.VectorType(_WORD, self.lanes)
        shifted = self.emit.shl(self.emit.bitcast(vector, words), words([23] * self.lanes))
        return self.emit.bitcast(shifted, self._vector)

    def inverse_deviation(self, variance: Value, eps: float) -> Value:
        variance = self.emit.fadd(variance, self.constant(eps))
        return self.emit.fdiv(self.constant(1), self.intrinsic("sqrt", self._vector, [variance]))

    def flushed(self, values: Value) -> Value:
        """With zero for what has all but vanished: arithmetic on subnormal numbers is very slow."""
        size = self.intrinsic("fabs", self._vector, [values])
        negligible = self.emit.fcmp_ordered("<", size, self.constant(1e-30))
        return self.emit.select(negligible, self.zero, values)

    def alive(self, values: Value) -> Value:
        """Where ReLU passes a value on, as it does NaN."""
        return self.emit.fcmp_unordered(">", values, values.type(None))

    def rectified(self, values: Value) -> Value:
        return self.emit.select(self.alive(values), values, values.type(None))

    def pieces(self, total: int, size: int) -> Iterator[tuple[Any, int]]:
        """The body of a loop over whole pieces, and then one for the rest: its start and size."""
        if whole := total // size * size:
            with self.loop(whole, size) as start:
                yield start, size
        if total > whole:
            yield whole, total - whole

    def times(self, index: Value, factor: int) -> Value:
        return index if factor == 1 else self.emit.mul(index, _INDEX(factor))

    def intrinsic(self, name: str, result: Any, arguments: list[Value], suffix: str = "") -> Value:
        name = f"llvm.{name}.v{self.lanes}f32{suffix}"
        if name not in self._module.globals:
            ir.Function(self._module, ir.FunctionType(result, [a.type for a in arguments]), name)
        return self.emit.call(self._module.globals[name], arguments)

    def exp(self, number: Value) -> Value:
        return self.emit.call(self._module.declare_intrinsic("llvm.exp", [_FLOAT]), [number])

    def prefetch(self, pointer: Value) -> None:
        pointer = self.emit.bitcast(pointer, _BYTE.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _WORD, _WORD, _WORD])
        function = self._module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        self.emit.call(function, [pointer, _WORD(0), _WORD(2), _WORD(1)])

    def call(self, address: Value, *arguments: Value) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_INDEX] * len(arguments))
        self.emit.call(self.emit.inttoptr(address, kind.as_pointer()), arguments)

    def transposed(self, square: list[Value]) -> list[Value]:
        """Interleaving the two halves of the rows, log2(lanes) times over, transposes them."""
        half, words = self.lanes // 2, ir.VectorType(_WORD, self.lanes)
        low = [n // 2 + n % 2 * self.lanes for n in range(self.lanes)]
        orders = words(low), words([n + half for n in low])
        for _ in range(half.bit_length()):
            pairs = zip(square[:half], square[half:], strict=True)
            square = [self.emit.shuffle_vector(*pair, order) for pair in pairs for order in orders]
        return square

    def to_bytes(self, values: Value) -> Value:
        return self.emit.fptosi(values, self._bytes)

    def equal_to(self, values: Value, number: int) -> Value:
        """Of bytes. They are compared as words, because the result chooses among floats."""
        words = ir.VectorType(_WORD, self.lanes)
        widened = self.emit.zext(values, words)
        return self.emit.icmp_unsigned("==", widened, words([number] * self.lanes))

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
        emit.cbranch(emit.icmp_signed("<", following, _number(stop)), body, after)
        emit.position_at_end(after)

    @contextmanager
    def if_divides(self, index: Value, shift: int, divisor: int, size: int) -> Iterator[Value]:
        """Gives (index + shift) / divisor, and runs only if that is whole and in range(size)."""
        emit = self.emit
        index = emit.add(index, _INDEX(shift))
        whole = emit.icmp_unsigned("==", emit.urem(index, _INDEX(divisor)), _INDEX(0))
        quotient = emit.udiv(index, _INDEX(divisor))
        with emit.if_then(emit.and_(whole, emit.icmp_unsigned("<", quotient, _INDEX(size)))):
            yield quotient

    def register(self, start: Value) -> Value:
        register = self._entry.alloca(start.type)
        self.emit.store(start, register)
        return register

    def add_product(self, register: Value, a: Value, b: Value) -> None:
        self.emit.store(self.fused(a, b, self.emit.load(register)), register)

    def fused(self, a: Value, b: Value, c: Value) -> Value:
        """a * b + c."""
        return self.intrinsic("fma", self._vector, [a, b, c])

    def sum(self, vectors: list[Value]) -> Value:
        return reduce(self.emit.fadd, vectors)

    def lane_mean(self, sums: Value, count: Value) -> Value:
        return self.emit.fdiv(self.lane_sum(sums), self.emit.sitofp(count, _FLOAT))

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

    def lane_sums(self, vectors: list[Value]) -> Value:
        """Each one's `lane_sum`, as a short vector. Pairs are folded, to fill the lanes."""
        count, group = len(vectors), self.lanes
        while group > 1:
            pairs = list(zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False))
            width = vectors[0].type.count * (2 if vectors[1:] else 1)
            group //= 2
            low = [lane for lane in range(width) if not lane // group % 2]
            halves = [ir.VectorType(_WORD, len(low))([n + by for n in low]) for by in (0, group)]
            shuffle = self.emit.shuffle_vector
            vectors = [self.emit.fadd(*(shuffle(*pair, half) for half in halves)) for pair in pairs]
        return self._shuffled(vectors[0], list(range(count)))

    def _shuffled(self, vector: Value, lanes: list[int]) -> Value:
        return self.emit.shuffle_vector(vector, vector, ir.VectorType(_WORD, len(lanes))(lanes))

    def compile(self) -> Kernel:
        self._entry.branch(self._body)
        self.emit.ret_void()
        return compiled(str(self._module), len(self.numbers), self._extents)
