"""The format that `llama-quantize` gives each matrix of a dense model in a Q4_K_M file."""

from __future__ import annotations

from benchmarks.published import Shape

_WITHOUT_SUPERBLOCKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}


def q4_k_m(shape: Shape, name: str, columns: int) -> str:
    match name.removesuffix(".weight").split("."):
        case ["output"]:
            finer = True
        case ["token_embd"]:
            finer = shape.tied
        case ["blk", layer, "attn_v" | "ffn_down"]:
            finer = _is_favoured(int(layer), shape.layers)
        case _:
            finer = False
    format = "Q6_K" if finer else "Q4_K"
    return _WITHOUT_SUPERBLOCKS[format] if columns % 256 else format


def _is_favoured(layer: int, layers: int) -> bool:
    """The first and the last eighth of the layers are, and every third one between them."""
    middle = range(layers // 8, layers * 7 // 8)
    return layer not in middle or layer in middle[2::3]
