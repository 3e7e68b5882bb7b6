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
    """A causal depthwise convolution over the tokens of each sequence.

    The input `taps` is [tap, channel] and a slot of `state` is [taps − 1, channel], both from the oldest token.
    """

    taps: int
    activation: Callable[[Float], Float] | None = None

    def compute(self, step: StepTable, x: Floats, taps: Floats, state: Floats) -> list[Floats]:
        out = np.empty_like(x)
        for row, slot in _with_states(step, state):
            window = np.concatenate([slot, x[row]])
            out[row] = (window * taps).reshape(self.taps, -1).sum(axis=0)
            slot[:] = window[x.shape[1] :]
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
            stored = (inputs.state[slot, n * width + channel] for n in range(self.taps - 1))
            past = [k.variable(where(is_new, 0.0, value)) for value in stored]
            for row in k.loop(first, end):
                window = [*(each.value for each in past), inputs.x[row, channel]]
                total = sum(value * tap for value, tap in zip(window, taps, strict=True))
                out[row, channel] = self.activation(total) if self.activation else total
                for each, value in zip(past, window[1:], strict=True):
                    each.value = value
            for n, each in enumerate(past):
                inputs.state[slot, n * width + channel] = each.value
        return [k.launch(-(-width // k.workgroup))]


@dataclass(frozen=True)
class DeltaNet(Op):
    """Linear attention by the gated delta rule. The input `qkv` has q, k and v side by side.

    Each value head has a state S [key dimension, value dimension]. With q and k of unit length, each token does:

        S *= exp(−rate · softplus(a + time bias))
        S += k ⊗ sigmoid(b) · (v − Sᵀk)
        out = Sᵀq / √key_dim
    """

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
        starts = self.starts(np.arange(self.value_heads)[:, None])
        dims = self.key_dim, self.key_dim, self.value_dim
        q, k, v = (qkv.take(start + np.arange(dim), axis=1) for start, dim in zip(starts, dims, strict=True))
        q, k = (each / np.sqrt(np.sum(each * each, axis=-1, keepdims=True) + L2_EPS) for each in (q, k))
        decay = self.decay(a, rates, time_biases)
        beta = sigmoid(b)
        out = np.empty_like(v)
        for row, slot in _with_states(step, state):
            s = slot.reshape(self.value_heads, self.key_dim, self.value_dim)
            s *= decay[row, :, None, None]
            delta = v[row, :, None] - k[row, :, None] @ s
            s += k[row, :, :, None] * (beta[row, :, None, None] * delta)
            out[row] = (q[row, :, None] @ s)[:, 0] * self.key_dim**-0.5
        return [out.reshape(len(qkv), -1)]

    def launches(self, site: Site[DeltaNet], schedule: Schedule) -> list[Launch]:
        """Each workgroup takes a value head, and each invocation a column of its state."""
        k = RowKernel("delta_net", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        qkv = inputs.qkv
        head = k.group_x
        q_at, k_at, v_at = self.starts(head)
        with k.sequence() as (first, end):
            slot = k.step.slot(first)
            for column in k.spread(self.value_dim):
                for row in k.loop(first, end):
                    decay = self.decay(inputs.a[row, head], inputs.rates[head], inputs.time_biases[head])
                    is_new = k.step.position(row) == 0
                    q_squares, k_squares, recalled, result = (k.variable(0.0) for _ in range(4))
                    for i in k.loop(0, self.key_dim):
                        at = (head * self.key_dim + i) * self.value_dim + column
                        key = qkv[row, k_at + i]
                        inputs.state[slot, at] = decayed = where(is_new, 0.0, inputs.state[slot, at]) * decay
                        recalled.value += decayed * key
                        k_squares.value += key * key
                    k_scale = 1.0 / sqrt(k_squares.value + L2_EPS)
                    beta = sigmoid(inputs.b[row, head])
                    delta = beta * (qkv[row, v_at + column] - recalled.value * k_scale) * k_scale
                    for i in k.loop(0, self.key_dim):
                        at = (head * self.key_dim + i) * self.value_dim + column
                        query = qkv[row, q_at + i]
                        inputs.state[slot, at] = updated = inputs.state[slot, at] + qkv[row, k_at + i] * delta
                        result.value += updated * query
                        q_squares.value += query * query
                    length = sqrt((q_squares.value + L2_EPS) * self.key_dim)
                    out[row, head * self.value_dim + column] = result.value / length
        return [k.launch(self.value_heads)]
