"""Formats that store a small integer code for each weight, and the traits by which tuned kernels know them."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from infer.formats.base import Block, FloatKind, Format, sample_blocks
from infer.lang import Float, Int, lookup, to_float

SmallInt = Literal["u8", "i8", "wide"]


@dataclass(frozen=True)
class Traits:
    """All that a tuned kernel knows of a block format. A factor that the format lacks is None."""

    weights: int
    group: int
    bits: int
    zero: int
    table: tuple[int, ...] | None
    block_scale: FloatKind
    block_min: FloatKind | None
    group_scale: SmallInt | None
    group_min: SmallInt | None
    scale_fits_bf16: bool = False
    """Whether bfloat16 holds every block scale exactly, as it does powers of two."""


class BlockFormat(Format):
    """`block_scale · group_scale · (code − zero) − block_min · group_min`, with the code possibly through a table.

    Override the factors that the format has. `//` and `%` take non-negative operands, and choices go through
    `infer.lang.where` and `lookup`.
    """

    group: ClassVar[int]
    """Weights that share a group scale and a group minimum."""
    bits: ClassVar[int]
    """Every code lies in [0, 2 ** bits)."""
    zero: ClassVar[int] = 0
    table: ClassVar[tuple[int, ...] | None] = None
    group_range: ClassVar[range | None] = None
    """The values that group scales and minima can take. If there are 16 or fewer, a layout may keep them in nibbles."""

    @abstractmethod
    def code(self, block: Block, i: Int) -> Int: ...

    @abstractmethod
    def block_scale(self, block: Block) -> Float: ...

    def group_scale(self, block: Block, g: Int) -> Int:
        return 1

    def block_min(self, block: Block) -> Float:
        return 0.0

    def group_min(self, block: Block, g: Int) -> Int:
        return 1

    def value(self, block: Block, i: Int) -> Float:
        g = i // self.group
        code = self.code(block, i)
        level = (lookup(self.table, code) if self.table else code) - self.zero
        scaled = self.block_scale(block) * to_float(self.group_scale(block, g)) * to_float(level)
        return scaled - self.block_min(block) * to_float(self.group_min(block, g)) if self._has("block_min") else scaled

    @cached_property
    def traits(self) -> Traits:
        """The traits are found by running the description on sample blocks, so they cannot disagree with it."""
        block = Block.of(sample_blocks(self.nbytes))
        groups = np.arange(self.weights // self.group, dtype=np.int32)
        with np.errstate(all="ignore"):
            return Traits(
                *(self.weights, self.group, self.bits, self.zero, self.table),
                block_scale=float_kind_of(self.block_scale(block)),
                block_min=float_kind_of(self.block_min(block)) if self._has("block_min") else None,
                group_scale=int_kind_of(self.group_scale(block, groups)) if self._has("group_scale") else None,
                group_min=int_kind_of(self.group_min(block, groups)) if self._has("group_min") else None,
                scale_fits_bf16=not (np.asarray(self.block_scale(block), np.float32).view(np.uint32) & 0xFFFF).any(),
            )

    def _has(self, factor: str) -> bool:
        return getattr(type(self), factor) is not getattr(BlockFormat, factor)


def float_kind_of(values: Float) -> FloatKind:
    """f16 if halves hold all of these values exactly, and else f32."""
    floats = np.asarray(values, np.float32)
    return "f16" if np.array_equal(floats.astype(np.float16), floats, equal_nan=True) else "f32"


def int_kind_of(values: Int) -> SmallInt:
    """The kind of byte that holds all of these values, if there is one."""
    if np.min(values) >= 0 and np.max(values) < 256:
        return "u8"
    return "i8" if np.min(values) >= -128 and np.max(values) < 128 else "wide"
