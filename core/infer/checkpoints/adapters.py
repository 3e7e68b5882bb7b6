"""Recognises adapters, such as LoRA. None can be applied, and a model that is run without its adapter is another."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from infer.errors import InferError

_FILE = re.compile(r"adapter_config\.json|adapter_model\b.*\.(safetensors|bin)|adapters\.(safetensors|npz)")
"""As PEFT and MLX name them."""
_TENSOR = re.compile(r"\.lora_(embedding_)?[ab]\b", re.IGNORECASE)
_MERGE = "Merge it into its base model (`merge_and_unload` in PEFT, `mlx_lm.fuse` in MLX), and load the result"


def adapter_files(files: Collection[str]) -> list[str]:
    """Those of a folder's files that belong to an adapter."""
    return sorted(file for file in files if _FILE.fullmatch(file.lower()))


def refuse_adapter_files(model: object, files: Collection[str]) -> None:
    """Refuse a folder or a repository with these files if it has an adapter, alone or beside base weights."""
    if found := adapter_files(files):
        raise InferError(
            f"{model} has an adapter ({', '.join(found)}), which cannot be applied. {_MERGE}. "
            "To run other weights in that folder as they are, move the adapter's files out of it."
        )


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
