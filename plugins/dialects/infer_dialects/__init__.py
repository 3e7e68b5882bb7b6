"""How each family of models writes tool calls and reasoning.

A template may name the markers of several dialects, so the more particular ones rank higher. No two of a kind share a
rank, and all are below 0, so that another plugin's dialect wins by default.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.text.dialects import Dialect

INFER_API = 2


@hookimpl
def infer_dialects() -> list[Dialect]:
    from infer_dialects import (
        apriel,
        deepseek,
        firefunction,
        functionary,
        gemma,
        glm,
        granite,
        harmony,
        hermes,
        kimi,
        lfm2,
        llama3,
        magistral,
        minicpm,
        mistral,
        nemotron,
        phi,
        qwen,
        think,
    )

    return [
        apriel.APRIEL,
        deepseek.DEEPSEEK_R1,
        deepseek.DEEPSEEK_V3_1,
        firefunction.FIREFUNCTION,
        functionary.FUNCTIONARY_3_1,
        functionary.FUNCTIONARY_3_2,
        gemma.FUNCTION_GEMMA,
        gemma.GEMMA4,
        gemma.THOUGHT_CHANNEL,
        granite.GRANITE3,
        harmony.HARMONY,
        harmony.LLM_JP,
        glm.GLM,
        hermes.HERMES,
        kimi.KIMI_K2,
        lfm2.LFM2,
        llama3.LLAMA3,
        magistral.MAGISTRAL,
        minicpm.MINICPM5,
        mistral.MISTRAL,
        nemotron.NEMOTRON,
        phi.PHI4_MINI,
        qwen.QWEN_TAGS,
        think.THINK,
        think.THINK_WITH_GAP,
    ]
