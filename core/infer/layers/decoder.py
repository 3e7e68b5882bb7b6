"""The config and the tensor names that most decoder-only transformers share."""

from __future__ import annotations

from typing import Any, Literal, Self

from pydantic import model_validator

from infer.architecture import Name
from infer.checkpoints import Checkpoint
from infer.config import Config, key, size
from infer.layers.rotary import Rope


class DecoderConfig(Config):
    width: int = size("hidden_size", "embedding_length")
    mlp_width: int = size("intermediate_size", "feed_forward_length")
    heads: int = size("num_attention_heads", "attention.head_count")
    stated_kv_heads: int | None = size("num_key_value_heads", "attention.head_count_kv", default=None)
    stated_head_dim: int | None = size("head_dim", "attention.key_length", default=None)
    eps: float = key("rms_norm_eps", "attention.layer_norm_rms_epsilon", default=1e-6, ge=0, le=1e12)
    rope: Rope
    experts: Literal[0] = key("num_local_experts", "num_experts", "expert_count", default=0)
    causal: Literal[True] = key("is_causal", "attention.causal", default=True)

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        return values | {"rope": Rope.gather(values)}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"its {self.heads} heads cannot share {self.kv_heads} KV heads")
        self.rope.pairs(self.head_dim)
        return self

    @property
    def kv_heads(self) -> int:
        return self.stated_kv_heads or self.heads

    @property
    def head_dim(self) -> int:
        return self.stated_head_dim or self.width // self.heads

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim


TINY_DECODER = {
    "vocab_size": 131,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "rope_theta": 500.0,
}


def _layer(hf: str, gguf: str, *shape: str) -> Name:
    return Name(f"model.layers.{{}}.{hf}.weight", f"blk.{{}}.{gguf}.weight", shape)


DECODER_TENSORS = {
    "embed": Name("model.embed_tokens.weight", "token_embd.weight", ("vocab", "width")),
    "attention_norm": _layer("input_layernorm", "attn_norm", "width"),
    "q": _layer("self_attn.q_proj", "attn_q", "q_width", "width"),
    "k": _layer("self_attn.k_proj", "attn_k", "kv_width", "width"),
    "v": _layer("self_attn.v_proj", "attn_v", "kv_width", "width"),
    "out": _layer("self_attn.o_proj", "attn_output", "width", "q_width"),
    "mlp_norm": _layer("post_attention_layernorm", "ffn_norm", "width"),
    "gate": _layer("mlp.gate_proj", "ffn_gate", "mlp_width", "width"),
    "up": _layer("mlp.up_proj", "ffn_up", "mlp_width", "width"),
    "down": _layer("mlp.down_proj", "ffn_down", "width", "mlp_width"),
    "norm": Name("model.norm.weight", "output_norm.weight", ("width",)),
    "head": Name("lm_head.weight", "output.weight", ("vocab", "width"), tied_to="embed"),
}
QK_NORMS = {
    "q_norm": _layer("self_attn.q_norm", "attn_q_norm", "head_dim"),
    "k_norm": _layer("self_attn.k_norm", "attn_k_norm", "head_dim"),
}
