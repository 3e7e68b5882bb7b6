"""What ggml's layouts have in common."""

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
