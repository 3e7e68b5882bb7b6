"""LoRA adapters for the cases, made and run by PEFT, and converted by llama.cpp's `convert_lora_to_gguf.py`.

python -B -m generator.adapters --models models --out adapters --llama-cpp SOURCE_DIR
"""

from __future__ import annotations

import argparse
import json
import logging
import multiprocessing
import runpy
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

KEPT_POSITIONS = 6
_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@dataclass(frozen=True)
class Recipe:
    """One adapter. `config` has the arguments of `LoraConfig`."""

    case: str
    config: dict[str, Any]
    converts: bool = False
    new_tokens: int = 0


RECIPES = {
    "llama": Recipe("llama", {"target_modules": [*_PROJECTIONS, "embed_tokens", "lm_head"]}, converts=True),
    "llama-patterns": Recipe(
        "llama",
        {
            "target_modules": ["q_proj", "k_proj", "down_proj"],
            "layers_to_transform": [1],
            "use_rslora": True,
            "rank_pattern": {"layers.1.self_attn.q_proj": 7, "down_proj": 2},
            "alpha_pattern": {"^model.layers.1.*k_proj": 20},
        },
    ),
    "gemma3-norms": Recipe("gemma3", {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["norm"]}),
    "qwen2-biases": Recipe("qwen2", {"target_modules": ["q_proj"], "bias": "all"}),
    "qwen3-tied-head": Recipe("qwen3", {"target_modules": ["lm_head"]}),
    "qwen3-new-tokens": Recipe(
        "qwen3", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}, new_tokens=3
    ),
    "qwen35": Recipe("qwen35", {"target_modules": "all-linear", "exclude_modules": ".*visual.*", "r": 2}, True),
    "qwen3vl-tower": Recipe("qwen3vl", {"target_modules": ["qkv", "linear_fc2", "q_proj"], "r": 2}),
}


def _base(folder: Path, new_tokens: int) -> Any:
    name = json.loads((folder / "config.json").read_bytes())["architectures"][0]
    model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if new_tokens:
        model.resize_token_embeddings(model.config.vocab_size + new_tokens, mean_resizing=False)
    return model


def _train(recipe: Recipe, folder: Path, out: Path) -> None:
    """Noise stands in for training. The weights are saved as bf16, which halves the files."""
    torch.manual_seed(1)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8} | recipe.config)
    model = get_peft_model(_base(folder, recipe.new_tokens), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.08 * torch.randn_like(parameter)
    model.peft_config["default"].base_model_name_or_path = f"../../models/{recipe.case}/hf"
    model.save_pretrained(out, save_embedding_layers=False)
    (out / "README.md").unlink()
    weights = out / "adapter_model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in load_file(weights).items()}, weights)


def _logits(recipe: Recipe, case: Path, out: Path) -> torch.Tensor:
    """Those of the adapter as PEFT loads it, for the case's prompt and image."""
    model = PeftModel.from_pretrained(_base(case / "hf", recipe.new_tokens), out).eval()
    with np.load(case / "expected.npz") as arrays:
        inputs = {name: torch.tensor(arrays[name]) for name in ("pixel_values", "image_grid_thw") if name in arrays}
        ids = torch.tensor(arrays["input_ids"])[None]
    if inputs:
        inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
    logits: torch.Tensor = model(input_ids=ids, **inputs).logits
    return logits[0, -KEPT_POSITIONS:]


def _convert(source: Path, base: Path, out: Path) -> None:
    logging.basicConfig(level=logging.ERROR)
    sys.path[:0] = [str(source / "gguf-py"), str(source)]
    flags = ["--base", str(base), "--outtype", "bf16", "--outfile", str(out / "adapter.gguf")]
    sys.argv = [str(source / "convert_lora_to_gguf.py"), *flags, str(out)]
    runpy.run_path(sys.argv[0], run_name="__main__")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--models", "--out", "--llama-cpp"):
        parser.add_argument(flag, type=Path, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name, recipe in RECIPES.items():
        case = arguments.models / recipe.case
        out = arguments.out / name
        shutil.rmtree(out, ignore_errors=True)
        _train(recipe, case / "hf", out)
        np.savez_compressed(out / "expected.npz", logits=_logits(recipe, case, out).numpy())
        if recipe.converts:  # The converter keeps state in its classes.
            child = multiprocessing.get_context("fork").Process(
                target=_convert, args=(arguments.llama_cpp, case / "hf", out)
            )
            child.start()
            child.join()
            if child.exitcode:
                raise RuntimeError(f"could not convert {out}")


if __name__ == "__main__":
    main()
