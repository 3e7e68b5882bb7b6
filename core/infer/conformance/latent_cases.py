"""The conformance cases of latent attention, and of its products with a matrix for each head."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from infer.formats import Format
from infer.ops import HeadMatMul, LatentAttend
from infer.ops.cases import Cached, Case, Weights
from infer.tensor import Rows, Vector


def latent_cases(formats: Sequence[Format]) -> Iterator[Case]:
    yield _attention("latent", 5, 96, 32, 37)
    # More pages than the CPU has splits of the context.
    yield replace(_attention("latent/deep", 1, 32, 32, 8), pages=17)
    # The same for a GPU, with heads that fill two workgroups unevenly and dimensions that fill no vector.
    yield _attention("latent/deep", 9, 70, 4, 171, adjacent=False)
    yield _attention("latent/quantized", 3, 64, 32, 9, kv_dtype="q8")
    yield _attention("latent/quantized", 2, 64, 64, 1, kv_dtype="q4")
    yield _attention("latent/quantized", 2, 24, 12, 9, kv_dtype="q8")

    named = {format.name: format for format in formats}
    if {"Q4_K", "Q8_0", "F16"} <= named.keys():
        yield Case("head_matmul", HeadMatMul(3), (Rows(3 * 128), Weights(3 * 48, 96, named["Q8_0"])), (1, 99))
        yield Case("head_matmul", HeadMatMul(2), (Rows(2 * 256), Weights(2 * 16, 256, named["Q4_K"])))
        yield Case("head_matmul", HeadMatMul(5), (Rows(5 * 9), Weights(5 * 3, 7, named["F16"])))


def _attention(
    name: str, heads: int, rank: int, rope_dim: int, *max_rows: int, adjacent: bool = True, kv_dtype: str | None = None
) -> Case:
    op = LatentAttend(heads, rank, rope_dim, (rank + rope_dim) ** -0.5, 1e-3, adjacent, kind=1)
    cache = Cached(op.key_dim, op.unit, kv_dtype)
    q = Rows(heads * (3 + rope_dim))
    return Case(name, op, (Rows(heads * rank), q, Rows(op.key_dim), cache, Rows(rope_dim), Vector(rank)), max_rows)
