"""The oracle's embedders and rerankers, whose expected results come from sentence-transformers."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from oracle_cases import Arrays

ENCODERS = Path(__file__).parents[1] / "oracle" / "encoders"
_INPUTS = json.loads((ENCODERS / "texts.json").read_bytes())
TEXTS: list[str] = _INPUTS["texts"]
"""The last is too long for every case, and so is the last of the queries."""
QUERIES: list[str] = _INPUTS["queries"]


def expected(case: str) -> Arrays:
    with np.load(ENCODERS / case / "expected.npz") as arrays:
        return dict(arrays)


def copied(case: str, folder: Path, *, without: tuple[str, ...] = ()) -> Path:
    ignore = shutil.ignore_patterns(*without)
    return shutil.copytree(ENCODERS / case / "hf", folder / "model", copy_function=shutil.copyfile, ignore=ignore)


def set_keys(file: Path, **keys: Any) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps((json.loads(file.read_bytes()) if file.exists() else {}) | keys))


def tensors_of(folder: Path) -> Arrays:
    return {name: values.astype(np.float32) for name, values in load_file(folder / "model.safetensors").items()}


def save_tensors(folder: Path, tensors: Arrays) -> None:
    save_file({name: np.ascontiguousarray(values) for name, values in tensors.items()}, folder / "model.safetensors")
