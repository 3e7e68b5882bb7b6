"""The shim catches what a card would get wrong only sometimes."""

import numpy as np
import pytest

from infer.backend import DeviceLost
from infer.lang import Element, Kernel, Schedule


def start():
    k = Kernel("planted", Schedule(64, 32, words_only=True))
    return k, k.buffer("out", Element.F32, 64, writable=True), k.shared(64)


@pytest.mark.parametrize("writer", [0, 63])
@pytest.mark.parametrize("barrier", [True, False])
def test_a_missing_barrier_shows(emulate, run, writer, barrier):
    k, out, shared = start()
    with k.when(k.local == writer):
        shared[0] = 1.0
    if barrier:
        k.barrier()
    out[k.group_x, k.local] = shared[0]
    got = run(emulate()[0], k, np.zeros((2, 64), np.float32), groups=(2, 1, 1))
    assert (got == 1).all() if barrier else np.isnan(got).any()


def test_new_memory_is_poisoned(emulate):
    assert np.isnan(emulate()[0].allocate(64).read(64).view(np.float32)).all()


def beyond_a_buffer(k, out, shared):
    out[k.local + 1] = 1.0


def beyond_shared_memory(k, out, shared):
    shared[k.local + 1] = 1.0


def misaligned_load(k, out, shared):
    out[k.local] = out.load4(0, k.local % 2)[0]


def divergent_barrier(k, out, shared):
    with k.when(k.local < 32):
        k.barrier()


def divergent_shuffle(k, out, shared):
    with k.when(k.local % 2 == 0):
        out[k.local] = k.sum_lanes([out[k.local]], 2)[0]


@pytest.mark.parametrize(
    "fault", [beyond_a_buffer, beyond_shared_memory, misaligned_load, divergent_barrier, divergent_shuffle]
)
def test_a_fault_loses_the_device_and_spares_the_next(emulate, run, fault):
    k, out, shared = start()
    fault(k, out, shared)
    with pytest.raises(DeviceLost):
        run(emulate()[0], k, np.zeros(64, np.float32))
    k, out, _ = start()
    out[k.local] = k.reduce("add", out[k.local])
    assert (run(emulate()[0], k, np.ones(64, np.float32)) == 64).all()
