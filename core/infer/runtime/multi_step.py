"""Multi-step decode: the device prepares each step from the one before, so that the host need not wait between them.

A small launch after a step appends the sampled tokens to a log, which is read once, after the last step. It then
advances both step tables: the body's to those tokens at their next positions, and the head's to the next random
numbers, with each token counted for the penalties. So only the first step's tables are uploaded.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from infer.backend import Part
from infer.buffers import Buffer, OutOfMemory
from infer.compiler.lowering import LoweredGraph
from infer.kernels import Launch, PerRows
from infer.lang import Element, Kernel, Schedule, maximum, round_to_int, where
from infer.ops.sampling_table import ADJUSTMENTS, COUNT, STEP_INDEX, TOKEN_ID, UNIFORM_AT, SamplingRow
from infer.runtime.device_state import DeviceState
from infer.step import COORDINATES, HEADER, POSITION, RECORD, REPLAYED, ROWS, TOKEN

MAX_DECODE_STEPS = 32


def token_log_bytes(lowered: LoweredGraph) -> int:
    """The size of the log of sampled tokens, which only a device that samples has."""
    return 4 * MAX_DECODE_STEPS * lowered.head.max_rows if lowered.partitioned.sampled else 0


class TokenFeeder:
    """Makes the token that the device has sampled for each row the input of the next decode step."""

    def __init__(self, state: DeviceState, schedule: Schedule) -> None:
        self._state = state
        self._sampled = state.buffer(state.lowered.partitioned.sampled)
        self._kernel = _next_step_kernel(schedule, state.lowered.graph.result.width)
        self._max_rows = state.lowered.head.max_rows
        self._log: Buffer | None = None
        self._recorded_tables: tuple[Buffer, Buffer] | None = None
        self._replay: Callable[[], object] = tuple

    @classmethod
    def of(cls, state: DeviceState) -> TokenFeeder | None:
        """None unless the device samples, holds its weights, and runs the kernel language."""
        head = state.lowered.head
        partitioned = state.lowered.partitioned
        if not partitioned.sampled or partitioned.uploads_weights:
            return None
        code = head.planned(partitioned.producer[partitioned.sampled], 1).launches[-1].code
        log_fits = token_log_bytes(state.lowered) <= state.device.info.limits.binding
        return cls(state, code.schedule) if isinstance(code, Kernel) and log_fits else None

    def try_allocate(self) -> bool:
        """Allocate the log on first use. A full device does without, and takes single steps."""
        if self._log is None:
            with suppress(OutOfMemory):
                self._log = self._state.device.pool.acquire(token_log_bytes(self._state.lowered), "the multi-step log")
        return self._log is not None

    def advance(self) -> None:
        """Call this once after each step has been submitted."""
        head = self._state.buffer("head")
        body = self._state.buffer("body")
        if self._recorded_tables != (head, body):  # A step table moves when it grows.
            launch = Launch(self._kernel, (head, body, self._sampled, self._log), (1, PerRows()))
            self._replay = self._state.device.record([Part([launch], head, self._max_rows)])
            self._recorded_tables = head, body
        self._replay()

    def read(self, steps: int, rows: int) -> list[list[int]]:
        """The sampled tokens, by row and then by step."""
        assert self._log
        log = self._log.memory.read(4 * steps * rows).view(np.float32)
        tokens: list[list[int]] = log.reshape(steps, rows).T.astype(int).tolist()
        return tokens

    def close(self) -> None:
        self._replay = tuple
        self._recorded_tables = None
        if self._log:
            self._state.device.pool.release(self._log)
            self._log = None


def _next_step_kernel(schedule: Schedule, vocab: int) -> Kernel:
    k = Kernel("next_step", schedule)
    head = k.buffer("head", Element.I32, writable=True)
    body = k.buffer("body", Element.I32, writable=True)
    sampled = k.buffer("sampled", Element.F32)
    log = k.buffer("log", Element.F32, writable=True)
    row = k.group_y
    is_row = row < head[ROWS]
    token = maximum(round_to_int(sampled[row]), 0)  # After an error the row goes on, and the host drops the rest.

    # The workgroup looks for the token among the adjusted ones. WGSL allows no barrier inside this branch.
    found = k.variable(-1)
    with k.when(is_row):
        request = SamplingRow(head, row, vocab)
        for n in k.spread(where(request.has_penalties, request.adjustments, 0)):
            found.value = where(request.adjusted_token(n) == token, n, found.value)
    index = k.reduce("max", found.value)
    k.barrier(buffers=True)

    with k.when(is_row & (k.local == 0)):
        request = SamplingRow(head, row, vocab)
        log[request.field(STEP_INDEX) * head[ROWS] + row] = sampled[row]
        body[HEADER + row * RECORD + TOKEN] = token
        body[HEADER + row * RECORD + REPLAYED] = 0
        for field in (POSITION, *range(COORDINATES, COORDINATES + 3)):
            body[HEADER + row * RECORD + field] += 1
        for field in (STEP_INDEX, UNIFORM_AT):
            head[request.record + field] += 1
        with k.when(request.has_penalties):
            at = request.adjustment_at(where(index < 0, request.adjustments, index))  # The list ends in zeros.
            head[at + TOKEN_ID] = token
            head[at + COUNT] = maximum(head[at + COUNT], 0) + 1
            head[request.record + ADJUSTMENTS] = request.adjustments + where(index < 0, 1, 0)
    return k
