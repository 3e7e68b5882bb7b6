"""The small functions of the C headers, against NumPy."""

import math
import operator

import numpy as np
import pytest

from infer.lang import exp, tanh
from infer.ops import Chain, Elementwise, LayerNorm, Rotate, exact_gelu
from tests.cpu.rig import assert_same_bits


@pytest.mark.parametrize("form", ["scalar", "vector"])
def test_every_half_widens_exactly(bench, form):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert_same_bits(bench.apply(f"{form}_from_half", halves, np.float32), halves.astype(np.float32))


@pytest.mark.parametrize("form", ["scalar", "vector"])
def test_floats_round_to_the_nearest_half(bench, form):
    """Every sign, exponent and leading 11 bits, with the other 12 at and beside the points where the answer changes."""
    floats = (np.arange(2**20, dtype=np.uint32)[:, None] << 12 | np.uint32([0, 1, 4095])).view(np.float32).ravel()
    with np.errstate(all="ignore"):
        assert_same_bits(bench.apply(f"{form}_to_half", floats, np.float16), floats.astype(np.float16))


def test_exp_is_within_two_units_in_the_last_place(bench):
    x = np.linspace(-87, 88, 2**19, dtype=np.float32)
    exact = np.exp(x.astype(float))
    assert (np.abs(bench.apply("vector_exp", x, np.float32) - exact) / np.spacing(exact.astype(np.float32))).max() <= 2


def test_exp_is_zero_far_below_level_far_above_and_keeps_nan(bench):
    x = np.resize(np.float32([88, 0, -0.0, -87.001, -3e38, -np.inf, 88.1, np.inf, np.nan]), 16)
    y = bench.apply("vector_exp", x, np.float32)
    assert_same_bits(y[1:9], np.float32([1, 1, 0, 0, 0, y[0], y[0], np.nan]))


@pytest.mark.parametrize(("formula", "exact", "units"), [(exp, np.exp, 2), (tanh, np.tanh, 3)], ids=["exp", "tanh"])
def test_a_portable_function_is_accurate_for_any_float_and_anywhere_in_a_row(bench, formula, exact, units):
    """Rows of 67 end in scalar code, whatever the vectors' width."""
    sizes = np.concatenate([np.linspace(0, 110, 20_000), np.geomspace(1e-40, 3e38, 2000), [np.inf, np.nan]])
    x = np.resize(np.concatenate([sizes, -sizes]), (657, 67)).astype(np.float32)
    (y,) = bench.run(Elementwise(formula), x)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(float))
        rounded = expected.astype(np.float32)
    finite = np.isfinite(rounded)
    assert (np.abs(y[finite] - expected[finite]) / np.spacing(np.abs(rounded[finite]))).max() <= units
    assert_same_bits(y[~finite], rounded[~finite])
    assert_same_bits(bench.run(Elementwise(formula), np.roll(x, 5))[0], np.roll(y, 5))


@pytest.mark.parametrize("op", [LayerNorm(1e-5), Rotate(74, adjacent=True), Rotate(74, adjacent=False)], ids=str)
def test_ops_on_rows_that_are_not_whole_vectors_match_their_definitions(bench, op):
    x = np.random.default_rng(0).standard_normal((5, 148), np.float32)
    inputs = (x + 3, x[0], x[1]) if isinstance(op, LayerNorm) else (x, x[:, :70].copy())
    np.testing.assert_allclose(bench.run(op, *inputs), op.compute(None, *inputs), rtol=0, atol=1e-5)
    assert bench.chosen.native


def test_the_exact_gelu_is_accurate_for_any_float_and_the_same_after_a_bias(bench):
    sizes = np.concatenate([np.linspace(0, 20, 3000), np.geomspace(1e-30, 3e38, 347), [np.inf, np.nan]])
    x = np.resize(np.concatenate([sizes, -sizes]), (67, 101)).astype(np.float32)
    (y,) = bench.run(Elementwise(exact_gelu), x)
    assert bench.chosen.native
    exact = [0.0 if each == -np.inf else each * math.erfc(-each / math.sqrt(2)) / 2 for each in x.ravel().tolist()]
    np.testing.assert_allclose(y.ravel(), exact, rtol=2e-7, atol=5e-7)

    biased = Elementwise(Chain(Elementwise(exact_gelu), 0, Elementwise(operator.add), 2))
    (fused,) = bench.run(biased, x, x[3])
    assert bench.chosen.native
    assert_same_bits(fused, bench.run(Elementwise(exact_gelu), x + x[3])[0])
