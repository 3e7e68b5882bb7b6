"""Unquantised weights."""

from infer.formats import Block, Format, KnownAnswer
from infer.lang import Float, Int


class F32(Format):
    ggml_id, safetensors_dtype, weights, nbytes = 0, "F32", 1, 4
    known = KnownAnswer(bytes.fromhex("0000c0bf"), -1.5, 0.0)

    def value(self, block: Block, i: Int) -> Float:
        return block.f32(0)


class F16(Format):
    ggml_id, safetensors_dtype, weights, nbytes = 1, "F16", 1, 2
    known = KnownAnswer(bytes.fromhex("00be"), -1.5, 0.0)

    def value(self, block: Block, i: Int) -> Float:
        return block.f16(0)


class BF16(Format):
    ggml_id, safetensors_dtype, weights, nbytes = 30, "BF16", 1, 2
    known = KnownAnswer(bytes.fromhex("c0bf"), -1.5, 0.0)

    def value(self, block: Block, i: Int) -> Float:
        return block.bf16(0)
