"""Llama, and the models that share its shape, such as SmolLM2."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from infer.architecture import Architecture, Weights
from infer.checkpoints import Checkpoint
from infer.layers import (
    DECODER_TENSORS,
    TINY_DECODER,
    DecoderConfig,
    Step,
    Tensor,
    attend,
    embed,
    gated_mlp,
    heads,
    rms_norm,
    rope,
)

DIVISORS = "rope_freqs.weight"


class LlamaConfig(DecoderConfig):
    hf_defaults: ClassVar[Mapping[str, Any]] = {"vocab_size": 32_000, "max_position_embeddings": 2048}

    hidden_act: Literal["silu", "swish"] = "silu"

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        # The converter permutes the rows of Q and K so that pairs are adjacent, and turns scaling into a tensor.
        values["rope"]["adjacent"] = checkpoint.convention == "gguf"
        if DIVISORS in checkpoint.tensors:
            values["rope"]["divisors"] = checkpoint.tensors[DIVISORS].decode().tolist()
        return values


def attention(x: Tensor, w: Weights, config: LlamaConfig) -> Tensor:
    q, k, v = (heads(x @ weight, config.head_dim) for weight in (w.q, w.k, w.v))
    return attend(rope(q, config.rope), rope(k, config.rope), v) @ w.out


def forward(w: Weights, config: LlamaConfig, step: Step) -> Tensor:
    x = embed(step, w.embed)
    for layer in w.layers:
        x += attention(rms_norm(x, layer.attention_norm, config.eps), layer, config)
        x += gated_mlp(rms_norm(x, layer.mlp_norm, config.eps), layer)
    return rms_norm(x, w.norm, config.eps) @ w.head


LLAMA = Architecture(
    name="llama",
    model_types=("llama",),
    config=LlamaConfig,
    tensors=DECODER_TENSORS,
    forward=forward,
    tiny=TINY_DECODER,
    default_model="HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M",
    # Older checkpoints store frequencies that follow from the config.
    rename=lambda name: None if name == DIVISORS or name.endswith(".rotary_emb.inv_freq") else name,
)
