"""The oracle's models, edited copies of them, and the limits that its README sets."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy bf16.)
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

MODELS = Path(__file__).parents[1] / "oracle" / "models"

Arrays = dict[str, NDArray[Any]]


def expected(case: str) -> Arrays:
    with np.load(MODELS / case / "expected.npz") as arrays:
        return dict(arrays)


def description(case: str) -> dict[str, Any]:
    return json.loads((MODELS / case / "case.json").read_bytes())


def edited_folder(
    case: str, folder: Path, *, drop: Sequence[str] = (), tensors: Callable[[Arrays], Arrays] | None = None, **keys: Any
) -> Path:
    """A copy of a case's Hugging Face folder, with keys of its config dropped or set, and its tensors rewritten."""
    shutil.copytree(MODELS / case / "hf", folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    config = {key: value for key, value in json.loads((folder / "config.json").read_bytes()).items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(config | keys))
    if tensors:
        save_file(tensors(load_file(MODELS / case / "hf/model.safetensors")), folder / "model.safetensors")
    return folder


def assert_close(actual: NDArray[Any], wanted: NDArray[Any], preset: str = "exact") -> None:
    """Errors are in standard deviations of the wanted logits."""
    assert actual.shape == wanted.shape
    error = (actual - wanted) / wanted.std()
    if preset == "exact":
        assert np.abs(error).max() < 1e-3
    else:
        p, q = log_softmax(wanted), log_softmax(actual)
        assert np.sqrt(np.mean(error**2)) < 0.05
        assert np.mean(np.sum(np.exp(p) * (p - q), axis=-1)) < 0.005


def log_softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    wide = logits.astype(np.float64)
    return wide - np.logaddexp.reduce(wide, axis=-1, keepdims=True)
