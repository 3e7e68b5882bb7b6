"""The gated delta net, which is the linear attention of Qwen3.5 and Qwen3-Next."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Float, Int, Schedule, Variable, exp, sqrt, where
from infer.ops.base import Floats, RowKernel
from infer.ops.elementwise import sigmoid, softplus
from infer.ops.recurrent import MatrixRecurrence, TokenInputs
from infer.step import StepTable

L2_EPS = 1e-6


@dataclass(frozen=True)
class DeltaNet(MatrixRecurrence):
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
    log: int = 0

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_dim, self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def entry_width(self) -> int:
        """The floats in an entry of the log: whole cache lines, with room for a kernel to keep four gates a head."""
        return -(-(self.channels + 4 * self.value_heads) // 16) * 16

    def work(self, site: Site[DeltaNet], positions: int) -> int:
        return 4 * math.prod(self.state_shape)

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
        return [self._scan(step, np.hstack([qkv, a, b]), state, rates, time_biases)]

    def _advance(self, s: Floats, token: Floats, *constants: Floats) -> Floats:
        starts = self.starts(np.arange(self.value_heads)[:, None])
        dims = self.key_dim, self.key_dim, self.value_dim
        q, k, v = (token[start + np.arange(dim)] for start, dim in zip(starts, dims, strict=True))
        q, k = (each / np.sqrt(np.sum(each * each, axis=-1, keepdims=True) + L2_EPS) for each in (q, k))
        a, b = token[self.channels :].reshape(2, -1)
        s *= self.decay(a, *constants)[:, None, None]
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
            tokens = TokenInputs(k, site, inputs, first)
            slot = tokens.slot
            for column in k.spread(self.value_dim):
                for row in k.loop(tokens.start, end):
                    decay = self.decay(tokens.read("a", row, head), inputs.rates[head], inputs.time_biases[head])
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
                        key = tokens.read("qkv", row, k_at + i)
                        recalled.value += decayed(i, (head * self.key_dim + i) * self.value_dim + column) * key
                        k_squares.value += key * key
                    k_scale = 1.0 / sqrt(k_squares.value + L2_EPS)
                    beta = sigmoid(tokens.read("b", row, head))
                    delta = beta * (tokens.read("qkv", row, v_at + column) - recalled.value * k_scale) * k_scale
                    for i in k.loop(0, self.key_dim):
                        at = (head * self.key_dim + i) * self.value_dim + column
                        query = tokens.read("qkv", row, q_at + i)
                        updated = decayed(i, at) + tokens.read("qkv", row, k_at + i) * delta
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
