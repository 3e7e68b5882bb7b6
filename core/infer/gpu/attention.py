"""Flash attention over pages, with a workgroup of one invocation for each key of a page.

Pages are laid out as the portable kernel has them. Keys and values are both read eight at a time in coalesced loads,
each of which serves all the workgroup's queries.

For a few tokens, the context is split: split s of S takes the pages whose index is s modulo S, and a second launch
joins the splits. The grid is then the same at any depth, and a query's arithmetic depends on its position alone. For
many tokens, a workgroup takes several tokens' queries and the whole context. So it does for any number of tokens that
look both ways: those come by the thousand, and all see the same keys.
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
from infer.ops.codes import CodedPages, Head
from infer.tensor import PAGE, Codes, Pages, Scratch

QUERIES = 8
"""Most queries in a workgroup. Each takes eight registers of sums."""
FEW_TOKENS = 8
BUSY = 256
"""Workgroups that it takes to keep a large GPU busy."""


def fits(site: Site[Attend]) -> bool:
    return site.op.head_dim % 8 == 0 and site.op.head_dim <= 8 * PAGE


def flash_attention(
    site: Site[Attend],
    schedule: Schedule,
    *,
    may_store: bool,
    most_tokens: int,
    busy: int = BUSY,
    queries: int = QUERIES,
) -> list[Launch]:
    op, schedule = site.op, replace(schedule, workgroup=PAGE)
    group, queries = op.heads // op.kv_heads, min(queries, 2048 // op.head_dim)
    heads = max(n for n in range(1, queries + 1) if group % n == 0)
    if not op.causal or (site.max_rows > FEW_TOKENS and not site.settings.deterministic):
        tokens = min(queries // heads, most_tokens)
        return [_store(site, schedule), _Flash(site, schedule, heads, tokens).launch()]
    splits = min(max(busy * heads // op.heads, 4), busy // 8)
    partial = Operand("partial", Scratch(4 * op.heads * splits * (op.head_dim + 2)))
    # A lone token's key is read only by the workgroup that has its page, which can therefore store it itself.
    stores = may_store and site.max_rows == 1 and heads == group
    attend = _Flash(site, schedule, heads, 1, splits, partial, stores=stores).launch()
    return [*([] if stores else [_store(site, schedule)]), attend, _join(site, schedule, splits, partial)]


class _FloatPages:
    """Traces a layer's pages, which it reads eight values at a time."""

    def __init__(self, k: RowKernel, site: Site[Attend], *, writable: bool) -> None:
        self._k, self._op = k, site.op
        spec: Pages = site.inputs[3].spec
        self._half = spec.element is Element.F16
        element = Element.I32 if self._half else Element.F32
        self._keys, self._values = (
            k.buffer(o, element, spec.page_bytes // 4, writable=writable) for o in site.inputs[3:5]
        )

    def key(self, page: Int, head: Int, slot: Int, i: Int) -> list[Float]:
        return self._read(self._keys, page, self._op.key_at(head, slot, 0) + PAGE * i)

    def value(self, page: Int, head: Int, slot: Int, i: Int) -> list[Float]:
        return self._read(self._values, page, self._op.value_at(head, slot, i))

    def store(self, row: Int, head: Int, key: Head, value: Head) -> None:
        k, position = self._k, self._k.step.position(row)
        page, slot = k.step.page(row, self._op.kind, position), position % PAGE
        for pair in k.spread(self._op.head_dim // 2):
            for array, place, read in ((self._keys, self._op.key_at, key), (self._values, self._op.value_at, value)):
                values = [read(2 * pair), read(2 * pair + 1)]
                words = as_halves([saturate_half(x) for x in values], "f16") if self._half else values
                for n, word in enumerate(words):
                    array[page, place(head, slot, 2 * pair) // 2 * len(words) + n] = word

    def _read(self, array: Array, page: Int, at: Int) -> list[Float]:
        if self._half:
            return from_halves(array.load4(page, at // 2))
        return array.load4(page, at) + array.load4(page, at + 4)


def _pages(k: RowKernel, site: Site[Attend], *, writable: bool) -> _FloatPages | CodedPages:
    if isinstance(site.inputs[3].spec.element, Codes):
        return CodedPages(k, site, 8, writable=writable)
    return _FloatPages(k, site, writable=writable)


def _store(site: Site[Attend], schedule: Schedule) -> Launch:
    k = RowKernel("attention_store", schedule)
    heads, cache = Heads(k, site), _pages(k, site, writable=True)
    with k.row() as row:
        (key,) = heads.prepare(keys=[(row, k.group_x)])
        cache.store(row, k.group_x, key, heads.value(row, k.group_x))
    return k.launch(site.op.kv_heads)


class _Flash:
    """Traces the kernel. Along x lie runs of `heads` heads, each in `splits`; along y, runs of `tokens` tokens."""

    def __init__(
        self,
        site: Site[Attend],
        schedule: Schedule,
        heads: int,
        tokens: int,
        splits: int = 1,
        partial: Operand[Scratch] | None = None,
        *,
        stores: bool = False,
    ) -> None:
        self.op = op = site.op
        self.k = k = RowKernel("attention", schedule)
        self.heads, self.tokens, self.splits = heads, tokens, splits
        count, self.runs = heads * tokens, op.head_dim // 8
        # In the product with the values, an invocation has one run of dimensions, of every so many keys.
        self.key_lanes, self.lane, self.run = PAGE // self.runs, k.local // self.runs, k.local % self.runs
        self.first_head, self.split = k.group_x // splits * heads, k.group_x % splits
        self.kv_head = self.first_head // (op.heads // op.kv_heads)

        inputs, self.cache = Heads(k, site), _pages(k, site, writable=stores)
        out = k.floats(partial or site.outputs[0], writable=True)
        self.queries, self.weights = k.shared(count * op.head_dim), k.shared(count * PAGE)
        self.tops, self.totals = ([k.variable(start) for _ in range(count)] for start in (NO_SCORE, 0.0))
        self.sums = [[k.variable(0.0) for _ in range(8)] for _ in range(count)]

        last_row = k.step.rows - 1
        self.rows = [minimum(k.group_y * tokens + t, last_row) for t in range(tokens)]
        self.firsts = [op.first_seen(k.step.position(row)) for row in self.rows]
        position = k.step.position(self.rows[0])
        with k.when((k.group_y * tokens <= last_row) & (self._first_tile(self.firsts[0]) <= position)):
            places = [(row, self.first_head + head) for row in self.rows for head in range(heads)]
            prepared = inputs.prepare(queries=places, keys=[(self.rows[0], self.kv_head)] * stores)
            for i in k.spread(op.head_dim):
                for q in range(count):
                    self.queries[q * op.head_dim + i] = prepared[q](i) * op.scale
            if isinstance(self.cache, CodedPages):
                self.cache.transform(self.queries, count * op.head_dim)
            if stores:
                with k.when(position // PAGE % splits == self.split):
                    self.cache.store(self.rows[0], self.kv_head, prepared[-1], inputs.value(self.rows[0], self.kv_head))
            k.barrier(buffers=stores)
            for row, first, lasts in self._sequences():
                last = functools.reduce(maximum, lasts)
                for tile in k.loop(self._first_tile(first), last + 1, splits * PAGE):
                    self._page(
                        k.step.page(row, op.kind, tile),
                        tile,
                        maximum(first - tile, 0),
                        minimum(last + 1 - tile, PAGE),
                        lasts,
                    )
            self._finish(out)

    def launch(self) -> Launch:
        return self.k.launch(self.op.heads // self.heads * self.splits, self.tokens)

    def _first_tile(self, position: Int) -> Int:
        """Where this split's first page starts, from the one that holds a position on."""
        page = position // PAGE
        return (page + (self.split + self.splits - page % self.splits) % self.splits) * PAGE

    def _sequences(self) -> Iterator[tuple[Int, Int, list[Int]]]:
        """For each sequence among the tokens: its first row, the first position seen, and each token's last, or −1."""
        k, step = self.k, self.k.step
        for row in k.loop(self.rows[0], self.rows[-1] + 1) if self.tokens > 1 else self.rows:
            lasts = [self.op.last_seen(step, each) for each in self.rows]
            if self.tokens > 1:
                starts = (row == self.rows[0]) | (step.sequence(maximum(row - 1, 0)) != step.sequence(row))
                ours = [starts & (step.sequence(each) == step.sequence(row)) for each in self.rows]
                lasts = [where(is_ours, last, -1) for is_ours, last in zip(ours, lasts, strict=True)]
            yield row, self.op.first_seen(step.position(row)), lasts

    def _page(self, page: Int, tile: Int, begin: Int, end: Int, lasts: Sequence[Int]) -> None:
        k, count, position = self.k, len(self.sums), tile + self.k.local
        dots = [k.variable(0.0) for _ in range(count)]
        with k.when((k.local >= begin) & (k.local < end)):
            for run in k.loop(0, self.runs):
                key = self.cache.key(page, self.kv_head, k.local, 8 * run)
                for q, dot in enumerate(dots):
                    at = q * self.op.head_dim + 8 * run
                    for x, y in zip(key, self.queries.load4(0, at) + self.queries.load4(0, at + 4), strict=True):
                        dot.value = fma(x, y, dot.value)
        spans = zip(self.firsts, lasts, strict=True)
        seen = [(position >= first) & (position <= last) for first, last in spans for _ in range(self.heads)]
        scores = [where(sees, self.op.capped(dot.value), NO_SCORE) for sees, dot in zip(seen, dots, strict=True)]
        for q, largest in enumerate(k.reduce_each("max", scores)):
            top = maximum(self.tops[q].value, largest)
            fade, weight = _exp_below(self.tops[q].value, top), where(seen[q], _exp_below(scores[q], top), 0.0)
            self.tops[q].value, self.totals[q].value = top, fma(self.totals[q].value, fade, weight)
            self.weights[k.local * count + q] = weight
            for total in self.sums[q]:
                total.value *= fade
        k.barrier()
        # A slot's lane does not depend on `begin`, so a query's sums do not depend on the tokens beside it.
        own = begin + (self.lane + self.key_lanes - begin % self.key_lanes) % self.key_lanes
        for slot in k.loop(where(self.lane < self.key_lanes, own, end), end, self.key_lanes):
            value = self.cache.value(page, self.kv_head, slot, 8 * self.run)
            for q, sums in enumerate(self.sums):
                # Another sequence's values have no weight, but a NaN among them would still spread.
                with k.when(self.tokens == 1 or lasts[q // self.heads] >= 0):
                    weight = self.weights[slot * count + q]
                    for total, x in zip(sums, value, strict=True):
                        total.value = fma(x, weight, total.value)
        k.barrier()

    def _finish(self, out: Array) -> None:
        k, dim = self.k, self.op.head_dim
        exchange = k.shared(8 * PAGE)
        for q, whole in enumerate(k.reduce_each("add", [total.value for total in self.totals])):
            for n, total in enumerate(self.sums[q]):
                exchange[8 * k.local + n] = total.value
            k.barrier()
            row, head = k.group_y * self.tokens + q // self.heads, self.first_head + q % self.heads
            at = head * dim if self.splits == 1 else (head * self.splits + self.split) * (dim + 2)
            with k.when(row < k.step.rows):
                for i in k.spread(dim):
                    mixed = sum(exchange[lane * dim + i] for lane in range(self.key_lanes))
                    out[row, at + i] = mixed / whole if self.splits == 1 else mixed
                if self.splits > 1:
                    with k.when(k.local == 0):
                        out[row, at + dim], out[row, at + dim + 1] = self.tops[q].value, whole
            k.barrier()


def _join(site: Site[Attend], schedule: Schedule, splits: int, partial: Operand[Scratch]) -> Launch:
    """A split's result is its weighted values, then its largest score, then the sum of its weights."""
    k, op, dim = RowKernel("attention_join", replace(schedule, subgroup=0)), site.op, site.op.head_dim
    parts, out = k.floats(partial), k.floats(site.outputs[0], writable=True)
    with k.row() as row:
        last = k.step.position(row)
        first = op.first_seen(last) // PAGE

        def busy_splits() -> Iterator[Int]:
            for page in k.loop(first, minimum(last // PAGE + 1, first + splits)):
                yield (k.group_x * splits + page % splits) * (dim + 2)

        top = k.variable(NO_SCORE)
        for at in busy_splits():
            top.value = maximum(top.value, parts[row, at + dim])
        for i in k.spread(dim):
            mixed, whole = k.variable(0.0), k.variable(0.0)
            for at in busy_splits():
                fade = _exp_below(parts[row, at + dim], top.value)
                mixed.value = fma(parts[row, at + i], fade, mixed.value)
                whole.value = fma(parts[row, at + dim + 1], fade, whole.value)
            out[row, k.group_x * dim + i] = mixed.value / whole.value
    return k.launch(op.heads)


def _exp_below(x: Float, top: Float) -> Float:
    return exp(maximum(x - top, -128.0))
