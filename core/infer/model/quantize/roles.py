"""Tells each matrix's role and depth from its entry in the architecture's table of names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from infer.formats.mix import MatrixSite, Role
from infer.weights import TensorUse

_NAME = re.compile(r"(blk\.(?P<layer>\d+)\.)?(?P<stem>.*?)(?P<stack>_exps|_shexp)?(\.weight)?")
_ROLES: Mapping[str, Role] = {
    "token_embd": "embedding",
    "per_layer_token_embd": "embedding",
    "attn_q": "query",
    "attn_k": "key",
    "attn_v": "value",
    "attn_qkv": "value",
    "attn_kv_b": "value",
    "attn_output": "attention_output",
    "ffn_gate": "gate",
    "ffn_up": "up",
    "ffn_gate_up": "up",
    "ffn_down": "down",
}
"""By GGUF's standard names, which all families share. A matrix that holds values among others counts as values."""


def matrix_sites(uses: Sequence[TensorUse], *, has_imatrix: bool) -> list[tuple[TensorUse, MatrixSite]]:
    """The matrices among the tensors that one forward takes, each with where it lies."""
    matrices = [(use, name) for use in uses if not use.listed.is_constant and (name := _NAME.fullmatch(use.gguf))]
    layers = defaultdict[Role, set[int]](set)
    for use, name in matrices:
        layers[_role(use, name)].add(int(name["layer"] or 0))
    experts = max((use.shape[0] for use, name in matrices if name["stack"] == "_exps"), default=0)
    gqa = max((_gqa(use.sizes) for use, _ in matrices), default=1)
    sites = []
    for use, name in matrices:
        role = _role(use, name)
        layer = sorted(layers[role]).index(int(name["layer"] or 0))
        site = MatrixSite(role, layer, len(layers[role]), name["stack"] == "_exps", experts, gqa, has_imatrix)
        sites.append((use, site))
    return sites


def is_table(use: TensorUse) -> bool:
    """Whether a matrix is an embedding table, even if it is also the head."""
    return _ROLES.get(use.gguf.removesuffix(".weight")) == "embedding"


def _role(use: TensorUse, name: re.Match[str]) -> Role:
    return "head" if use.listed.precision == "high" else _ROLES.get(name["stem"], "other")


def _gqa(sizes: object) -> int:
    heads = getattr(sizes, "heads", None)
    kv_heads = getattr(sizes, "kv_heads", None)
    return heads // kv_heads if isinstance(heads, int) and isinstance(kv_heads, int) and kv_heads else 1
