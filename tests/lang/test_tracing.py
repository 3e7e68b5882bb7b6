"""What the tracer records, and the mistakes that it catches."""

import numpy as np
import pytest

from infer.lang import Element, Kernel, Schedule, lookup, where
from infer.lang.ir import Let, walk
from infer.packing import pack_chunk, unpack_step


@pytest.fixture
def k():
    return Kernel("test", Schedule(64))


def count(kernel, op):
    return sum(isinstance(statement, Let) and statement.op == op for statement in walk(kernel.body))


def test_a_value_is_computed_once_but_writable_memory_is_read_each_time(k):
    fixed, changing = k.buffer("a", Element.F32), k.buffer("b", Element.F32, writable=True)
    changing[0] = fixed[k.local + 1] + fixed[k.local + 1] + changing[1] + changing[1]
    assert (count(k, "load"), count(k, "add")) == (3, 4)


def test_constants_that_compare_equal_stay_apart(k):
    x = k.buffer("x", Element.F32)[0]
    assert (x + 0.0).let is not (x + -0.0).let
    assert (k.local + 0).let is k.local.let


def test_what_a_branch_computed_is_not_reused_after_it(k):
    with k.when(k.local < 3):
        inner = k.local * 7
    assert (k.local * 7).let is not inner.let
    with pytest.raises(ValueError, match="outside the loop or branch"):
        inner + 1


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda k: bool(k.local < 3), "no truth"),
        (lambda k: (k.local < 3) + 1, "not a number"),
        (lambda k: (k.local * 0.5) >> 1, "not defined on f32"),
        (lambda k: k.buffer("x", Element.F32)[k.local * 0.5], "must be an integer"),
        (lambda k: k.buffer("x", Element.F32).__setitem__(0, 1.0), "read-only"),
        (lambda k: k.shared(4, Element.I32).__setitem__(0, 0.5), "holds integers"),
    ],
)
def test_a_mistake_is_caught_while_tracing(k, mistake, words):
    with pytest.raises(TypeError, match=words):
        mistake(k)


def test_a_device_of_words_sees_no_narrow_element():
    k = Kernel("test", Schedule(words_only=True))
    halves = k.buffer("out", Element.F16, 8, writable=True)
    halves.store_pair(1, 2, k.buffer("bytes", Element.U8, 5)[1, 3] * 0.5, halves[0, 1])
    assert {memory.element for memory in k.memories} == {Element.I32}
    with pytest.raises(TypeError, match="whole words"):
        halves[0] = 1.0


def test_choices_and_tables_work_on_arrays_and_numbers_too():
    assert where(np.array([True, False]), 1, lookup((5, 6), np.array([0, 1]))).tolist() == [1, 6]
    assert where(False, 1, lookup((5, 6), 0)) == 5


@pytest.mark.parametrize("bits", range(1, 9))
def test_packed_codes_take_a_word_for_each_bit_and_come_back(bits):
    codes = np.random.default_rng(bits).integers(0, 2**bits, 32).tolist()
    words = pack_chunk(codes, bits)
    steps = [unpack_step(lambda n, low: words[low + n], bits, step) for step in range(8)]
    assert len(words) == bits
    assert list(b"".join(step.to_bytes(4, "little") for step in steps)) == codes
