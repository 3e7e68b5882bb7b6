"""Gemma 4's drafts, published as "assistants": a few narrow layers with only queries, which read the model's keys."""

from __future__ import annotations

import math
from typing import Any

from infer import layers as nn
from infer.architecture import MultiTokenHead, Name, Target, Tensors, Weights
from infer.checkpoints import Checkpoint
from infer.config import size
from infer.layers import Tensor
from infer_architectures import gemma
from infer_architectures.gemma4_config import Gemma4Config

_NAMES = ("gemma4-assistant", "gemma4_assistant", "gemma4_unified_assistant")


class AssistantConfig(Gemma4Config):
    """An assistant's settings: those of a small Gemma 4, and the width of the model that it drafts for."""

    target_width: int = size("backbone_hidden_size", "embedding_length_out")

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        # Its layers all share keys, and GGUF counts them all as draft layers. Neither needs saying here.
        for name in ("num_kv_shared_layers", "attention.shared_kv_layers", "vocab_size_per_layer_input"):
            values.pop(name, None)
        values.pop("nextn_predict_layers", None)
        if checkpoint.convention == "gguf":
            values["block_count"] = checkpoint.metadata.get(f"{checkpoint.architecture}.block_count")
        return values

    @property
    def joined_width(self) -> int:
        return 2 * self.target_width


TENSORS = {
    **gemma.TENSORS,
    "scalar": Name("model.layers.{}.layer_scalar", "blk.{}.layer_output_scale.weight", ("one",)),
    "join": Name("pre_projection.weight", "nextn.pre_projection.weight", ("width", "joined_width")),
    "widen": Name("post_projection.weight", "nextn.post_projection.weight", ("target_width", "width")),
}


def forward(w: Weights, head_config: AssistantConfig, target: Target) -> tuple[Tensor, Tensor]:
    target.check_width(head_config.target_width)
    x = nn.concatenate(target.embedding() * math.sqrt(target.width), target.hidden) @ w.join
    for index in range(head_config.layers):
        config = head_config.of_layer(index)
        layer = w.at(index, config)
        q = nn.heads(nn.rms_norm(x, layer.attention_norm, config.eps) @ layer.q, config.head_dim)
        q = nn.rope(nn.rms_norm(q, layer.q_norm, config.eps), config.rope)
        attended = target.attend(q, windowed=not config.is_global(index), scale=1.0) @ layer.out
        x += nn.rms_norm(attended, layer.post_attention_norm, config.eps)
        mixed = nn.gated_mlp(nn.rms_norm(x, layer.mlp_norm, config.eps), layer, nn.gelu)
        x += nn.rms_norm(mixed, layer.post_mlp_norm, config.eps)
        x *= layer.scalar
    x = nn.rms_norm(x, w.norm, head_config.eps)
    hidden = x @ w.widen
    if w.get("head"):  # Its own embedding table is never looked up, and serves only if the two are tied.
        w.skip("embed")
    return x @ w.head, hidden


def _without_clusters(tensors: Tensors, config: AssistantConfig) -> Tensors:
    """Some assistants can limit their logits to a few clusters of tokens. As in llama.cpp, all are computed here."""
    return nn.decoder_tensors(
        {name: each for name, each in tensors.items() if not name.startswith("masked_emb")}, config
    )


ASSISTANT = MultiTokenHead(
    config=AssistantConfig,
    tensors=TENSORS,
    forward=forward,
    arrange=_without_clusters,
    is_alone_in=lambda checkpoint: checkpoint.architecture in _NAMES,
    name="gemma4-assistant",
    suffix="-assistant",
    gguf_keys=lambda keys: {
        "nextn_predict_layers": keys["block_count"],
        "attention.shared_kv_layers": keys["block_count"],
    },
    tiny={
        "backbone_hidden_size": nn.TINY_DECODER["hidden_size"],
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
    },
)
