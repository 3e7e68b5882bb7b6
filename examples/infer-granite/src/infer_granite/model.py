"""Granite is Llama with four constants: on the embedding, the attention scores, each residual branch and the logits."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from infer import layers as nn
from infer.architecture import Architecture, Weights
from infer.checkpoints import Checkpoint
from infer.config import key


class GraniteConfig(nn.DecoderConfig):
    hf_defaults: ClassVar[Mapping[str, Any]] = {"attention_multiplier": 1.0, "max_position_embeddings": 2048}

    embedding_scale: float = key("embedding_multiplier", "embedding_scale", default=1.0, gt=0)
    attention_scale: float | None = key("attention_multiplier", "attention.scale", default=None)
    residual_scale: float = key("residual_multiplier", "residual_scale", default=1.0, gt=0)
    logit_divisor: float = key("logits_scaling", "logit_scale", default=1.0, gt=0)
    # A file with any other value of these is refused by name. GGUF uses the second as a switch for RoPE.
    hidden_act: Literal["silu"] = "silu"
    rotary: Literal[True] = key("rope.scaling.finetuned", default=True)

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        # The GGUF converter permutes the rows of Q and K, so that the halves of each rotary pair are neighbours.
        values["rope"]["adjacent"] = checkpoint.convention == "gguf"
        return values


def attention(x: nn.Tensor, w: Weights, config: GraniteConfig) -> nn.Tensor:
    q, k, v = (nn.heads(x @ weight, config.head_dim) for weight in (w.q, w.k, w.v))
    return nn.attend(nn.rope(q, config.rope), nn.rope(k, config.rope), v, scale=config.attention_scale) @ w.out


def forward(w: Weights, config: GraniteConfig, step: nn.Step) -> nn.Tensor:
    x = config.embedding_scale * nn.embed(step, w.embed)
    for layer in w.layers:
        x += config.residual_scale * attention(nn.rms_norm(x, layer.attention_norm, config.eps), layer, config)
        x += config.residual_scale * nn.gated_mlp(nn.rms_norm(x, layer.mlp_norm, config.eps), layer)
    return (nn.rms_norm(x, w.norm, config.eps) @ w.head) * (1 / config.logit_divisor)


GRANITE = Architecture(
    name="granite",
    model_types=("granite",),
    config=GraniteConfig,
    tensors=nn.DECODER_TENSORS,
    forward=forward,
    arrange=nn.decoder_tensors,
    tiny={
        **nn.TINY_DECODER,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.22,
        "logits_scaling": 8.0,
    },
)
