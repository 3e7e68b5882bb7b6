"""The small functions of the C headers, against NumPy."""

import numpy as np
import pytest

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
