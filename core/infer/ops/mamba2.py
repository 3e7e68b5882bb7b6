"""The selective scan of Mamba-2."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Array, Float, Int, Schedule, exp, fma, maximum, minimum
from infer.ops.base import Floats
from infer.ops.elementwise import softplus
from infer.ops.recurrent import MatrixRecurrence, ScanKernel, TokenInputs
from infer.step import StepTable

_CELLS = 16
"""The values of the state that an invocation should hold."""
_MOST_UNROLLED = 32
_MOST_STAGED_TOKENS = 8
_SHARED_FLOATS = 4096
"""The workgroup memory that every device has."""


@dataclass(frozen=True)
class Mamba2(MatrixRecurrence):
    """Mamba-2's state space model. The input `xbc` has each head's x, each group's B and each group's C side by side.

    Each head has a state S [state size, head dimension], and neighbouring heads share a group. Each token does:

        Δ = softplus(dt + time bias), kept between `min_step` and `max_step`
        S = exp(−rate · Δ) · S + B ⊗ Δ · x
        out = SᵀC + skip · x

    In the paper's terms, `rates` is −A and `skips` is D.
    """

    heads: int
    head_dim: int
    state_size: int
    groups: int
    min_step: float = 0.0
    max_step: float | None = None
    log: int = 0

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.state_size, self.head_dim

    @property
    def channels(self) -> int:
        return self.heads * self.head_dim + 2 * self.groups * self.state_size

    @property
    def entry_width(self) -> int:
        """The floats in an entry of the log, which is whole cache lines."""
        return -(-(self.channels + self.heads) // 16) * 16

    def work(self, site: Site[Mamba2], positions: int) -> int:
        return 3 * math.prod(self.state_shape)

    def starts(self, head: Int) -> tuple[Int, Int, Int]:
        """Where a head's x, B and C start in `xbc`."""
        b = self.heads * self.head_dim + head // (self.heads // self.groups) * self.state_size
        return head * self.head_dim, b, b + self.groups * self.state_size

    def time_step(self, dt: Float, time_bias: Float) -> Float:
        step = maximum(softplus(dt + time_bias), self.min_step)
        return step if self.max_step is None else minimum(step, self.max_step)

    def compute(
        self, step: StepTable, xbc: Floats, dt: Floats, rates: Floats, time_biases: Floats, skips: Floats, state: Floats
    ) -> list[Floats]:
        return [self._scan(step, np.hstack([xbc, dt]), state, rates, time_biases, skips)]

    def _advance(self, s: Floats, token: Floats, *constants: Floats) -> Floats:
        rates, time_biases, skips = constants
        starts = self.starts(np.arange(self.heads)[:, None])
        sizes = self.head_dim, self.state_size, self.state_size
        x, b, c = (token[start + np.arange(size)] for start, size in zip(starts, sizes, strict=True))
        steps = self.time_step(token[self.channels :], time_biases)
        s *= exp(-rates * steps)[:, None, None]
        s += b[:, :, None] * (steps[:, None] * x)[:, None]
        return np.ravel((c[:, None] @ s)[:, 0] + skips[:, None] * x)

    def launches(self, site: Site[Mamba2], schedule: Schedule) -> list[Launch]:
        scan = _Scan(site, schedule)
        for first, end in scan.k.sequences():
            scan.run_sequence(first, end)
        return [scan.k.scan_launch(self.heads * scan.per_head, site.max_rows), *self.log_launches(site, schedule)]


class _Scan:
    """Traces the portable kernel, which reads the state once and writes it once for all of a sequence's tokens.

    A workgroup takes some columns of one head's state, and each invocation keeps a slice of a column in registers. No
    update waits for a sum over the column. So tokens go in runs, with two barriers to a run: their inputs are staged in
    workgroup memory, each invocation leaves its part of each token's sum there, and then the parts are added.
    """

    def __init__(self, site: Site[Mamba2], schedule: Schedule) -> None:
        op = site.op
        k = ScanKernel("mamba2", schedule)
        self.k = k
        self.site = site
        self.inputs = k.bind(site.inputs)
        self.out = k.floats(site.outputs.out, writable=True)

        # The shape of the work.
        wanted_slices = 1 << (max(op.state_size // _CELLS, 1).bit_length() - 1)
        self.slices = math.gcd(op.state_size, wanted_slices, k.workgroup)
        self.slice_length = op.state_size // self.slices
        self.columns = k.workgroup // self.slices
        self.per_head = -(-op.head_dim // self.columns)
        floats_per_token = 2 * op.state_size + 2 * self.columns + k.workgroup
        self.run_length = max(min(_SHARED_FLOATS // floats_per_token, _MOST_STAGED_TOKENS), 1)

        # This invocation's share of it.
        self.head = k.group_x // self.per_head
        self.first_column = k.group_x % self.per_head * self.columns
        self.lane = k.local % self.columns
        self.slice_start = k.local // self.columns * self.slice_length
        self.cells = k.private(self.slice_length)

        # For each token of a run.
        self.b = k.shared(self.run_length * op.state_size)
        self.c = k.shared(self.run_length * op.state_size)
        self.decays = k.shared(self.run_length * self.columns)
        self.stepped_x = k.shared(self.run_length * self.columns)
        self.partial_sums = k.shared(self.run_length * k.workgroup)

    def run_sequence(self, first: Int, end: Int) -> None:
        k = self.k
        tokens = TokenInputs(k, self.site, self.inputs, first)
        self._load_state(tokens.slot, k.step.position(first) > 0)
        for start in k.loop(tokens.start, end, self.run_length):
            count = minimum(end - start, self.run_length)
            self._stage(tokens, start, count)
            k.barrier()
            for t in k.loop(0, count):
                self._update(t)
                if self.site.op.log:
                    with k.when(start + t + 1 == tokens.first_drafted):
                        self._save_state(tokens.slot)
            k.barrier()
            self._write_outputs(first, start, count)
        if not self.site.op.log:
            self._save_state(tokens.slot)

    def _stage(self, tokens: TokenInputs, start: Int, count: Int) -> None:
        op = self.site.op
        x_at, b_at, c_at = op.starts(self.head)
        width = 4 if op.state_size % 4 == op.head_dim % 4 == 0 else 1
        for i in self.k.loop(width * self.k.local, count * op.state_size, width * self.k.workgroup):
            row = start + i // op.state_size
            for staged, vector_at in ((self.b, b_at), (self.c, c_at)):
                at = vector_at + i % op.state_size
                values = tokens.read4("xbc", row, at) if width == 4 else [tokens.read("xbc", row, at)]
                for n, value in enumerate(values):
                    staged[i + n] = value
        for i in self.k.spread(count * self.columns):
            row = start + i // self.columns
            column = minimum(self.first_column + i % self.columns, op.head_dim - 1)
            step = op.time_step(tokens.read("dt", row, self.head), self.inputs.time_biases[self.head])
            self.decays[i] = exp(-self.inputs.rates[self.head] * step)
            self.stepped_x[i] = step * tokens.read("xbc", row, x_at + column)

    def _update(self, t: Int) -> None:
        """Applies the run's token t to this invocation's slice, and leaves the slice's part of the output."""
        decay = self.decays[t * self.columns + self.lane]
        stepped_x = self.stepped_x[t * self.columns + self.lane]
        start = t * self.site.op.state_size + self.slice_start
        width = 4 if self.slice_length % 4 == 0 else 1
        total = self.k.variable(0.0)
        for i in self._cell_indices(width):
            b = _neighbours(self.b, start + i, width)
            c = _neighbours(self.c, start + i, width)
            for n in range(width):
                updated = fma(self.cells[i + n], decay, b[n] * stepped_x)
                self.cells[i + n] = updated
                total.value = fma(updated, c[n], total.value)
        self.partial_sums[t * self.k.workgroup + self.k.local] = total.value

    def _write_outputs(self, first: Int, start: Int, count: Int) -> None:
        k = self.k
        head_dim = self.site.op.head_dim
        for i in k.spread(count * self.columns):
            t = i // self.columns
            lane = i % self.columns
            with k.when((start + t >= first) & (self.first_column + lane < head_dim)):
                at = self.head * head_dim + self.first_column + lane
                total = sum(self.partial_sums[t * k.workgroup + n * self.columns + lane] for n in range(self.slices))
                self.out[start + t, at] = fma(self.inputs.skips[self.head], self.inputs.xbc[start + t, at], total)

    def _load_state(self, slot: Int, has_state: Int) -> None:
        for i in self._cell_indices():
            self.cells[i] = 0.0
        with self.k.when(has_state & self._has_column()):
            for i in self._cell_indices():
                self.cells[i] = self.inputs.state[slot, self._place_of(i)]

    def _save_state(self, slot: Int) -> None:
        with self.k.when(self._has_column()):
            for i in self._cell_indices():
                self.inputs.state[slot, self._place_of(i)] = self.cells[i]

    def _has_column(self) -> Int:
        return self.first_column + self.lane < self.site.op.head_dim

    def _place_of(self, cell: Int) -> Int:
        op = self.site.op
        return (self.head * op.state_size + self.slice_start + cell) * op.head_dim + self.first_column + self.lane

    def _cell_indices(self, step: int = 1) -> Iterable[Int]:
        """Only constant indices keep an array in registers. A long slice, such as the CPU's, gets a loop."""
        if self.slice_length <= _MOST_UNROLLED:
            return range(0, self.slice_length, step)
        return self.k.loop(0, self.slice_length, step)


def _neighbours(array: Array, start: Int, count: int) -> list[Float]:
    """One value, or four in one load."""
    return list(array.load4(0, start)) if count == 4 else [array[start]]
