"""The forward of a random model in float64, with a dense mask: no graph, no cache and no pages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints import StoredTensor
from random_models import Shape


def plain_forward(
    arch: str, shape: Shape, tensors: Mapping[str, StoredTensor], ids: Sequence[int]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The logits, and the residual stream before the last norm."""
    w = {name.removesuffix(".weight"): tensor.decode().astype(np.float64) for name, tensor in tensors.items()}
    gemma, position, half = arch == "gemma3", np.arange(len(ids)), shape.head_dim // 2
    behind = position[:, None] - position

    def norm(x: Any, name: str) -> Any:
        """A model that has no such norm passes x on."""
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6) * w[name] if name in w else x

    def turned(x: Any, base: float) -> Any:
        """As complex numbers. The order of the result is lost in the dot product."""
        z = x[..., 0::2] + 1j * x[..., 1::2] if arch == "llama" else x[..., :half] + 1j * x[..., half:]
        z = z * np.exp(1j * position[:, None, None] * base ** (-np.arange(half) / half))
        return np.concatenate([z.real, z.imag], axis=-1)

    x = w["token_embd"][list(ids)] * (shape.width**0.5 if gemma else 1)
    for index in range(shape.layers):
        at, local = f"blk.{index}.", gemma and (index + 1) % shape.period != 0
        h = norm(x, at + "attn_norm")
        q, k, v = ((h @ w[f"{at}attn_{name}"].T).reshape(len(ids), -1, shape.head_dim) for name in "qkv")
        base = 10_000.0 if local else 1000.0
        q, k = turned(norm(q, at + "attn_q_norm"), base), turned(norm(k, at + "attn_k_norm"), base)
        k, v = (np.repeat(each, shape.heads // shape.kv_heads, axis=1) for each in (k, v))
        scores = np.einsum("qhd,khd->hqk", q, k) / shape.head_dim**0.5
        weights = np.exp(scores) * ((behind >= 0) & (behind < (shape.window if local else len(ids))))
        mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=-1, keepdims=True), v)
        x = x + norm(mixed.reshape(len(ids), -1) @ w[at + "attn_output"].T, at + "post_attention_norm")

        h = norm(x, at + "ffn_norm")
        gate, up = h @ w[at + "ffn_gate"].T, h @ w[at + "ffn_up"].T
        opening = np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3) if gemma else gate / 2) / 2 + 0.5
        x = x + norm((gate * opening * up) @ w[at + "ffn_down"].T, at + "post_ffw_norm")
    return norm(x, "output_norm") @ w.get("output", w["token_embd"]).T, x
