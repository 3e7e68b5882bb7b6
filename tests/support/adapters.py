"""The oracle's LoRA adapters, edited copies of them, and random ones with the weights that merging them gives."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

import infer
from oracle_cases import MODELS, Arrays, assert_close, edited_folder, expected, images_of

ADAPTERS = MODELS.parent / "adapters"
CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


def case_of(adapter: str) -> str:
    return Path(json.loads((ADAPTERS / adapter / CONFIG).read_bytes())["base_model_name_or_path"]).parent.name


def prompt_of(adapter: str) -> list[int]:
    return expected(case_of(adapter))["input_ids"].tolist()


def assert_as_peft(model: infer.Model, adapter: str, preset: str = "exact") -> None:
    with np.load(ADAPTERS / adapter / "expected.npz") as arrays:
        wanted = arrays["logits"]
    assert_close(model.logits(prompt_of(adapter), images_of(case_of(adapter)))[-len(wanted) :], wanted, preset)


def edited_adapter(adapter: str, folder: Path, tensors: Callable[[Arrays], Arrays] | None = None, **keys: Any) -> Path:
    """A copy of PEFT's two files, with keys of the config set and the tensors rewritten."""
    folder.mkdir(exist_ok=True)
    base = {"base_model_name_or_path": str(MODELS / case_of(adapter) / "hf")}
    (folder / CONFIG).write_text(json.dumps(json.loads((ADAPTERS / adapter / CONFIG).read_bytes()) | base | keys))
    shutil.copyfile(ADAPTERS / adapter / WEIGHTS, folder / WEIGHTS)
    if tensors:
        save_file(tensors(load_file(ADAPTERS / adapter / WEIGHTS)), folder / WEIGHTS)
    return folder


def write_adapter(folder: Path, factors: dict[str, tuple[NDArray[Any], NDArray[Any]]], **keys: Any) -> Path:
    """An adapter with A and B for each module, whose scale is 1."""
    folder.mkdir(exist_ok=True)
    rank = len(next(iter(factors.values()))[0])
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank, **keys}))
    tensors = {
        f"base_model.model.{module}.lora_{name}.weight": factor.astype(np.float32)
        for module, pair in factors.items()
        for name, factor in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / WEIGHTS)
    return folder


def random_adapter(case: str, folder: Path, modules: str, seed: int = 0) -> tuple[Path, Path]:
    """An adapter for the case's matrices whose names match, and a copy of the case with it merged into the weights."""
    rng = np.random.default_rng(seed)
    factors = {}

    def merged(tensors: Arrays) -> Arrays:
        for name, weight in sorted(tensors.items()):
            if weight.ndim == 2 and name.endswith(".weight") and re.search(modules, name):
                first = rng.normal(0, weight.shape[1] ** -0.5, (3, weight.shape[1]))
                second = rng.normal(0, 0.2, (weight.shape[0], 3))
                factors[name.removesuffix(".weight")] = first, second
                tensors[name] = (weight.astype(np.float64) + second @ first).astype(np.float32)
        return tensors

    model = edited_folder(case, folder / "merged", tensors=merged)
    return write_adapter(folder / "adapter", factors), model
