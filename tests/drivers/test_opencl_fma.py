"""OpenCL's `fma` is emulated where the hardware has none, so it is called only where the driver says it is fast."""

from contextlib import closing

import numpy as np
import pytest

from devices import require
from infer.gpu import Dispatch
from infer.lang import Element, Kernel, fma
from infer.settings import Settings
from infer_opencl.backend import OpenClBackend

# Each built-in function gives a number that tells it apart.
MARKED = """
#undef FP_FAST_FMAF
#undef fma
#undef mad
#define fma(a, b, c) -1.0f
#define mad(a, b, c) -2.0f
"""


@pytest.mark.parametrize(
    ("is_fast", "deterministic", "result"),
    [
        (False, False, -2),
        pytest.param(False, True, 2 * 3 + 4, marks=pytest.mark.thorough),
        pytest.param(True, True, -1, marks=pytest.mark.thorough),
    ],
    ids=["mad", "a product and a sum", "fma"],
)
def test_the_drivers_macro_and_determinism_decide_how_a_multiply_add_is_done(is_fast, deterministic, result):
    k = Kernel("multiply_add")
    x = k.buffer("x", Element.F32, writable=True)
    x[3] = fma(x[0], x[1], x[2])
    with closing(OpenClBackend().open(require("opencl"), Settings(deterministic=deterministic))) as device:
        driver = device.driver
        source = MARKED + "#define FP_FAST_FMAF\n" * is_fast + driver.source(k)
        memory = driver.allocate(16)
        memory.write(np.float32([2, 3, 4, 0]))
        driver.record([Dispatch(*driver.compile([(k, source)]), [memory], (1, 1, 1))])()
        assert memory.read(16).view(np.float32)[3] == result
