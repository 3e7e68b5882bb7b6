"""What the configs of the built-in families share: each runs its model as transformers' own class does."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any, ClassVar

from infer.checkpoints import Checkpoint, read_bytes
from infer.layers import DecoderConfig

_MODEL_CLASSES = (
    *("AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification"),
    *("AutoModelForImageTextToText", "AutoModelForVision2Seq"),
)


class BuiltinConfig(DecoderConfig):
    """Refuses a model that keeps its family's `model_type` and brings code of its own, which may compute anything."""

    original_code: ClassVar[Collection[str]] = ()
    """The references in `auto_map` to the code that the family's publisher ships, and that transformers took over."""

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        refuse_remote_code(checkpoint, cls.original_code)
        return super().gather(checkpoint)


def refuse_remote_code(checkpoint: Checkpoint, original: Collection[str] = ()) -> None:
    code = _remote_code(checkpoint, original)
    if code:
        raise checkpoint.unusable(
            f"its config names remote code ({code}), which is never run and may change the model "
            f"(if that is a plain {checkpoint.architecture}, take the key out of config.json)"
        )


def _remote_code(checkpoint: Checkpoint, original: Collection[str]) -> str | None:
    """The key of the config that names a model's own code, with its value."""
    file = checkpoint.metadata.get("model_file")  # This is MLX's key.
    if file:
        return f"model_file: {file!r:.100}"
    classes = checkpoint.metadata.get("auto_map")
    if not isinstance(classes, dict):
        return None
    for role in _MODEL_CLASSES:
        reference = classes.get(role)
        # A fine-tune is saved with its base model's repository in front: `org/repo--module.Class`.
        is_original = str(reference).rpartition("--")[2] in original
        if reference and not is_original and not _is_left_over(checkpoint, str(reference)):
            return f"auto_map: {reference!r:.100}"
    return None


def _is_left_over(checkpoint: Checkpoint, reference: str) -> bool:
    """Whether a reference leads to no class: its file has none of that name, or has since moved into transformers."""
    module, _, name = reference.partition(".")
    file = checkpoint.path / f"{module}.py"
    if module.isidentifier() and os.path.isfile(file):
        return name.encode(errors="replace") not in read_bytes(file)
    return module == f"modeling_{checkpoint.architecture}"
