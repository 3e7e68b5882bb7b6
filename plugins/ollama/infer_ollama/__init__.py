"""What someone who comes from Ollama needs: the models that it has downloaded, and its HTTP API."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from infer import hookimpl

if TYPE_CHECKING:
    from infer.checkpoints import CheckpointTranslator
    from infer.engine.logits_processor import LogitsProcessor
    from infer.library import ModelStore

INFER_API = 2

_ROUTE_MODULES = ("chat", "embed", "generate", "listing", "management")


@dataclass(frozen=True)
class _Routes:
    """One module of `infer_ollama.routes`. It needs the server's extra, so only a server that starts imports it."""

    module: str

    @property
    def name(self) -> str:
        return f"ollama.{self.module}"

    def router(self) -> Any:
        return importlib.import_module(f"infer_ollama.routes.{self.module}").router


@hookimpl
def infer_model_stores() -> list[ModelStore]:
    from infer_ollama.store import OllamaStore

    return [OllamaStore()]


@hookimpl
def infer_checkpoint_translators() -> list[CheckpointTranslator]:
    from infer_ollama.converted import OllamaTranslator

    return [OllamaTranslator()]


@hookimpl
def infer_routes() -> list[_Routes]:
    return [_Routes(module) for module in _ROUTE_MODULES]


@hookimpl
def infer_logits_processors() -> list[LogitsProcessor]:
    from infer_ollama.repeat_window import REPEAT_WINDOW

    return [REPEAT_WINDOW]
