"""The vision tower of Qwen3-VL and Qwen3.5: a transformer over patches, which are then merged into tokens."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from infer import layers as nn
from infer.architecture import Architecture, ExternalInput, Misfit, Name, Tensors, Vision, Weights, check_shape
from infer.checkpoints import Checkpoint, StoredTensor, computed
from infer.layers import Step, Tensor
from infer.ops import Concatenate, Interpolate, Select
from infer_architectures.qwen_patches import cut_into_patches
from infer_architectures.qwen_vision_config import TowerConfig, TowerConfigWithoutDeepstack
from infer_architectures.towers.tensors import with_bias

_TOWER = r"((model\.)?visual|vision_tower)\."
"""How the names of the tower's tensors start: in transformers' files, and in MLX's."""


def _names(entry: str, hf: str, gguf: str, *shape: str) -> dict[str, Name]:
    return with_bias(entry, f"visual.{hf}", gguf, *shape)


_DEEPSTACK = "deepstack_merger_list.{}"
TENSORS = {
    "frame": Name("frame.{}", "frame.{}", ("width", "patch_values"), precision="full"),
    "patch_bias": Name("visual.patch_embed.proj.bias", "v.patch_embd.bias", ("width",), typical=0.0),
    "positions": Name("visual.pos_embed.weight", "v.position_embd.weight", ("positions", "width"), precision="full"),
    **_names("attention_norm", "blocks.{}.norm1", "v.blk.{}.ln1", "width"),
    **_names("qkv", "blocks.{}.attn.qkv", "v.blk.{}.attn_qkv", "qkv_width", "width"),
    **_names("out", "blocks.{}.attn.proj", "v.blk.{}.attn_out", "width", "width"),
    **_names("mlp_norm", "blocks.{}.norm2", "v.blk.{}.ln2", "width"),
    **_names("up", "blocks.{}.mlp.linear_fc1", "v.blk.{}.ffn_up", "mlp_width", "width"),
    **_names("down", "blocks.{}.mlp.linear_fc2", "v.blk.{}.ffn_down", "width", "mlp_width"),
    **_names("norm", "merger.norm", "v.post_ln", "width"),
    **_names("merge_up", "merger.linear_fc1", "mm.0", "merged_width", "merged_width"),
    **_names("merge_down", "merger.linear_fc2", "mm.2", "text_width", "merged_width"),
    **_names("deepstack_norm", f"{_DEEPSTACK}.norm", "v.deepstack.{}.norm", "merged_width"),
    **_names("deepstack_up", f"{_DEEPSTACK}.linear_fc1", "v.deepstack.{}.fc1", "merged_width", "merged_width"),
    **_names("deepstack_down", f"{_DEEPSTACK}.linear_fc2", "v.deepstack.{}.fc2", "text_width", "merged_width"),
}


def norm(x: Tensor, w: Weights, entry: str, config: TowerConfig) -> Tensor:
    return nn.layer_norm(x, getattr(w, entry), getattr(w, f"{entry}_bias"), config.eps)


def block(x: Tensor, w: Weights, config: TowerConfig) -> Tensor:
    normed = norm(x, w, "attention_norm", config)
    q, k, v = (nn.heads(normed @ weight, config.head_dim) for weight in nn.split(w.qkv, 3))
    x += nn.attend(nn.rope(q, config.rope), nn.rope(k, config.rope), v, causal=False) @ w.out
    return x + nn.gelu(norm(x, w, "mlp_norm", config) @ w.up) @ w.down


def forward(w: Weights, config: TowerConfig, step: Step) -> Tensor:
    def merged(x: Tensor) -> Tensor:
        return step.apply(Select(config.merge**2), x)[0]

    pixels = step.external_input(ExternalInput("pixels", config.patch_values))
    interpolate = Interpolate(math.isqrt(config.positions), config.width)
    (x,) = step.apply(interpolate, ExternalInput("places", 2), w.positions)
    x += w.patch_bias
    for frame in range(config.frames):  # A still image is a video of equal frames.
        x += pixels @ w.at(frame).frame
    features: list[Tensor] = []
    for layer in w.layers:
        x = block(x, layer, config)
        if layer.index in config.deepstack:
            merger = w.at(config.deepstack.index(layer.index))
            normed = norm(merged(x), merger, "deepstack_norm", config)
            features.append(nn.exact_gelu(normed @ merger.deepstack_up) @ merger.deepstack_down)
    result = nn.exact_gelu(merged(norm(x, w, "norm", config)) @ w.merge_up) @ w.merge_down
    for feature in features:
        (result,) = step.apply(Concatenate(), result, feature)
    return result


def tower_tensors(tensors: Tensors, config: TowerConfig) -> Tensors:
    """The tower's tensors, with a matrix for each frame of the patch convolution, and deepstack numbered from 0."""
    numbers = {f"v.deepstack.{layer}.": f"v.deepstack.{number}." for number, layer in enumerate(config.deepstack)}

    def renumbered(name: str) -> str:
        # A merger for any other layer gets a name that no entry has, and so is refused as unused.
        return re.sub(r"^v\.deepstack\.\d+\.", lambda old: numbers.get(old[0], f"{old[0]}."), name)

    found = {name: tensor for name, tensor in tensors.items() if re.match(rf"{_TOWER}|v\.|mm\.", name)}
    named = nn.rename_tensors(found, lambda name: re.sub(f"^{_TOWER}", "visual.", name))
    own = {renumbered(name): tensor for name, tensor in named.items()}
    shape = (config.width, config.patch_values)
    conv3d = own.pop("visual.patch_embed.proj.weight", None)
    if conv3d:
        kernel = (config.frames, config.patch, config.patch)
        check_shape(conv3d, (config.width, *kernel, 3) if _has_channels_last(conv3d) else (config.width, 3, *kernel))
        for n in range(config.frames):
            own[f"frame.{n}"] = computed(conv3d, shape, partial(_frame, conv3d, config, n))
        return own
    has_patches = any("patch_emb" in name for name in own)  # An adapter's tensors are arranged too, and have none.
    for n in range(config.frames if has_patches else 0):
        name = _frame_name(n)
        if name not in own:
            missing = name if "v.patch_embd.bias" in own else "visual.patch_embed.proj.weight"
            raise Misfit(f"it lacks the tensor {missing}")
        check_shape(own[name], (config.width, 3, config.patch, config.patch))
        own[f"frame.{n}"] = replace(own.pop(name), shape=shape)
    return own


def tower_file_tensors(tensors: Tensors, config: TowerConfig) -> Tensors:
    """Undo `tower_tensors`, for writing an `mmproj` file."""

    def renumbered(name: str) -> str:
        return re.sub(r"(?<=^v\.deepstack\.)\d+", lambda number: str(config.deepstack[int(number[0])]), name)

    own = {renumbered(name): tensor for name, tensor in tensors.items()}
    for n in range(config.frames):
        own[_frame_name(n)] = replace(own.pop(f"frame.{n}"), shape=(config.width, 3, config.patch, config.patch))
    return own


def _frame_name(number: int) -> str:
    return f"v.patch_embd.weight{f'.{number}' if number else ''}"


def _has_channels_last(conv3d: StoredTensor) -> bool:
    """MLX's copies have the colours on the convolution's last axis."""
    return conv3d.name.startswith("vision_tower.") and conv3d.shape[-1:] == (3,)


def _frame(conv3d: StoredTensor, config: TowerConfig, number: int) -> Any:
    if _has_channels_last(conv3d):
        frames = conv3d.data.reshape(config.width, config.frames, config.patch**2, 3, -1)
        return np.ravel(frames[:, number].swapaxes(1, 2))
    return np.ravel(conv3d.data.reshape(3 * config.width, config.frames, -1)[:, number])


def deepstack_count(checkpoint: Checkpoint) -> int:
    return len(TowerConfig.read(checkpoint).deepstack) if checkpoint.metadata.get("vision_config") else 0


TINY_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_heads": 2,
    "patch_size": 8,
    "num_position_embeddings": 9,
    "out_hidden_size": nn.TINY_DECODER["hidden_size"],
    "deepstack_visual_indexes": [],
}

TOWER = Architecture("clip", (), TowerConfig, TENSORS, forward, arrange=tower_tensors, restore=tower_file_tensors)
VISION = Vision(
    tower=TOWER,
    prepare=cut_into_patches,
    placeholder="<|image_pad|>",
    markup="<|vision_start|><|image_pad|><|vision_end|>",
    has_tower=lambda checkpoint: any(re.match(_TOWER, name) for name in checkpoint.tensors),
)
VISION_WITHOUT_DEEPSTACK = replace(VISION, tower=replace(TOWER, config=TowerConfigWithoutDeepstack))
