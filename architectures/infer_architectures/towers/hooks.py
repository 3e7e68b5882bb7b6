"""How each family takes images. A text-only start imports this much of them, and no tower."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Mapping
from dataclasses import replace

from infer.architecture import Architecture, Vision
from infer.checkpoints import Checkpoint

_TOWER = re.compile(r"(model\.)?(vision_tower|vision_embedder|embed_vision)\.")


def _imported(path: str) -> Architecture:
    tower: Architecture = pkgutil.resolve_name(f"{__package__}.{path}")
    return tower


def _gemma4_tower(checkpoint: Checkpoint) -> Architecture:
    kinds = (checkpoint.metadata.get(f"clip.{name}") for name in ("projector_type", "vision.projector_type"))
    is_unified = checkpoint.architecture == "gemma4_unified" or "gemma4uv" in map(str, kinds)
    return _imported("gemma4:EMBEDDER" if is_unified else "gemma4:TOWER")


def _has_tower(checkpoint: Checkpoint) -> bool:
    return any(map(_TOWER.match, checkpoint.tensors))


def _stated(settings: object, name: str, default: int) -> int:
    """A number of tokens from a config. If it is no such thing, the tower's own config says so later."""
    value = settings.get(name) if isinstance(settings, Mapping) else None
    return value if type(value) is int and value > 0 else default


GEMMA3_VISION = Vision(
    tower=lambda checkpoint: _imported("gemma3:TOWER"),
    prepare=lambda image, config, max_tokens: config.prepare(image, max_tokens),
    placeholder="<image_soft_token>",
    markup="<start_of_image>",
    has_tower=_has_tower,
    is_optional=True,
    padding="<pad>",
    tile_tokens=lambda model: _stated(model.metadata, "mm_tokens_per_image", 256),
)
GEMMA4_VISION = replace(
    GEMMA3_VISION,
    tower=_gemma4_tower,
    placeholder="<|image|>",
    markup="<|image|>",
    tile_tokens=lambda model: _stated(model.metadata.get("image_processor"), "max_soft_tokens", 280),
)
LFM2_VISION = Vision(
    tower=lambda checkpoint: _imported("lfm2:TOWER"),
    prepare=GEMMA3_VISION.prepare,
    placeholder="<image>",
    markup="<image>",
    has_tower=_has_tower,
    is_optional=True,
)

TINY_SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
