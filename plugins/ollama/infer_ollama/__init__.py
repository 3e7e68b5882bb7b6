"""What someone who comes from Ollama needs: the models that it has downloaded, and its HTTP API."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.checkpoints import CheckpointTranslator
    from infer.library import ModelStore

INFER_API = 2


@hookimpl
def infer_model_stores() -> list[ModelStore]:
    from infer_ollama.store import OllamaStore

    return [OllamaStore()]


@hookimpl
def infer_checkpoint_translators() -> list[CheckpointTranslator]:
    from infer_ollama.converted import OllamaTranslator

    return [OllamaTranslator()]
