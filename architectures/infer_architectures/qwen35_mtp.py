"""The tensors of Qwen3.5's multi-token head: one more attention layer, which GGUF numbers after the model's own."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from infer import layers as nn
from infer.architecture import Name, Tensors
from infer.checkpoints import Checkpoint

_FAMILIES = ("qwen35", "qwen35moe", "qwen3next")
_LAYER = re.compile(r"(model\.)?mtp\.(layers\.(?P<number>\d+)\.)?(?P<rest>.+)")


def _name(hf: str, gguf: str, *shape: str) -> Name:
    return nn.layer_name(f"mtp.{hf}", f"nextn.{gguf}", *shape, hf_offset=1.0 if len(shape) == 1 else 0.0)


HEAD_TENSORS = {
    "embedding_norm": _name("pre_fc_norm_embedding", "enorm", "width"),
    "hidden_norm": _name("pre_fc_norm_hidden", "hnorm", "width"),
    "join": _name("fc", "eh_proj", "width", "joined_width"),
    "head_norm": _name("norm", "shared_head_norm", "width"),
}


def has_head(checkpoint: Checkpoint) -> bool:
    """MLX's copies do not count, since nothing says whether 1 has been added to the norms of a head there."""
    if "language_model.model.norm.weight" in checkpoint.tensors:
        return False
    return any(name.endswith(("mtp.fc.weight", ".nextn.eh_proj.weight")) for name in checkpoint.tensors)


def is_only_head(checkpoint: Checkpoint) -> bool:
    """llama.cpp's converter can write the head to a file of its own, with copies of the matrices that it shares."""
    is_qwen_file = checkpoint.convention == "gguf" and checkpoint.architecture in _FAMILIES
    return is_qwen_file and has_head(checkpoint) and "blk.0.attn_norm.weight" not in checkpoint.tensors


def head_tensors(arrange: Callable[[Tensors, Any], Tensors]) -> Callable[[Tensors, Any], Tensors]:
    """Picks the head's first layer from a checkpoint, names it as the layer after the last, and arranges it as one."""

    def picked(tensors: Tensors, config: nn.DecoderConfig) -> Tensors:
        own = {name: tensor for name, tensor in tensors.items() if name.startswith(f"blk.{config.layers}.")}
        for name, tensor in tensors.items():
            match = _LAYER.fullmatch(name)
            if match and match["number"] in (None, "0"):
                own[f"model.layers.{config.layers}.{'' if match['number'] else 'mtp.'}{match['rest']}"] = tensor
        return arrange(own, config.model_copy(update={"draft_layers": 0}))

    return picked


def gguf_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """GGUF counts the head among the blocks."""
    recurrent = [*keys["attention.recurrent_layers"], False]
    return {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1, "attention.recurrent_layers": recurrent}
