"""The dimensions of published models."""

from __future__ import annotations

from dataclasses import dataclass

from infer.layers import Rope


@dataclass(frozen=True)
class Shape:
    """Sizes are named as the architectures' tables of tensors name them."""

    arch: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    vocab: int
    tied: bool
    context: int
    rope: Rope
    eps: float = 1e-6
    window: int | None = None

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim


_PLAIN = Rope(rope_theta=1e6)


def _llama3(factor: float) -> Rope:
    return Rope(rope_theta=5e5, rope_type="llama3", factor=factor, original_max_position_embeddings=8192)


def _yarn(theta: float, original_context: int) -> Rope:
    return Rope(rope_theta=theta, rope_type="yarn", factor=4, original_max_position_embeddings=original_context)


# fmt: off
SHAPES = {
    #                  arch, layers, width, heads, KV, dim,  MLP,  vocab, tied, context
    "qwen3-0.6b":   Shape("qwen3",  28, 1024, 16, 8, 128,  3072, 151936, True,   40960, _PLAIN),
    "qwen3-8b":     Shape("qwen3",  36, 4096, 32, 8, 128, 12288, 151936, False,  40960, _PLAIN),
    "gemma3-1b":    Shape("gemma3", 26, 1152,  4, 1, 256,  6912, 262144, True,   32768, _PLAIN, window=512),
    "llama3.2-1b":  Shape("llama",  16, 2048, 32, 8,  64,  8192, 128256, True,  131072, _llama3(32), eps=1e-5),
    "llama3.1-8b":  Shape("llama",  32, 4096, 32, 8, 128, 14336, 128256, False, 131072, _llama3(8), eps=1e-5),
    "bonsai-1.7b":  Shape("qwen3",  28, 2048, 16, 8, 128,  6144, 151669, True,   32768, _yarn(1e6, 8192)),
    "bonsai-4b":    Shape("qwen3",  36, 2560, 32, 8, 128,  9728, 151669, True,   32768, _yarn(5e6, 8192)),
    "bonsai-8b":    Shape("qwen3",  36, 4096, 32, 8, 128, 12288, 151669, False,  65536, _yarn(1e6, 16384)),
}
# fmt: on
