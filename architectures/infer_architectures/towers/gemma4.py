"""Gemma 4's tower, which is Gemma's own block over patches, and the embedder that the unified models have instead."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from infer import layers as nn
from infer.architecture import Architecture, Constant, ExternalInput, Name, Tensors, Weights, check_shape
from infer.checkpoints import StoredTensor
from infer.layers import Step, Tensor
from infer.ops import Angles, Elementwise, Floats, Select
from infer_architectures.towers.gemma4_config import Gemma4EmbedderConfig, Gemma4ImageConfig, Gemma4TowerConfig
from infer_architectures.towers.ops import AveragePool, EmbedCoordinates, RotateHalves, clamp
from infer_architectures.towers.tensors import (
    GGUF_PATCH,
    GGUF_POSITIONS,
    GGUF_PROJECTION,
    own_tensors,
    patch_matrix,
    reshaped,
    with_axes_swapped,
    with_bias,
    with_patch_convolution,
)

_LAYER = "vision_tower.encoder.layers.{}"
_BOUNDS = {"input_min": -3.0, "input_max": 3.0, "output_min": -3.0, "output_max": 3.0}
"""The bounds of a clipped matrix, with values that suit random weights."""
_EMBEDDER_EPS = 1e-5


def _norm(hf: str, gguf: str, width: str = "width") -> Name:
    return Name(f"{_LAYER}.{hf}.weight", f"v.blk.{{}}.{gguf}.weight", (width,))


def _clipped(entry: str, hf: str, gguf: str, *shape: str) -> dict[str, Name]:
    """The entries for a matrix and for its bounds."""
    entries = {entry: Name(f"{_LAYER}.{hf}.linear.weight", f"v.blk.{{}}.{gguf}.weight", shape)}
    for bound, typical in _BOUNDS.items():
        name = Name(f"{_LAYER}.{hf}.{bound}", f"v.blk.{{}}.{gguf}.{bound}", ("one",), typical=typical)
        entries[f"{entry}_{bound}"] = name
    return entries


def _channels_first(values: Floats) -> Floats:
    return values.reshape(-1, 3).T.ravel()


_PROJECTION = Name("embed_vision.embedding_projection.weight", GGUF_PROJECTION, ("text_width", "width"))
_PATCH = Name("vision_tower.patch_embedder.input_proj.weight", GGUF_PATCH, ("width", "patch_values"), precision="full")
_POSITIONS = Name(
    "vision_tower.patch_embedder.position_embedding_table", GGUF_POSITIONS, ("positions", "width"), precision="full"
)
TOWER_TENSORS = {
    "patch": _PATCH,
    "positions": _POSITIONS,
    "attention_norm": _norm("input_layernorm", "ln1"),
    **_clipped("q", "self_attn.q_proj", "attn_q", "q_width", "width"),
    **_clipped("k", "self_attn.k_proj", "attn_k", "kv_width", "width"),
    **_clipped("v", "self_attn.v_proj", "attn_v", "kv_width", "width"),
    **_clipped("out", "self_attn.o_proj", "attn_out", "width", "q_width"),
    "q_norm": replace(_norm("self_attn.q_norm", "attn_q_norm", "head_dim"), typical=0.5),
    "k_norm": replace(_norm("self_attn.k_norm", "attn_k_norm", "head_dim"), typical=0.5),
    "post_attention_norm": _norm("post_attention_layernorm", "attn_post_norm"),
    "mlp_norm": _norm("pre_feedforward_layernorm", "ln2"),
    **_clipped("gate", "mlp.gate_proj", "ffn_gate", "mlp_width", "width"),
    **_clipped("up", "mlp.up_proj", "ffn_up", "mlp_width", "width"),
    **_clipped("down", "mlp.down_proj", "ffn_down", "width", "mlp_width"),
    "post_mlp_norm": _norm("post_feedforward_layernorm", "ffn_post_norm"),
    "mean": Name("vision_tower.std_bias", "v.std_bias", ("width",), typical=0.0),
    "scale": Name("vision_tower.std_scale", "v.std_scale", ("width",)),
    "projection": _PROJECTION,
}
_PIXEL_NORM = with_bias("pixel_norm", "embed_vision.patch_ln1", "v.patch_norm.1", "patch_values")
EMBEDDER_TENSORS = {
    **{entry: replace(name, from_hf=_channels_first) for entry, name in _PIXEL_NORM.items()},
    "patch": replace(_PATCH, hf="embed_vision.patch_dense.weight", biased="width"),
    **with_bias("patch_norm", "embed_vision.patch_ln2", "v.patch_norm.2", "width"),
    "positions": replace(_POSITIONS, hf="embed_vision.pos_embedding"),
    **with_bias("position_norm", "embed_vision.pos_norm", "v.patch_norm.3", "width"),
    "projection": _PROJECTION,
}


def project(x: Tensor, w: Weights, entry: str, config: Gemma4TowerConfig) -> Tensor:
    """x @ w.ENTRY, with its inputs and its outputs clipped if the tower has bounds for them."""
    if not config.use_clipped_linears:
        return x @ getattr(w, entry)

    def bounds(side: str) -> Iterator[Constant]:
        # An infinite bound would pass for a damaged weight.
        for end in ("min", "max"):
            yield getattr(w, f"{entry}_{side}_{end}").map(lambda bound: bound.clip(-1e38, 1e38))

    product = x.apply(Elementwise(clamp), *bounds("input")) @ getattr(w, entry)
    return product.apply(Elementwise(clamp), *bounds("output"))


def attention(x: Tensor, w: Weights, config: Gemma4TowerConfig, angles: Tensor) -> Tensor:
    q, k, v = (nn.heads(project(x, w, entry, config), config.head_dim) for entry in "qkv")
    rotate = RotateHalves(config.head_dim, adjacent=False)
    q = nn.rms_norm(q, w.q_norm, config.eps).apply(rotate, angles)
    k = nn.rms_norm(k, w.k_norm, config.eps).apply(rotate, angles)
    return project(nn.attend(q, k, nn.rms_norm(v, None, config.eps), scale=1.0, causal=False), w, "out", config)


def tower_forward(w: Weights, config: Gemma4TowerConfig, step: Step) -> Tensor:
    pixels = step.external_input(ExternalInput("pixels", config.patch_values))
    x = (2 * pixels + -1) @ w.patch + step.apply(EmbedCoordinates(config.width), w.positions)[0]
    # The first half of a head turns with the patch's column, and the second with its row.
    pairs = config.head_dim // 2
    frequencies = Constant("rotary frequencies", pairs, lambda: config.rope.frequencies(pairs))
    (angles,) = step.apply(Angles(axes=config.rope.axes(pairs)[::-1]), frequencies)
    for layer in w.layers:
        attended = attention(nn.rms_norm(x, layer.attention_norm, config.eps), layer, config, angles)
        x += nn.rms_norm(attended, layer.post_attention_norm, config.eps)
        normed = nn.rms_norm(x, layer.mlp_norm, config.eps)
        gated = nn.gelu(project(normed, layer, "gate", config)) * project(normed, layer, "up", config)
        x += nn.rms_norm(project(gated, layer, "down", config), layer.post_mlp_norm, config.eps)
    x = x.apply(AveragePool(config.merge**2)) * math.sqrt(config.width)
    if config.standardize:
        x = (x + w.mean.map(np.negative)) * w.scale
    return nn.rms_norm(x, None, config.eps) @ w.projection


def embedder_forward(w: Weights, config: Gemma4EmbedderConfig, step: Step) -> Tensor:
    pixels = step.external_input(ExternalInput("pixels", config.patch_values))
    x = nn.layer_norm(pixels, w.pixel_norm, w.pixel_norm_bias, _EMBEDDER_EPS) @ w.patch
    x = nn.layer_norm(x, w.patch_norm, w.patch_norm_bias, _EMBEDDER_EPS)
    x += step.apply(EmbedCoordinates(config.width), w.positions)[0]
    x = nn.layer_norm(x, w.position_norm, w.position_norm_bias, _EMBEDDER_EPS).apply(Select())
    return nn.rms_norm(x, None, config.eps) @ w.projection


def tower_tensors(tensors: Tensors, config: Gemma4ImageConfig) -> Tensors:
    """The tensors of either kind, with the patch embedding and the two tables of positions each as one matrix."""

    def plain(name: str) -> str:
        return name.replace("vision_embedder.", "embed_vision.").replace(".multimodal_embedder.", ".")

    own = dict(nn.rename_tensors(own_tensors(tensors), plain))
    table = config.positions, config.width
    for name in own.keys() & {GGUF_PATCH, _PATCH.hf, EMBEDDER_TENSORS["patch"].hf}:
        own[name] = patch_matrix(own[name], config)
    for name in own.keys() & {GGUF_POSITIONS, _POSITIONS.hf}:
        own[name] = reshaped(own[name], (2, config.table_rows, config.width), table)
    for name in own.keys() & {EMBEDDER_TENSORS["positions"].hf}:
        check_shape(own[name], (config.table_rows, 2, config.width))
        own[name] = with_axes_swapped(own[name], (1, config.table_rows, 2, config.width), table)
    return own


def _with_two_tables(tensors: Tensors, config: Gemma4ImageConfig) -> dict[str, StoredTensor]:
    return {**tensors, GGUF_POSITIONS: replace(tensors[GGUF_POSITIONS], shape=(2, config.table_rows, config.width))}


TOWER = Architecture(
    "clip",
    (),
    Gemma4TowerConfig,
    TOWER_TENSORS,
    tower_forward,
    arrange=tower_tensors,
    restore=lambda tensors, config: with_patch_convolution(_with_two_tables(tensors, config), config),
)
EMBEDDER = Architecture(
    "clip",
    (),
    Gemma4EmbedderConfig,
    EMBEDDER_TENSORS,
    embedder_forward,
    arrange=tower_tensors,
    restore=_with_two_tables,
)
