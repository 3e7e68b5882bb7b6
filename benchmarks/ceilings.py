"""What this machine can do at best: read memory, which bounds decode, and multiply bytes, which bounds prefill."""

from __future__ import annotations

import ctypes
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
    """The best read bandwidth and int8 arithmetic that were measured, and how they were reached."""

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


class Machine:
    """Measures this machine's ceilings. It finds once how far ahead to prefetch, so measuring again is quick.

    On a shared host they drift, and so does the best number of streams.
    """

    def __init__(self, threads: int, nbytes: int = _BYTES) -> None:
        self._isa = ISAS[CpuBackend().devices()[0].id]
        self._library = ctypes.CDLL(str(Toolchain().build(Path(__file__).with_suffix(".c").read_text(), self._isa)))
        self._library.read_streams.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int]
        self._memory = HostMemory.allocate(nbytes, huge_pages=True).array
        self._memory.fill(1)  # Pages that were never written are all the same page.
        self._shares = np.array_split(self._memory.reshape(-1, 64), threads)  # In whole cache lines.
        self._ways = [(streams, min(_AHEAD, key=partial(self._read_s, streams))) for streams in _STREAMS]

    def ceilings(self) -> Ceilings:
        library = self._library
        threads = len(self._shares)
        multiply_adds = threads * _STEPS * ctypes.c_int.in_dll(library, "multiply_adds_per_step").value
        multiply_s = _best_s([partial(library.multiply_bytes, _STEPS)] * threads)
        read_s, way = min((self._read_s(*way), way) for way in self._ways)
        return Ceilings(self._memory.nbytes / read_s, *way, multiply_adds / multiply_s, self._isa.name)

    def _read_s(self, streams: int, ahead: int) -> float:
        read = self._library.read_streams
        return _best_s([partial(read, share.ctypes.data, share.nbytes, streams, ahead) for share in self._shares])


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
