import numpy as np
import pytest
from infer.lang import Element, Kernel, dot4, pack_halves

from infer_llvm.dialect import translate
from infer_llvm.jit import Jit


@pytest.mark.conformance(backends=["llvm"])
def test_conformance(conformance_cell):
    assert conformance_cell.status == "pass", conformance_cell.detail


def test_the_ops_that_only_tuned_kernels_use():
    k = Kernel("rare")
    words, floats = k.buffer("words", Element.I32, writable=True), k.buffer("floats", Element.F32)
    _, b, _, d = floats.load4(0, 0)
    words[0], words[1] = dot4(words[0], words[1]), pack_halves(b, d)

    arrays = np.int8([1, -2, 3, -128, 5, 6, -7, 2]), np.float32([9, 0.5, 9, -3])
    jit = Jit()
    jit.bind(translate(k), [array.ctypes.data for array in arrays])(1, 1)
    jit.close()
    assert arrays[0].view(np.int32)[0] == 5 - 12 - 21 - 256
    assert arrays[0].view(np.float16)[2:].tolist() == [0.5, -3]
