"""One-bit and ternary weights, with one scale to a block: Bonsai's formats, and ggml's two ternary ones."""

from typing import ClassVar

import numpy as np

from infer.formats import Block, BlockFormat, KnownAnswer
from infer.lang import Float, Int, lookup, where
from infer_quants.fields import field, joined, known, packed
from infer_quants.fitting import best_scale
from infer_quants.groups import Bytes, Floats, Groups


class Q1_0(BlockFormat):
    """An f16 scale, then a sign bit for each weight."""

    ggml_id = 41
    weights = 128
    nbytes = 18
    group = 128
    bits = 1
    table = (-1, 1)
    file_type = 40
    known = KnownAnswer(bytes.fromhex("0038 a501" + "00" * 13 + "80"), -58, -3915)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 2, i, bits=1, run=1)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def encode(self, weights: Floats) -> Bytes:
        scale = np.abs(weights).mean(axis=1, keepdims=True, dtype=np.float64).astype(np.float16)
        return joined(scale, packed((weights >= 0).view(np.uint8), bits=1, run=1))


class Q2_0(BlockFormat):
    """Ternary models have no use for code 3, but it is legal, and means +2."""

    ggml_id = 42
    weights = 64
    nbytes = 18
    group = 64
    bits = 2
    zero = 1
    file_type: ClassVar[int | None] = 41
    known = KnownAnswer(bytes.fromhex("0034 e492" + "55" * 13 + "15"), 0.5, -12.25)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 2, i, bits=2, run=1)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        """Ternary weights come out as they are, since the first peak level fits them exactly."""
        groups = Groups(self, weights, importance)
        scale = best_scale(groups, (1, 2, 2.4, 2.8, 3.3, 4, -1, -1.5, -2, -2.5, -3)).astype(np.float16)
        return joined(scale[:, None], packed(groups.codes(scale), bits=2, run=1))


class PQ2_0(Q2_0):
    """Bonsai's Q2_0 with blocks of 128 weights."""

    ggml_id = 142
    weights = 128
    nbytes = 34
    group = 128
    file_type = None
    known = KnownAnswer(
        bytes.fromhex("c621 80566598a49066440662865211892869 542829028aa484585412422164998806"), 0, -1.68016052
    )


class Q2_0_G128(PQ2_0):
    """What type 42 meant in older Bonsai files. Only the sizes of their tensors say so."""

    ggml_id = 42
    # Whatever reads type 42 today would take its blocks for Q2_0's.
    encode = BlockFormat.encode  # type: ignore[assignment]


class PTQ1_0(BlockFormat):
    """Bonsai's ternary weights, packed up to five to a byte, then an f16 scale."""

    ggml_id = 143
    weights = 128
    nbytes = 28
    group = 128
    bits = 2
    zero = 1
    known = KnownAnswer(bytes.fromhex("17273ee5c15e879fa384ec8519ce66d4 b1d20cf21891d8ca 13ee c621"), 0, -1.68016052)

    def code(self, block: Block, i: Int) -> Int:
        return _trit(block, i, run=16)

    def block_scale(self, block: Block) -> Float:
        return block.f16(26)


class TQ1_0(BlockFormat):
    """ggml's ternary weights, packed up to five to a byte, then an f16 scale."""

    ggml_id = 34
    weights = 256
    nbytes = 54
    group = 256
    bits = 2
    zero = 1
    known = known(nbytes, 0.569824219, 36.7536621)

    def code(self, block: Block, i: Int) -> Int:
        return _trit(block, i, run=32)

    def block_scale(self, block: Block) -> Float:
        return block.f16(52)


class TQ2_0(BlockFormat):
    """ggml's ternary weights in two bits each, then an f16 scale."""

    ggml_id = 35
    weights = 256
    nbytes = 66
    group = 256
    bits = 2
    zero = 1
    known = known(nbytes, 1134168, 150483872)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 0, i, bits=2, run=32)

    def block_scale(self, block: Block) -> Float:
        return block.f16(64)


def _trit(block: Block, i: Int, run: int) -> Int:
    """Base-3 digit `i`. Digits fill `run` bytes five deep, then half as many, then an eighth as many four deep."""
    half = run // 2
    eighth = run // 8
    first = i < 5 * run
    second = i < 5 * (run + half)
    at = where(first, i % run, where(second, run + i % half, run + half + i % eighth))
    depth = where(first, i // run, where(second, i // half - 10, i // eighth - 60))
    # A byte is a fraction of 256, so its digits come out at the top when it is multiplied by three.
    return (block.u8(at) * lookup((1, 3, 9, 27, 81), depth) & 255) * 3 >> 8
