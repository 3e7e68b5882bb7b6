"""Qwen3-Next has the layers of Qwen3.5 with experts. Its delta nets' inputs are fused, and interleaved by key head."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from infer import layers as nn
from infer.architecture import Architecture, Misfit, Tensors, Weights, check_shape
from infer.checkpoints import StoredTensor, stacked
from infer.config import size
from infer.layers import Step, Tensor, layer_name
from infer_architectures import qwen35
from infer_architectures.qwen35_config import QwenHybridMoeConfig
from infer_architectures.qwen35_mlx import with_original_norms


class Qwen3NextConfig(QwenHybridMoeConfig):
    """Qwen3-Next's settings. Every published model has experts in all of its layers, and GGUF can state no other."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        **QwenHybridMoeConfig.hf_defaults,
        "vocab_size": 151_936,
        "num_experts": 512,
        "num_experts_per_tok": 10,
    }
    is_interleaved: ClassVar[bool] = True

    dense_width: int = size("intermediate_size", "feed_forward_length", default=5632)
    decoder_sparse_step: int = size("decoder_sparse_step", default=1)
    mlp_only_layers: tuple[int, ...] = ()

    def to_gguf(self) -> dict[str, Any]:
        if not all(map(self.has_experts, range(self.layers))):
            raise Misfit("llama.cpp has no place for its layers without experts (mlp_only_layers, decoder_sparse_step)")
        return {name: value for name, value in super().to_gguf().items() if name != "decoder_sparse_step"}

    def has_experts(self, layer: int) -> bool:
        return layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0

    @property
    def ba_width(self) -> int:
        return 2 * self.value_heads


TENSORS = {
    **{entry: name for entry, name in qwen35.MIXTURE_TENSORS.items() if entry not in ("a", "b")},
    "ba": layer_name("linear_attn.in_proj_ba", "ssm_ba", "ba_width", "width", precision="full"),
    "dense_gate": layer_name("mlp.gate_proj", "ffn_gate", "dense_width", "width"),
    "dense_up": layer_name("mlp.up_proj", "ffn_up", "dense_width", "width"),
    "dense_down": layer_name("mlp.down_proj", "ffn_down", "width", "dense_width"),
}
_FUSED = re.compile(r"(?P<stem>.+\.)(?P<kind>in_proj_qkvz|ssm_in)\.weight")
_PARTS = {"in_proj_qkvz": ("in_proj_qkv", "in_proj_z"), "ssm_in": ("attn_qkv", "attn_gate")}


def next_tensors(tensors: Tensors, config: Qwen3NextConfig) -> Tensors:
    """Hugging Face's files and the older GGUF files fuse q, k, v and z. Newer GGUF files have Qwen3.5's two parts."""
    arranged = dict(with_original_norms(tensors, mlx_name=".switch_mlp."))
    for match in filter(None, map(_FUSED.fullmatch, tensors)):
        parts = _qkv_and_z(arranged.pop(match[0]), config)
        for kind, part in zip(_PARTS[match["kind"]], parts, strict=True):
            name = f"{match['stem']}{kind}.weight"
            if arranged.setdefault(name, part) is not part:
                raise Misfit(f"it has both the tensor {match[0]} and {name}, which is a part of it")
    return nn.mixture_tensors(arranged, config)


def _qkv_and_z(fused: StoredTensor, config: Qwen3NextConfig) -> tuple[StoredTensor, StoredTensor]:
    """Each key head has its rows of q and of k, and then those of v and of z for its value heads."""
    check_shape(fused, (config.channels + config.value_width, config.width))
    values = config.value_width // config.key_heads
    sizes = config.key_dim, config.key_dim, values, values

    def runs_of(part: int) -> list[StoredTensor]:
        starts = range(sum(sizes[:part]), fused.shape[0], sum(sizes))
        return [fused.rows(start, start + sizes[part]) for start in starts]

    q, k, v, z = map(runs_of, range(4))
    return stacked([*q, *k, *v]), stacked(z)


def feed_forward(x: Tensor, w: Weights, config: Qwen3NextConfig) -> Tensor:
    if config.has_experts(w.index):
        return qwen35.feed_forward(x, w, config)
    return (nn.silu(x @ w.dense_gate) * (x @ w.dense_up)) @ w.dense_down


def forward(w: Weights, config: Qwen3NextConfig, step: Step) -> Tensor:
    x = nn.embed(step, w.embed)
    for layer in w.layers:
        x += qwen35.mix_tokens(x, layer, config)
        x += feed_forward(nn.rms_norm(x, layer.mlp_norm, config.eps), layer, config)
    return nn.conclude(x, w, config)


QWEN3NEXT = Architecture(
    name="qwen3next",
    model_types=("qwen3_next",),
    config=Qwen3NextConfig,
    tensors=TENSORS,
    forward=forward,
    arrange=next_tensors,
    multi_token_head=replace(qwen35.MIXTURE_HEAD, config=Qwen3NextConfig),
    tiny=qwen35.TINY | nn.TINY_MIXTURE | {"shared_expert_intermediate_size": 96},
    default_model="Qwen/Qwen3-Next-80B-A3B-Instruct-GGUF:Q4_K_M",
)
