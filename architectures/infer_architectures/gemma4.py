"""Gemma 4: Gemma 3 with an input for each layer, shared keys and values, and experts beside the MLP."""

from __future__ import annotations

import math

from infer import layers as nn
from infer.architecture import Architecture, Name, Weights
from infer.layers import Step, Tensor, layer_name
from infer_architectures import gemma
from infer_architectures.gemma4_assistant import ASSISTANT
from infer_architectures.gemma4_config import Gemma4Config
from infer_architectures.towers.hooks import GEMMA4_VISION, TINY_SIGLIP

TENSORS = {
    **gemma.TENSORS,
    "inputs": Name("model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight", ("vocab", "inputs_width")),
    "to_inputs": Name(
        "model.per_layer_model_projection.weight",
        "per_layer_model_proj.weight",
        ("inputs_width", "width"),
        precision="high",
    ),
    "input_norm": Name("model.per_layer_projection_norm.weight", "per_layer_proj_norm.weight", ("input_width",)),
    "input_gate": layer_name("per_layer_input_gate", "inp_gate", "input_width", "width"),
    "from_input": layer_name("per_layer_projection", "proj", "width", "input_width"),
    "post_input_norm": layer_name("post_per_layer_input_norm", "post_norm", "width"),
    "scalar": Name("model.layers.{}.layer_scalar", "blk.{}.layer_output_scale.weight", ("one",)),
    **nn.expert_names("", "router.proj"),
    "router_norm": Name("model.layers.{}.router.scale", "blk.{}.ffn_gate_inp.scale", ("width",)),
    "expert_factors": Name("model.layers.{}.router.per_expert_scale", "blk.{}.ffn_down_exps.scale", ("experts",)),
    "post_dense_norm": layer_name("post_feedforward_layernorm_1", "post_ffw_norm_1", "width"),
    "experts_norm": layer_name("pre_feedforward_layernorm_2", "pre_ffw_norm_2", "width"),
    "post_experts_norm": layer_name("post_feedforward_layernorm_2", "post_ffw_norm_2", "width"),
}

SharedKv = dict[bool, tuple[Tensor, Tensor]]
"""The latest keys and values of a global layer (under True), and of a windowed one."""


def attention(x: Tensor, w: Weights, config: Gemma4Config, shared: SharedKv) -> Tensor:
    is_global = config.is_global(w.index)
    q = nn.heads(x @ w.q, config.head_dim)
    if config.shares_kv(w.index):
        w.skip("k", "v", "k_norm")
    else:
        k = nn.heads(x @ w.k, config.head_dim)
        v = k if is_global and config.attention_k_eq_v else nn.heads(x @ w.v, config.head_dim)
        shared[is_global] = nn.rope(nn.rms_norm(k, w.k_norm, config.eps), config.rope), nn.rms_norm(v, None, config.eps)
    q = nn.rope(nn.rms_norm(q, w.q_norm, config.eps), config.rope)
    both_ways = config.use_bidirectional_attention == "vision" and not is_global
    window = config.window_of(w.index)
    return nn.attend(q, *shared[is_global], scale=1.0, window=window, bidirectional_images=both_ways) @ w.out


def feed_forward(x: Tensor, w: Weights, config: Gemma4Config) -> Tensor:
    dense = nn.gated_mlp(nn.rms_norm(x, w.mlp_norm, config.eps), w, nn.gelu)
    if not config.experts:
        return dense
    logits = nn.rms_norm(x, w.router_norm.map(lambda scale: scale * config.width**-0.5), config.eps) @ w.router
    normed = nn.rms_norm(x, w.experts_norm, config.eps)
    sparse = nn.mix_experts(normed, nn.route(logits, config), w, nn.gelu, w.expert_factors)
    return nn.rms_norm(dense, w.post_dense_norm, config.eps) + nn.rms_norm(sparse, w.post_experts_norm, config.eps)


def layer_inputs(x: Tensor, w: Weights, config: Gemma4Config) -> Tensor:
    """The per-layer embeddings of each token, as [layers, input_width]."""
    projected = nn.heads(x @ w.to_inputs * config.width**-0.5, config.input_width)
    looked_up = nn.embed(x.step, w.inputs) * math.sqrt(config.input_width)
    return (nn.rms_norm(projected, w.input_norm, config.eps) + looked_up) * math.sqrt(0.5)


def forward(w: Weights, model_config: Gemma4Config, step: Step) -> Tensor:
    x = nn.overlay(nn.embed(step, w.embed) * math.sqrt(model_config.width), "image")
    inputs = layer_inputs(x, w, model_config) if model_config.input_width else None
    shared = SharedKv()
    for index in range(model_config.layers):
        config = model_config.of_layer(index)
        layer = w.at(index, config)
        attended = attention(nn.rms_norm(x, layer.attention_norm, config.eps), layer, config, shared)
        x += nn.rms_norm(attended, layer.post_attention_norm, config.eps)
        x += nn.rms_norm(feed_forward(x, layer, config), layer.post_mlp_norm, config.eps)
        if inputs:
            own = nn.gelu(x @ layer.input_gate) * nn.columns(inputs, index * config.input_width, config.input_width)
            x += nn.rms_norm(own @ layer.from_input, layer.post_input_norm, config.eps)
        x *= layer.scalar
    return nn.soft_cap(nn.conclude(x, w, model_config), None if model_config.pooling else model_config.logit_cap)


GEMMA4 = Architecture(
    name="gemma4",
    model_types=("gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified"),
    config=Gemma4Config,
    tensors=TENSORS,
    forward=forward,
    arrange=nn.mixture_tensors,
    multi_token_head=ASSISTANT,
    vision=GEMMA4_VISION,
    tiny={
        **nn.TINY_DECODER,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "sliding_window": 9,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_kv_shared_layers": 1,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": nn.TINY_DECODER["vocab_size"],
        "use_bidirectional_attention": "vision",
        "vision_config": {
            **TINY_SIGLIP,
            "num_key_value_heads": 1,
            "head_dim": 16,
            "pooling_kernel_size": 2,
            "position_embedding_size": 10,
            "use_clipped_linears": True,
            "standardize": True,
        },
    },
    default_model="ggml-org/gemma-4-E4B-it-GGUF:Q4_0",
)
