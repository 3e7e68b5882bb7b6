"""The built-in architectures. Each is imported only for a model that needs it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from collections.abc import Sequence

    from infer.architecture import LazyArchitecture
    from infer.conformance import Case
    from infer.formats import Format

# Each row has an architecture's name, where it is defined, and its `model_types`.
_ARCHITECTURES = [
    ("bert", "bert:BERT", ("bert", "roberta", "xlm-roberta", "camembert")),
    ("deepseek2", "deepseek:DEEPSEEK2", ("deepseek_v3", "deepseek_v2", "kimi_k2", "glm4_moe_lite")),
    ("gemma-embedding", "gemma:GEMMA_EMBEDDING", ("gemma3_text", "gemma3")),
    ("gemma2", "gemma:GEMMA2", ("gemma2",)),
    ("gemma3", "gemma:GEMMA3", ("gemma3_text", "gemma3")),
    ("gemma4", "gemma4:GEMMA4", ("gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified")),
    ("granite", "granite:GRANITE", ("granite", "granitemoehybrid")),
    ("granitehybrid", "granite:GRANITEHYBRID", ("granitemoehybrid",)),
    ("granitemoe", "granite:GRANITEMOE", ("granitemoe", "granitemoeshared", "granitemoehybrid")),
    ("gpt-oss", "gpt_oss:GPT_OSS", ("gpt_oss",)),
    ("lfm2", "lfm2:LFM2", ("lfm2", "lfm2_vl")),
    ("lfm2moe", "lfm2:LFM2MOE", ("lfm2_moe", "lfm2_vl")),
    ("llama", "llama:LLAMA", ("llama", "mixtral", "mistral", "ministral")),
    ("mistral3", "mistral3:MISTRAL3", ("ministral3", "mistral3")),
    ("phi3", "phi3:PHI3", ("phi3",)),
    ("qwen2", "qwen:QWEN2", ("qwen2",)),
    ("qwen3", "qwen:QWEN3", ("qwen3",)),
    ("qwen35", "qwen35:QWEN35", ("qwen3_5", "qwen3_5_text")),
    ("qwen35moe", "qwen35:QWEN35MOE", ("qwen3_5_moe", "qwen3_5_moe_text")),
    ("qwen3moe", "qwen:QWEN3MOE", ("qwen3_moe",)),
    ("qwen3next", "qwen3next:QWEN3NEXT", ("qwen3_next",)),
    ("qwen3vl", "qwen3vl:QWEN3VL", ("qwen3_vl", "qwen3_vl_text")),
    ("qwen3vlmoe", "qwen3vl:QWEN3VLMOE", ("qwen3_vl_moe", "qwen3_vl_moe_text")),
]
_ALIASES = {"gpt-oss": ("gptoss",)}


@hookimpl
def infer_architectures() -> list[LazyArchitecture]:
    from infer.architecture import LazyArchitecture

    return [
        LazyArchitecture(name, f"{__name__}.{path}", model_types, _ALIASES.get(name, ()))
        for name, path, model_types in _ARCHITECTURES
    ]


@hookimpl
def infer_ops(formats: Sequence[Format]) -> list[Case]:
    from infer_architectures import position_ops
    from infer_architectures.towers import ops as tower_ops

    return [*position_ops.cases(), *tower_ops.cases(formats)]
