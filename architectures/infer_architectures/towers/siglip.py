"""SigLIP and SigLIP 2: a plain transformer over patches, under the projectors of Gemma 3 and LFM2-VL."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from infer import layers as nn
from infer.architecture import ExternalInput, Name, Tensors, Weights
from infer.checkpoints import StoredTensor
from infer.config import key, size
from infer.layers import Tensor
from infer_architectures.towers.config import TowerConfig
from infer_architectures.towers.tensors import GGUF_PATCH, GGUF_POSITIONS, own_tensors, patch_matrix, with_bias


class SiglipConfig(TowerConfig):
    """The settings of SigLIP's transformer. A subclass says how many `positions` its table has."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "patch_size": 16,
        "layer_norm_eps": 1e-6,
    }

    mlp_width: int = size("intermediate_size", "feed_forward_length")
    heads: int = size("num_attention_heads", "attention.head_count")
    eps: float = key("layer_norm_eps", "attention.layer_norm_epsilon", ge=0, le=1e12)
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_gelu: Literal[True] = True

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"its vision tower's {self.width} values are not {self.heads} heads of an even size")
        return self


_EMBEDDINGS = "vision_tower.embeddings"
_LAYER = "vision_tower.encoder.layers.{}"
_PATCH = f"{_EMBEDDINGS}.patch_embedding.weight"
TENSORS = {
    "patch": Name(_PATCH, GGUF_PATCH, ("width", "patch_values"), biased="width", precision="full"),
    "positions": Name(
        f"{_EMBEDDINGS}.position_embedding.weight", GGUF_POSITIONS, ("positions", "width"), precision="full"
    ),
    **with_bias("attention_norm", f"{_LAYER}.layer_norm1", "v.blk.{}.ln1", "width"),
    **with_bias("q", f"{_LAYER}.self_attn.q_proj", "v.blk.{}.attn_q", "width", "width"),
    **with_bias("k", f"{_LAYER}.self_attn.k_proj", "v.blk.{}.attn_k", "width", "width"),
    **with_bias("v", f"{_LAYER}.self_attn.v_proj", "v.blk.{}.attn_v", "width", "width"),
    **with_bias("out", f"{_LAYER}.self_attn.out_proj", "v.blk.{}.attn_out", "width", "width"),
    **with_bias("mlp_norm", f"{_LAYER}.layer_norm2", "v.blk.{}.ln2", "width"),
    **with_bias("up", f"{_LAYER}.mlp.fc1", "v.blk.{}.ffn_up", "mlp_width", "width"),
    **with_bias("down", f"{_LAYER}.mlp.fc2", "v.blk.{}.ffn_down", "width", "mlp_width"),
    **with_bias("norm", "vision_tower.post_layernorm", "v.post_ln", "width"),
}


def encode(positions: Tensor, w: Weights, config: SiglipConfig) -> Tensor:
    """Each patch's features, from the input `pixels` and the embeddings of the patches' positions."""
    x = positions.step.external_input(ExternalInput("pixels", config.patch_values)) @ w.patch + positions
    for layer in w.layers:
        normed = nn.layer_norm(x, layer.attention_norm, layer.attention_norm_bias, config.eps)
        q, k, v = (nn.heads(normed @ weight, config.width // config.heads) for weight in (layer.q, layer.k, layer.v))
        x += nn.attend(q, k, v, causal=False) @ layer.out
        x += nn.gelu(nn.layer_norm(x, layer.mlp_norm, layer.mlp_norm_bias, config.eps) @ layer.up) @ layer.down
    return nn.layer_norm(x, w.norm, w.norm_bias, config.eps)


def siglip_tensors(tensors: Tensors, config: SiglipConfig) -> dict[str, StoredTensor]:
    """The tower's tensors, without SigLIP's own pooling head or the blocks that an `mmproj` file does not count."""

    def is_used(name: str) -> bool:
        block = re.match(r"v\.blk\.(\d{1,9})\.", name)
        return int(block[1]) < config.layers if block else not name.startswith("vision_tower.head.")

    own = {name: tensor for name, tensor in own_tensors(tensors).items() if is_used(name)}
    for name in own.keys() & {_PATCH, GGUF_PATCH}:
        own[name] = patch_matrix(own[name], config)
    up = own.get("v.blk.0.ffn_up.weight")
    if up and config.width != config.mlp_width and up.shape == (config.width, config.mlp_width):
        # The first converters gave each matrix of the MLP the other's name.
        other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        own = {re.sub("ffn_up|ffn_down", lambda found: other[found[0]], name): each for name, each in own.items()}
    return own
