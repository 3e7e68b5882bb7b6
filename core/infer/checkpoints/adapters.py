"""Recognises an adapter where a model is expected. It changes the answers, so it is never passed over."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from infer.errors import InferError

log = logging.getLogger("infer")

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
HEADER_SAMPLE = 1 << 20
"""How many bytes at the start of a safetensors file are enough to show whether it is an adapter."""

# The names that PEFT and MLX give an adapter's files and tensors.
_FILE = re.compile(r"adapter_config\.json|adapter_model\b.*\.(safetensors|bin)|(\d+_)?adapters?\.(safetensors|npz)")
_TENSOR = re.compile(r"\.lora_((embedding_)?[ab]|down|up)\b", re.IGNORECASE)
_MODEL_WEIGHTS = re.compile(r"model\.safetensors(\.index\.json)?")
_MERGE = "Merge it into its base model (`merge_and_unload` in PEFT, `mlx_lm.fuse` in MLX), and load the result"


class IsAdapter(InferError):
    """What was opened as a model is an adapter alone. Loading goes on to find its base."""

    @classmethod
    def of(cls, source: object) -> IsAdapter:
        return cls(f"{source} is an adapter (LoRA), not a whole model. Give its base model here.")


def adapter_files(files: Collection[str]) -> list[str]:
    return sorted(file for file in files if _FILE.fullmatch(file.lower()))


def refuse_adapter_files(model: object, files: Collection[str]) -> None:
    """Refuse a folder or a repository with these files if it has an adapter, alone or beside other weights."""
    found = adapter_files(files)
    if any(map(_MODEL_WEIGHTS.fullmatch, files)):
        if found:
            raise _has_adapter(model, found)
    elif PEFT_CONFIG in found:
        raise IsAdapter.of(model)
    elif found:
        raise InferError(f"{model} has an adapter ({', '.join(found)}) without its {PEFT_CONFIG}. Add that file.")


def refuse_pickled_adapter(adapter: object, files: Collection[str]) -> None:
    if PEFT_WEIGHTS not in files and "adapter_model.bin" in files:
        raise InferError(
            f"{adapter} has its weights only as a pickle (adapter_model.bin), which can run code and is never loaded. "
            "Save the adapter again with a recent PEFT, which writes safetensors."
        )


def spare_safetensors(files: Collection[str], weights: Collection[str]) -> list[str]:
    """The safetensors files beside a model's weights. Under any name, one may be an adapter."""
    spare = set(files) - set(weights)
    return sorted(file for file in spare if re.fullmatch(r"[^./][^/]*\.safetensors", file))


def refuse_adapter_header(model: object, file: str, start: bytes) -> None:
    """Refuse a model if the start of a safetensors file beside it names an adapter's tensors."""
    header = start[8 : 8 + int.from_bytes(start[:8], "little")]
    if _TENSOR.search(header.decode(errors="replace")):
        raise _has_adapter(model, [file])


def warn_of_adapters(model: object, files: Collection[str]) -> None:
    """Name an adapter that the user may not have meant: one in a subfolder, or beside a GGUF that may include it."""
    found = sorted(file for file in files if _FILE.fullmatch(file.rpartition("/")[2].lower()))
    if found:
        message = "the adapter near %s (%.300s) is not applied unless --lora names it."
        log.warning(message, model, ", ".join(found))


def refuse_adapter_tensors(model: object, names: Collection[str]) -> None:
    """Refuse weights that were saved with their adapter still unmerged."""
    for name in names:
        if _TENSOR.search(name):
            raise InferError(f"{model} has an unmerged LoRA adapter among its weights ({name!r:.200}). {_MERGE}.")


def is_gguf_adapter(metadata: Mapping[str, Any]) -> bool:
    """A GGUF adapter states the architecture of its base model, as if it were that model."""
    return str(metadata.get("general.type")) == "adapter" or "adapter.type" in metadata


def _has_adapter(model: object, files: Collection[str]) -> InferError:
    return InferError(
        f"{model} has an adapter ({', '.join(files)}) beside weights that may or may not include it. "
        "Move the adapter's files to a folder of their own, and name that with --lora if you want it applied."
    )
