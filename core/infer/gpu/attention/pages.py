"""Reads and writes of a layer's KV pages, eight values at a time."""

from __future__ import annotations

from collections.abc import Callable

from infer.gpu.layout import as_halves, from_halves
from infer.kernels import Site
from infer.lang import Array, Element, Float, Int
from infer.ops import Attend, RowKernel
from infer.ops.attention import saturate_half
from infer.ops.kv_quantization import Head, QuantizedPages
from infer.tensor import PAGE, KvQuantization

RUN = 8
"""The dimensions of a key or a value that an invocation reads at once."""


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
        return self._fetch(self.keys, page, self._key_at(head, slot, i))

    def fetch_value(self, page: Int, head: Int, slot: Int, i: Int) -> Callable[[], list[Float]]:
        return self._fetch(self.values, page, self._value_at(head, slot, i))

    def key_halves(self, page: Int, head: Int, slot: Int, i: Int) -> list[Int]:
        """The four words of a run of an f16 cache."""
        return self.keys.load4(page, self._key_at(head, slot, i))

    def value_halves(self, page: Int, head: Int, slot: Int, i: Int) -> list[Int]:
        return self.values.load4(page, self._value_at(head, slot, i))

    def store(self, row: Int, head: Int, key: Head, value: Head) -> None:
        position = self._k.step.position(row)
        page = self._k.step.page(row, self._op.kind, position)
        slot = position % PAGE
        for pair in self._k.spread(self._op.head_dim // 2):
            for array, index, read in ((self.keys, self._op.key_at, key), (self.values, self._op.value_at, value)):
                values = [read(2 * pair), read(2 * pair + 1)]
                words = as_halves([saturate_half(x) for x in values], "f16") if self._half else values
                for n, word in enumerate(words):
                    array[page, index(head, slot, 2 * pair) // 2 * len(words) + n] = word

    def _key_at(self, head: Int, slot: Int, i: Int) -> Int:
        """The word at which the run from dimension `i` starts."""
        run_words = RUN // 2 if self._half else RUN
        return ((head * self._op.head_dim + i) * (PAGE // RUN) + slot) * run_words

    def _value_at(self, head: Int, slot: Int, i: Int) -> Int:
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
