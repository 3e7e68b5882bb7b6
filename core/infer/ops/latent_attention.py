"""Multi-head latent attention (MLA), in the absorbed form: every head attends to the same cached latents."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from infer.errors import InferError
from infer.kernels import Launch, Operands, Site
from infer.lang import Schedule
from infer.ops.base import Floats, Op
from infer.ops.kv_quantization import decode, encode, hadamard
from infer.ops.latent_kernels import latent_launches
from infer.ops.norm import normalize
from infer.ops.rope import Rotate
from infer.step import StepTable
from infer.tensor import PAGE, KvQuantization, Rows, Spec

_HEADS_IN_A_CHECK = 5


@dataclass(frozen=True)
class LatentAttend(Op):
    """Causal attention over one paged cache, in which a token is its normed latent and then its rotated key.

    All of that is the key of every head, and the latent alone is the value. A head's query is its part of `absorbed`,
    and then the last `rope_dim` dimensions of its part of `q`, rotated. The result is [heads, rank].

    The step's tokens are stored first, so each is read as the cache rounds it. A quantised cache holds them after a
    Hadamard transform, as it does the keys of `Attend`. Here the values are in that basis too, so the result is
    transformed back.
    """

    input_names = ("absorbed", "q", "kv", "cache", "angles", "latent_norm")

    heads: int
    rank: int
    """The width of a latent."""
    rope_dim: int
    scale: float
    eps: float
    """That of the latent's norm."""
    adjacent: bool
    """Whether the two halves of a rotary pair are neighbours."""
    kind: int
    """Which of a sequence's page tables it uses."""

    _definition = ("compute", "prepare")

    @property
    def key_dim(self) -> int:
        return self.rank + self.rope_dim

    @property
    def unit(self) -> int:
        """What the cache takes for the size of a head, so that no quantised run has both latent and key in it."""
        return math.gcd(self.rank, self.rope_dim)

    @property
    def rotate(self) -> Rotate:
        return Rotate(self.rope_dim, self.adjacent)

    def widths(self, absorbed: int, *others: int) -> tuple[int, ...]:
        if self.rank % 2:
            raise InferError(f"latents of {self.rank} dimensions are not supported: the number must be even.")
        return (absorbed,)

    def work(self, site: Site[LatentAttend], positions: int) -> int:
        return self.heads * (self.key_dim + self.rank) * positions

    def shrunk(self, inputs: Sequence[Spec]) -> tuple[Op, Sequence[Spec]]:
        """Random queries and keys get scores of the usual size. Larger ones would make the softmax a step."""
        heads = min(self.heads, _HEADS_IN_A_CHECK)
        smaller = replace(self, heads=heads, scale=min(self.scale, self.key_dim**-0.5))
        return smaller, [Rows(heads * self.rank), Rows(heads * self.rope_dim), *inputs[2:]]

    def prepare(self, step: StepTable, *arrays: Floats) -> tuple[Floats, Floats]:
        """The queries, as [rows, heads, key_dim], and the keys before the cache rounds them."""
        inputs = Operands.named(arrays, self.input_names)
        rows = len(inputs.kv)
        q_rotary = inputs.q.reshape(rows, self.heads, -1)[..., -self.rope_dim :]
        (q_rotated,) = self.rotate.compute(step, q_rotary, inputs.angles)
        queries = np.concatenate([inputs.absorbed.reshape(rows, self.heads, self.rank), q_rotated], axis=-1)
        latents = normalize(inputs.kv[:, : self.rank], inputs.latent_norm, self.eps)
        (k_rotated,) = self.rotate.compute(step, inputs.kv[:, self.rank :], inputs.angles)
        keys = np.hstack([latents, k_rotated])
        codes = KvQuantization.of(inputs.cache.dtype, self.unit)
        if codes:
            return hadamard(queries, codes.hadamard), hadamard(keys / codes.hadamard, codes.hadamard)
        return queries, keys

    def compute(self, step: StepTable, *arrays: Floats) -> list[Floats]:
        cache = Operands.named(arrays, self.input_names).cache
        codes = KvQuantization.of(cache.dtype, self.unit)
        queries, new = self.prepare(step, *arrays)
        rows = np.arange(step.rows)
        positions = step.position(rows)
        rounded = encode(codes, new) if codes else new.clip(np.finfo(cache.dtype).min, np.finfo(cache.dtype).max)
        cache[step.page(rows, self.kind, positions), positions % PAGE] = rounded

        out = np.empty((len(rows), self.heads * self.rank), np.float32)
        for row, position in enumerate(positions):
            seen = np.arange(position + 1)
            cached = cache[step.page(row, self.kind, seen), seen % PAGE]
            keys = decode(codes, cached) if codes else cached.astype(np.float32)
            scores = queries[row] @ keys.T * self.scale
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            weights /= weights.sum(axis=-1, keepdims=True)
            out[row] = (weights @ keys[:, : self.rank]).ravel()
        return [hadamard(out, codes.hadamard) if codes else out]

    def launches(self, site: Site[LatentAttend], schedule: Schedule) -> list[Launch]:
        return latent_launches(site, schedule)
