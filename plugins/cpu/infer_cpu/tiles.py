"""How the CPU holds matrices: in tiles of as many rows as a vector has lanes, interleaved so that a lane is a row.

A tile of floats is [column][lane]. A tile of quantised weights is, for each block of the format:

    block scales    [lane], in 16 bits if those hold the format's
    block minima    [lane]
    group scales    [group][lane], a byte each
    group minima    [group][lane]
    codes           [chunk of 32 weights][word, as `infer.packing` packs them][lane]
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from infer.formats import Block, BlockFormat, CodebookFormat, Format
from infer.lang import Array, Element, Float, Int, Kernel, bits_of, lookup, to_float
from infer.tensor import CHUNK, InPlace, Layout, MatrixReader, pack_chunk, packable, unpack_step
from infer_cpu.codebooks import block_format
from infer_cpu.native import SLICE
from infer_cpu.structs import size_of

_SIZES = {"f32": 4, "f16": 2, "bf16": 2, "u8": 1, "i8": 1}
_LOADERS = {"f32": "load", "f16": "load_half", "bf16": "load_bf16", "u8": "load_u8", "i8": "load_i8"}


def tuned_layout(format: Format, lanes: int) -> Layout:
    """Tiles of floats or of a block format's codes, if the format's traits allow. Any other is read in place."""
    if format.float_kind:
        return FloatTiles(format, lanes)
    return CodeTiles(format, lanes) if packable(format) else InPlace(format)


def quantized_bytes(columns: int) -> int:
    """The size of a row of activations, once it is quantised for the int8 panels."""
    return -(-columns // (CHUNK * SLICE)) * SLICE * size_of("panel.h", "Chunk")


@dataclass(frozen=True)
class Tiles(ABC):
    """A layout that interleaves `lanes` rows of a matrix, so that one vector load reads from all of them."""

    format: Format
    lanes: int

    @property
    def block_bytes(self) -> int:
        """The size of one block of every row of a tile."""
        return self.format.nbytes * self.lanes

    @property
    def defines(self) -> dict[str, int | str]:
        """All that C knows of the layout."""
        return {"BLOCK_BYTES": self.block_bytes}

    def nbytes(self, rows: int, columns: int) -> int:
        return -(-rows // self.lanes) * (columns // self.format.weights) * self.block_bytes

    def reader(self, kernel: Kernel, key: Hashable, columns: int) -> MatrixReader:
        data = kernel.buffer(key, Element.U8, self.nbytes(1, columns))

        def read(row: Int, column: Int) -> Float:
            tile = row // self.lanes
            start = column // self.format.weights * self.block_bytes
            return self._read(Block(lambda at: data[tile, start + at]), row % self.lanes, column % self.format.weights)

        return read

    def repack(self) -> Kernel:
        """Trace the kernel that repacks a tile in each workgroup. `sizes` holds the rows, and the blocks in a row."""
        k = Kernel("repack")
        sizes = k.buffer("sizes", Element.I32)
        source = k.buffer("source", Element.U8, self.format.nbytes)
        targets = {e: k.buffer("target", e, self.block_bytes // e.nbytes, writable=True) for e in Element}
        rows = sizes[0]
        blocks = sizes[1]
        for b in k.loop(0, blocks):
            for lane in k.loop(0, self.lanes):
                row = k.group_x * self.lanes + lane
                with k.when(row < rows):
                    block = Block(lambda at, index=row * blocks + b: source[index, at])  # type: ignore[misc]
                    self._write(targets, k.group_x * blocks + b, lane, block)
        return k

    def _write(self, targets: Mapping[Element, Array], number: Int, lane: Int, block: Block) -> None:
        """Write one row's block into its lane of block `number`. `targets` has the tiles as each type of element."""
        for element, at, value in self._fields(block):
            targets[element][number, at // element.nbytes + lane] = value

    @abstractmethod
    def _read(self, block: Block, lane: Int, i: Int) -> Float: ...

    @abstractmethod
    def _fields(self, block: Block) -> Iterator[tuple[Element, int, Int]]:
        """What to write for one row's block: each value, with where its vector starts."""


@dataclass(frozen=True)
class FloatTiles(Tiles):
    """Tiles of unquantised weights, which keep their own width."""

    @property
    def defines(self) -> dict[str, int | str]:
        return super().defines | {"LOAD_WEIGHTS": _LOADERS[str(self.format.float_kind)]}

    def _read(self, block: Block, lane: Int, i: Int) -> Float:
        return self.format.value(Block(lambda at: block.u8(lane * self.format.nbytes + at)), 0)

    def _fields(self, block: Block) -> Iterator[tuple[Element, int, Int]]:
        low = block.u16(0)
        yield (Element.U16, 0, low) if self.format.nbytes == 2 else (Element.I32, 0, low | block.u16(2) << 16)


@dataclass(frozen=True)
class _Factor:
    """A scale or a minimum in a block of a tile: its type, its offset, and how many of it each row has."""

    kind: str
    at: int
    count: int


@dataclass(frozen=True)
class CodeTiles(Tiles):
    """Tiles of quantised weights, with each block's scales and minima before its codes.

    A codebook format is expanded to a code for each weight, as `codebooks.py` describes it.
    """

    format: BlockFormat | CodebookFormat

    @property
    def _described(self) -> BlockFormat:
        return block_format(self.format)

    @cached_property
    def _factors(self) -> dict[str, _Factor]:
        traits = self._described.traits
        factors = {}
        at = 0
        for name in ("block_scale", "block_min", "group_scale", "group_min"):
            kind = getattr(traits, name)
            if name == "block_scale" and kind == "f32" and traits.scale_fits_bf16:
                kind = "bf16"
            if kind and (name != "group_min" or traits.block_min):
                factors[name] = _Factor(kind, at, traits.weights // traits.group if name.startswith("group") else 1)
                at += _SIZES[kind] * factors[name].count * self.lanes
        return factors

    @property
    def _codes_at(self) -> int:
        return sum(_SIZES[factor.kind] * factor.count for factor in self._factors.values()) * self.lanes

    @property
    def block_bytes(self) -> int:
        return self._codes_at + self.format.weights // CHUNK * self._chunk_bytes

    @property
    def _chunk_bytes(self) -> int:
        return self._described.bits * 4 * self.lanes

    @property
    def defines(self) -> dict[str, int | str]:
        traits = self._described.traits
        defines = super().defines
        levels = traits.table or range(2**traits.bits)
        defines |= {"WEIGHTS": traits.weights, "GROUP": traits.group, "BITS": traits.bits, "CODES_AT": self._codes_at}
        # A table is shifted to start from 0, like plain codes.
        defines |= {"ZERO": f"({traits.zero - min(levels)})", "LARGEST_CODE": max(levels) - min(levels)}
        # Levels that are a power of two apart need no look-up: the shift that extracts a code also spaces it out.
        spacing = next((n for n in range(8) if all(x - levels[0] == c << n for c, x in enumerate(levels))), None)
        defines["SPACING_BITS"] = spacing or 0
        if spacing is None:
            defines["TABLE"] = ", ".join(str(level - min(levels)) for level in levels)
        for name, factor in self._factors.items():
            defines |= {f"{name.upper()}_AT": factor.at, f"LOAD_{name.upper()}": _LOADERS[factor.kind]}
        return defines

    def _chunk_at(self, chunk: Int) -> Int:
        return self._codes_at + chunk * self._chunk_bytes

    def _read_code(self, block: Block, lane: Int, i: Int) -> Int:
        def byte(n: Int, low: int) -> Int:
            return block.u8(self._chunk_at(i // CHUNK) + 4 * ((low + n) * self.lanes + lane) + i % 4)

        return unpack_step(byte, self._described.bits, i % CHUNK // 4)

    def _read(self, block: Block, lane: Int, i: Int) -> Float:
        def factor(name: str, absent: float) -> Float:
            if name not in self._factors:
                return absent
            field = self._factors[name]
            index = (i // self._described.group if field.count > 1 else 0) * self.lanes + lane
            return to_float(getattr(block, field.kind)(field.at + index * _SIZES[field.kind]))

        code = self._read_code(block, lane, i)
        level = (lookup(self._described.table, code) if self._described.table else code) - self._described.zero
        scaled = factor("block_scale", 1.0) * factor("group_scale", 1.0) * to_float(level)
        return scaled - factor("block_min", 0.0) * factor("group_min", 1.0)

    def _fields(self, block: Block) -> Iterator[tuple[Element, int, Int]]:
        for name, factor in self._factors.items():
            describe = getattr(self._described, name)
            if factor.kind == "bf16":
                yield Element.U16, factor.at, bits_of(describe(block)) >> 16 & 0xFFFF
            elif name.startswith("block"):
                yield Element(factor.kind), factor.at, describe(block)
            else:
                yield from ((Element.U8, factor.at + g * self.lanes, describe(block, g)) for g in range(factor.count))

    def _write(self, targets: Mapping[Element, Array], number: Int, lane: Int, block: Block) -> None:
        super()._write(targets, number, lane, block)
        self._write_codes(targets, number, lane, block)

    def _write_codes(self, targets: Mapping[Element, Array], number: Int, lane: Int, block: Block) -> None:
        chunks = self._described.weights // CHUNK
        # Unrolled, the chunks of a large block take longer to trace and compile than a small model takes to repack.
        for chunk in targets[Element.I32].kernel.loop(0, chunks) if chunks > 1 else [0]:
            codes = [self._described.code(block, i) for i in self.format.run_indices(chunk, CHUNK)]
            for n, word in enumerate(pack_chunk(codes, self._described.bits)):
                targets[Element.I32][number, self._chunk_at(chunk) // 4 + n * self.lanes + lane] = word
