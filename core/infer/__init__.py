"""Run language models on any device.

with infer.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    print(model.chat([{"role": "user", "content": "What is the capital of France?"}]).text)
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from infer.errors import InferError

if TYPE_CHECKING:
    from infer.engine.generation import Completion, Usage
    from infer.hookspecs import hookimpl
    from infer.model.loading import load, load_tokenizer
    from infer.model.model import Model
    from infer.model.probe import Probe
    from infer.runtime.portion import Portion
    from infer.settings import Settings
    from infer.text import Tokenizer
    from infer.text.reply import Logprob, ToolCall

__all__ = [
    "Completion",
    "InferError",
    "Logprob",
    "Model",
    "Portion",
    "Probe",
    "Settings",
    "Tokenizer",
    "ToolCall",
    "Usage",
    "hookimpl",
    "load",
    "load_tokenizer",
]

# Each is imported on first use, so that `import infer` costs nothing.
_HOMES = {
    "Completion": "engine.generation",
    "Usage": "engine.generation",
    "Logprob": "text.reply",
    "ToolCall": "text.reply",
    "hookimpl": "hookspecs",
    "load": "model.loading",
    "load_tokenizer": "model.loading",
    "Model": "model.model",
    "Portion": "runtime.portion",
    "Probe": "model.probe",
    "Settings": "settings",
    "Tokenizer": "text",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'infer' has no attribute {name!r}")
    return getattr(importlib.import_module(f"infer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
