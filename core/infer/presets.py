"""Named sets of settings, and the built-in ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from infer.hookspecs import hookimpl


@dataclass(frozen=True)
class Preset:
    name: str
    description: str
    settings: Mapping[str, object]


@hookimpl
def infer_presets() -> list[Preset]:
    return [
        Preset("default", "int8 activations for quantised weights, and an f16 KV cache", {}),
        Preset("exact", "float32 throughout", {"activations": "f32", "kv_dtype": "f32"}),
        Preset("deterministic", "as default, with logits that never depend on the batch", {"deterministic": True}),
        Preset("strict", "as default, but a missing device feature is an error", {"missing_feature": "fail"}),
    ]
