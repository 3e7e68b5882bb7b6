"""The dimensions of published models, as their GGUF files state them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from infer.layers import Rope


@dataclass(frozen=True)
class Shape:
    """The dimensions of one published model."""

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
    keys: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the architecture has. A list has an entry for each layer."""
    implied: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the config that a file states only by the tensors that it has."""

    def cut(self, layers: int) -> Shape:
        keys = {key: (v * layers)[:layers] if isinstance(v, list) else v for key, v in self.keys.items()}
        return replace(self, layers=layers, keys=keys)


_PLAIN = Rope(rope_theta=1e6)
_QWEN35 = Rope(rope_theta=1e7, dimensions=64, mrope_section=(11, 11, 10, 0))
_GEMMA3 = {"attention.sliding_window": 512}
_LFM2 = {"shortconv.l_cache": 3, "attention.head_count_kv": [8 * (n in (2, 5, 8, 10, 12, 14)) for n in range(16)]}


def _llama3(factor: float) -> Rope:
    return Rope(rope_theta=5e5, rope_type="llama3", factor=factor, original_max_position_embeddings=8192)


def _yarn(theta: float, original_context: int) -> Rope:
    return Rope(rope_theta=theta, rope_type="yarn", factor=4, original_max_position_embeddings=original_context)


def _experts(count: int, width: int) -> dict[str, int]:
    return {"expert_count": count, "expert_used_count": 8, "expert_feed_forward_length": width}


def _delta(value_heads: int) -> dict[str, int]:
    sizes = {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": value_heads}
    return {f"ssm.{key}": value for key, value in (sizes | {"inner_size": 128 * value_heads}).items()}


def _gemma4(layers: int, width: int, heads: int, kv_heads: tuple[int, int], mlp_width: int, **keys: int) -> Shape:
    """`kv_heads` are those of a windowed and of a global layer. A model with per-layer inputs is of the E series."""
    is_small = "embedding_length_per_layer_input" in keys
    slides = [layer % 6 != 5 for layer in range(layers)]
    attention = {
        "attention.head_count_kv": [kv_heads[not each] for each in slides],
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "attention.sliding_window": 512 if is_small else 1024,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": keys.pop("shared_kv_layers", 0),
        "final_logit_softcapping": 30.0,
    }
    rope = Rope(rope_theta=1e6, rope_type="proportional", partial_rotary_factor=0.25)
    context = 131072 if is_small else 262144
    sizes = layers, width, heads, kv_heads[0], 512, mlp_width, 262144
    implied = {"attention_k_eq_v": not is_small}
    return Shape("gemma4", *sizes, True, context, rope, keys=attention | keys, implied=implied)


def _gpt_oss() -> Shape:
    keys = _experts(32, 2880) | {"expert_used_count": 4, "attention.sliding_window": 128}
    rope = Rope(rope_theta=1.5e5, rope_type="yarn", factor=32, original_max_position_embeddings=4096)
    return Shape("gpt-oss", 24, 2880, 64, 8, 64, 2880, 201088, False, 131072, rope, 1e-5, keys)


def _glm_flash() -> Shape:
    """GGUF states the sizes of the absorbed form, in which the latent and the rotary key are one KV head."""
    latent = {"q_lora_rank": 768, "kv_lora_rank": 512, "value_length": 512}
    latent |= {"key_length_mla": 256, "value_length_mla": 256}
    keys = {f"attention.{key}": size for key, size in latent.items()} | {
        **_experts(64, 1536),
        "expert_used_count": 4,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.8,
        "leading_dense_block_count": 1,
        "rope.dimension_count": 64,
    }
    sizes = 47, 2048, 20, 1, 576, 10240, 154880
    return Shape("deepseek2", *sizes, False, 202752, _PLAIN, 1e-5, keys, implied={"has_expert_bias": True})


def _granite_tiny() -> Shape:
    """The sixth layer in every ten is attention, and the rest are Mamba-2."""
    mamba = {"conv_kernel": 4, "state_size": 128, "group_count": 1, "time_step_rank": 48, "inner_size": 3072}
    keys = {f"ssm.{key}": size for key, size in mamba.items()} | {
        "attention.head_count_kv": [4 * (layer % 10 == 5) for layer in range(40)],
        "expert_count": 64,
        "expert_used_count": 6,
        "expert_shared_feed_forward_length": 1024,
        "rope.scaling.finetuned": False,
        "embedding_scale": 12.0,
        "attention.scale": 0.0078125,
        "residual_scale": 0.22,
        "logit_scale": 6.0,
    }
    return Shape("granitehybrid", 40, 1536, 12, 4, 128, 512, 100352, True, 131072, Rope(), 1e-5, keys)


_A3B = _experts(128, 768)
_35B = _delta(32) | _experts(256, 512) | {"expert_shared_feed_forward_length": 512}

# fmt: off
SHAPES = {
    #                        arch,   layers, width, heads, KV, dim, MLP, vocab,  tied, context
    "qwen3-0.6b":      Shape("qwen3",     28, 1024, 16, 8, 128,  3072, 151936, True,   40960, _PLAIN),
    "qwen3-8b":        Shape("qwen3",     36, 4096, 32, 8, 128, 12288, 151936, False,  40960, _PLAIN),
    "qwen3-30b-a3b":   Shape("qwen3moe",  48, 2048, 32, 4, 128,  6144, 151936, False,  40960, _PLAIN, keys=_A3B),
    "qwen3.5-0.8b":    Shape("qwen35",    24, 1024,  8, 2, 256,  3584, 248320, True,  262144, _QWEN35, keys=_delta(16)),
    "qwen3.5-35b-a3b": Shape("qwen35moe", 40, 2048, 16, 2, 256,   512, 248320, False, 262144, _QWEN35, keys=_35B),
    "gemma3-1b":       Shape("gemma3",    26, 1152,  4, 1, 256,  6912, 262144, True,   32768, _PLAIN, keys=_GEMMA3),
    "gemma4-e4b":      _gemma4(42, 2560,  8,  (2, 2), 10240, embedding_length_per_layer_input=256, shared_kv_layers=18),
    "gemma4-26b-a4b":  _gemma4(30, 2816, 16,  (8, 2),  2112, **_experts(128, 704)),
    "gemma4-31b":      _gemma4(60, 5376, 32, (16, 4), 21504),
    "glm-4.7-flash":   _glm_flash(),
    "granite-4.0-h-tiny": _granite_tiny(),
    "gpt-oss-20b":     _gpt_oss(),
    "lfm2-350m":       Shape("lfm2",      16, 1024, 16, 8,  64,  4608,  65536, True,  128000, _PLAIN, 1e-5, _LFM2),
    "lfm2-1.2b":       Shape("lfm2",      16, 2048, 32, 8,  64,  8192,  65536, True,  128000, _PLAIN, 1e-5, _LFM2),
    "llama3.2-1b":     Shape("llama",     16, 2048, 32, 8,  64,  8192, 128256, True,  131072, _llama3(32), 1e-5),
    "llama3.1-8b":     Shape("llama",     32, 4096, 32, 8, 128, 14336, 128256, False, 131072, _llama3(8), 1e-5),
    "bonsai-1.7b":     Shape("qwen3",     28, 2048, 16, 8, 128,  6144, 151669, True,   32768, _yarn(1e6, 8192)),
    "bonsai-4b":       Shape("qwen3",     36, 2560, 32, 8, 128,  9728, 151669, True,   32768, _yarn(5e6, 8192)),
    "bonsai-8b":       Shape("qwen3",     36, 4096, 32, 8, 128, 12288, 151669, False,  65536, _yarn(1e6, 16384)),
    "bonsai-27b":      Shape("qwen35",    64, 5120, 24, 4, 256, 17408, 248320, False, 262144, _QWEN35, keys=_delta(48)),
}
# fmt: on
