"""The built-in architectures."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.architecture import Architecture


@hookimpl
def infer_architectures() -> list[Architecture]:
    from infer_architectures.gemma import GEMMA2, GEMMA3, GEMMA_EMBEDDING
    from infer_architectures.gemma4 import GEMMA4
    from infer_architectures.lfm2 import LFM2, LFM2MOE
    from infer_architectures.llama import LLAMA
    from infer_architectures.qwen import QWEN2, QWEN3, QWEN3MOE
    from infer_architectures.qwen3vl import QWEN3VL, QWEN3VLMOE
    from infer_architectures.qwen35 import QWEN35, QWEN35MOE

    return [
        *(LLAMA, LFM2, LFM2MOE),
        *(GEMMA2, GEMMA3, GEMMA4, GEMMA_EMBEDDING),
        *(QWEN2, QWEN3, QWEN3MOE, QWEN3VL, QWEN3VLMOE, QWEN35, QWEN35MOE),
    ]
