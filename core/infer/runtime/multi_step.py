"""Hands each row's token from one decode step to the next on the device, so that the host need not wait between them.

A small launch after a step chooses among its picks as the host's sampler would, writes the token into the next step's
table, and adds both to a log that is read once, after the last step. Its own table is, as int32 words:

    header      rows, the step's number
    records     for each row: how many picks it has, then the bits of its temperature, top-p, min-p and random number
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from infer.backend import Part
from infer.buffers import Buffer, OutOfMemory
from infer.kernels import Launch, PerRows
from infer.lang import Element, Float, Int, Kernel, Schedule, exp, float_from_bits, maximum, round_to_int, where
from infer.ops.pick import MAX_TOP_K
from infer.runtime.device_state import DeviceState
from infer.runtime.executor import Floats
from infer.step import HEADER, RECORD, TOKEN, SamplingParams

MOST_STEPS = 32
_FIELDS = 5
_ENTRY = 2 * MAX_TOP_K + 1
"""Floats that the log has for a row of a step: its picks, and the token."""


class TokenFeeder:
    def __init__(self, device_state: DeviceState, schedule: Schedule) -> None:
        assert device_state.lowered.partitioned.picks
        self._device_state, self._picks = device_state, device_state.buffer(device_state.lowered.partitioned.picks)
        self._kernel, self._most_rows = _kernel(schedule), device_state.lowered.head.max_rows
        self._buffers: list[Buffer] = []
        """The table and the log, from the first time that they are `ready`."""
        self._recording: tuple[Buffer, Callable[[], None]] | None = None

    @classmethod
    def of(cls, device_state: DeviceState) -> TokenFeeder | None:
        """None unless the device picks tokens, runs the kernel language, and has no limit on memory to plan around."""
        lowered, partitioned = device_state.lowered, device_state.lowered.partitioned
        if (
            not partitioned.picks
            or partitioned.streamed
            or partitioned.stacks
            or device_state.device.pool.limit is not None
        ):
            return None
        code = lowered.head.planned(partitioned.maker[partitioned.picks], 1).launches[-1].code
        fits = 4 * MOST_STEPS * lowered.head.max_rows * _ENTRY <= device_state.device.info.limits.binding
        return cls(device_state, code.schedule) if isinstance(code, Kernel) and fits else None

    def ready(self) -> bool:
        """Whether there is memory for its buffers. A full device does without, and takes single steps."""
        sizes = 4 * (2 + _FIELDS * self._most_rows), 4 * MOST_STEPS * self._most_rows * _ENTRY
        with suppress(OutOfMemory):
            for nbytes in sizes[len(self._buffers) :]:
                self._buffers.append(self._device_state.device.pool.acquire(nbytes, "a log of picks"))
        return len(self._buffers) == len(sizes)

    def hand_on(self, step: int, sampling_params: Sequence[SamplingParams]) -> None:
        """Call it when that step has been submitted, and the table of the next, if there is one, has been written."""
        device, body = self._device_state.device, self._device_state.buffer("body")
        table, log = self._buffers
        if not self._recording or self._recording[0] is not body:  # A step table moves when it grows.
            launch = Launch(self._kernel, (table, self._picks, body, log), (1, PerRows()))
            self._recording = body, device.record([Part([launch], table, self._most_rows)])
        floats = [(min(max(d.temperature, 1e-30), 1e30), d.top_p, d.min_p, d.numbers[step]) for d in sampling_params]
        records = np.column_stack(
            [[each.count for each in sampling_params], np.array(floats, np.float32).view(np.int32)]
        )
        table.memory.write(np.array([len(sampling_params), step, *records.flat], np.int32))
        self._recording[1]()

    def read(self, steps: int, rows: int) -> tuple[Floats, list[list[int]]]:
        """By row and then by step: the picks, and the token that was chosen from them."""
        log = self._buffers[1].memory.read(4 * steps * rows * _ENTRY).view(np.float32)
        by_row = log.reshape(steps, rows, _ENTRY).swapaxes(0, 1).copy()
        return by_row[..., :-1], by_row[..., -1].astype(int).tolist()

    def close(self) -> None:
        self._recording = None
        while self._buffers:
            self._device_state.device.pool.release(self._buffers.pop())


def _kernel(schedule: Schedule) -> Kernel:
    k = Kernel("relay", schedule)
    table, picks = k.buffer("table", Element.I32), k.buffer("picks", Element.F32, 2 * MAX_TOP_K)
    body, log = k.buffer("body", Element.I32, writable=True), k.buffer("log", Element.F32, _ENTRY, writable=True)
    row = k.group_y
    with k.when(row < table[0]):
        entry, count = table[1] * table[0] + row, table[2 + _FIELDS * row]
        for i in k.spread(2 * MAX_TOP_K):
            log[entry, i] = picks[row, i]
        temperature, top_p, min_p, number = (float_from_bits(table[3 + _FIELDS * row + n]) for n in range(4))

        def weight(n: Int) -> Float:
            return exp(maximum(picks[row, MAX_TOP_K + n] - picks[row, MAX_TOP_K], -80.0 * temperature) / temperature)

        with k.when(k.local == 0):
            total, kept, passed, chosen = k.variable(0.0), k.variable(0.0), k.variable(0.0), k.variable(0)
            for n in k.loop(0, count):
                total.value += weight(n)
            for n in k.loop(0, count):
                stays = (n == 0) | (kept.value < top_p * total.value) & (weight(n) >= min_p)
                kept.value += where(stays, weight(n), 0.0)
            for n in k.loop(0, count):
                chosen.value = where(passed.value <= number * kept.value, n, chosen.value)
                passed.value += weight(n)
            log[entry, _ENTRY - 1] = token = picks[row, chosen.value]
            body[HEADER + row * RECORD + TOKEN] = round_to_int(token)
    return k
