"""Flash attention over pages, with a workgroup of one invocation for each key of a page.

Pages are laid out as the portable kernel has them. Keys and values are both read eight at a time in coalesced loads,
each of which serves all the workgroup's queries.

For a few tokens, the context is split: split s of S takes the pages whose index is s modulo S, and a second launch
combines the splits. The grid is then the same at any depth, and a query's arithmetic depends on its position alone.
For many tokens, a workgroup takes several tokens' queries and the whole context. So it does for any number of
bidirectional tokens: those come by the thousand, and all see the same keys.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from infer.gpu.layout import as_halves, from_halves
from infer.kernels import Launch, Operand, Site
from infer.lang import Array, Element, Float, Int, Schedule, exp, fma, maximum, minimum, where
from infer.ops import Attend, RowKernel
from infer.ops.attention import NO_SCORE, Heads, saturate_half
from infer.ops.kv_quantization import Head, QuantizedPages
from infer.tensor import PAGE, KvQuantization, Scratch

QUERIES = 8
"""Most queries in a workgroup. Each takes eight registers of accumulators."""
FEW_TOKENS = 8


def fits(site: Site[Attend]) -> bool:
    return site.op.head_dim % 8 == 0 and site.op.head_dim <= 8 * PAGE


def flash_attention(
    site: Site[Attend], schedule: Schedule, fuse: bool, max_tokens: int, workgroups: int = 256, queries: int = QUERIES
) -> list[Launch]:
    """With `fuse`, one launch may store the new key and attend. It takes `workgroups` to keep the device busy."""
    op = site.op
    schedule = replace(schedule, workgroup=PAGE)
    group = op.heads // op.kv_heads
    queries = min(queries, 2048 // op.head_dim)
    heads = max(n for n in range(1, queries + 1) if group % n == 0)
    if not op.causal or (site.max_rows > FEW_TOKENS and not site.settings.deterministic):
        tokens = min(queries // heads, max_tokens)
        return [_store(site, schedule), _Flash(site, schedule, heads, tokens).launch(site.outputs.out)]
    splits = min(max(workgroups * heads // op.heads, 4), workgroups // 8)
    partial = Operand("partial", Scratch(4 * op.heads * splits * (op.head_dim + 2)))
    # A lone token's key is read only by the workgroup that has its page, which can therefore store it itself.
    stores = fuse and site.max_rows == 1 and heads == group
    attend = _Flash(site, schedule, heads, 1, splits).launch(partial, stores=stores)
    return [*([] if stores else [_store(site, schedule)]), attend, _combine(site, schedule, splits, partial)]


class _FloatPages:
    """Traces a layer's pages, which it reads eight values at a time."""

    def __init__(self, k: RowKernel, site: Site[Attend], *, writable: bool) -> None:
        self._k = k
        self._op = site.op
        spec = site.inputs.key_cache.spec
        self._half = spec.element is Element.F16
        element = Element.I32 if self._half else Element.F32
        self._keys = k.buffer(site.inputs.key_cache, element, spec.page_bytes // 4, writable=writable)
        self._values = k.buffer(site.inputs.value_cache, element, spec.page_bytes // 4, writable=writable)

    def key(self, page: Int, head: Int, slot: Int, i: Int) -> list[Float]:
        return self._read(self._keys, page, self._op.key_at(head, slot, 0) + PAGE * i)

    def value(self, page: Int, head: Int, slot: Int, i: Int) -> list[Float]:
        return self._read(self._values, page, self._op.value_at(head, slot, i))

    def store(self, row: Int, head: Int, key: Head, value: Head) -> None:
        position = self._k.step.position(row)
        page = self._k.step.page(row, self._op.kind, position)
        slot = position % PAGE
        for pair in self._k.spread(self._op.head_dim // 2):
            for array, index, read in ((self._keys, self._op.key_at, key), (self._values, self._op.value_at, value)):
                values = [read(2 * pair), read(2 * pair + 1)]
                words = as_halves([saturate_half(x) for x in values], "f16") if self._half else values
                for n, word in enumerate(words):
                    array[page, index(head, slot, 2 * pair) // 2 * len(words) + n] = word

    def _read(self, array: Array, page: Int, at: Int) -> list[Float]:
        if self._half:
            return from_halves(array.load4(page, at // 2))
        return array.load4(page, at) + array.load4(page, at + 4)


def _pages(k: RowKernel, site: Site[Attend], *, writable: bool) -> _FloatPages | QuantizedPages:
    if isinstance(site.inputs.key_cache.spec.element, KvQuantization):
        return QuantizedPages(k, site, 8, writable=writable)
    return _FloatPages(k, site, writable=writable)


def _store(site: Site[Attend], schedule: Schedule) -> Launch:
    k = RowKernel("attention_store", schedule)
    inputs = Heads(k, site)
    cache = _pages(k, site, writable=True)
    with k.row() as row:
        (key,) = inputs.prepare(keys=[(row, k.group_x)])
        cache.store(row, k.group_x, key, inputs.value(row, k.group_x))
    return k.launch(site.op.kv_heads)


class _Flash:
    """Traces the kernel. A workgroup has the queries of `heads` heads and `tokens` tokens, over one of `splits`."""

    def __init__(self, site: Site[Attend], schedule: Schedule, heads: int, tokens: int, splits: int = 1) -> None:
        self.site = site
        self.op = op = site.op
        self.k = k = RowKernel("attention", schedule)
        self.heads = heads
        self.tokens = tokens
        self.splits = splits
        # In the product with the values, an invocation has one run of eight dimensions, of every `key_lanes`th key.
        self.runs = op.head_dim // 8
        self.key_lanes = PAGE // self.runs
        self.lane = k.local // self.runs
        self.run = k.local % self.runs
        self.first_head = k.group_x // splits * heads
        self.split = k.group_x % splits
        self.kv_head = self.first_head // (op.heads // op.kv_heads)

    def launch(self, output: Operand[Scratch], *, stores: bool = False) -> Launch:
        k = self.k
        op = self.op
        count = self.heads * self.tokens
        inputs = Heads(k, self.site)
        self.cache = _pages(k, self.site, writable=stores)
        out = k.floats(output, writable=True)
        self.queries = k.shared(count * op.head_dim)
        self.probabilities = k.shared(count * PAGE)
        self.row_max = [k.variable(NO_SCORE) for _ in range(count)]
        self.row_sum = [k.variable(0.0) for _ in range(count)]
        self.accumulators = [[k.variable(0.0) for _ in range(8)] for _ in range(count)]

        last_row = k.step.rows - 1
        self.rows = [minimum(k.group_y * self.tokens + t, last_row) for t in range(self.tokens)]
        self.firsts = [op.first_seen(k.step.position(row)) for row in self.rows]
        position = k.step.position(self.rows[0])
        with k.when((k.group_y * self.tokens <= last_row) & (self._first_page_start(self.firsts[0]) <= position)):
            queries = [(row, self.first_head + head) for row in self.rows for head in range(self.heads)]
            prepared = inputs.prepare(queries=queries, keys=[(self.rows[0], self.kv_head)] * stores)
            for i in k.spread(op.head_dim):
                for q in range(count):
                    self.queries[q * op.head_dim + i] = prepared[q](i) * op.scale
            if isinstance(self.cache, QuantizedPages):
                self.cache.transform(self.queries, count * op.head_dim)
            if stores:
                with k.when(position // PAGE % self.splits == self.split):
                    self.cache.store(self.rows[0], self.kv_head, prepared[-1], inputs.value(self.rows[0], self.kv_head))
            k.barrier(buffers=stores)
            for row, first, lasts in self._sequences():
                last = functools.reduce(maximum, lasts)
                for start in k.loop(self._first_page_start(first), last + 1, self.splits * PAGE):
                    page = k.step.page(row, op.kind, start)
                    self._attend(page, start, maximum(first - start, 0), minimum(last + 1 - start, PAGE), lasts)
            self._write(out)
        return k.launch(op.heads // self.heads * self.splits, self.tokens)

    def _first_page_start(self, position: Int) -> Int:
        """Where this split's first page starts, among those from the page of `position` on."""
        page = position // PAGE
        return (page + (self.split + self.splits - page % self.splits) % self.splits) * PAGE

    def _sequences(self) -> Iterator[tuple[Int, Int, list[Int]]]:
        """For each sequence among the tokens: its first row, the first position seen, and each token's last, or −1."""
        step = self.k.step
        for row in self.k.loop(self.rows[0], self.rows[-1] + 1) if self.tokens > 1 else self.rows:
            lasts = [self.op.last_seen(step, each) for each in self.rows]
            if self.tokens > 1:
                starts = (row == self.rows[0]) | (step.sequence(maximum(row - 1, 0)) != step.sequence(row))
                members = [starts & (step.sequence(each) == step.sequence(row)) for each in self.rows]
                lasts = [where(is_member, last, -1) for is_member, last in zip(members, lasts, strict=True)]
            yield row, self.op.first_seen(step.position(row)), lasts

    def _attend(self, page: Int, start: Int, begin: Int, end: Int, lasts: Sequence[Int]) -> None:
        """Add the slots from `begin` up to `end` of the page whose first position is `start`."""
        k = self.k
        count = len(self.accumulators)
        position = start + k.local
        # S = Q Kᵀ, with a key to each invocation.
        dots = [k.variable(0.0) for _ in range(count)]
        with k.when((k.local >= begin) & (k.local < end)):
            for run in k.loop(0, self.runs):
                key = self.cache.key(page, self.kv_head, k.local, 8 * run)
                for q, dot in enumerate(dots):
                    at = q * self.op.head_dim + 8 * run
                    for x, y in zip(key, self.queries.load4(0, at) + self.queries.load4(0, at + 4), strict=True):
                        dot.value = fma(x, y, dot.value)
        spans = zip(self.firsts, lasts, strict=True)
        mask = [(position >= first) & (position <= last) for first, last in spans for _ in range(self.heads)]
        scores = [where(seen, self.op.capped(dot.value), NO_SCORE) for seen, dot in zip(mask, dots, strict=True)]
        # Online softmax.
        for q, page_max in enumerate(k.reduce_each("max", scores)):
            row_max = maximum(self.row_max[q].value, page_max)
            rescale = _shifted_exp(self.row_max[q].value, row_max)
            probability = where(mask[q], _shifted_exp(scores[q], row_max), 0.0)
            row_sum = fma(self.row_sum[q].value, rescale, probability)
            self.row_max[q].value = row_max
            self.row_sum[q].value = row_sum
            self.probabilities[k.local * count + q] = probability
            for accumulator in self.accumulators[q]:
                accumulator.value *= rescale
        k.barrier()
        # O += P V. A slot's lane does not depend on `begin`, so a query's sums do not depend on the tokens beside it.
        first_slot = begin + (self.lane + self.key_lanes - begin % self.key_lanes) % self.key_lanes
        for slot in k.loop(where(self.lane < self.key_lanes, first_slot, end), end, self.key_lanes):
            value = self.cache.value(page, self.kv_head, slot, 8 * self.run)
            for q, accumulators in enumerate(self.accumulators):
                # Another sequence's values have no weight, but a NaN among them would still spread.
                with k.when(self.tokens == 1 or lasts[q // self.heads] >= 0):
                    probability = self.probabilities[slot * count + q]
                    for accumulator, x in zip(accumulators, value, strict=True):
                        accumulator.value = fma(x, probability, accumulator.value)
        k.barrier()

    def _write(self, out: Array) -> None:
        k = self.k
        dim = self.op.head_dim
        exchange = k.shared(8 * PAGE)
        for q, row_sum in enumerate(k.reduce_each("add", [each.value for each in self.row_sum])):
            for n, accumulator in enumerate(self.accumulators[q]):
                exchange[8 * k.local + n] = accumulator.value
            k.barrier()
            row = k.group_y * self.tokens + q // self.heads
            head = self.first_head + q % self.heads
            at = head * dim if self.splits == 1 else (head * self.splits + self.split) * (dim + 2)
            with k.when(row < k.step.rows):
                for i in k.spread(dim):
                    total = sum(exchange[lane * dim + i] for lane in range(self.key_lanes))
                    out[row, at + i] = total / row_sum if self.splits == 1 else total
                if self.splits > 1:
                    with k.when(k.local == 0):
                        out[row, at + dim] = self.row_max[q].value
                        out[row, at + dim + 1] = row_sum
            k.barrier()


def _combine(site: Site[Attend], schedule: Schedule, splits: int, partial: Operand[Scratch]) -> Launch:
    """Combines the splits. Each has left its accumulators, then its `row_max`, then its `row_sum`."""
    k = RowKernel("attention_join", replace(schedule, subgroup=0))
    dim = site.op.head_dim
    parts = k.floats(partial)
    out = k.floats(site.outputs.out, writable=True)
    with k.row() as row:
        last = k.step.position(row)
        first = site.op.first_seen(last) // PAGE

        def used_splits() -> Iterator[Int]:
            for page in k.loop(first, minimum(last // PAGE + 1, first + splits)):
                yield (k.group_x * splits + page % splits) * (dim + 2)

        row_max = k.variable(NO_SCORE)
        for at in used_splits():
            row_max.value = maximum(row_max.value, parts[row, at + dim])
        for i in k.spread(dim):
            total = k.variable(0.0)
            row_sum = k.variable(0.0)
            for at in used_splits():
                rescale = _shifted_exp(parts[row, at + dim], row_max.value)
                total.value = fma(parts[row, at + i], rescale, total.value)
                row_sum.value = fma(parts[row, at + dim + 1], rescale, row_sum.value)
            out[row, k.group_x * dim + i] = total.value / row_sum.value
    return k.launch(site.op.heads)


def _shifted_exp(x: Float, row_max: Float) -> Float:
    return exp(maximum(x - row_max, -128.0))
