"""Reasoning between `<think>` and `</think>`, as DeepSeek-R1, Qwen3 and most others write it."""

import re
from dataclasses import replace

from infer.text.dialects import ReasoningDialect

THINK = ReasoningDialect(
    name="think",
    recognises=lambda template: "<think>" in template or "</think>" in template,
    rank=-30,
    opening="<think>",
    closing="</think>",
)

THINK_WITH_GAP = replace(
    THINK,
    name="think-with-gap",
    recognises=lambda template: re.search(r"</think>(\\n|\n){2}", template) is not None,
    rank=-20,
    gap="\n\n",
)
