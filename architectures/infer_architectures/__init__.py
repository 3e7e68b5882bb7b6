"""The built-in architectures."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer.hookspecs import hookimpl

if TYPE_CHECKING:
    from infer.architecture import Architecture


@hookimpl
def infer_architectures() -> list[Architecture]:
    from infer_architectures.gemma3 import GEMMA3
    from infer_architectures.llama import LLAMA
    from infer_architectures.qwen3 import QWEN3

    return [LLAMA, QWEN3, GEMMA3]
