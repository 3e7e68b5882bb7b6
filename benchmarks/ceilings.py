"""What this machine can do at best: read memory, which bounds decode, and multiply bytes, which bounds prefill."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from infer.host import HostMemory
from infer_cpu.backend import CpuBackend
from infer_cpu.compiler import Toolchain
from infer_cpu.isa import ISAS

_BYTES = 2_000_000_000
"""Far more than caches hold, and no power of two, which would put every stream in the same cache sets."""
_STREAMS = (1, 2, 4, 8)
_AHEAD = (0, 512, 2048, 8192)
_STEPS = 20_000_000
_TRIES = 3


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float
    streams: int
    """How many each thread read at once, in the fastest way."""
    ahead: int
    """How many bytes ahead it prefetched."""
    multiply_adds_per_s: float
    isa: str

    def __str__(self) -> str:
        return (
            f"{self.bytes_per_s / 1e9:.1f} GB/s (streams a thread: {self.streams}, bytes prefetched: {self.ahead}) "
            f"and {self.multiply_adds_per_s / 1e9:.0f} G int8 multiply-adds/s ({self.isa})"
        )


def measure_ceilings(threads: int, nbytes: int = _BYTES) -> Ceilings:
    isa = ISAS[CpuBackend().devices()[0].id]
    library = ctypes.CDLL(str(Toolchain().build(Path(__file__).with_suffix(".c").read_text(), isa)))
    library.read_streams.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int]
    memory = HostMemory.allocate(nbytes, huge_pages=True).array
    memory.fill(1)  # Pages that were never written are all the same page.
    shares = np.array_split(memory.reshape(-1, 64), threads)  # In whole cache lines.

    def read_s(streams: int, ahead: int) -> float:
        return _best_s([partial(library.read_streams, s.ctypes.data, s.nbytes, streams, ahead) for s in shares])

    seconds, streams, ahead = min((read_s(*way), *way) for way in itertools.product(_STREAMS, _AHEAD))
    multiply_adds = threads * _STEPS * ctypes.c_int.in_dll(library, "multiply_adds_per_step").value
    multiply_s = _best_s([partial(library.multiply_bytes, _STEPS)] * threads)
    return Ceilings(nbytes / seconds, streams, ahead, multiply_adds / multiply_s, isa.name)


def _best_s(calls: Sequence[Callable[[], object]]) -> float:
    """The least time in which the calls all finish, on a thread each. ctypes lets go of the GIL."""
    times = []
    with ThreadPoolExecutor(len(calls)) as pool:
        for _ in range(_TRIES):
            start = time.perf_counter()
            for running in [pool.submit(call) for call in calls]:
                running.result()
            times.append(time.perf_counter() - start)
    return min(times)
