"""Experts on each instruction set, against float64 arithmetic on decoded weights."""

import numpy as np
import pytest

from infer.checkpoints import StoredTensor
from infer.ops import Experts, Gating, clamped_swiglu
from infer.ops.elementwise import gelu, silu
from tests.cpu.rig import ALL_FORMATS, Bench, as_int8, assert_same_bits, random_matrix

COUNT, FIRST, CHOSEN, ROWS = 5, 2, 3, 101


def problem(names, width, inner):
    """Every row has the stack's second expert, which is more than a batch. None has its last, and some have others'."""
    rng = np.random.default_rng(0)
    others = rng.permuted(np.tile([0, 1, FIRST, FIRST + 2, FIRST + 3, FIRST + COUNT, 1000], (ROWS, 1)), axis=1)
    experts = rng.permuted(np.column_stack([others[:, : CHOSEN - 1], np.full(ROWS, FIRST + 1)]), axis=1)
    shapes = (COUNT * inner, width), (COUNT * inner, width), (COUNT * width, inner)
    stacks = [random_matrix(ALL_FORMATS[name], *shape) for name, shape in zip(names.split(), shapes, strict=True)]
    return rng.standard_normal((ROWS, width), np.float32), np.tile(experts, 2).astype(np.float32), stacks


@pytest.mark.parametrize(
    ("names", "width", "inner", "activation", "precision"),
    [("Q4_0 F16 Q4_0", 288, 96, silu, "int8"), ("F16 Q4_0 F16", 32, 16, gelu, "f32")],
)
def test_experts_are_right_and_the_same_for_any_batch_and_threads(target, names, width, inner, activation, precision):
    op, (x, routing, stacks) = Experts(activation, COUNT, FIRST), problem(names, width, inner)
    gates, ups, downs = (stack.decode().astype(float).reshape(COUNT, -1, stack.shape[1]) for stack in stacks)
    rounded, expected = as_int8(x) if precision == "int8" else x, np.zeros((ROWS, CHOSEN, width))
    for (row, rank), e in np.ndenumerate(routing[:, :CHOSEN].astype(int) - FIRST):
        if 0 <= e < COUNT:
            expected[row, rank] = downs[e] @ (activation(gates[e] @ rounded[row]) * (ups[e] @ x[row]))

    with Bench.on(target, threads=1) as bench:
        (whole,) = bench.run(op, x, routing, *stacks, activations=precision)
        assert bench.chosen.name == "sorted experts"
    # Two terms of int8 hold 15 bits of the largest value in a chunk, which may be many times the typical one.
    np.testing.assert_allclose(whole, expected.reshape(ROWS, -1), rtol=0, atol=2**-10 * expected.std())
    assert not whole[expected.reshape(ROWS, -1) == 0].any()
    with Bench.on(target, threads=3) as bench:
        for count in (1, 2, 3, 4, 5, 17):
            (fewer,) = bench.run(op, x[-count:], routing[-count:], *stacks, activations=precision)
            assert_same_bits(fewer, whole[-count:])


def test_the_largest_codes_of_eight_bits_saturate_no_sum_in_any_stage(target):
    width = 64
    format = ALL_FORMATS["Q8_0"]
    stacks = [
        StoredTensor("same", (width, width), format, format.encode(np.ones((width * 2, 32), np.float32)).tobytes())
    ] * 3
    x, routing = np.full((1, width), 0.5, np.float32), np.float32([[0, 1]])
    with Bench.on(target, threads=1) as bench:
        (out,) = bench.run(Experts(silu, 1), x, routing, *stacks)
        assert bench.chosen.name == "sorted experts"
    np.testing.assert_allclose(out, width * (width / 2) ** 2, rtol=0.02)


def test_biases_and_a_clamped_swiglu_are_right_and_the_same_for_any_batch(target):
    width, inner, alpha, limit = 96, 160, 1.702, 0.8
    op = Experts(Gating(clamped_swiglu, (alpha, limit)), COUNT, FIRST)
    x, routing, stacks = problem("Q4_0 Q4_0 Q4_0", width, inner)
    biases = np.random.default_rng(1).standard_normal((COUNT, 2 * inner + width), np.float32)
    gates, ups, downs = (stack.decode().astype(float).reshape(COUNT, -1, stack.shape[1]) for stack in stacks)
    rounded, expected = as_int8(x), np.zeros((ROWS, CHOSEN, width))
    for (row, rank), e in np.ndenumerate(routing[:, :CHOSEN].astype(int) - FIRST):
        if 0 <= e < COUNT:
            gate = np.minimum(gates[e] @ rounded[row] + biases[e, :inner], limit)
            up = np.clip(ups[e] @ rounded[row] + biases[e, inner:-width], -limit, limit)
            expected[row, rank] = downs[e] @ (gate / (1 + np.exp(-alpha * gate)) * (up + 1)) + biases[e, -width:]

    with Bench.on(target, threads=2) as bench:
        (whole,) = bench.run(op, x, routing, *stacks, biases.ravel())
        assert bench.chosen.name == "sorted experts"
        (last,) = bench.run(op, x[-1:], routing[-1:], *stacks, biases.ravel())
    np.testing.assert_allclose(whole, expected.reshape(ROWS, -1), rtol=0, atol=2**-10 * expected.std())
    assert not whole[expected.reshape(ROWS, -1) == 0].any()
    assert_same_bits(last, whole[-1:])


def test_a_row_that_is_not_finite_spoils_no_other_and_chooses_no_expert(bench):
    op, (x, routing, stacks) = Experts(silu, COUNT, FIRST), problem("Q4_0 Q4_0 Q4_0", 32, 32)
    (expected,) = bench.run(op, x[:9], routing[:9], *stacks)
    x[0, 5], routing[0, :CHOSEN], routing[1] = np.nan, FIRST + np.arange(CHOSEN), np.nan
    expected[0], expected[1] = np.nan, 0
    assert_same_bits(bench.run(op, x[:9], routing[:9], *stacks)[0], expected)
