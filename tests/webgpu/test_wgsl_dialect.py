import itertools
import operator
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from infer import lang
from infer.lang import Element, Kernel, Schedule

ELEMENTS = {np.dtype(np.int32): Element.I32, np.dtype(np.float32): Element.F32}
INTEGERS = np.array([0, 1, -1, 2, 7, -128, 255, 65536, 0x7F80FF01, 2**31 - 1, -(2**31)], np.int32)
FLOATS = np.array([0.0, -0.0, 1.0, -1.5, 0.1, 3.0, 1e-9, -65504.0, 1e12], np.float32)


def pairs(first, second):
    return [axis.reshape(-1) for axis in np.meshgrid(first, second)]


@pytest.fixture
def each(run):
    """Applies a traced function to arrays, element by element."""

    def each(function, *arrays, **options):
        k = Kernel("each", Schedule(64, words_only=True))
        inputs = [k.buffer(number, ELEMENTS[array.dtype]) for number, array in enumerate(arrays)]
        i = k.group_x * 64 + k.local
        with k.when(i < len(arrays[0])):
            value = function(*(x[i] for x in inputs))
            k.buffer("y", Element(value.type.value), writable=True)[i] = value
        out = np.zeros(len(arrays[0]), value.type.value[0] + "4")
        return run(k, *arrays, out, groups=(-(-len(out) // 64), 1, 1), **options)[-1]

    return each


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, lang.minimum, lang.maximum])
@pytest.mark.parametrize("values", [INTEGERS, FLOATS], ids=["integers", "floats"])
def test_arithmetic_is_exact_and_integers_wrap(each, op, values):
    assert_array_equal(each(op, *pairs(values, values)), op(*pairs(values, values)))


@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (lambda a, b: (a & b) + 3 * (a | b) - (a ^ -b), pairs(INTEGERS, INTEGERS)),
        (operator.floordiv, pairs(INTEGERS[INTEGERS >= 0], INTEGERS[INTEGERS > 0])),
        (operator.mod, pairs(INTEGERS[INTEGERS >= 0], INTEGERS[INTEGERS > 0])),
        (operator.lshift, pairs(INTEGERS, np.arange(32, dtype=np.int32))),
        (operator.rshift, pairs(INTEGERS, np.arange(32, dtype=np.int32))),
        (lambda n: (1 << n) ^ (-8 >> n), [np.arange(32, dtype=np.int32)]),
        (lambda a, b: abs(a) - (-b), pairs(FLOATS, FLOATS)),
        (lang.to_float, [np.array([0, -7, 2**24, -(2**31)], np.int32)]),
        (lambda i: lang.lookup([5, -3, 2**31 - 1], i) + 1, [np.array([2, 0, 1], np.int32)]),
        (lambda i: lang.lookup([1, -0.1, 2.5], i), [np.array([2, 0, 1], np.int32)]),
    ],
)
def test_functions_mean_what_they_do_in_numpy(each, function, operands):
    assert_array_equal(each(function, *operands), function(*operands))


@pytest.mark.parametrize("values", [INTEGERS, FLOATS], ids=["integers", "floats"])
def test_comparisons_and_their_logic(each, values):
    def verdicts(a, b):
        plain = [a < b, a <= b, a > b, a >= b, a == b, a != b]
        joined = [op(a < b, a > 0) for op in (operator.and_, operator.or_, operator.xor)]
        return sum(lang.where(verdict, 1 << bit, 0) for bit, verdict in enumerate(plain + joined))

    assert_array_equal(each(verdicts, *pairs(values, values)), verdicts(*pairs(values, values)))


def test_constants_keep_their_bits(each):
    floats = [0.1, -1 / 3, 1e-37, 16777217.0, 1e16, -3.0e38, float(np.finfo(np.float32).max), 7.038531e-26]
    index = np.arange(len(floats), dtype=np.int32)
    assert_array_equal(each(lambda i: lang.lookup(floats, i), index), np.float32(floats))
    expected = (INTEGERS & -256 ^ np.int32(-(2**31))) - 5
    assert_array_equal(each(lambda x: (x & 0xFFFFFF00 ^ 0x80000000) + -5, INTEGERS), expected)


@pytest.mark.parametrize(
    ("function", "x", "tolerance"),
    [
        (lang.exp, np.linspace(-80, 80, 999), {"rtol": 2e-5}),
        (lang.sqrt, np.geomspace(1e-30, 1e30, 999), {"rtol": 1e-6}),
        (lambda x: 3.0 / x, np.geomspace(1e-30, 1e30, 999), {"rtol": 4e-7}),
        (lang.tanh, np.r_[np.linspace(-21, 21, 999), -1000, 1000], {"atol": 1e-6}),
        (lang.sin, np.linspace(-100, 100, 9999), {"atol": 2e-7}),
        (lang.cos, np.linspace(-100, 100, 9999), {"atol": 2e-7}),
    ],
)
def test_real_functions_are_close(each, function, x, tolerance):
    x = x.astype(np.float32)
    assert_allclose(each(function, x), function(x.astype(np.float64)), **tolerance)


def test_fma_rounding_and_bits(each):
    x = np.array([0.5, 1.5, 2.5, -0.5, -3.5, 2.25, -126.75, 2**23], np.float32)
    assert_array_equal(each(lambda x: lang.fma(x, -2.0, x), x), -x)
    assert_array_equal(each(lang.round_to_int, x), [0, 2, 2, 0, -4, 2, -127, 2**23])
    assert_array_equal(each(lang.bits_of, x), x.view(np.int32))
    assert_array_equal(each(lang.float_from_bits, x.view(np.int32)), x)


@pytest.mark.parametrize("mistrusted", [False, True])
def test_every_finite_half_is_widened_exactly(each, driver, mistrusted):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    dialect = replace(driver.dialect, flushes_halves=True) if mistrusted else driver.dialect
    assert_array_equal(each(lang.float_from_half, halves.view(np.uint16).astype(np.int32), dialect=dialect), halves)


def test_halves_are_rounded_to_nearest_even(each):
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    x = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([1e-30])])
    expected = np.stack([x, -x[::-1]], axis=1).astype(np.float16).view(np.int32)[:, 0]
    assert_array_equal(each(lang.pack_halves, x, -x[::-1]), expected)


def test_dot4_reads_signed_bytes(each):
    a, b = pairs(*[np.r_[INTEGERS, np.int32([0x7F7F7F7F, -0x7F7F7F80])]] * 2)
    expected = (a.view(np.int8).astype(np.int32) * b.view(np.int8)).reshape(-1, 4).sum(axis=1)
    assert_array_equal(each(lang.dot4, a, b), expected)


def test_only_read_only_arguments_become_vectors(run, driver):
    k = Kernel("vectors", Schedule(8, words_only=True))
    x, y = k.buffer("x", Element.F32, 8), k.buffer("y", Element.F32, 8, writable=True)
    k.buffer("unused", Element.I32)
    shared, own = k.shared(8), k.private(4)
    shared[k.local] = x[1, k.local]
    k.barrier()
    for lane, parts in enumerate(zip(x.load4(1, 4), y.load4(1, 0), shared.load4(0, 4), strict=True)):
        own[lane] = sum(parts)
    y[0, k.local] = own[k.local % 4]
    data = np.arange(16, dtype=np.float32)
    assert_array_equal(run(k, data, 100 * data, data)[1][:8], np.tile(2 * data[12:] + 100 * data[8:12], 2))
    assert driver.source(k).count("array<vec4<f32>>") == 1


def test_a_barrier_shows_writes_to_buffers(run):
    k = Kernel("reverse", Schedule(128))
    x, y = (k.buffer(name, Element.I32, writable=True) for name in "xy")
    x[k.local] = k.local
    k.barrier(buffers=True)
    y[k.local] = x[127 - k.local]
    assert_array_equal(run(k, *np.zeros((2, 128), np.int32))[1], np.arange(128)[::-1])


@pytest.mark.parametrize(("length", "subgroups"), list(itertools.product([1, 31, 33, 257], [False, True])))
def test_reductions_with_and_without_subgroups(run, info, length, subgroups):
    if subgroups and not info.subgroup:
        pytest.skip(f"{info.name} has no fixed subgroup size")
    k = Kernel("reduce", Schedule(64, info.subgroup * subgroups))
    x, y = k.buffer("x", Element.F32), k.buffer("y", Element.F32, 64, writable=True)
    total, top = k.variable(0.0), k.variable(-1e9)
    for i in k.spread(length):
        total.value, top.value = total.value + x[i], lang.maximum(top.value, x[i])
    y[0, k.local], y[1, k.local] = k.reduce("add", total.value), k.reduce("max", top.value)
    y[2, k.local] = k.sum_lanes([k.local], 4)[0]
    data = np.random.default_rng(length).integers(-99, 99, length).astype(np.float32)
    sums, tops, runs = run(k, data, np.zeros((3, 64), np.float32))[1]
    assert set(sums) == {data.sum()}
    assert set(tops) == {data.max()}
    assert_array_equal(runs[::4], np.arange(64).reshape(-1, 4).sum(axis=1))


def test_a_folded_grid_reaches_every_group_and_no_more(run):
    k = Kernel("number")
    k.buffer("y", Element.I32, 12, writable=True)[k.group_y, k.group_x] = k.group_x + 100 * k.group_y
    (y,) = run(k.folded(4, 10), np.full((2, 12), -1, np.int32), groups=(4, 2, 3))
    assert_array_equal(y, [[*range(10), -1, -1], [*range(100, 110), -1, -1]])
