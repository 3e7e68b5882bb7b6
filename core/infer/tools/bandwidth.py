"""How fast a device can read its memory, which is what bounds decode."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

import numpy as np

from infer.backend import Device, Part
from infer.buffers import Buffer
from infer.compiler.kernel_choice import KernelChoice, attempt, matching_candidates
from infer.errors import InferError
from infer.kernels import STEP, Candidate, Launch, Operand, Site
from infer.ops.sums import RUN, Sums
from infer.settings import Settings
from infer.step import head_table
from infer.tensor import Rows, Vector

_UNIT = 8 * 4 * RUN
_MOST = 2**30
_TRIES = 5
_SUBMISSION_SECONDS = 0.05
"""Far below what any watchdog allows."""
_MOST_REPEATS = 64


def read_ceiling(device: Device, candidates: Iterable[Candidate], settings: Settings, nbytes: int) -> float:
    """Measure the bytes a second that the fastest kernel sums. `nbytes` is the model's size, so caches help alike."""
    nbytes = max(min(nbytes, _MOST, device.info.limits.binding) // _UNIT, 1) * _UNIT
    data = Operand("in0", Vector(nbytes // 4))
    sums = Operand("out0", Rows(nbytes // 4 // RUN))
    site = Site(Sums(), (data,), (sums,), 1, settings)
    table = head_table([0])
    ones = np.ones(_UNIT // 4, np.float32)
    sizes = {STEP: table.nbytes, data: nbytes, sums: sums.spec.row_bytes}
    with ExitStack() as stack:
        buffers = {each: stack.enter_context(device.pool.lease(size, "the ceiling")) for each, size in sizes.items()}
        buffers[STEP].memory.write(table)
        for start in range(0, nbytes, _UNIT):
            buffers[data].memory.write(ones, start)
        times = []
        for choice in (attempt(site, each, device.info) for each in matching_candidates(site, candidates)):
            if not isinstance(choice, KernelChoice):
                continue
            bound = [
                Launch(each.code, tuple(buffers[a] if isinstance(a, Operand) else a for a in each.arguments), each.grid)
                for each in choice.launches
            ]
            device.prepare(choice.launches, [])
            once = _best_seconds(device, bound, buffers[STEP], buffers[sums], choice.candidate.name)
            # A fast GPU reads it many times in one submission, so that the wait for it counts for little.
            repeats = min(int(_SUBMISSION_SECONDS / once), _MOST_REPEATS) if device.info.kind == "gpu" else 1
            times.append(once)
            if repeats > 1:
                seconds = _best_seconds(device, bound * repeats, buffers[STEP], buffers[sums], choice.candidate.name)
                times.append(seconds / repeats)
    if not times:
        raise InferError(f"the {device.info.backend} backend has no kernel to measure its bandwidth with.")
    return nbytes / min(times)


def _best_seconds(device: Device, launches: Sequence[Launch], table: Buffer, sums: Buffer, kernel: str) -> float:
    replay = device.record([Part(launches, table, 1)])
    times = []
    for _ in range(_TRIES):
        sums.memory.write(np.zeros(sums.nbytes // 4, np.float32))
        started = time.perf_counter()
        replay()
        result = sums.memory.read(sums.nbytes).view(np.float32)
        times.append(time.perf_counter() - started)
        if (result != RUN).any():
            raise InferError(f"the kernel {kernel!r} sums wrongly. Run `infer matrix`.")
    return min(times)
