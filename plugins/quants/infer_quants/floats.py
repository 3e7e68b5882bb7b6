"""Unquantised weights."""

import numpy as np

from infer.formats import Block, Format, KnownAnswer
from infer.lang import Float, Int
from infer_quants.fields import joined
from infer_quants.groups import Bytes, Floats


class F32(Format):
    """32-bit IEEE floats."""

    ggml_id = 0
    safetensors_dtype = "F32"
    weights = 1
    nbytes = 4
    file_type = 0
    known = KnownAnswer(bytes.fromhex("0000c0bf"), -1.5, 0.0)

    def value(self, block: Block, i: Int) -> Float:
        return block.f32(0)

    def encode(self, weights: Floats) -> Bytes:
        return joined(weights)


class F16(Format):
    """16-bit IEEE floats."""

    ggml_id = 1
    safetensors_dtype = "F16"
    weights = 1
    nbytes = 2
    file_type = 1
    known = KnownAnswer(bytes.fromhex("00be"), -1.5, 0.0)

    def value(self, block: Block, i: Int) -> Float:
        return block.f16(0)

    def encode(self, weights: Floats) -> Bytes:
        return joined(weights.astype(np.float16))


class BF16(Format):
    """The upper halves of 32-bit floats."""

    ggml_id = 30
    safetensors_dtype = "BF16"
    weights = 1
    nbytes = 2
    file_type = 32
    known = KnownAnswer(bytes.fromhex("c0bf"), -1.5, 0.0)

    def value(self, block: Block, i: Int) -> Float:
        return block.bf16(0)

    def encode(self, weights: Floats) -> Bytes:
        bits = weights.view(np.uint32)
        return joined((bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16))  # Ties go to even.
