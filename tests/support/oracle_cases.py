"""The oracle's models, edited copies of them, and the limits that its README sets."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy bf16.)
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

import infer
from backends import BACKENDS, logits_in_steps
from gguf_files import write_gguf
from infer.checkpoints.gguf import GGUFReader
from infer_quants import infer_formats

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


def edited_gguf(
    file: Path, target: Path, metadata: Mapping[str, Any] | None = None, tensors: Mapping[str, Any] | None = None
) -> Path:
    """A copy in which keys and tensors are added or replaced, or with None removed."""
    checkpoint = GGUFReader().read(file, infer_formats())
    keys = {key: value for key, value in {**checkpoint.metadata, **(metadata or {})}.items() if value is not None}
    write_gguf(target, keys, filter(None, {**checkpoint.tensors, **(tensors or {})}.values()))
    return target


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


def sources(*cases: str) -> list[tuple[str, str]]:
    """Every form of these cases' weights, or of all."""
    folders = [MODELS / case for case in cases] or sorted(MODELS.iterdir())
    files = (file for folder in folders for file in (*sorted(folder.glob("model*.gguf")), *folder.glob("hf/model.s*")))
    return [file.relative_to(MODELS).parts[:2] for file in files]


def images_of(case: str) -> list[Path]:
    return list((MODELS / case).glob("image.png"))


def check_case(case: str, file: str, backend: str, preset: str) -> None:
    """A case's prefill and decode against transformers, and under `exact` its greedy reply to the text."""
    want, images, text = expected(case), images_of(case), description(case)["prompt"]
    prompt = want["input_ids"].tolist()
    speculate = "auto" if backend in BACKENDS else "off"  # Software drivers would take long to compile a head as well.
    with infer.load(MODELS / case / file, backend, preset=preset, speculate=speculate) as model:
        if "embedding" in want:
            vectors = model.embed([text, want["short_input_ids"], prompt])
            assert vectors.dtype == np.float32
            wanted = np.stack([want["embedding"], want["short_embedding"], want["embedding"]])
            error = (vectors - wanted) / wanted.std()
            assert np.abs(error).max() < 1e-3 if preset == "exact" else np.sqrt(np.mean(error**2)) < 0.05
            return
        logits = logits_in_steps(model, prompt + want["greedy_ids"].tolist()[:-1], first=len(prompt), images=images)
        assert logits.dtype == np.float32
        assert_close(logits[: len(prompt)], want["logits"], preset)
        assert_close(logits[len(prompt) - 1 :], want["greedy_logits"], preset)
        if preset == "exact":
            reply = model.generate(text, images=images, max_tokens=16, temperature=0)
            assert reply.token_ids == want["greedy_ids"].tolist()
            assert (reply.finish_reason, reply.usage) == ("length", infer.Usage(len(prompt), 16))
