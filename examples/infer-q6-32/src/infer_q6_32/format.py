import numpy as np
from infer.formats import Block, BlockFormat, KnownAnswer
from infer.lang import Float, Int
from numpy.typing import NDArray


class Q6_32(BlockFormat):
    """32 codes of six bits, end to end from the lowest bit, and then their scale as a half."""

    ggml_id, weights, nbytes, group, bits, zero = 1006, 32, 26, 32, 6, 32
    known = KnownAnswer(bytes.fromhex("3f18a8" * 8 + "0038"), total=40, moment=432)  # 15.5, 0, -15.5, 5, and again

    def code(self, block: Block, i: Int) -> Int:
        return block.u16(6 * i // 8) >> 6 * i % 8 & 63

    def block_scale(self, block: Block) -> Float:
        return block.f16(24)

    def encode(self, weights: NDArray[np.float32]) -> NDArray[np.uint8]:
        scales = (np.abs(weights).max(axis=1, keepdims=True) / 31).astype("<f2")
        codes = (np.rint(weights / np.where(scales, scales, 1)) + 32).clip(0, 63).astype(np.uint8)
        bits = np.unpackbits(codes[..., None], axis=2, count=6, bitorder="little").reshape(len(weights), -1)
        return np.hstack([np.packbits(bits, axis=1, bitorder="little"), scales.view(np.uint8)])
