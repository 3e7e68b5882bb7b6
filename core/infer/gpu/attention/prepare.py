"""Norms and rotates a step's new queries and keys, and appends its keys and values to the cache."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace

from infer.gpu.attention.pages import open_pages
from infer.gpu.attention.softmax import ceil_power_of_two, read_floats
from infer.gpu.attention.tile import bind_queries
from infer.gpu.attention.work import WorkList
from infer.kernels import Launch, Site
from infer.lang import Array, Float, Int, Schedule, fma, minimum, sqrt
from infer.ops import Attend, RowKernel
from infer.ops.attention import Heads
from infer.ops.kv_quantization import Head, hadamard_in_place
from infer.tensor import KvQuantization


class NewHeads:
    """Traces a token's `heads` queries from `first_head`, and their key and value, or only one or the other.

    Each query has some neighbouring invocations. The key's norm is summed by as many, in whichever launch it is stored,
    so its bits are always the same.
    """

    def __init__(
        self, k: RowKernel, site: Site[Attend], heads: int, row: Int, first_head: Int, *, queries: bool, key: bool
    ) -> None:
        self._k = k
        self._site = site
        self._op = op = site.op
        self._heads = heads
        self._inputs = Heads(k, site)
        self._lanes = min(k.workgroup // ceil_power_of_two(heads), 32)
        self._query = minimum(k.local // self._lanes, heads - 1)
        self.kv_head = first_head // (op.heads // op.kv_heads)
        wanted = {"q": first_head + self._query} if queries else {}
        wanted |= {"k": self.kv_head, "v": self.kv_head} if key else {}
        raw = {name: self._inputs.raw(name, row, head) for name, head in wanted.items()}
        normed = {name: head for name, head in raw.items() if self._inputs.has_norm(name)}
        scales = self._inverse_rms(normed) if normed else {}
        self._prepared = {name: self._inputs.finished(name, row, head, scales.get(name)) for name, head in raw.items()}

    def stage_queries(self, shared: Array) -> None:
        """Put the scaled queries in workgroup memory, end to end. A barrier must follow."""
        k = self._k
        dim = self._op.head_dim
        for first in k.loop(0, dim, self._lanes):
            i = first + k.local % self._lanes
            value = self._prepared["q"](minimum(i, dim - 1)) * self._op.scale
            with k.when((k.local < self._heads * self._lanes) & (i < dim)):
                shared[self._query * dim + i] = value
        codes = self._site.inputs.key_cache.spec.element
        if isinstance(codes, KvQuantization):
            hadamard_in_place(k, codes, shared, self._heads * dim)

    def key_and_value(self) -> tuple[Head, Head]:
        return self._prepared["k"], self._prepared["v"]

    def _inverse_rms(self, raw: dict[str, Head]) -> dict[str, Float]:
        k = self._k
        dim = self._op.head_dim
        squares = {name: k.variable(0.0) for name in raw}
        for first in k.loop(0, dim, self._lanes):
            i = first + k.local % self._lanes
            with k.when(dim % self._lanes == 0 or i < dim):
                for name, head in raw.items():
                    squares[name].value = fma(head(i), head(i), squares[name].value)
        exchanges = {name: k.shared(k.workgroup) for name in raw}
        for name, exchange in exchanges.items():
            exchange[k.local] = squares[name].value
        k.barrier()
        scales = {}
        for name, exchange in exchanges.items():
            parts = read_floats(exchange, self._query * self._lanes, self._lanes)
            scales[name] = 1.0 / sqrt(functools.reduce(operator.add, parts) / dim + self._op.eps)
        return scales


def store(site: Site[Attend], schedule: Schedule, heads: int) -> Launch:
    """The launch that only appends to the cache."""
    k = RowKernel("attention_store", replace(schedule, subgroup=0))
    cache = open_pages(k, site, writable=True)
    with k.row() as row:
        first_head = k.group_x * (site.op.heads // site.op.kv_heads)
        new = NewHeads(k, site, heads, row, first_head, queries=False, key=True)
        cache.store(row, new.kv_head, *new.key_and_value())
    return k.launch(site.op.kv_heads)


def prepare(work: WorkList, schedule: Schedule, heads: int, *, stores: bool) -> Launch:
    """The launch that writes the queries, and with `stores` appends to the cache. One workgroup makes the work list."""
    site = work.site
    op = site.op
    k = RowKernel("attention_prepare", replace(schedule, subgroup=0))
    queries = bind_queries(k, op, writable=True)
    staged = k.shared(heads * op.head_dim)
    with k.when((k.group_x == 0) & (k.group_y == 0)):
        work.write(k)
    with k.row() as row, k.when(k.group_x > 0):
        first_head = (k.group_x - 1) * heads
        new = NewHeads(k, site, heads, row, first_head, queries=True, key=stores)
        new.stage_queries(staged)
        k.barrier()
        for quad in k.spread(heads * op.head_dim // 4):
            queries.store4(row, first_head * op.head_dim + 4 * quad, staged.load4(0, 4 * quad))
        if stores:
            with k.when(first_head % (op.heads // op.kv_heads) == 0):
                open_pages(k, site, writable=True).store(row, new.kv_head, *new.key_and_value())
    return k.launch(1 + op.heads // heads)
