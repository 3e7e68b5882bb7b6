"""Experts in MXFP4, stored as gpt-oss's checkpoints store them."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from .tokenizer import write_json

_BLOCK = 32
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_EXPONENT_BIAS = 127


def random_experts(rng: Generator, shape: tuple[int, ...], std: float) -> NDArray[Any]:
    """[experts, inputs, outputs] that MXFP4 holds exactly, with scales that differ from block to block."""
    experts, inputs, outputs = shape
    blocks = experts, outputs, inputs // _BLOCK
    levels = rng.choice(_MAGNITUDES, (*blocks, _BLOCK)) * rng.choice((-1, 1), (*blocks, _BLOCK))
    levels[..., 0] = 6 * rng.choice((-1, 1), blocks)  # The scale then follows from a block's largest weight.
    values = levels * 2.0 ** rng.integers(0, 2, (*blocks, 1))
    values *= 2.0 ** round(math.log2(std / values.std()))
    return values.reshape(experts, outputs, inputs).swapaxes(1, 2).copy()


def pack_experts(folder: Path) -> None:
    """Rewrites a checkpoint's stacks of experts as `_blocks` and `_scales`, which transformers must decode to them."""
    state = load_file(folder / "model.safetensors")
    for name in [name for name in state if ".experts." in name and name.endswith("_proj")]:
        stack = state.pop(name)
        blocks, scales = _packed(stack)
        if not torch.equal(convert_moe_packed_tensors(blocks, scales), stack):
            raise RuntimeError(f"transformers decodes {name} to other weights")
        state |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(state, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    quantization = {"modules_to_not_convert": plain, "quant_method": "mxfp4"}
    write_json(folder / "config.json", config | {"quantization_config": quantization})


def _packed(stack: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values = stack.mT.unflatten(-1, (-1, _BLOCK)).double().numpy()
    exponents = np.log2(np.abs(values).max(-1) / _MAGNITUDES[-1])
    codes = np.searchsorted(_MAGNITUDES, np.abs(values) / 2 ** exponents[..., None]) + 8 * (values < 0)
    pairs = np.ascontiguousarray(codes[..., 0::2] | codes[..., 1::2] << 4, np.uint8)
    return torch.from_numpy(pairs), torch.from_numpy(np.ascontiguousarray(exponents + _EXPONENT_BIAS, np.uint8))
