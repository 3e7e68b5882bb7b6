"""Each op of the CUDA dialect, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

from infer import lang
from infer.lang import Element, Kernel, Scalar, Schedule
from infer_cuda.compiler import Compiler
from infer_cuda.dialect import TILE, WARP, CudaC

INTEGERS = np.array([0, 1, -1, 7, 31, 255, 65535, 0x7F80FF01, 2**31 - 1, -(2**31)], np.int32)
FLOATS = np.array([0.0, 0.5, -1.5, 2.5, 1e-40, 6e-8, 1 + 2**-11, 0.1, -21.0, 65504.0], np.float32)


def kernel(workgroup=WARP):
    return Kernel("test", Schedule(workgroup, WARP, words_only=True, tile=TILE))


def element(dtype):
    return Element.F32 if dtype == np.float32 else Element.I32


def signed_bytes(words):
    return np.ascontiguousarray(words).view(np.int8).reshape(*words.shape, 4).astype(np.int32)


def halves(a, b):
    return np.stack([a, b], -1).astype(np.float16).view(np.int32)[:, 0]


def same(function):
    return function, function


EXACT = {
    "integers wrap": (INTEGERS, *same(lambda a, b: (a + b) ^ (a * b) ^ (b - a) ^ -a)),
    "an overflow is seen": (INTEGERS, *same(lambda a, b: lang.where(a + 1 > a, b, a))),
    "division": (INTEGERS, *same(lambda a, b: (a & 2**31 - 1) // ((b & 255) + 1) + (a & 2**31 - 1) % 7)),
    "shifts": (INTEGERS, *same(lambda a, b: (a << (b & 31)) ^ (a >> (b & 31)))),
    "comparisons": (INTEGERS, *same(lambda a, b: lang.where((a <= b) ^ (a != 7) | (b >= 1) & (a == 0), a, b))),
    "integer extremes": (INTEGERS, *same(lambda a, b: lang.minimum(a, 5) ^ lang.maximum(a, b))),
    "tables": (INTEGERS, *same(lambda a, b: lang.lookup((0.1, -2.0, 1e-30, 3.0), a & 3))),
    "to float": (INTEGERS, *same(lambda a, b: lang.to_float(a))),
    "from half": (INTEGERS, *same(lambda a, b: lang.float_from_half(a & 0xBBFF))),
    "dot4": (
        INTEGERS,
        lambda a, b: lang.dot4(a, b) ^ (a + lang.dot4(b, b)) ^ (lang.dot4(a, a) + b),
        lambda a, b: (
            (dot := lambda x, y: (signed_bytes(x) * signed_bytes(y)).sum(-1, np.int32))(a, b)
            ^ (a + dot(b, b))
            ^ (dot(a, a) + b)
        ),
    ),
    "no contraction": (FLOATS, *same(lambda a, b: a * b - a * 0.1 + abs(b) / 3.0)),
    "float extremes": (FLOATS, *same(lambda a, b: lang.minimum(a, 0.75) - lang.maximum(a, -b))),
    "fma": (FLOATS, lambda a, b: lang.fma(a, b, -(a * b)), lambda a, b: np.float32(np.float64(a) * b - a * b)),
    "bits": (FLOATS, lambda a, b: lang.float_from_bits(lang.bits_of(a) ^ -(2**31)), lambda a, b: -a),
    "ties round to even": (FLOATS, lambda a, b: lang.round_to_int(a), lambda a, b: np.rint(a).astype(np.int32)),
    "pack halves": (FLOATS, lang.pack_halves, halves),
    "sqrt": (FLOATS, *same(lambda a, b: lang.sqrt(abs(a)))),
}


def elementwise(function, operands, result):
    k = kernel()
    a, b = (k.buffer(name, element(operands)) for name in "ab")
    out = k.buffer("out", element(result), writable=True)
    for i in k.spread(100):
        out[i] = function(a[i], b[i])
    return k


def pairs(values):
    return np.repeat(values, 10), np.tile(values, 10)


@pytest.mark.parametrize("case", EXACT)
def test_an_op_is_exact(driver, run, case):
    values, traced, plain = EXACT[case]
    expected = plain(*pairs(values))
    k = elementwise(traced, values.dtype, expected.dtype)
    np.testing.assert_array_equal(run(driver, k, *pairs(values), np.zeros_like(expected)), expected, strict=True)


@pytest.mark.parametrize("architecture", [75, 90])
def test_nvrtc_takes_every_op(nvrtc, architecture):
    for values, traced, plain in EXACT.values():
        k = elementwise(traced, values.dtype, plain(*pairs(values)).dtype)
        assert Compiler(nvrtc, architecture).compile(k.name, CudaC().source(k))[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("function", [lambda x: lang.exp(-abs(x)), lang.sin, lang.cos, lang.tanh])
def test_a_function_is_accurate_for_large_arguments(driver, run, function):
    a, b = pairs(FLOATS)
    k = elementwise(lambda a, b: function(a), np.float32, np.float32)
    np.testing.assert_allclose(run(driver, k, a, b, np.zeros_like(a)), function(a.astype(np.float64)), rtol=5e-7)


@pytest.mark.parametrize("workgroup", [32, 256])
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_reductions_reach_every_thread(driver, run, workgroup, dtype):
    k = kernel(workgroup)
    x, out = k.buffer("x", element(dtype)), k.buffer("out", element(dtype), workgroup, writable=True)
    out[0, k.local], out[1, k.local] = k.reduce("add", x[k.local]), k.reduce("max", x[k.local])
    out[2, k.local] = k.sum_lanes([x[k.local]], 8)[0]
    values = np.random.default_rng(0).integers(-999, 0, workgroup).astype(dtype)
    sums, maxima, runs = run(driver, k, values, np.zeros((3, workgroup), dtype))
    assert set(sums) == {values.sum()} and set(maxima) == {values.max()}
    np.testing.assert_array_equal(runs[::8], values.reshape(-1, 8).sum(1))


def test_a_folded_grid_covers_each_group_once(driver, run):
    k = kernel()
    x, out = k.buffer("x", Element.I32, 4), k.buffer("out", Element.I32, 12, writable=True)
    with k.when(k.local == 0):
        out[k.group_y, k.group_x] = x.load4(k.group_y, 0)[3] + k.group_x
    got = run(driver, k.folded(4, 11), np.arange(8, dtype=np.int32), np.zeros((2, 12), np.int32), groups=(4, 2, 3))
    assert got.tolist() == [[*range(3, 14), 0], [*range(7, 18), 0]]


def staged(k, count):
    source, shared = k.buffer("words", Element.I32), k.shared(count, Element.I32)
    for i in k.spread(count):
        shared[i] = source[i]
    k.barrier()
    return shared


@pytest.mark.parametrize(("kind", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_fragments_multiply(driver, run, kind, dtype):
    k, stride = kernel(64), 20
    words, sums, warp = staged(k, 32 * stride), k.shared(16 * 16), k.local // WARP
    out = k.buffer("out", Element.F32, writable=True)
    total, a, b = k.fragment("sum"), k.fragment("a", kind), k.fragment("b", kind)
    for word in k.loop(0, 16, 8):
        k.move_tile(a, words, word, stride)
        k.move_tile(b, words, (16 + 8 * warp) * stride + word, stride)
        k.multiply_tiles(total, a, b)
    k.move_tile(total, sums, 8 * warp, 16)
    k.barrier()
    for i in k.spread(256):
        out[i] = sums[i]
    rows = np.random.default_rng(0).integers(-9, 9, (32, 2 * stride))
    got = run(driver, k, rows.astype(dtype).view(np.int32), np.zeros((16, 16), np.float32))
    np.testing.assert_array_equal(got, rows[:16, :32] @ rows[16:, :32].T)


@pytest.mark.parametrize("depth", [16, 32])
def test_tensor_cores_multiply_signed_bytes(driver, run, depth):
    k = kernel()
    words, out = staged(k, 32 * 8), k.buffer("out", Element.I32, 8, writable=True)

    def four(op, *arguments, **memory):
        vector = k.emit(op, Scalar.I32, *arguments, **memory, pure=False)
        return [k.emit("lane", Scalar.I32, vector, lane) for lane in range(4)]

    a = four("ldmatrix_x4", 0, k.local % 16 * 8 + k.local // 16 * 4, memory=words.memory)
    b = [words[(16 + k.local // 4) * 8 + k.local % 4 + word] for word in (0, 4)]
    for i, total in enumerate(four(f"mma_s8_k{depth}", 1000, *a[: depth // 8], *b[: depth // 16])):
        out[k.local // 4 + i // 2 * 8, k.local % 4 * 2 + i % 2] = total
    rows = np.random.default_rng(0).integers(-128, 128, (32, 32))
    got = run(driver, k, rows.astype(np.int8).view(np.int32), np.zeros((16, 8), np.int32))
    np.testing.assert_array_equal(got, 1000 + rows[:16, :depth] @ rows[16:24, :depth].T)
