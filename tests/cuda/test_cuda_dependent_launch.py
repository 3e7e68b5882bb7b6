"""Kernels that overlap their predecessors. test_cuda_machine_code.py checks that none reads before it has waited."""

from contextlib import closing

import numpy as np
import pytest

from cuda_shim import INVALID_VALUE, EmulatedBackend
from infer.lang import Element, Kernel, Schedule
from infer.settings import Settings
from infer_cuda.dependent_launch import DEPENDENT_LAUNCH
from infer_cuda.dialect import CudaC


def doubling():
    k = Kernel("double", Schedule(32, words_only=True, prefetches=True))
    x, out = k.buffer("x", Element.F32), k.buffer("out", Element.F32, writable=True)
    x.prefetch(0, k.local)
    out[k.local] = 2.0 * x[k.local]
    return k


def dependent_launches(backend, run, settings=None):
    """How many of them one kernel's run takes. Its result must be right in any case."""
    info = backend.devices()[0].restricted(settings or Settings())
    with closing(backend.connect(info)) as driver:
        before = backend.runtime.dependent_launches
        values = np.arange(32, dtype=np.float32)
        assert run(driver, doubling(), values, values).tolist() == (2 * values).tolist()
        return backend.runtime.dependent_launches - before


@pytest.mark.parametrize(("architecture", "hidden", "count"), [(90, [], 1), (89, [], 0), (90, [DEPENDENT_LAUNCH], 0)])
def test_launches_overlap_from_sm_90(run, architecture, hidden, count):
    assert dependent_launches(EmulatedBackend(architecture=architecture), run, Settings(hide_features=hidden)) == count


@pytest.mark.parametrize(("status", "words"), [(INVALID_VALUE, "are refused"), (0, "give wrong results")])
def test_a_driver_that_refuses_or_loses_them_gets_plain_launches(run, caplog, status, words):
    backend = EmulatedBackend(architecture=90)
    backend.launch_ex = lambda *arguments: status
    assert dependent_launches(backend, run) == 0
    assert words in caplog.text


def test_only_prefetches_come_before_the_wait():
    source = CudaC().source(doubling())
    before, after = source.split("{", 1)[1].split("wait_for_previous_kernel")
    assert before.count("buffer") == before.count("prefetch(") == 1
    assert after.count("buffer") == 2
