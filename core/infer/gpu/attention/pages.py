"""Reads and writes of a layer's KV pages, eight values at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from infer.gpu.layout import as_halves, from_halves
from infer.kernels import Site
from infer.lang import Array, Element, Float, Int
from infer.ops import Attend, RowKernel
from infer.ops.attention import saturate_half
from infer.ops.kv_quantization import Head, QuantizedPages
from infer.tensor import PAGE, KvQuantization

RUN = 8
"""The dimensions of a key or a value that an invocation reads at once."""


def spread_once(k: RowKernel, count: int) -> Iterator[Int]:
    """`k.spread`, as a branch where one trip is enough. A compiler would unroll the loop for trips that never come."""
    if count > k.workgroup:
        yield from k.spread(count)
        return
    with k.when(k.local < count):
        yield k.local


class FloatPages:
    """Traces pages of f16 or f32.

    A `fetch` traces the loads alone, and gives the function that widens them. So a kernel can issue many loads before
    it waits for the first.
    """

    def __init__(self, k: RowKernel, site: Site[Attend], *, writable: bool) -> None:
        self._k = k
        self._op = site.op
        spec = site.inputs.key_cache.spec
        self._half = spec.element is Element.F16
        element = Element.I32 if self._half else Element.F32
        self.keys = k.buffer(site.inputs.key_cache, element, spec.page_bytes // 4, writable=writable)
        self.values = k.buffer(site.inputs.value_cache, element, spec.page_bytes // 4, writable=writable)

    def fetch_key(self, page: Int, head: Int, slot: Int, i: Int) -> Callable[[], list[Float]]:
        return self._fetch(self.keys, page, self.key_word(head, slot, i))

    def fetch_value(self, page: Int, head: Int, slot: Int, i: Int) -> Callable[[], list[Float]]:
        return self._fetch(self.values, page, self.value_word(head, slot, i))

    def store(self, row: Int, head: Int, key: Head, value: Head) -> None:
        position = self._k.step.position(row)
        page = self._k.step.page(row, self._op.kind, position)
        slot = position % PAGE
        for pair in spread_once(self._k, self._op.head_dim // 2):
            for array, index, read in ((self.keys, self._op.key_at, key), (self.values, self._op.value_at, value)):
                values = [read(2 * pair), read(2 * pair + 1)]
                words = as_halves([saturate_half(x) for x in values], "f16") if self._half else values
                for n, word in enumerate(words):
                    array[page, index(head, slot, 2 * pair) // 2 * len(words) + n] = word

    def key_word(self, head: Int, slot: Int, i: Int) -> Int:
        """The word at which the run from dimension `i` starts."""
        run_words = RUN // 2 if self._half else RUN
        return ((head * self._op.head_dim + i) * (PAGE // RUN) + slot) * run_words

    def value_word(self, head: Int, slot: Int, i: Int) -> Int:
        at = self._op.value_at(head, slot, i)
        return at // 2 if self._half else at

    def _fetch(self, array: Array, page: Int, word: Int) -> Callable[[], list[Float]]:
        words = array.load4(page, word)
        if self._half:
            return lambda: from_halves(words)
        words += array.load4(page, word + 4)
        return lambda: words


def open_pages(k: RowKernel, site: Site[Attend], *, writable: bool = False) -> FloatPages | QuantizedPages:
    """Bind a site's cache to a kernel."""
    if isinstance(site.inputs.key_cache.spec.element, KvQuantization):
        return QuantizedPages(k, site, RUN, writable=writable)
    return FloatPages(k, site, writable=writable)


class HalfPages:
    """Traces a cache of f16, or a quantised one, for matrix units. A run is four words of halves."""

    def __init__(self, k: RowKernel, site: Site[Attend]) -> None:
        self._pages: FloatPages | QuantizedPages
        if isinstance(site.inputs.key_cache.spec.element, KvQuantization):
            self._pages = QuantizedPages(k, site, RUN, writable=False, as_halves=True)
        else:
            self._pages = FloatPages(k, site, writable=False)

    @property
    def float_pages(self) -> FloatPages | None:
        """The pages, if their words can be copied as they are."""
        return self._pages if isinstance(self._pages, FloatPages) else None

    def fetch_key(self, page: Int, head: Int, slot: Int, i: Int) -> Callable[[], list[Int]]:
        if isinstance(self._pages, QuantizedPages):
            return _narrowed(self._pages.fetch_key(page, head, slot, i))
        words = self._pages.keys.load4(page, self._pages.key_word(head, slot, i))
        return lambda: words

    def fetch_value(self, page: Int, head: Int, slot: Int, i: Int) -> Callable[[], list[Int]]:
        if isinstance(self._pages, QuantizedPages):
            return _narrowed(self._pages.fetch_value(page, head, slot, i))
        words = self._pages.values.load4(page, self._pages.value_word(head, slot, i))
        return lambda: words


def _narrowed(decode: Callable[[], list[Float]]) -> Callable[[], list[Int]]:
    return lambda: as_halves(decode(), "f16")
