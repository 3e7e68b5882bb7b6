"""Recognises adapters, such as LoRA. They cannot be applied, and a model gives other answers without its adapter."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from infer.errors import InferError

log = logging.getLogger("infer")

HEADER_SAMPLE = 1 << 20
"""How many bytes at the start of a safetensors file are enough to show whether it is an adapter."""

# The names that PEFT and MLX give an adapter's files and tensors.
_FILE = re.compile(r"adapter_config\.json|adapter_model\b.*\.(safetensors|bin)|(\d+_)?adapters?\.(safetensors|npz)")
_TENSOR = re.compile(r"\.lora_((embedding_)?[ab]|down|up)\b", re.IGNORECASE)
_MERGE = "Merge it into its base model (`merge_and_unload` in PEFT, `mlx_lm.fuse` in MLX), and load the result"


def adapter_files(files: Collection[str]) -> list[str]:
    return sorted(file for file in files if _FILE.fullmatch(file.lower()))


def refuse_adapter_files(model: object, files: Collection[str]) -> None:
    """Refuse a folder or a repository with these files if it has an adapter, alone or beside base weights."""
    found = adapter_files(files)
    if found:
        raise _has_adapter(model, found)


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
        message = "%s runs as it is: the adapter near it (%.300s) is not applied. If you want it, merge it first."
        log.warning(message, model, ", ".join(found))


def refuse_adapter_tensors(model: object, names: Collection[str]) -> None:
    """Refuse weights that were saved with their adapter still unmerged."""
    for name in names:
        if _TENSOR.search(name):
            raise InferError(
                f"{model} has an unmerged LoRA adapter ({name!r:.200}), which cannot be applied. {_MERGE}."
            )


def refuse_gguf_adapter(file: object, metadata: Mapping[str, Any]) -> None:
    """Refuse a GGUF adapter, which states the architecture of its base model as if it were that model."""
    if str(metadata.get("general.type")) == "adapter" or "adapter.type" in metadata:
        raise InferError(
            f"{file} is an adapter (LoRA), not a model, and cannot be applied. "
            "Merge it into its base model with llama-export-lora, and load the result."
        )


def _has_adapter(model: object, files: Collection[str]) -> InferError:
    return InferError(
        f"{model} has an adapter ({', '.join(files)}), which cannot be applied. {_MERGE}. "
        "To run other weights in that folder as they are, move the adapter's files out of it."
    )
