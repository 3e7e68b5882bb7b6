"""Tiles of a codebook format, which keep its indices and so stay about as small as the file.

A block starts with its scales, as in `CodeTiles`. Each chunk of 32 weights then has:

    signs      [lane], a word of one-bit codes, if the format has signs
    indices    [run][lane], as one stream of bits. Above the entry's number is the sign of the delta, if there is one
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from infer.formats import Block, CodebookFormat
from infer.lang import Array, Element, Int, lookup
from infer.tensor import CHUNK
from infer_cpu.codebooks import CodebookCodes, codebook_codes, spread_bits
from infer_cpu.tiles import CodeTiles

_INDEX_WIDTHS = (8, 9, 10, 12, 16)
"""Fields of these widths, laid end to end, never touch more than two bytes."""


@dataclass(frozen=True)
class CodebookTiles(CodeTiles):
    """Tiles whose kernels look each run of weights up in the codebook."""

    format: CodebookFormat

    @staticmethod
    def can_hold(format: CodebookFormat) -> bool:
        """Whether the format has few enough levels and entries."""
        return bool(codebook_codes(format).table) and format.bits + bool(format.delta) <= _INDEX_WIDTHS[-1]

    @property
    def defines(self) -> dict[str, int | str]:
        defines = super().defines | {"CODE_BYTES": self._chunk_bytes, "INDICES_AT": self._indices_at}
        defines |= {"RUN": self.format.entry_size, "INDEX_BITS": self._index_bits}
        defines["CODEBOOK"] = self._codebook_text
        if self.format.has_signs:
            defines["SIGN_BIT"] = self._described.digit_bits
        return defines

    @property
    def _described(self) -> CodebookCodes:
        return codebook_codes(self.format)

    @cached_property
    def _codebook(self) -> tuple[int, ...]:
        """The codes, without their signs, that each index stands for."""
        words = self._described.digit_words
        if not self.format.delta:
            return words
        words += (0,) * (2**self.format.bits - len(words))
        each_code = 0x11111111 if self.format.entry_size == 8 else 0x01010101
        lowered = (word | each_code << self._described.digit_bits for word in words)
        return *words, *((word + 2**31) % 2**32 - 2**31 for word in lowered)

    @cached_property
    def _codebook_text(self) -> str:
        return ", ".join(map(str, self._codebook))

    @property
    def _index_bits(self) -> int:
        return min(width for width in _INDEX_WIDTHS if width >= self.format.bits + bool(self.format.delta))

    @property
    def _indices_at(self) -> int:
        return 4 * self.lanes if self.format.has_signs else 0

    @property
    def _chunk_bytes(self) -> int:
        return self._indices_at + CHUNK // self.format.entry_size * self.lanes * self._index_bits // 8

    def _index_place(self, run: Int, lane: Int) -> tuple[Int, Int]:
        """The byte of the block in which an index starts, and its first bit there."""
        runs = CHUNK // self.format.entry_size
        bit = (run % runs * self.lanes + lane) * self._index_bits
        return self._chunk_at(run // runs) + self._indices_at + bit // 8, bit % 8

    def _read_code(self, block: Block, lane: Int, i: Int) -> Int:
        at, shift = self._index_place(i // self.format.entry_size, lane)
        window = block.u16(at) if self._index_bits > 8 else block.u8(at)
        word = lookup(self._codebook, window >> shift & 2**self._index_bits - 1)
        code = word >> i % 4 * 8 + i % self.format.entry_size // 4 * 4 & 15
        if not self.format.has_signs:
            return code
        sign = block.u8(self._chunk_at(i // CHUNK) + 4 * lane + i % 4) >> i % CHUNK // 4 & 1
        return code | sign << self._described.digit_bits

    def _write_codes(self, targets: Mapping[Element, Array], number: Int, lane: Int, block: Block) -> None:
        format = self.format
        target = targets[Element.U8]
        for run in range(format.weights // format.entry_size):
            at, shift = self._index_place(run, lane)
            index = format.entry(block, run)
            if format.delta:
                index |= format.delta_sign(block, run) << format.bits
            # Neighbouring lanes share bytes. One thread repacks all lanes of a tile, so it can keep the other bits.
            others = -1 ^ 2**self._index_bits - 1 << shift
            for n in range(-(-self._index_bits // 8)):
                target[number, at + n] = target[number, at + n] & others >> 8 * n | index << shift >> 8 * n & 255
        for chunk in range(format.weights // CHUNK if format.has_signs else 0):
            steps = range(CHUNK // 4)
            signs = (spread_bits(self._described.four_signs(block, chunk * len(steps) + n), n) for n in steps)
            targets[Element.I32][number, self._chunk_at(chunk) // 4 + lane] = sum(signs)
