"""What ggml's layouts have in common."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.formats import Block, KnownAnswer
from infer.lang import Int


def field(block: Block, offset: Int, i: Int, bits: int, run: int) -> Int:
    """Field `i` of packed fields that fill the low bits of `run` bytes, then their next bits, then the next run."""
    per_byte = 8 // bits
    byte = block.u8(offset + i // (run * per_byte) * run + i % run)
    return byte >> (i // run % per_byte * bits) & (2**bits - 1)


def known(nbytes: int, total: float, moment: float) -> KnownAnswer:
    """The answer of ggml's decoder for the block whose byte n is 37 n + 11, modulo 256."""
    return KnownAnswer(bytes((37 * n + 11) % 256 for n in range(nbytes)), total, moment)


def packed(codes: NDArray[Any], bits: int, run: int) -> NDArray[np.uint8]:
    """The low bits of uint8 [blocks, codes], as the bytes that `field` reads them from."""
    fields = codes.reshape(len(codes), -1, 8 // bits, run) & (2**bits - 1)
    return np.asarray(sum(fields[:, :, n] << n * bits for n in range(8 // bits))).reshape(len(codes), -1)


def joined(*parts: NDArray[Any]) -> NDArray[np.uint8]:
    """Blocks, from their parts in order. Each is [blocks, values]."""
    return np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in parts])
