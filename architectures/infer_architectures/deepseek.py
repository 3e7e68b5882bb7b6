"""DeepSeek-V2 and V3, Kimi K2 and GLM-4.7-Flash: latent attention, and routed experts beside shared ones."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer import layers as nn
from infer.architecture import Architecture, Name, Reordering, Tensors, Weights
from infer.layers import Step, Tensor, layer_name
from infer_architectures.deepseek_config import DeepseekConfig

_LATENT_EPS = 1e-6
"""The norms of the two low-rank projections take no notice of `rms_norm_eps`."""


def _pairs_in_last(part: str) -> Reordering:
    """GGUF has the halves of each rotary pair side by side. The pairs end each run of rows of the size `part`."""

    def order(source: DeepseekConfig, target: DeepseekConfig, length: int) -> NDArray[np.intp] | None:
        if source.rope.adjacent:
            return None
        runs = np.arange(length).reshape(-1, getattr(target, part))
        rotary = runs[:, -target.rope_dim :]
        rotary[:] = rotary[:, np.arange(target.rope_dim).reshape(2, -1).T.ravel()]
        return runs.ravel()

    return Reordering("adjacent", order)


def _shared(kind: str, *shape: str) -> Name:
    return layer_name(f"mlp.shared_experts.{kind}_proj", f"ffn_{kind}_shexp", *shape, biased="mlp_bias")


_Q_PAIRS = _pairs_in_last("query_dim")
_KV_DOWN: dict[str, Any] = {"biased": "attention_bias", "reordering": _pairs_in_last("kv_width")}
_EXPERT_BIAS = "model.layers.{}.mlp.gate.e_score_correction_bias", "blk.{}.exp_probs_b.bias"
TENSORS = {name: entry for name, entry in nn.DECODER_TENSORS.items() if name not in ("k", "v")} | {
    "q": layer_name("self_attn.q_proj", "attn_q", "q_width", "width", reordering=_Q_PAIRS),
    "q_down": layer_name("self_attn.q_a_proj", "attn_q_a", "q_rank", "width", biased="attention_bias"),
    "q_norm": layer_name("self_attn.q_a_layernorm", "attn_q_a_norm", "q_rank"),
    "q_up": layer_name("self_attn.q_b_proj", "attn_q_b", "q_width", "q_rank", reordering=_Q_PAIRS),
    "kv_down": layer_name("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", "kv_width", "width", **_KV_DOWN),
    "kv_norm": layer_name("self_attn.kv_a_layernorm", "attn_kv_a_norm", "kv_rank"),
    "k_up": layer_name("self_attn.k_b_proj", "attn_k_b", "heads", "kv_rank", "plain_dim"),
    "v_up": layer_name("self_attn.v_b_proj", "attn_v_b", "heads", "value_dim", "kv_rank"),
    "out": layer_name("self_attn.o_proj", "attn_output", "width", "values_width", biased="attention_bias"),
    **nn.expert_names(),
    "expert_bias": Name(*_EXPERT_BIAS, ("experts",), typical=0),
    "shared_gate": _shared("gate", "shared_width", "width"),
    "shared_up": _shared("up", "shared_width", "width"),
    "shared_down": _shared("down", "width", "shared_width"),
}


def _is_in_draft_layer(name: str, config: DeepseekConfig) -> bool:
    layer = re.match(r"model\.layers\.(\d{1,9})\.", name)
    return layer is not None and 0 <= int(layer[1]) - config.layers < config.draft_layers


def arrange(tensors: Tensors, config: DeepseekConfig) -> Tensors:
    """Drops the multi-token layers, and splits the matrix that safetensors and older GGUF files have for k and v."""
    own = {name: tensor for name, tensor in tensors.items() if not _is_in_draft_layer(name, config)}
    result = dict(nn.mixture_tensors(own, config))
    sizes = config.heads, config.plain_dim, config.value_dim, config.kv_rank
    for name in [name for name in result if re.search(r"\.(kv_b_proj|attn_kv_b)\.weight$", name)]:
        parts = name.replace("kv_b", "k_b"), name.replace("kv_b", "v_b")
        for part, tensor in zip(parts, nn.split_kv_up(result.pop(name), *sizes), strict=True):
            # The files of ik_llama.cpp's converter have the parts as well, without an axis for the heads.
            own_part = result.setdefault(part, tensor)
            if own_part.shape == (config.heads * tensor.shape[1], tensor.shape[2]):
                result[part] = replace(own_part, shape=tensor.shape)
    return result


def attention(x: Tensor, w: Weights, config: DeepseekConfig) -> Tensor:
    kv = x @ w.kv_down
    q = nn.rms_norm(x @ w.q_down, w.q_norm, _LATENT_EPS) @ w.q_up if config.q_rank else x @ w.q
    mixed = nn.attend_latent(
        nn.heads(q, config.query_dim),
        kv,
        norm=w.kv_norm,
        eps=_LATENT_EPS,
        k_up=w.k_up,
        v_up=w.v_up,
        rope=config.rope,
        scale=config.attention_scale,
    )
    return mixed @ w.out


def feed_forward(x: Tensor, w: Weights, config: DeepseekConfig) -> Tensor:
    if config.is_dense(w.index):
        return nn.gated_mlp(x, w)
    routing = nn.route(x @ w.router, config, w.expert_bias if config.has_expert_bias else None)
    routed = nn.mix_experts(x, routing, w)
    if not config.shared_experts:
        return routed
    return routed + (nn.silu(x @ w.shared_gate) * (x @ w.shared_up)) @ w.shared_down


def forward(w: Weights, config: DeepseekConfig, step: Step) -> Tensor:
    x = nn.embed(step, w.embed)
    for layer in w.layers:
        x += attention(nn.rms_norm(x, layer.attention_norm, config.eps), layer, config)
        x += feed_forward(nn.rms_norm(x, layer.mlp_norm, config.eps), layer, config)
    return nn.conclude(x, w, config)


_TINY_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 16}
DEEPSEEK2 = Architecture(
    name="deepseek2",
    model_types=("deepseek_v3", "deepseek_v2", "kimi_k2", "glm4_moe_lite"),
    config=DeepseekConfig,
    tensors=TENSORS,
    forward=forward,
    arrange=arrange,
    tiny=nn.TINY_DECODER | nn.TINY_MIXTURE | _TINY_LATENT | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    default_model="unsloth/GLM-4.7-Flash-GGUF:Q4_K_M",
)
