"""Multi-step decode: the device samples each step's token itself, so that the host need not wait between steps.

A small launch after a step samples from its top-k tokens as the host would, writes the token into the next step's
table, and appends both to a log that is read once, after the last step. The launch's own table is, as int32 words:

    header      the number of rows, and the step's index
    records     for each row: its k, then the bits of its temperature, top-p, min-p and random number
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from infer.backend import Part
from infer.buffers import Buffer, OutOfMemory
from infer.kernels import Launch, PerRows
from infer.lang import Element, Float, Int, Kernel, Schedule, exp, float_from_bits, maximum, round_to_int, where
from infer.ops.top_k import MAX_TOP_K
from infer.runtime.device_state import DeviceState
from infer.runtime.executor import Floats
from infer.step import HEADER, RECORD, TOKEN, SamplingParams

MAX_DECODE_STEPS = 32
_FIELDS = 5
_ENTRY = 2 * MAX_TOP_K + 1
"""The floats that the log has for one row of one step: the top-k ids and logits, and the sampled token."""


class TokenFeeder:
    """Samples a token for each row on the device, and makes it the input of the next decode step."""

    def __init__(self, state: DeviceState, schedule: Schedule) -> None:
        self._state = state
        self._top_k = state.buffer(state.lowered.partitioned.top_k)
        self._kernel = _sampling_kernel(schedule)
        self._max_rows = state.lowered.head.max_rows
        self._buffers: list[Buffer] = []
        self._recording: tuple[Buffer, Callable[[], None]] | None = None

    @classmethod
    def of(cls, state: DeviceState) -> TokenFeeder | None:
        """None unless the device finds the top k, runs the kernel language, and has no memory limit to plan around."""
        head = state.lowered.head
        partitioned = state.lowered.partitioned
        if not partitioned.top_k or partitioned.uploads_weights or state.device.pool.limit is not None:
            return None
        code = head.planned(partitioned.producer[partitioned.top_k], 1).launches[-1].code
        log_fits = 4 * MAX_DECODE_STEPS * head.max_rows * _ENTRY <= state.device.info.limits.binding
        return cls(state, code.schedule) if isinstance(code, Kernel) and log_fits else None

    def try_allocate(self) -> bool:
        """Allocate the table and the log on first use. A full device does without, and takes single steps."""
        sizes = 4 * (2 + _FIELDS * self._max_rows), 4 * MAX_DECODE_STEPS * self._max_rows * _ENTRY
        with suppress(OutOfMemory):
            for nbytes in sizes[len(self._buffers) :]:
                self._buffers.append(self._state.device.pool.acquire(nbytes, "the multi-step log"))
        return len(self._buffers) == len(sizes)

    def sample(self, step: int, params: Sequence[SamplingParams]) -> None:
        """Call this once a step has been submitted, and the table of the next, if there is one, has been written."""
        body = self._state.buffer("body")
        table, log = self._buffers
        if not self._recording or self._recording[0] is not body:  # A step table moves when it grows.
            launch = Launch(self._kernel, (table, self._top_k, body, log), (1, PerRows()))
            self._recording = body, self._state.device.record([Part([launch], table, self._max_rows)])
        floats = [(min(max(p.temperature, 1e-30), 1e30), p.top_p, p.min_p, p.numbers[step]) for p in params]
        records = np.column_stack([[p.count for p in params], np.array(floats, np.float32).view(np.int32)])
        table.memory.write(np.array([len(params), step, *records.flat], np.int32))
        self._recording[1]()

    def read(self, steps: int, rows: int) -> tuple[Floats, list[list[int]]]:
        """The top-k results and the sampled tokens, each by row and then by step."""
        log = self._buffers[1].memory.read(4 * steps * rows * _ENTRY).view(np.float32)
        by_row = log.reshape(steps, rows, _ENTRY).swapaxes(0, 1).copy()
        return by_row[..., :-1], by_row[..., -1].astype(int).tolist()

    def close(self) -> None:
        self._recording = None
        while self._buffers:
            self._state.device.pool.release(self._buffers.pop())


def _sampling_kernel(schedule: Schedule) -> Kernel:
    k = Kernel("next_token", schedule)
    table = k.buffer("table", Element.I32)
    top_k = k.buffer("top_k", Element.F32, 2 * MAX_TOP_K)
    body = k.buffer("body", Element.I32, writable=True)
    log = k.buffer("log", Element.F32, _ENTRY, writable=True)
    row = k.group_y
    with k.when(row < table[0]):
        entry = table[1] * table[0] + row
        count = table[2 + _FIELDS * row]
        for i in k.spread(2 * MAX_TOP_K):
            log[entry, i] = top_k[row, i]
        temperature, top_p, min_p, uniform = (float_from_bits(table[3 + _FIELDS * row + n]) for n in range(4))

        def weight(n: Int) -> Float:
            return exp(maximum(top_k[row, MAX_TOP_K + n] - top_k[row, MAX_TOP_K], -80.0 * temperature) / temperature)

        with k.when(k.local == 0):
            # The mass of all k tokens, of those that top-p and min-p keep, and of those before the sampled one.
            total, kept, cumulative = (k.variable(0.0) for _ in range(3))
            chosen = k.variable(0)
            for n in k.loop(0, count):
                total.value += weight(n)
            for n in k.loop(0, count):
                stays = (n == 0) | (kept.value < top_p * total.value) & (weight(n) >= min_p)
                kept.value += where(stays, weight(n), 0.0)
            for n in k.loop(0, count):
                chosen.value = where(cumulative.value <= uniform * kept.value, n, chosen.value)
                cumulative.value += weight(n)
            log[entry, _ENTRY - 1] = token = top_k[row, chosen.value]
            body[HEADER + row * RECORD + TOKEN] = round_to_int(token)
    return k
