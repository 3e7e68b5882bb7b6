"""Ops that carry a state from token to token. Each takes all of a step's tokens, one by one, in a single launch.

State cannot be cut back when a draft proves wrong. So an op with a `log` leaves a draft's tokens out of its state, and
keeps the inputs of up to so many after it, in the same slot. The next step begins by applying those that were accepted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Array, Float, Int, Schedule, Variable, exp, maximum, minimum, sqrt, where
from infer.ops.base import Floats, Op, RowKernel
from infer.ops.elementwise import sigmoid, softplus
from infer.step import StepTable

L2_EPS = 1e-6
_LOG_GROUPS = 4


def _sequences(step: StepTable, slots: Floats) -> Iterator[tuple[slice, Floats]]:
    """The rows of each sequence, with its slot to read and write."""
    for row in range(step.rows):
        if step.first_row(row) == row:
            if step.position(row) == 0:
                slots[step.slot(row)] = 0
            yield slice(row, step.last_row(row) + 1), slots[step.slot(row)]


@dataclass(frozen=True)
class Convolve(Op):
    """A causal depthwise convolution over the tokens of each sequence.

    The input `taps` is [tap, channel] and a slot of `state` is [taps − 1 + log, channel], both from the oldest token.
    """

    taps: int
    activation: Callable[[Float], Float] | None = None
    log: int = 0

    def compute(self, step: StepTable, x: Floats, taps: Floats, state: Floats) -> list[Floats]:
        out = np.empty_like(x)
        for rows, slot in _sequences(step, state):
            stored = slot.reshape(-1, x.shape[1])
            inputs = np.concatenate([stored[step.replayed(rows.start) :][: self.taps - 1], x[rows]])
            for n in range(rows.stop - rows.start):
                out[rows.start + n] = (inputs[n : n + self.taps] * taps.reshape(self.taps, -1)).sum(axis=0)
            kept = self.taps - 1 + step.drafted(rows.start)
            stored[:kept] = inputs[len(inputs) - kept :]
        return [self.activation(out) if self.activation else out]

    def launches(self, site: Site[Convolve], schedule: Schedule) -> list[Launch]:
        """Each invocation takes one channel, and keeps its taps and its last inputs in registers."""
        k = RowKernel("convolve", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        width = site.inputs.x.spec.width
        channel = k.group_x * k.workgroup + k.local
        with k.sequence() as (first, end), k.when(channel < width):
            slot = k.step.slot(first)
            is_new = k.step.position(first) == 0
            taps = [inputs.taps[n * width + channel] for n in range(self.taps)]
            oldest = k.step.replayed(first) if self.log else 0
            stored = (inputs.state[slot, (oldest + n) * width + channel] for n in range(self.taps - 1))
            past = [k.variable(where(is_new, 0.0, value)) for value in stored]
            for row in k.loop(first, end):
                window = [*(each.value for each in past), inputs.x[row, channel]]
                total = sum(value * tap for value, tap in zip(window, taps, strict=True))
                out[row, channel] = self.activation(total) if self.activation else total
                for each, value in zip(past, window[1:], strict=True):
                    each.value = value
            if self.log:
                self.save_with_log(k, inputs.x, inputs.state, first, width, channel)
            else:
                for n, each in enumerate(past):
                    inputs.state[slot, n * width + channel] = each.value
        return [k.launch(-(-width // k.workgroup))]

    def save_with_log(self, k: RowKernel, x: Array, slots: Array, first: Int, width: int, channel: Int) -> None:
        """Traces the saving of a channel's last inputs and then its draft's, for the sequence at row `first`."""
        slot = k.step.slot(first)
        kept = self.taps - 1 + k.step.drafted(first)
        for n in k.loop(0, kept):  # From the oldest, so that each is moved before it is overwritten.
            offset = k.step.last_row(first) + 1 - kept + n - first
            earlier = slots[slot, (k.step.replayed(first) + self.taps - 1 + minimum(offset, -1)) * width + channel]
            value = where(offset < 0, earlier, x[first + maximum(offset, 0), channel])
            slots[slot, n * width + channel] = where(k.step.position(first) + offset < 0, 0.0, value)


@dataclass(frozen=True)
class DeltaNet(Op):
    """Linear attention by the gated delta rule. The input `qkv` has q, k and v side by side.

    Each value head has a state S [key dimension, value dimension]. With q and k of unit length, each token does:

        S *= exp(−rate · softplus(a + time bias))
        S += k ⊗ sigmoid(b) · (v − Sᵀk)
        out = Sᵀq / √key_dim

    A slot has the states, and then `log` entries. Each is a token's rows of `qkv`, `a` and `b`, and some padding.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool
    """Whether value head h has key head h % key_heads. If not, neighbouring value heads share one."""
    log: int = 0

    _definition = ("compute", "_advance")

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (self.value_heads * self.value_dim,)

    @property
    def state_width(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def entry_width(self) -> int:
        """The floats in an entry of the log: whole cache lines, with room for a kernel to keep four gates a head."""
        return -(-(self.channels + 4 * self.value_heads) // 16) * 16

    def work(self, site: Site[DeltaNet], positions: int) -> int:
        return 4 * self.state_width

    def key_head(self, head: Int) -> Int:
        return head % self.key_heads if self.tiled else head // (self.value_heads // self.key_heads)

    def starts(self, head: Int) -> tuple[Int, Int, Int]:
        """Where a value head's q, k and v start in `qkv`."""
        q = self.key_head(head) * self.key_dim
        keys = self.key_heads * self.key_dim
        return q, keys + q, 2 * keys + head * self.value_dim

    @staticmethod
    def decay(a: Float, rate: Float, time_bias: Float) -> Float:
        return exp(-rate * softplus(a + time_bias))

    def compute(
        self, step: StepTable, qkv: Floats, a: Floats, b: Floats, rates: Floats, time_biases: Floats, state: Floats
    ) -> list[Floats]:
        out = np.empty((len(qkv), self.value_heads * self.value_dim), qkv.dtype)
        inputs = np.hstack([qkv, a, b])
        for rows, slot in _sequences(step, state):
            s = slot[: self.state_width].reshape(self.value_heads, self.key_dim, self.value_dim)
            log = slot[self.state_width :].reshape(-1, self.entry_width)[:, : inputs.shape[1]]
            for entry in log[: step.replayed(rows.start)]:
                self._advance(s, entry, rates, time_biases)
            first_drafted = rows.stop - step.drafted(rows.start)
            for row in range(rows.start, rows.stop):
                if row == first_drafted:
                    s = s.copy()
                out[row] = self._advance(s, inputs[row], rates, time_biases)
            log[: rows.stop - first_drafted] = inputs[first_drafted : rows.stop]
        return [out]

    def _advance(self, s: Floats, token: Floats, rates: Floats, time_biases: Floats) -> Floats:
        """Updates the states for a token, given its `qkv`, `a` and `b` side by side, and returns its output."""
        starts = self.starts(np.arange(self.value_heads)[:, None])
        dims = self.key_dim, self.key_dim, self.value_dim
        q, k, v = (token[start + np.arange(dim)] for start, dim in zip(starts, dims, strict=True))
        q, k = (each / np.sqrt(np.sum(each * each, axis=-1, keepdims=True) + L2_EPS) for each in (q, k))
        a, b = token[self.channels :].reshape(2, -1)
        s *= self.decay(a, rates, time_biases)[:, None, None]
        delta = v[:, None] - k[:, None] @ s
        s += k[:, :, None] * (sigmoid(b)[:, None, None] * delta)
        out: Floats = np.ravel(q[:, None] @ s) * self.key_dim**-0.5
        return out

    def launches(self, site: Site[DeltaNet], schedule: Schedule) -> list[Launch]:
        """Each workgroup takes a value head, and each invocation a column of its state."""
        k = RowKernel("delta_net", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        head = k.group_x
        q_at, k_at, v_at = self.starts(head)
        # The decay and the delta of each token of a draft, from which its states are worked out and never stored.
        updates = k.shared(2 * self.log * k.workgroup) if self.log else None
        with k.sequence() as (first, end):
            tokens = TokenInputs(k, self, first, inputs.qkv, inputs.a, inputs.b, inputs.state)
            slot = tokens.slot
            for column in k.spread(self.value_dim):
                for row in k.loop(tokens.start, end):
                    decay = self.decay(tokens.a(row, head), inputs.rates[head], inputs.time_biases[head])
                    is_new = k.step.position(first) + row == first

                    def decayed(i: Int, at: Int, row: Int = row, decay: Float = decay, is_new: Int = is_new) -> Float:
                        cell = k.variable(where(is_new, 0.0, inputs.state[slot, at]))
                        if updates is not None:
                            for earlier in k.loop(tokens.first_drafted, row):
                                update = 2 * ((earlier - tokens.first_drafted) * k.workgroup + k.local)
                                cell.value *= updates[update]
                                cell.value += inputs.qkv[earlier, k_at + i] * updates[update + 1]
                        return cell.value * decay

                    sums: list[Variable] = [k.variable(0.0) for _ in range(4)]
                    q_squares, k_squares, recalled, result = sums
                    for i in k.loop(0, self.key_dim):
                        key = tokens.qkv(row, k_at + i)
                        recalled.value += decayed(i, (head * self.key_dim + i) * self.value_dim + column) * key
                        k_squares.value += key * key
                    k_scale = 1.0 / sqrt(k_squares.value + L2_EPS)
                    beta = sigmoid(tokens.b(row, head))
                    delta = beta * (tokens.qkv(row, v_at + column) - recalled.value * k_scale) * k_scale
                    for i in k.loop(0, self.key_dim):
                        at = (head * self.key_dim + i) * self.value_dim + column
                        query = tokens.qkv(row, q_at + i)
                        updated = decayed(i, at) + tokens.qkv(row, k_at + i) * delta
                        with k.when(not self.log or row < tokens.first_drafted):
                            inputs.state[slot, at] = updated
                        result.value += updated * query
                        q_squares.value += query * query
                    if updates is not None:
                        with k.when(row >= tokens.first_drafted):
                            update = 2 * ((row - tokens.first_drafted) * k.workgroup + k.local)
                            updates[update] = decay
                            updates[update + 1] = delta
                    length = sqrt((q_squares.value + L2_EPS) * self.key_dim)
                    with k.when(not self.log or row >= first):
                        out[row, head * self.value_dim + column] = result.value / length
        return [k.launch(self.value_heads), *self.log_launches(site, schedule)]

    def log_launches(self, site: Site[DeltaNet], schedule: Schedule) -> list[Launch]:
        """The launch that logs the drafts, if a step can have any. It comes after the one that reads the old log."""
        if not self.log or site.max_rows == 1:
            return []
        k = RowKernel("delta_net_log", schedule)
        slots = k.floats(site.inputs.state, writable=True)
        parts = [(k.floats(x), x.spec.width) for x in (site.inputs.qkv, site.inputs.a, site.inputs.b)]
        with k.row() as row:
            entry = row - (k.step.last_row(row) + 1 - k.step.drafted(row))
            with k.when(entry >= 0):
                start = self.state_width + entry * self.entry_width
                for part, width in parts:
                    for i in k.loop(k.group_x * k.workgroup + k.local, width, _LOG_GROUPS * k.workgroup):
                        slots[k.step.slot(row), start + i] = part[row, i]
                    start += width
        return [k.launch(_LOG_GROUPS)]


class TokenInputs:
    """Traces reads of a sequence's inputs to a delta net. Rows before its first are the accepted ones in its log."""

    def __init__(self, k: RowKernel, op: DeltaNet, first: Int, qkv: Array, a: Array, b: Array, slots: Array) -> None:
        self._op = op
        self._first = first
        self._qkv = qkv
        self._a = a
        self._b = b
        self._slots = slots
        self.slot = k.step.slot(first)
        self.start = first - k.step.replayed(first) if op.log else first
        self.first_drafted = k.step.last_row(first) + 1 - k.step.drafted(first) if op.log else 0

    def qkv(self, row: Int, i: Int) -> Float:
        return self._read(self._qkv, 0, row, i)

    def qkv4(self, row: Int, i: Int) -> list[Float]:
        """Four neighbours in one load."""
        if not self._op.log:
            return list(self._qkv.load4(row, i))
        logged = self._slots.load4(self.slot, self._entry(row) + i)
        given = self._qkv.load4(maximum(row, self._first), i)
        return [where(row < self._first, old, new) for old, new in zip(logged, given, strict=True)]

    def a(self, row: Int, head: Int) -> Float:
        return self._read(self._a, self._op.channels, row, head)

    def b(self, row: Int, head: Int) -> Float:
        return self._read(self._b, self._op.channels + self._op.value_heads, row, head)

    def _entry(self, row: Int) -> Int:
        return self._op.state_width + where(row < self._first, row - self.start, 0) * self._op.entry_width

    def _read(self, rows: Array, offset: int, row: Int, i: Int) -> Float:
        if not self._op.log:
            return rows[row, i]
        logged = self._slots[self.slot, self._entry(row) + offset + i]
        return where(row < self._first, logged, rows[maximum(row, self._first), i])
