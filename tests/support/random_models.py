"""GGUF models with random weights, of any shape and mix of formats."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gguf_files import write_gguf
from infer.checkpoints import StoredTensor
from infer.formats import Format
from infer.synthetic import random_weights
from infer_quants import infer_formats

FORMATS = {format.name: format for format in infer_formats()}

BOS, EOS, END_OF_TURN = 256, 257, 258
"""The ids below these are the bytes, each at its own value."""
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

Formats = str | Format | Mapping[str, str | Format]
"""One format for every matrix, or one for each kind (`attn_v`, `token_embd`, …), with `*` for the other kinds."""


@dataclass(frozen=True)
class Shape:
    layers: int = 2
    width: int = 64
    mlp_width: int = 128
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    vocab: int = 288
    context: int = 2048
    tied: bool = False
    window: int = 24
    """Of Gemma's local layers."""
    period: int = 2
    """Every so many of Gemma's layers, one is global."""


SMALL = Shape()


def write_model(
    path: Path,
    arch: str = "llama",
    shape: Shape = SMALL,
    formats: Formats = "F32",
    *,
    seed: int = 0,
    metadata: Mapping[str, Any] | None = None,
    tensors: Mapping[str, StoredTensor | None] | None = None,
) -> Path:
    """Write a `llama`, `qwen3` or `gemma3` model. `metadata` and `tensors` add or replace entries; None removes one."""
    keys = {**model_metadata(arch, shape), **(metadata or {})}
    stored = {**model_tensors(arch, shape, formats, seed), **(tensors or {})}
    write_gguf(path, {key: value for key, value in keys.items() if value is not None}, filter(None, stored.values()))
    return path


def model_metadata(arch: str, shape: Shape = SMALL) -> dict[str, Any]:
    """With a tokenizer, if the vocabulary has room for one."""
    keys = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.mlp_width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1000.0,
    }
    if arch == "gemma3":
        keys |= {"attention.sliding_window": shape.window, "attention.sliding_window_pattern": shape.period}
    tokenizer = _byte_tokenizer() if shape.vocab > END_OF_TURN else {}
    return {"general.architecture": arch, **{f"{arch}.{key}": value for key, value in keys.items()}, **tokenizer}


def model_tensors(arch: str, shape: Shape = SMALL, formats: Formats = "F32", seed: int = 0) -> dict[str, StoredTensor]:
    """Each tensor's values follow from the seed and its name, and keep activations near 1."""
    width, q_width, kv_width = shape.width, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (q_width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "attn_output": (width, q_width),
        "ffn_norm": (width,),
        "ffn_gate": (shape.mlp_width, width),
        "ffn_up": (shape.mlp_width, width),
        "ffn_down": (width, shape.mlp_width),
    }
    if arch in ("qwen3", "gemma3"):
        layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (shape.head_dim,))
    if arch == "gemma3":
        layer |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (width,))
    sizes = {
        "token_embd": (shape.vocab, width),
        **{f"blk.{index}.{kind}": size for index in range(shape.layers) for kind, size in layer.items()},
        "output_norm": (width,),
        **({} if shape.tied else {"output": (shape.vocab, width)}),
    }
    by_kind = formats if isinstance(formats, Mapping) else {"*": formats}
    tensors = {}
    for stem, size in sizes.items():
        name, rng = f"{stem}.weight", np.random.default_rng([seed, zlib.crc32(stem.encode())])
        if len(size) == 1:
            tensors[name] = float_tensor(name, rng.uniform(0.5, 1.5, size))
        else:
            chosen = by_kind.get(stem.rpartition(".")[2], by_kind.get("*", "F32"))
            format = FORMATS[chosen] if isinstance(chosen, str) else chosen
            tensors[name] = StoredTensor(
                name, size, format, random_weights(format, size, size[1] ** -0.5, rng).tobytes()
            )
    return tensors


def float_tensor(name: str, values: Any) -> StoredTensor:
    return StoredTensor(name, np.shape(values), FORMATS["F32"], np.asarray(values, "<f4").tobytes())


def random_ids(count: int, vocab: int = SMALL.vocab, seed: int = 0) -> Sequence[int]:
    return np.random.default_rng(seed).integers(0, vocab, count).tolist()


def _byte_tokenizer() -> dict[str, Any]:
    # GPT-2 writes a printable byte as itself, and the others as the characters from 256 on.
    printable, spare = {*range(33, 127), *range(161, 173), *range(174, 256)}, iter(range(256, 512))
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [chr(byte if byte in printable else next(spare)) for byte in range(256)] + ["<s>", "</s>", "<|end|>"],
        "token_type": [1] * 256 + [3] * 3,
        "merges": [],
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "add_bos_token": True,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": CHAT_TEMPLATE}
