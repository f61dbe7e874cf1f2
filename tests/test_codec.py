import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedloom import Packed, Weights
from fedloom.engine.codec import CodecError, decode, encode, encoded_size, settled
from fedloom.engine.sums import FixedSum, times

shapes = st.lists(st.integers(0, 5), max_size=3)
types = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool])


def numbers(shape, below):
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(0))


tensors = st.builds(lambda shape, dtype: numbers(shape, 3).to(dtype), shapes, types)
packed = st.builds(lambda s, bits: Packed(numbers(s, 2**bits), bits), shapes, st.integers(1, 31))
plain = st.none() | st.booleans() | st.text(max_size=5) | st.integers(-(2**62), 2**62) | st.floats()
trees = st.recursive(
    tensors | packed | plain | st.dictionaries(st.text(max_size=3), tensors).map(Weights),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=3) | st.integers(0, 9), inner, max_size=3)
    ),
)


@given(trees)
def test_the_simulators_shortcuts_equal_the_codec(tree):
    data = encode(tree)
    assert encoded_size(tree) == len(data)
    assert repr(decode(data)) == repr(settled(tree)[0])


@pytest.mark.parametrize("bits", [1, 3, 11])
def test_bits_and_counts_are_really_packed(bits):
    values = numbers([80_000], 2**bits)
    data = encode(values.bool() if bits == 1 else Packed(values, bits))
    assert 10_000 * bits < len(data) < 10_000 * bits + 200
    assert torch.equal(decode(data).long(), values)


def test_packing_never_loses_a_value():
    with pytest.raises(ValueError, match="do not fit in 2 bits"):
        Packed(torch.tensor([4]), 2)


@pytest.mark.parametrize("data", [b"", b"\x80\x04N.", encode(torch.ones(9))[:-1]])
def test_foreign_bytes_are_refused(data):
    with pytest.raises(CodecError):
        decode(data)


def test_objects_cannot_be_sent():
    with pytest.raises(TypeError, match="cannot hold a Linear"):
        encode({"model": torch.nn.Linear(1, 1)})


def test_large_finite_values_are_finite():
    assert settled(torch.full([9], 3e38))[1]
    assert not settled([torch.ones(2), {"a": torch.tensor([1, torch.inf, -torch.inf])}])[1]


@given(st.integers(1, 40), st.integers(1, 5), st.integers(0, 99))
def test_a_sum_has_the_same_bits_however_it_is_shared_out(count, workers, seed):
    terms = torch.randn(count, 50, generator=torch.Generator().manual_seed(seed))
    in_order, merged = FixedSum(count), FixedSum(count)
    partial, rng = [FixedSum(count) for _ in range(workers)], random.Random(seed)
    for i in range(count):
        in_order.add((i, i + 1), terms[i])
        assert len(in_order.pieces) <= count.bit_length()
    for i in rng.sample(range(count), count):
        rng.choice(partial).add((i, i + 1), terms[i])
    for span, piece in (item for each in partial for item in each.pieces.items()):
        merged.add(span, piece)
    assert torch.equal(merged.total(), in_order.total())
    torch.testing.assert_close(merged.total(), terms.sum(0))


def test_bits_add_up_as_counts():
    assert (times(torch.tensor([True]), 1) + times(torch.tensor([True]), 1)).item() == 2
