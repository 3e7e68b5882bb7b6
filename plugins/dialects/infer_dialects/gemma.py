"""Gemma 4 and FunctionGemma: `call:f{x:1}`, with strings between two copies of a marker."""

from __future__ import annotations

from functools import partial

from infer.text.dialects import CallDialect, ReasoningDialect
from infer_dialects.notations.brackets import GEMMA_CALL, GEMMA_QUOTE, read_gemma
from infer_dialects.notations.lenient import lenient_dialect

GEMMA4 = lenient_dialect(
    name="gemma4",
    recognises=lambda template: "<|tool_call>" in template,
    rank=-10,
    opening="<|tool_call>",
    closing="<tool_call|>",
    starts=(GEMMA_CALL,),
    other_markers=(GEMMA_QUOTE,),
    end_token="<|tool_response>",
)

FUNCTION_GEMMA = CallDialect(
    name="function-gemma",
    recognises=lambda template: "<start_function_call>" in template,
    rank=-11,
    opening="<start_function_call>",
    closing="<end_function_call>",
    read=partial(read_gemma, quote="<escape>"),
    starts=(GEMMA_CALL,),
    other_markers=("<escape>",),
    end_token="<start_function_response>",
)

THOUGHT_CHANNEL = ReasoningDialect(
    name="gemma4-thought",
    recognises=lambda template: "<|channel>" in template,
    rank=-10,
    opening="<|channel>thought",
    closing="<channel|>",
)
