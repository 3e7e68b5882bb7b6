"""Ops that carry a state from token to token. Each takes all of a step's tokens, one by one, in a single launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Float, Int, Schedule, exp, sqrt, where
from infer.ops.base import Floats, Op, RowKernel
from infer.ops.elementwise import sigmoid, softplus
from infer.step import StepTable

L2_EPS = 1e-6


def _with_states(step: StepTable, slots: Floats) -> Iterator[tuple[int, Floats]]:
    """Each row, with its sequence's slot to read and write."""
    for row in range(step.rows):
        if step.position(row) == 0:
            slots[step.slot(row)] = 0
        yield row, slots[step.slot(row)]


@dataclass(frozen=True)
class Convolve(Op):
    """(x, weights, state): a causal convolution of each channel by itself.

    The weights are [tap, channel] and the state is [taps − 1, channel], both from the oldest input.
    """

    input_names = ("x", "taps", "state")

    taps: int
    activation: Callable[[Float], Float] | None = None

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return inputs[:1]

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        (x, weights, slots), out = inputs, np.empty_like(inputs[0])
        for row, state in _with_states(step, slots):
            window = np.concatenate([state, x[row]])
            out[row], state[:] = (window * weights).reshape(self.taps, -1).sum(axis=0), window[x.shape[1] :]
        return [self.activation(out) if self.activation else out]

    def launches(self, site: Site[Convolve], schedule: Schedule) -> list[Launch]:
        """An invocation for each channel, with its taps and its last inputs in registers."""
        k, width = RowKernel("convolve", schedule), site.inputs[0].spec.width
        x, weights = map(k.floats, site.inputs[:2])
        slots, out = (k.floats(operand, writable=True) for operand in (site.inputs[2], site.outputs[0]))
        channel = k.group_x * k.workgroup + k.local
        with k.sequence() as (first, end), k.when(channel < width):
            slot, fresh = k.step.slot(first), k.step.position(first) == 0
            taps = [weights[n * width + channel] for n in range(self.taps)]
            past = [k.variable(where(fresh, 0.0, slots[slot, n * width + channel])) for n in range(self.taps - 1)]
            for row in k.loop(first, end):
                window = [*(each.value for each in past), x[row, channel]]
                total = sum(value * tap for value, tap in zip(window, taps, strict=True))
                out[row, channel] = self.activation(total) if self.activation else total
                for each, value in zip(past, window[1:], strict=True):
                    each.value = value
            for n, each in enumerate(past):
                slots[slot, n * width + channel] = each.value
        return [k.launch(-(-width // k.workgroup))]


@dataclass(frozen=True)
class DeltaNet(Op):
    """(q, k and v side by side, a, b, rates, time biases, state): linear attention by the gated delta rule.

    Each value head has a state S [key dimension, value dimension]. With q and k of unit length, each token does:

        S *= exp(−rate · softplus(a + time bias))
        S += k ⊗ sigmoid(b) · (v − Sᵀk)
        out = Sᵀq / √key_dim
    """

    input_names = ("qkv", "a", "b", "rates", "time_biases", "state")

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool
    """Whether value head h has key head h % key_heads. If not, neighbouring value heads share one."""

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (self.value_heads * self.value_dim,)

    @property
    def state_width(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim

    def work(self, site: Site[DeltaNet], positions: int) -> int:
        return 4 * self.state_width

    def key_head(self, head: Int) -> Int:
        return head % self.key_heads if self.tiled else head // (self.value_heads // self.key_heads)

    def starts(self, head: Int) -> tuple[Int, Int, Int]:
        """Where a value head's q, k and v start in the first input."""
        q, keys = self.key_head(head) * self.key_dim, self.key_heads * self.key_dim
        return q, keys + q, 2 * keys + head * self.value_dim

    @staticmethod
    def decay(a: Float, rate: Float, time_bias: Float) -> Float:
        return exp(-rate * softplus(a + time_bias))

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        x, a, b, rates, time_biases, slots = inputs
        starts, dims = self.starts(np.arange(self.value_heads)[:, None]), (self.key_dim, self.key_dim, self.value_dim)
        q, k, v = (x.take(start + np.arange(dim), axis=1) for start, dim in zip(starts, dims, strict=True))
        q, k = (each / np.sqrt(np.sum(each * each, axis=-1, keepdims=True) + L2_EPS) for each in (q, k))
        decay, strength, out = self.decay(a, rates, time_biases), sigmoid(b), np.empty_like(v)
        for row, slot in _with_states(step, slots):
            state = slot.reshape(self.value_heads, self.key_dim, self.value_dim)
            state *= decay[row, :, None, None]
            surprise = v[row, :, None] - k[row, :, None] @ state
            state += k[row, :, :, None] * (strength[row, :, None, None] * surprise)
            out[row] = (q[row, :, None] @ state)[:, 0] * self.key_dim**-0.5
        return [out.reshape(len(x), -1)]

    def launches(self, site: Site[DeltaNet], schedule: Schedule) -> list[Launch]:
        """A workgroup for each value head, and an invocation for each column of its state."""
        k = RowKernel("delta_net", schedule)
        x, a, b, rates, time_biases = map(k.floats, site.inputs[:5])
        slots, out = (k.floats(operand, writable=True) for operand in (site.inputs[5], site.outputs[0]))
        head = k.group_x
        q_at, k_at, v_at = self.starts(head)
        with k.sequence() as (first, end):
            slot = k.step.slot(first)
            for column in k.spread(self.value_dim):
                for row in k.loop(first, end):
                    decay, fresh = self.decay(a[row, head], rates[head], time_biases[head]), k.step.position(row) == 0
                    q_squares, k_squares, recalled, result = (k.variable(0.0) for _ in range(4))
                    for i in k.loop(0, self.key_dim):
                        at, key = (head * self.key_dim + i) * self.value_dim + column, x[row, k_at + i]
                        slots[slot, at] = faded = where(fresh, 0.0, slots[slot, at]) * decay
                        recalled.value += faded * key
                        k_squares.value += key * key
                    k_scale = 1.0 / sqrt(k_squares.value + L2_EPS)
                    change = sigmoid(b[row, head]) * (x[row, v_at + column] - recalled.value * k_scale) * k_scale
                    for i in k.loop(0, self.key_dim):
                        at, query = (head * self.key_dim + i) * self.value_dim + column, x[row, q_at + i]
                        slots[slot, at] = updated = slots[slot, at] + x[row, k_at + i] * change
                        result.value += updated * query
                        q_squares.value += query * query
                    length = sqrt((q_squares.value + L2_EPS) * self.key_dim)
                    out[row, head * self.value_dim + column] = result.value / length
        return [k.launch(self.value_heads)]
