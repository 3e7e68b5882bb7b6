"""Attention over a paged cache."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from infer.errors import InferError
from infer.kernels import Launch, Operand, Site
from infer.lang import Array, Element, Float, Int, Schedule, exp, maximum, minimum, where
from infer.ops.base import Floats, Op, RowKernel
from infer.ops.codes import CodedPages, Head, decode, encode, hadamard
from infer.ops.elementwise import soft_cap
from infer.ops.norm import inverse_rms, normalize
from infer.ops.rope import Rotate
from infer.step import StepTable
from infer.tensor import PAGE, Codes, Scratch

NO_SCORE = -3.0e38


def saturate_half(x: Float) -> Float:
    """A NaN stays one."""
    return where(x > 65504.0, 65504.0, where(x < -65504.0, -65504.0, x))


@dataclass(frozen=True)
class Rotary:
    """What is done to queries and keys on their way in: a norm of each head if there is an `eps`, then rotation."""

    rotate: Rotate
    eps: float | None = None


@dataclass(frozen=True)
class Attend(Op):
    """(q, k, v, key pages, value pages), then angles if `rotary`, then the norm weights of q and k if it has `eps`.

    The step's keys and values are stored first, so each is read as the cache rounds it, wherever the batch was cut.
    An f16 cache saturates: it never holds an infinity. For a quantised one, see `infer.ops.codes`.
    """

    input_names = ("q", "k", "v", "key_cache", "value_cache", "angles", "q_norm", "k_norm")

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    """A position sees those that are less than this far from it."""
    kind: int
    """Which of a sequence's page tables it uses."""
    rotary: Rotary | None = None
    cap: float | None = None
    """A soft cap on the scaled scores."""
    causal: bool = True
    """If not, a position also sees the later ones in its step."""

    _definition = ("compute", "prepare")

    def options_in_use(self, site: Site[Attend]) -> set[str]:
        options = super().options_in_use(site)
        if self.rotary and type(self.rotary.rotate) is not Rotate:
            options.add(f"rotation by {type(self.rotary.rotate).__name__}")
        return options

    @property
    def needs_whole_sequence(self) -> bool:
        return not self.causal

    def widths(self, *inputs: int) -> tuple[int, ...]:
        if self.head_dim % 2:
            raise InferError(f"heads of {self.head_dim} dimensions are not supported: the number must be even.")
        return inputs[:1]

    def work(self, site: Site[Attend], positions: int) -> int:
        return 2 * self.heads * self.head_dim * min(positions, (self.window or positions) * (1 if self.causal else 2))

    def traffic(self, site: Site[Attend], rows: int, positions: int) -> int:
        return super().traffic(site, rows, min(positions, (self.window or positions) + rows - 1))

    def first_seen(self, position: Int) -> Int:
        return maximum(position - (self.window - 1), 0) if self.window else 0

    def last_seen(self, step: StepTable, row: Int) -> Int:
        if self.causal:
            return step.position(row)
        last = step.position(step.last_row(row))
        return minimum(step.position(row) + (self.window - 1), last) if self.window else last

    def capped(self, score: Float) -> Float:
        return soft_cap(score, self.cap) if self.cap else score

    def prepare(self, step: StepTable, *inputs: Floats) -> tuple[Floats, Floats]:
        """Queries and keys as they meet, but for the cache's rounding."""
        q, k, _, keys, _, *extra = inputs
        if self.rotary:
            if self.rotary.eps is not None:
                q, k = normalize(q, extra[1], self.rotary.eps), normalize(k, extra[2], self.rotary.eps)
            q, k = (self.rotary.rotate.compute(step, x, extra[0])[0] for x in (q, k))
        if codes := Codes.of(keys.dtype, self.head_dim):
            return hadamard(q, codes.hadamard), hadamard(k / codes.hadamard, codes.hadamard)
        return q, k

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        (q, k), (v, keys, values) = self.prepare(step, *inputs), inputs[2:5]
        codes = Codes.of(keys.dtype, self.head_dim)

        def rounded(x: Floats) -> Floats:
            return encode(codes, x) if codes else np.clip(x, np.finfo(keys.dtype).min, np.finfo(keys.dtype).max)

        def heads(held: Floats) -> Floats:
            return (decode(codes, held) if codes else held.astype(np.float32)).reshape(len(held), self.kv_heads, -1)

        rows = np.arange(step.rows)
        positions = step.position(rows)
        for cache, new in ((keys, k), (values, v)):
            cache[step.page(rows, self.kind, positions), positions % PAGE] = rounded(new)

        out = np.empty_like(q)
        for row, position in enumerate(positions):
            seen = np.arange(self.first_seen(position), self.last_seen(step, row) + 1)
            place = step.page(row, self.kind, seen), seen % PAGE
            past_k, past_v = heads(keys[place]), heads(values[place])
            query = q[row].reshape(self.kv_heads, -1, self.head_dim)
            scores = self.capped(query @ past_k.transpose(1, 2, 0) * self.scale)
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            weights /= weights.sum(axis=-1, keepdims=True)
            out[row] = (weights @ past_v.transpose(1, 0, 2)).reshape(-1)
        return [out]

    def launches(self, site: Site[Attend], schedule: Schedule) -> list[Launch]:
        queries = Operand("queries", Scratch(4 * self.heads * self.head_dim))
        return [self._store(site, schedule, queries), self._attend(site, schedule, queries)]

    def _store(self, site: Site[Attend], schedule: Schedule, queries: Operand[Scratch]) -> Launch:
        """A workgroup for each query head, and one for each KV head."""
        k = RowKernel("attention_store", schedule)
        cache, q_out, heads = _pages(k, site, writable=True), k.floats(queries, writable=True), Heads(k, site)
        with k.row() as row:
            head, kv_head = minimum(k.group_x, self.heads - 1), maximum(k.group_x - self.heads, 0)
            query, key = heads.prepare(queries=[(row, head)], keys=[(row, kv_head)])
            with k.when(k.group_x < self.heads):
                for i in k.spread(self.head_dim):
                    q_out[row, head * self.head_dim + i] = query(i) * self.scale
            with k.when(k.group_x >= self.heads):
                cache.store(row, kv_head, key, heads.value(row, kv_head))
        return k.launch(self.heads + self.kv_heads)

    def _attend(self, site: Site[Attend], schedule: Schedule, queries: Operand[Scratch]) -> Launch:
        """A workgroup for each query head: softmax with a running maximum, a page at a time."""
        k = RowKernel("attention", schedule)
        q, cache = k.floats(queries), _pages(k, site, writable=False)
        out = k.floats(site.outputs[0], writable=True)
        weights, mixed = k.shared(PAGE), k.shared(self.head_dim)
        with k.row() as row:
            head, kv_head = k.group_x * self.head_dim, k.group_x // (self.heads // self.kv_heads)
            first, last = self.first_seen(k.step.position(row)), self.last_seen(k.step, row)
            query = cache.query(lambda i: q[row, head + i])
            top, total = k.variable(NO_SCORE), k.variable(0.0)
            for i in k.spread(self.head_dim):
                mixed[i] = 0.0
            for tile in k.loop(first // PAGE * PAGE, last + 1, PAGE):
                page, begin, end = (
                    k.step.page(row, self.kind, tile),
                    maximum(first, tile),
                    minimum(last + 1, tile + PAGE),
                )
                old_top = top.value
                for key in k.loop(begin + k.local, end, k.workgroup):
                    score = k.variable(0.0)
                    for i in k.loop(0, self.head_dim):
                        score.value += query(i) * cache.key(page, kv_head, key - tile, i)[0]
                    weights[key - tile] = capped = self.capped(score.value)
                    top.value = maximum(top.value, capped)
                top.value = k.reduce("max", top.value)
                fade = exp(maximum(old_top - top.value, -128.0))
                total.value *= fade
                for key in k.loop(begin + k.local, end, k.workgroup):
                    weights[key - tile] = weight = exp(weights[key - tile] - top.value)
                    total.value += weight
                k.barrier()
                for i in k.spread(self.head_dim):
                    blend = k.variable(mixed[i] * fade)
                    for key in k.loop(begin, end):
                        blend.value += weights[key - tile] * cache.value(page, kv_head, key - tile, i)[0]
                    mixed[i] = blend.value
                k.barrier()
            whole = k.reduce("add", total.value)
            for i in k.spread(self.head_dim):
                out[row, head + i] = mixed[i] / whole
        return k.launch(self.heads)

    def key_at(self, head: Int, slot: Int, i: Int) -> Int:
        """A page of keys is [KV head][run of dimensions][token][run], so that neighbouring tokens' loads coalesce."""
        run = 2 if self.head_dim % 8 else 8
        return (head * self.head_dim + i // run * run) * PAGE + slot * run + i % run

    def value_at(self, head: Int, slot: Int, i: Int) -> Int:
        """A page of values is [KV head][token][dimension]."""
        return (head * PAGE + slot) * self.head_dim + i


class _FloatPages:
    """Traces a layer's pages, which it reads a value at a time."""

    def __init__(self, k: RowKernel, site: Site[Attend], *, writable: bool) -> None:
        self._k, self._op, self._half = k, site.op, site.inputs[3].spec.element is Element.F16
        self._keys, self._values = (k.floats(operand, writable=writable) for operand in site.inputs[3:5])

    def query(self, given: Head) -> Head:
        return given

    def key(self, page: Int, head: Int, slot: Int, i: Int) -> list[Float]:
        return [self._keys[page, self._op.key_at(head, slot, i)]]

    def value(self, page: Int, head: Int, slot: Int, i: Int) -> list[Float]:
        return [self._values[page, self._op.value_at(head, slot, i)]]

    def store(self, row: Int, head: Int, key: Head, value: Head) -> None:
        k, op, position = self._k, self._op, self._k.step.position(row)
        page, slot = k.step.page(row, op.kind, position), position % PAGE
        for i in k.loop(2 * k.local, op.head_dim, 2 * k.workgroup):
            for array, at, read in ((self._keys, op.key_at, key), (self._values, op.value_at, value)):
                pair = read(i), read(i + 1)
                array.store_pair(page, at(head, slot, i), *(map(saturate_half, pair) if self._half else pair))


def _pages(k: RowKernel, site: Site[Attend], *, writable: bool) -> _FloatPages | CodedPages:
    if isinstance(site.inputs[3].spec.element, Codes):
        return CodedPages(k, site, 1, writable=writable)
    return _FloatPages(k, site, writable=writable)


class Heads:
    """Traces reads of the step's own heads, as `Attend` takes them in."""

    def __init__(self, k: RowKernel, site: Site[Attend]) -> None:
        self._k, self._op, self._inputs = k, site.op, site.inputs
        self._bind = functools.cache(lambda index: k.floats(site.inputs[index]))

    def value(self, row: Int, head: Int) -> Head:
        return self._raw(2, row, head)

    def prepare(self, queries: Sequence[tuple[Int, Int]] = (), keys: Sequence[tuple[Int, Int]] = ()) -> list[Head]:
        """Each (row, head), normed and turned; queries first. Every invocation of the workgroup must come here."""
        places = [(index, row, head) for index, group in enumerate((queries, keys)) for row, head in group]
        heads, rotary = [self._raw(*place) for place in places], self._op.rotary
        if rotary is None:
            return heads

        def normed(head: Head, scale: Float, weight: Array) -> Head:
            return lambda i: head(i) * scale * weight[i]

        def turned(head: Head, row: Int) -> Head:
            angles, pairs = self._bind(5), self._inputs[5].spec.width // 2
            return lambda i: rotary.rotate.turn(head, lambda j: angles[row, j], pairs, i)

        if rotary.eps is not None:
            scales = inverse_rms(self._k, heads, self._op.head_dim, rotary.eps)
            heads = list(map(normed, heads, scales, (self._bind(6 + index) for index, _, _ in places)))
        return list(map(turned, heads, (row for _, row, _ in places)))

    def _raw(self, index: int, row: Int, head: Int) -> Head:
        x = self._bind(index)
        return lambda i: x[row, head * self._op.head_dim + i]
