"""Each op of OpenCL C against NumPy. Ops share kernels, since a compilation takes long."""

import itertools
import operator
import shutil
import subprocess

import numpy as np
import pytest

from devices import missing
from infer import lang
from infer.conformance.suite import Suite
from infer.gpu import Feature
from infer.lang import Element, Kernel, Schedule
from infer_opencl.dialect import OpenClC

SCHEDULE = Schedule(64, words_only=True)
ELEMENTS = {np.dtype(np.int32): Element.I32, np.dtype(np.float32): Element.F32}
INTEGERS = np.array([0, 1, -1, 7, -128, 65535, 0x7F80FF01, -0x7F7F7F80, 2**31 - 1, -(2**31)], np.int32)
FLOATS = np.array([0.0, -0.0, 1.0, -1.5, 0.1, 1e-15, -3e15, 16777216.0], np.float32)
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]

SOFTWARE_DOT = """
int software_dot(uint a, uint b) {
    const int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return products.x + products.y + products.z + products.w;
}
#define dot_4x8packed_ss_int software_dot
"""


def pairs(values):
    return np.array(list(itertools.product(values, repeat=2))).T.copy()


@pytest.fixture
def evaluate(run):
    """The rows that `function` makes of each column of the operands."""

    def evaluate(function, operands, dtype, prelude=""):
        k, count = Kernel("evaluate", SCHEDULE), len(operands[0])
        inputs = [k.buffer(n, ELEMENTS[operand.dtype]) for n, operand in enumerate(operands)]
        out = k.buffer("out", ELEMENTS[np.dtype(dtype)], count, writable=True)
        for i in k.spread(count):
            results = function(*(array[i] for array in inputs))
            for row, result in enumerate(results):
                out[row, i] = result
        return run(k, *operands, np.full((len(results), count), 99, dtype), prelude=prelude)[-1]

    return evaluate


def test_integers_wrap_and_shifts_keep_the_sign(evaluate):
    def ops(a, b):
        natural, divisor = a & 0x7FFFFFFF, (b & 0xFFFF) + 1
        return [
            *(a + b, a - b, a * b, -a, a & b, a | b, a ^ b, a << (b & 31), a >> (b & 31)),
            *(natural // divisor, natural % divisor, lang.minimum(a, b), lang.maximum(a, b), a + -(2**31)),
            *(lang.where(compare(a, b), 1, 0) for compare in COMPARISONS),
            *(lang.where(join(a < 0, b < 0), 1, 0) for join in (operator.and_, operator.or_, operator.xor)),
            lang.where(a + 1 > a, 1, 0),  # A compiler that may assume no overflow answers 1.
        ]

    operands = pairs(INTEGERS)
    np.testing.assert_array_equal(evaluate(ops, operands, np.int32), ops(*operands))


def test_float_arithmetic_is_exact(evaluate):
    def ops(a, b):
        choices = [lang.where(compare(a, b), a, 2.0) for compare in COMPARISONS]
        return [a + b, a - b, a * b, -a, abs(a), lang.minimum(a, b), lang.maximum(a, b), *choices]

    operands = pairs(FLOATS)
    np.testing.assert_array_equal(evaluate(ops, operands, np.float32), ops(*operands))


def test_only_fma_is_fused(evaluate):
    a, c = np.float32([1 + 2**-12]), np.float32([-(1 + 2**-11)])
    fast = "#undef FP_FAST_FMAF\n#define FP_FAST_FMAF\n"
    found = evaluate(lambda a, c: [a * a + c, lang.fma(a, a, c)], [a, c], np.float32, prelude=fast)
    assert found.ravel().tolist() == [0.0, 2**-24]


def test_functions_are_as_accurate_as_the_standard_says(evaluate):
    def ops(x):
        return [lang.exp(lang.minimum(x, 80.0)), lang.sqrt(abs(x)), lang.sin(x), lang.cos(x), lang.tanh(x), 3.0 / x]

    x = np.float32([1e-6, -0.3, 1, 11, -21, 80, -80, 1000, 131071])
    np.testing.assert_array_max_ulp(evaluate(ops, [x], np.float32), np.float32(ops(x.astype(np.float64))), 5)


def test_constants_keep_every_bit(evaluate):
    constants = np.float32([0.1, -0.0, 1 / 3, 1 + 2**-23, 3.4028235e38, -1.1754944e-38, 16777215.0])
    found = evaluate(lambda _: constants.tolist(), [INTEGERS[:1]], np.float32)
    assert found.tobytes() == constants.tobytes()


def test_conversions_round_to_even(evaluate):
    x = np.float32([0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997, -126.5, 8388609, -0.0, 2e9])
    found = evaluate(
        lambda x, n: [
            *(lang.round_to_int(x), lang.bits_of(x), lang.bits_of(lang.to_float(n))),
            lang.bits_of(-lang.float_from_bits(lang.bits_of(x) ^ 1)),
        ],
        [x, INTEGERS],
        np.int32,
    )
    bits = x.view(np.int32)
    np.testing.assert_array_equal(found[:3], [np.rint(x), bits, np.float32(INTEGERS).view(np.int32)])
    np.testing.assert_array_equal(found[3, x != 0], (bits ^ 1 ^ -(2**31))[x != 0])


def test_every_half_is_read(evaluate):
    bits = np.arange(65536, dtype=np.int32)
    [found] = evaluate(lambda bits: [lang.float_from_half(bits)], [bits], np.float32)
    np.testing.assert_array_equal(found, bits.astype(np.uint16).view(np.float16))


def test_halves_are_packed_to_the_nearest_even(evaluate):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    low = np.concatenate([halves, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(1e9))])
    high = -low[::-1]
    [found] = evaluate(lambda low, high: [lang.pack_halves(low, high)], [low, high], np.int32)
    np.testing.assert_array_equal(found, np.stack([low, high], 1).astype(np.float16).view(np.int32).ravel())


def test_dot4_takes_signed_bytes(evaluate, info):
    a, b = pairs(INTEGERS)
    prelude = "" if Feature.INT8_DOT in info.features else SOFTWARE_DOT
    [found] = evaluate(lambda a, b: [lang.dot4(a, b)], [a, b], np.int32, prelude)
    np.testing.assert_array_equal(found, (a.view(np.int8).astype(int) * b.view(np.int8)).reshape(-1, 4).sum(1))


def test_vectors_load_from_every_kind_of_memory(run):
    k = Kernel("dot", SCHEDULE)  # The name of a built-in function, too.
    x, out = k.buffer("x", Element.F32, 256), k.buffer("out", Element.F32, 4, writable=True)
    k.shared(1)[0] = 0.0
    shared, own = k.shared(256), k.private(4)
    for lane, value in enumerate(x.load4(1, 4 * k.local)):
        shared[4 * k.local + lane] = value
    k.barrier()
    for lane, value in enumerate(shared.load4(0, 4 * (63 - k.local))):
        own[lane] = value
    for lane, (value, scale) in enumerate(zip(own.load4(0, 0), k.table([1, -2, 3, 4]).load4(0, 0), strict=True)):
        out[k.local, lane] = value * scale + lang.lookup([0.5, -0.25], k.local % 2)
    values = np.arange(512, dtype=np.float32)
    expected = values[256:].reshape(64, 4)[::-1] * [1, -2, 3, 4] + np.tile([0.5, -0.25], 32)[:, None]
    np.testing.assert_array_equal(run(k, values, np.zeros((64, 4), np.float32))[1], expected)


def test_barriers_hold_in_loops_and_in_a_folded_grid(run):
    k = Kernel("rotate", SCHEDULE)
    x = k.buffer("x", Element.I32, 64, writable=True)
    row = k.group_y * 5 + k.group_x
    for _ in k.loop(0, row):
        neighbour = x[row, (k.local + 1) % 64]
        k.barrier(buffers=True)
        x[row, k.local] = neighbour
        k.barrier(buffers=True)
    values = np.arange(11 * 64, dtype=np.int32).reshape(11, 64)
    [found] = run(k.folded(2, 5), values, groups=(2, 2, 3))
    np.testing.assert_array_equal(found, [np.roll(line, -(row % 10)) for row, line in enumerate(values)])


def test_invocations_part_ways_after_a_barrier_in_a_branch(run):
    k = Kernel("tail", SCHEDULE)
    rows, x = k.buffer("rows", Element.I32), k.buffer("x", Element.I32, 64, writable=True)
    with k.when(k.group_y < rows[0]):
        total = k.reduce("add", k.local)
        for i in k.spread(48):
            x[k.group_y, i] = total
    found = run(k, np.int32([1]), np.zeros((2, 64), np.int32), groups=(1, 2, 1))[1]
    assert found.ravel().tolist() == [2016] * 48 + [0] * 80


def test_a_branch_straight_after_a_barrier_is_each_invocations_own(info):
    """Picking has one, in its last slice of logits. Smaller kernels do not show pocl's fault."""
    cell = Suite().cell("opencl", "pick")
    assert cell.status == "pass", cell.detail


def reductions(subgroup):
    k = Kernel("reductions", Schedule(64, subgroup, words_only=True))
    x, out = k.buffer("x", Element.I32), k.buffer("out", Element.F32, 64, writable=True)
    value = x[k.local]
    for row, each in enumerate([value, lang.to_float(value)]):
        out[3 * row, k.local], out[3 * row + 1, k.local] = k.reduce("add", each), k.reduce("max", each)
        out[3 * row + 2, k.local] = lang.where(k.local % 8 == 0, k.sum_lanes([each], 8)[0], 0)
    return k


@pytest.mark.parametrize("subgroups", [False, True])
def test_reductions_cover_the_workgroup(run, info, subgroups):
    if subgroups and Feature.SUBGROUPS not in info.features:
        pytest.skip(f"{info.name} has no subgroups of a fixed size")
    x = np.random.default_rng(0).integers(-1000, 0, 64, np.int32)
    runs = np.zeros(64)
    runs[::8] = x.reshape(8, 8).sum(1)
    found = run(reductions(info.subgroup if subgroups else 0), x, np.zeros((6, 64), np.float32))[1]
    np.testing.assert_array_equal(found, [np.full(64, x.sum()), np.full(64, x.max()), runs] * 2)


@pytest.mark.parametrize("version", ["1.2", "3.0"])
def test_clang_compiles_what_needs_extensions(version, tmp_path):
    clangs = filter(None, (shutil.which(f"clang{suffix}") for suffix in ("", *(f"-{n}" for n in range(25, 14, -1)))))
    clang = next(clangs, None) or missing("clang 15 or newer is not installed")
    k = reductions(16)
    if version == "3.0":
        k.buffer("dots", Element.I32, writable=True)[k.local] = lang.dot4(k.local, k.group_x)
    (tmp_path / "kernel.cl").write_text(OpenClC().source(k))
    options = ["-target", "spir64", f"-cl-std=CL{version}", "-include", "opencl-c.h", "-cl-no-stdinc", "-Werror"]
    done = subprocess.run(
        [clang, *options, "-S", "-emit-llvm", "-o", "-", tmp_path / "kernel.cl"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for word in ("intel_reqd_sub_group_size", "reqd_work_group_size", "sub_group_reduce_add", "shuffle_xor"):
        assert word in done.stdout
    assert ("dot_4x8packed_ss_int" in done.stdout) == (version == "3.0")
