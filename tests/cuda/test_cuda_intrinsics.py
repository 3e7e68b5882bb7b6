"""CUDA's own instructions, against NumPy. They run on a card where there is one, and else in the shim."""

import numpy as np
import pytest

from infer import lang
from infer.lang import Element, Kernel, Schedule
from infer_cuda import intrinsics
from infer_cuda.compiler import Compiler
from infer_cuda.dialect import CudaC

WARP = Schedule(32, 32, words_only=True, permutes=True)


def product_with_a_transposed_operand():
    """[16, 16] by [16, 8], both copied asynchronously to the end of more shared memory than a kernel may declare."""
    k = Kernel("product", WARP)
    a, b = k.buffer("a", Element.I32), k.buffer("b", Element.I32)
    out = k.buffer("out", Element.F32, 8, writable=True)
    first = 16000
    shared, sums, lane = k.shared(first + 256, Element.I32), k.private(4), k.local
    intrinsics.copy_async(shared, first + 4 * lane, a, 0, 4 * lane)
    intrinsics.copy_async(shared, first + 128 + 4 * lane, b, 0, 4 * (lane % 16), lane < 16)
    intrinsics.commit_copies(k)
    intrinsics.wait_for_copies(k)
    k.barrier()
    for i in k.loop(0, 4, unroll=True):
        sums[i] = 1.0
    left = intrinsics.ldmatrix(shared, first + lane % 16 * 8 + lane // 16 * 4)
    right = intrinsics.ldmatrix(shared, first + 128 + 4 * lane, transposed=True)
    intrinsics.mma("f16", sums, 0, left, right[:2])
    intrinsics.mma("f16", sums, 0, left, right[2:])  # Rows that were not wanted are zeros.
    for half in (0, 1):
        out.store2(lane // 4 + 8 * half, lane % 4 * 2, [sums[2 * half], sums[2 * half + 1]])
    return k


def test_a_warp_multiplies_what_it_has_copied(driver, run):
    a, b = (np.random.default_rng(n).integers(-9, 9, (16, n)).astype(np.float16) for n in (16, 8))
    actual = run(driver, product_with_a_transposed_operand(), a, b, np.zeros((16, 8), np.float32))
    np.testing.assert_array_equal(actual, a.astype(np.float32) @ b.astype(np.float32) + 1)


def test_nvidias_compiler_takes_them(nvrtc):
    source = CudaC().source(product_with_a_transposed_operand())
    assert " 0 bytes stack frame" in Compiler(nvrtc, 80).compile("product", source, "--ptxas-options=-v")[1]


def test_a_copy_that_nobody_waits_for_is_not_there_in_the_shim(emulate, run):
    k = Kernel("early", WARP)
    source, out = k.buffer("source", Element.F32), k.buffer("out", Element.F32, writable=True)
    shared = k.shared(256)
    for group in (0, 1):
        intrinsics.copy_async(shared, 128 * group + 4 * k.local, source, 0, 4 * k.local)
        intrinsics.commit_copies(k)
    intrinsics.wait_for_copies(k, 1)
    for group in (0, 1):
        out.store4(0, 128 * group + 4 * k.local, shared.load4(0, 128 * group + 4 * k.local))
    values = np.arange(128, dtype=np.float32)
    first, second = run(emulate()[0], k, values, np.zeros((2, 128), np.float32))
    assert first.tolist() == values.tolist() and np.isnan(second).all()


@pytest.mark.parametrize("permutes", [True, False])
def test_bytes_are_permuted_alike_with_and_without_the_instruction(driver, run, permutes):
    k = Kernel("permute", Schedule(32, words_only=True, permutes=permutes))
    given, out = k.buffer("given", Element.I32, 3), k.buffer("out", Element.I32, writable=True)
    out[k.local] = lang.permute_bytes(*(given[k.local, n] for n in range(3)))
    words = np.random.default_rng(0).integers(0, 2**32, (32, 3), np.uint32)
    words[:, 2] &= 0xFFFF7777
    picks = words[:, 2:] >> np.arange(0, 16, 4) & 7
    expected = np.take_along_axis(words.view(np.uint8), picks, 1)
    np.testing.assert_array_equal(run(driver, k, words, np.zeros((32, 4), np.uint8)), expected)
