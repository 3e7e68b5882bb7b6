"""The format that `llama-quantize` gives each matrix."""

from __future__ import annotations

from collections.abc import Collection

_WITHOUT_SUPERBLOCKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}
_VALUES = ("attn_v", "attn_qkv")


def format_of(mix: str, name: str, columns: int, names: Collection[str]) -> str:
    """`mix` is a format, Q4_K_M or MXFP4_MOE. `names` are all of the model's tensors, layer by layer."""
    kind = _kind(name)
    if kind.startswith("ffn_gate_inp"):  # Routers are never quantised.
        return "F32"
    if mix == "MXFP4_MOE":
        return "MXFP4" if kind.endswith("_exps") else "Q8_0"
    if mix != "Q4_K_M":
        return mix
    if kind in (*_VALUES, "ffn_down", "ffn_down_exps", "ffn_down_shexp"):
        fellows = [other for other in names if _kind(other) in (_VALUES if kind in _VALUES else (kind,))]
        finer = _is_favoured(fellows.index(name), len(fellows))
    else:
        finer = kind == ("output" if "output.weight" in names else "token_embd")
    format = "Q6_K" if finer else "Q4_K"
    return _WITHOUT_SUPERBLOCKS[format] if columns % 256 else format


def _kind(name: str) -> str:
    return name.removesuffix(".weight").split(".", 2)[-1]


def _is_favoured(index: int, count: int) -> bool:
    """The first and the last eighth are, and every third one between them."""
    middle = range(count // 8, count * 7 // 8)
    return index not in middle or index in middle[2::3]
