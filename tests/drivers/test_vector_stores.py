"""Vector stores and unrolled loops, which each dialect spells in its own way."""

from contextlib import closing

import numpy as np
import pytest

from devices import usable
from infer.gpu import Dispatch
from infer.lang import Element, Kernel, Schedule
from infer.plugins import Plugins
from infer.settings import Settings


@pytest.mark.parametrize(
    "backend", ["vulkan", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("opencl", "webgpu"))]
)
def test_vectors_land_in_order_through_workgroup_memory(backend):
    k = Kernel("vectors", Schedule(4, words_only=True))
    out = k.buffer("out", Element.I32, 8, writable=True)
    shared = k.shared(16, Element.I32)
    shared.store4(0, 4 * k.local, [10 * k.local + n for n in range(4)])
    k.barrier()
    out.store4(k.local, 0, shared.load4(0, 12 - 4 * k.local))
    for i in k.loop(4, 8, 2, unroll=True):
        out.store2(k.local, i, [i, -1])
    with usable(backend) as info, closing(Plugins().backends[backend].open(info, Settings())) as device:
        driver = device.driver
        memory = driver.allocate(128)
        driver.record([Dispatch(*driver.compile([(k, driver.source(k))]), [memory], (1, 1, 1))])()
        found = memory.read(128).view(np.int32).reshape(4, 8).tolist()
        memory.free()
    assert found == [[first, first + 1, first + 2, first + 3, 4, -1, 6, -1] for first in (30, 20, 10, 0)]
