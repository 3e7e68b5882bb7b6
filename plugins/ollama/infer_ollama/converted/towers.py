"""The vision tower in one of Ollama's files, as the `mmproj` file that llama.cpp's converter would have written."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from infer.checkpoints import Checkpoint, StoredTensor, computed, stacked

_Tensors = dict[str, StoredTensor]

_GEMMA3_NAMES = {
    "_embedding": "_embd",
    "post_layernorm": "post_ln",
    "layer_norm": "ln",
    "attn_output": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "mm.mm_": "mm.",
}
_QWEN_NAMES = {
    "pos_embed": "position_embd",
    "patch_embed": "patch_embd",
    "v.merger.norm": "v.post_ln",
    "v.merger.linear_fc1": "mm.0",
    "v.merger.linear_fc2": "mm.2",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "linear_fc": "fc",
    ".norm1": ".ln1",
    ".norm2": ".ln2",
}


def as_mmproj(model: Checkpoint) -> Checkpoint:
    """Whatever does not fit is left for the tower's own config and tensor table to refuse."""
    prefix = f"{model.architecture}.vision."
    keys = {key.removeprefix(prefix): value for key, value in model.metadata.items() if key.startswith(prefix)}
    keys["projection_dim"] = model.metadata.get(f"{model.architecture}.embedding_length")
    tensors = {name: tensor for name, tensor in model.tensors.items() if re.match(r"v\.|mm\.(?!a\.)", name)}
    if model.architecture == "gemma3":
        kind = "gemma3"
        tensors = _gemma3(keys, tensors, model.metadata.get("gemma3.mm.tokens_per_image"))
    elif model.architecture == "gemma4":
        kind = "gemma4v"
        keys = {"image_mean": 0.0, "image_std": 1.0} | keys  # The tower scales its pixels itself.
        tensors.pop("v.clamp_data", None)  # It repeats the bounds that each matrix has beside it.
    else:
        kind = "qwen3vl_merger"
        tensors = _qwen(keys, tensors)
    metadata = {"general.architecture": "clip", "clip.has_vision_encoder": True, "clip.projector_type": kind}
    metadata |= {f"clip.vision.{key}": value for key, value in keys.items() if value is not None}
    named = {name: replace(tensor, name=name) for name, tensor in tensors.items()}
    return Checkpoint(model.path, "gguf", "clip", metadata, named)


def _gemma3(keys: dict[str, Any], tensors: _Tensors, tokens: object) -> _Tensors:
    side = keys.get("image_size")
    patch = keys.get("patch_size")
    if type(side) is type(patch) is type(tokens) is int and min(patch, tokens) > 0:
        keys["projector.scale_factor"] = int(side // patch // tokens**0.5)
    return _renamed(tensors, _GEMMA3_NAMES)


def _qwen(keys: dict[str, Any], tensors: _Tensors) -> _Tensors:
    """Ollama numbers the deepstack mergers from 0, splits Q, K and V, and keeps the frames of a patch together."""
    layers = np.ravel(keys.pop("deepstack_visual_indexes", ())).tolist()
    mergers = {f"deepstack_merger.{number}.": f"deepstack.{layer}." for number, layer in enumerate(layers)}
    own = _renamed(tensors, mergers | _QWEN_NAMES)
    blocks = sum(name.endswith(".ln1.weight") for name in own)
    keys["is_deepstack_layers"] = np.isin(np.arange(blocks), layers)
    keys["image_min_pixels"] = keys.pop("shortest_edge", None) or None
    keys["image_max_pixels"] = keys.pop("longest_edge", None) or None
    up = own.get("v.blk.0.ffn_up.weight")
    keys["feed_forward_length"] = up.shape[0] if up and up.shape else None
    for name in [name for name in own if ".attn_q." in name]:
        _join_qkv(own, name)
    frames = own.get("v.patch_embd.weight")
    if frames and len(frames.shape) == 4 and frames.format.weights == 1:
        channels, count, height, width = frames.shape
        for number in range(min(count, 16)):
            name = f"v.patch_embd.weight{f'.{number}' if number else ''}"
            own[name] = computed(frames, (channels // 3, 3, height, width), partial(_frame, frames, number))
    return own


def _join_qkv(tensors: _Tensors, query: str) -> None:
    names = [query.replace(".attn_q.", f".attn_{part}.") for part in "qkv"]
    parts = [tensors[name] for name in names if name in tensors]
    if len(parts) == 3 and len({(part.shape, part.format.name) for part in parts}) == 1 and parts[0].shape:
        rows, *rest = parts[0].shape
        joined = stacked([replace(part, shape=(rows, *(rest or [1]))) for part in parts])
        tensors[query.replace(".attn_q.", ".attn_qkv.")] = replace(joined, shape=(3 * rows, *rest))
        for name in names:
            del tensors[name]


def _frame(frames: StoredTensor, number: int) -> Any:
    return np.ravel(frames.data.reshape(*frames.shape[:2], -1)[:, number])


def _renamed(tensors: _Tensors, names: Mapping[str, str]) -> _Tensors:
    pattern = re.compile("|".join(map(re.escape, names)))
    return {pattern.sub(lambda found: names[found[0]], name): tensor for name, tensor in tensors.items()}
