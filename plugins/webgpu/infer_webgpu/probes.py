"""Small kernels that find out how a driver behaves."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from infer.gpu import Dispatch, Driver
from infer.lang import Element, Kernel, Scalar, Schedule, bits_of, float_from_half


def has_full_subgroups(driver: Driver, size: int, workgroup: int) -> bool:
    k = Kernel("probe_subgroups", Schedule(workgroup, size))
    words = k.buffer("words", Element.I32, writable=True)
    words[k.local] = k.emit("subgroup_add", Scalar.I32, words[k.local], pure=False)
    values = np.arange(1, workgroup + 1, dtype=np.int32)
    return np.array_equal(_run(driver, k, values), values.reshape(-1, size).sum(axis=1).repeat(size))


def keeps_subnormal_halves(driver: Driver) -> bool:
    """WGSL lets them become zero, and they are common among the scales of quantised weights."""
    k = Kernel("probe_halves", Schedule(4))
    words = k.buffer("words", Element.I32, writable=True)
    words[k.local] = bits_of(float_from_half(words[k.local]))
    halves = np.array([0x0001, 0x03FF, 0x8001, 0x8200], np.uint16)
    return np.array_equal(_run(driver, k, halves.astype(np.int32)).view(np.float32), halves.view(np.float16))


def finishes_long_loops(driver: Driver) -> bool:
    """Older versions of lavapipe leave a loop, without a word, once an invocation has been round 65,535 times."""
    k = Kernel("probe_loops")
    words = k.buffer("words", Element.I32, writable=True)
    for i in k.loop(0, words[0]):
        words[1] += i & 1
    return bool(_run(driver, k, np.array([2**17, 0, 0, 0], np.int32))[1] == 2**16)


def _run(driver: Driver, kernel: Kernel, words: NDArray[np.int32]) -> NDArray[np.int32]:
    memory = driver.allocate(words.nbytes)
    memory.write(words)
    (pipeline,) = driver.compile([(kernel, driver.source(kernel))])
    driver.record([Dispatch(pipeline, [memory], (1, 1, 1))])()
    result = memory.read(words.nbytes).view(np.int32)
    memory.free()
    return result
