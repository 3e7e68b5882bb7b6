"""The built-in checkpoint readers, registered as any plugin's are."""

from __future__ import annotations

from infer.checkpoints.base import CheckpointReader
from infer.checkpoints.gguf import GGUFReader
from infer.checkpoints.huggingface import HuggingFaceReader
from infer.hookspecs import hookimpl


@hookimpl
def infer_checkpoint_readers() -> list[CheckpointReader]:
    return [GGUFReader(), HuggingFaceReader()]
