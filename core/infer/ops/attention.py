"""Attention over a paged cache."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from infer.errors import InferError
from infer.kernels import Launch, Operand, Operands, Site
from infer.lang import Element, Float, Int, Schedule, exp, maximum, minimum, where
from infer.ops.base import Floats, Op, RowKernel
from infer.ops.elementwise import soft_cap
from infer.ops.kv_quantization import Head, QuantizedPages, decode, encode, hadamard
from infer.ops.norm import inverse_rms, normalize
from infer.ops.rope import Rotate
from infer.step import StepTable
from infer.tensor import PAGE, KvQuantization, Rows, Scratch, Spec

NO_SCORE = -3.0e38
_LARGEST_EXPONENT = 80.0
"""A sink that passes every score by this much leaves the keys no weight, and its exponential is still finite."""


def saturate_half(x: Float) -> Float:
    """Clamp to the range of an f16. A NaN stays a NaN."""
    return where(x > 65504.0, 65504.0, where(x < -65504.0, -65504.0, x))


@dataclass(frozen=True)
class Rotary:
    """What is done to queries and keys on their way in: a norm of each head if there is an `eps`, then rotation."""

    rotate: Rotate
    eps: float | None = None


@dataclass(frozen=True)
class Attend(Op):
    """Paged attention. After the caches it takes `sinks`, if it has them. Then it takes `angles` if it has a `rotary`,
    and `q_norm` and `k_norm` if that has an `eps`. After those it may take `v_norm`, to norm the values too.

    The step's keys and values are stored first, so each is read as the cache rounds it, wherever the batch was cut.
    An f16 cache saturates: it never holds an infinity. For a quantised one, see `infer.ops.kv_quantization`.
    """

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
    stores: bool = True
    """If not, `k` and `v` are passed over, and the cache must already have every position up to the row's own."""
    sinks: bool = False
    """Whether each head has one more score, from the input `sinks`, which joins the softmax and has no value."""
    bidirectional_images: bool = False
    """Whether a token of an image also sees that image's later tokens, whatever the window. They must share a step."""

    _definition = ("compute", "prepare", "prepare_values")

    @property
    def input_names(self) -> tuple[str, ...]:  # type: ignore[override]
        """An absent input can only come after all that are given, so `sinks` comes last if there are none."""
        required = ("q", "k", "v", "key_cache", "value_cache")
        fused = ("angles", "q_norm", "k_norm", "v_norm")
        return (*required, "sinks", *fused) if self.sinks else (*required, *fused, "sinks")

    def options_in_use(self, site: Site[Attend]) -> set[str]:
        options = super().options_in_use(site)
        if self.rotary and type(self.rotary.rotate) is not Rotate:
            options.add(f"rotation by {type(self.rotary.rotate).__name__}")
        if site.inputs.v_norm:
            options.add("v_norm")
        return options

    @property
    def needs_whole_sequence(self) -> bool:
        return not self.causal

    @property
    def eps(self) -> float | None:
        """That of the heads' norms, if there are any."""
        return self.rotary.eps if self.rotary else None

    def widths(self, q: int, *others: int) -> tuple[int, ...]:
        if self.head_dim % 2:
            raise InferError(f"heads of {self.head_dim} dimensions are not supported: the number must be even.")
        return (q,)

    def work(self, site: Site[Attend], positions: int) -> int:
        return 2 * self.heads * self.head_dim * min(positions, (self.window or positions) * (1 if self.causal else 2))

    def traffic(self, site: Site[Attend], rows: int, positions: int) -> int:
        return super().traffic(site, rows, min(positions, (self.window or positions) + rows - 1))

    def legal(self, index: int, values: Floats) -> Floats:
        """Scaled queries that lose nothing as halves, so that the rounding of large scores cannot pass for a fault."""
        if self.input_names[index] != "q" or not self.scale:
            return values
        return (values * self.scale).astype(np.float16).astype(np.float32) / self.scale

    def shrunk(self, inputs: Sequence[Spec]) -> tuple[Op, Sequence[Spec]]:
        """Random queries and keys get scores of the usual size. Larger ones would make the softmax a step.

        A check has only the keys that it stores itself.
        """
        new = Rows(self.kv_heads * self.head_dim)
        return replace(self, scale=min(self.scale, self.head_dim**-0.5), stores=True), [
            inputs[0],
            new,
            new,
            *inputs[3:],
        ]

    def first_seen(self, position: Int) -> Int:
        return maximum(position - (self.window - 1), 0) if self.window else 0

    def last_seen(self, step: StepTable, row: Int) -> Int:
        if self.causal:
            return step.image_end(row) if self.bidirectional_images else step.position(row)
        last = step.position(step.last_row(row))
        return minimum(step.position(row) + (self.window - 1), last) if self.window else last

    def capped(self, score: Float) -> Float:
        return soft_cap(score, self.cap) if self.cap else score

    def prepare(self, step: StepTable, *arrays: Floats) -> tuple[Floats, Floats]:
        """The queries and keys whose products are the scores, before the cache rounds the keys."""
        inputs = Operands.named(arrays, self.input_names)
        q = inputs.q
        k = inputs.k
        if self.rotary:
            if self.rotary.eps is not None:
                q = normalize(q, inputs.q_norm, self.rotary.eps)
                k = normalize(k, inputs.k_norm, self.rotary.eps)
            q, k = (self.rotary.rotate.compute(step, x, inputs.angles)[0] for x in (q, k))
        codes = KvQuantization.of(inputs.key_cache.dtype, self.head_dim)
        return (hadamard(q, codes.hadamard), hadamard(k / codes.hadamard, codes.hadamard)) if codes else (q, k)

    def prepare_values(self, *arrays: Floats) -> Floats:
        """The values, before the cache rounds them."""
        inputs = Operands.named(arrays, self.input_names)
        v: Floats = inputs.v
        return v if inputs.v_norm is None or self.eps is None else normalize(v, inputs.v_norm, self.eps)

    def compute(self, step: StepTable, *arrays: Floats) -> list[Floats]:
        inputs = Operands.named(arrays, self.input_names)
        q, k = self.prepare(step, *arrays)
        codes = KvQuantization.of(inputs.key_cache.dtype, self.head_dim)

        def heads(cached: Floats) -> Floats:
            floats = decode(codes, cached) if codes else cached.astype(np.float32)
            return floats.reshape(len(cached), self.kv_heads, -1)

        v = self.prepare_values(*arrays)
        rows = np.arange(step.rows)
        positions = step.position(rows)
        for cache, new in ((inputs.key_cache, k), (inputs.value_cache, v)) if self.stores else ():
            rounded = encode(codes, new) if codes else new.clip(np.finfo(cache.dtype).min, np.finfo(cache.dtype).max)
            cache[step.page(rows, self.kind, positions), positions % PAGE] = rounded

        out = np.empty_like(q)
        for row, position in enumerate(positions):
            seen = np.arange(self.first_seen(position), self.last_seen(step, row) + 1)
            slots = step.page(row, self.kind, seen), seen % PAGE
            query = q[row].reshape(self.kv_heads, -1, self.head_dim)
            scores = self.capped(query @ heads(inputs.key_cache[slots]).transpose(1, 2, 0) * self.scale)
            if self.sinks:
                scores = np.concatenate([scores, inputs.sinks.reshape(self.kv_heads, -1, 1)], axis=-1)
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            weights /= weights.sum(axis=-1, keepdims=True)
            weights = weights[..., : len(seen)]
            out[row] = (weights @ heads(inputs.value_cache[slots]).transpose(1, 0, 2)).reshape(-1)
        return [out]

    def launches(self, site: Site[Attend], schedule: Schedule) -> list[Launch]:
        queries = Operand("queries", Scratch(4 * self.heads * self.head_dim))
        return [self._store(site, schedule, queries), self._attend(site, schedule, queries)]

    def _store(self, site: Site[Attend], schedule: Schedule, queries: Operand[Scratch]) -> Launch:
        """Prepare the queries and append to the cache, with a workgroup for each query head and each KV head."""
        k = RowKernel("attention_store", schedule)
        cache = _pages(k, site, writable=True)
        q_out = k.floats(queries, writable=True)
        heads = Heads(k, site)
        with k.row() as row:
            head = minimum(k.group_x, self.heads - 1)
            kv_head = maximum(k.group_x - self.heads, 0)
            query, key, value = heads.prepare(row, head, kv_head)
            with k.when(k.group_x < self.heads):
                for i in k.spread(self.head_dim):
                    q_out[row, head * self.head_dim + i] = query(i) * self.scale
            with k.when(k.group_x >= self.heads):
                cache.store(row, kv_head, key, value)
        return k.launch(self.heads + self.kv_heads if self.stores else self.heads)

    def _attend(self, site: Site[Attend], schedule: Schedule, queries: Operand[Scratch]) -> Launch:
        """Online softmax, a page at a time, with a workgroup for each query head."""
        k = RowKernel("attention", schedule)
        q = k.floats(queries)
        cache = _pages(k, site, writable=False)
        out = k.floats(site.outputs.out, writable=True)
        weights = k.shared(PAGE)
        accumulator = k.shared(self.head_dim)
        with k.row() as row:
            head_start = k.group_x * self.head_dim
            kv_head = k.group_x // (self.heads // self.kv_heads)
            first = self.first_seen(k.step.position(row))
            last = self.last_seen(k.step, row)
            query = cache.query(lambda i: q[row, head_start + i])
            row_max = k.variable(NO_SCORE)
            partial_sum = k.variable(0.0)
            for i in k.spread(self.head_dim):
                accumulator[i] = 0.0
            for tile in k.loop(first // PAGE * PAGE, last + 1, PAGE):
                page = k.step.page(row, self.kind, tile)
                begin = maximum(first, tile)
                end = minimum(last + 1, tile + PAGE)
                # Score the page's keys, and raise the running maximum.
                old_max = row_max.value
                for key in k.loop(begin + k.local, end, k.workgroup):
                    score = k.variable(0.0)
                    for i in k.loop(0, self.head_dim):
                        score.value += query(i) * cache.key(page, kv_head, key - tile, i)[0]
                    weights[key - tile] = capped = self.capped(score.value)
                    row_max.value = maximum(row_max.value, capped)
                row_max.value = k.reduce("max", row_max.value)
                # Rescale the earlier pages' sums to the new maximum, and add this page's.
                rescale = exp(maximum(old_max - row_max.value, -128.0))
                partial_sum.value *= rescale
                for key in k.loop(begin + k.local, end, k.workgroup):
                    weights[key - tile] = weight = exp(weights[key - tile] - row_max.value)
                    partial_sum.value += weight
                k.barrier()
                for i in k.spread(self.head_dim):
                    total = k.variable(accumulator[i] * rescale)
                    for key in k.loop(begin, end):
                        total.value += weights[key - tile] * cache.value(page, kv_head, key - tile, i)[0]
                    accumulator[i] = total.value
                k.barrier()
            row_sum = denominator(k, site, k.group_x, row_max.value, k.reduce("add", partial_sum.value))
            for i in k.spread(self.head_dim):
                out[row, head_start + i] = accumulator[i] / row_sum
        return k.launch(self.heads)

    def key_at(self, head: Int, slot: Int, i: Int) -> Int:
        """A page of keys is [KV head][run of dimensions][token][run], so that neighbouring tokens' loads coalesce."""
        run = 2 if self.head_dim % 8 else 8
        return (head * self.head_dim + i // run * run) * PAGE + slot * run + i % run

    def value_at(self, head: Int, slot: Int, i: Int) -> Int:
        """A page of values is [KV head][token][dimension]."""
        return (head * PAGE + slot) * self.head_dim + i


def denominator(k: RowKernel, site: Site[Attend], head: Int, row_max: Float, row_sum: Float) -> Float:
    """Trace the softmax's denominator from the sum of exp(score - `row_max`) over all keys, adding the head's sink."""
    if not site.op.sinks:
        return row_sum
    excess = k.floats(site.inputs.sinks)[head] - row_max
    return row_sum + exp(minimum(maximum(excess, -128.0), _LARGEST_EXPONENT))


class _FloatPages:
    """Traces a layer's pages, which it reads a value at a time."""

    def __init__(self, k: RowKernel, site: Site[Attend], *, writable: bool) -> None:
        self._k = k
        self._op = site.op
        self._keys = k.floats(site.inputs.key_cache, writable=writable)
        self._values = k.floats(site.inputs.value_cache, writable=writable)
        self._half = site.inputs.key_cache.spec.element is Element.F16

    def query(self, head: Head) -> Head:
        return head

    def key(self, page: Int, head: Int, slot: Int, i: Int) -> list[Float]:
        return [self._keys[page, self._op.key_at(head, slot, i)]]

    def value(self, page: Int, head: Int, slot: Int, i: Int) -> list[Float]:
        return [self._values[page, self._op.value_at(head, slot, i)]]

    def store(self, row: Int, head: Int, key: Head, value: Head) -> None:
        k = self._k
        position = k.step.position(row)
        page = k.step.page(row, self._op.kind, position)
        slot = position % PAGE
        for i in k.loop(2 * k.local, self._op.head_dim, 2 * k.workgroup):
            for array, at, read in ((self._keys, self._op.key_at, key), (self._values, self._op.value_at, value)):
                pair = read(i), read(i + 1)
                array.store_pair(page, at(head, slot, i), *(map(saturate_half, pair) if self._half else pair))


def _pages(k: RowKernel, site: Site[Attend], *, writable: bool) -> _FloatPages | QuantizedPages:
    if isinstance(site.inputs.key_cache.spec.element, KvQuantization):
        return QuantizedPages(k, site, 1, writable=writable)
    return _FloatPages(k, site, writable=writable)


class Heads:
    """Traces reads of the step's new queries, keys and values, with the norms and rotation that `Attend` applies."""

    def __init__(self, k: RowKernel, site: Site[Attend]) -> None:
        self._k = k
        self._op = site.op
        self._inputs = site.inputs
        self._bind = functools.cache(lambda name: k.floats(getattr(site.inputs, name)))

    def raw(self, name: str, row: Int, head: Int) -> Head:
        """A head of the input `q`, `k` or `v`."""
        x = self._bind(name)
        return lambda i: x[row, head * self._op.head_dim + i]

    def has_norm(self, name: str) -> bool:
        return self._op.eps is not None and getattr(self._inputs, f"{name}_norm") is not None

    def finished(self, name: str, row: Int, raw: Head, scale: Float | None) -> Head:
        """A raw head as attention takes it. If it has a norm, `scale` is its 1 / RMS."""

        def normed(i: Int) -> Float:
            return raw(i) if scale is None else raw(i) * scale * self._bind(f"{name}_norm")[i]

        rotary = self._op.rotary
        if rotary is None or name == "v":
            return normed
        angles = self._bind("angles")
        pairs = self._inputs.angles.spec.width // 2
        return lambda i: rotary.rotate.rotated(normed, lambda j: angles[row, j], pairs, i)

    def prepare(self, row: Int, head: Int, kv_head: Int) -> list[Head]:
        """A finished query, key and value. Every invocation of the workgroup must call it."""
        raw = {name: self.raw(name, row, head if name == "q" else kv_head) for name in "qkv"}
        normed = {name: each for name, each in raw.items() if self.has_norm(name)}
        scales = {}
        if self._op.eps is not None:
            inverses = inverse_rms(self._k, list(normed.values()), self._op.head_dim, self._op.eps)
            scales = dict(zip(normed, inverses, strict=True))
        return [self.finished(name, row, each, scales.get(name)) for name, each in raw.items()]
