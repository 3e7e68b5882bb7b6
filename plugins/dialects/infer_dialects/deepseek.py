"""DeepSeek-R1, its distillations of Llama and Qwen, and V3.1. Each call has markers inside those of the block."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from infer.text.dialects import Call, CallDialect, CallWriter, Literals, Reading, Scanner
from infer_dialects.notations.brackets import NAME


def _marker(words: str) -> str:
    """DeepSeek spells its markers with full-width bars, and with SentencePiece's sign for a space."""
    return f"<\uff5c{words.replace(' ', '▁')}\uff5c>"


_OPENING = _marker("tool calls begin")
_CALL_BEGIN = _marker("tool call begin")
_CALL_END = _marker("tool call end")
_SEPARATOR = _marker("tool sep")


def _read(scanner: Scanner, call: CallWriter) -> Reading[None]:
    """R1 writes `function`, the separator, the name and a code block. V3.1 has the separator after the name."""
    yield from scanner.expect(_CALL_BEGIN)
    call.looks_like_a_call = True
    yield from scanner.spaces()
    name = yield from scanner.run(NAME)
    yield from scanner.expect(_SEPARATOR)
    if not (yield from scanner.sees("{")):
        yield from scanner.spaces()
        name = yield from scanner.run(NAME)
    call.begin(name)
    is_fenced = yield from scanner.take("```json", "```")
    yield from Literals(scanner).arguments(call.write)
    if is_fenced:
        yield from scanner.take("```")


def _write_r1(call: Call) -> str:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return f"{_CALL_BEGIN}function{_SEPARATOR}{call.name}\n```json\n{arguments}\n```{_CALL_END}"


def _write_v3_1(call: Call) -> str:
    return f"{_CALL_BEGIN}{call.name}{_SEPARATOR}{json.dumps(call.arguments, ensure_ascii=False)}{_CALL_END}"


def _with_thinking(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """V3.1's template has a name of its own for `enable_thinking`."""
    return {"thinking": inputs["enable_thinking"], **inputs} if "enable_thinking" in inputs else inputs


DEEPSEEK_R1 = CallDialect(
    name="deepseek-r1",
    recognises=lambda template: _OPENING in template and "```json" in template,
    rank=-51,
    opening=_OPENING,
    closing=_marker("tool calls end"),
    read=_read,
    write=_write_r1,
    skip_after=("}", _CALL_END),
    starts=(_CALL_BEGIN,),
    unmistakable_start=_CALL_BEGIN,
    other_markers=(_CALL_BEGIN, _CALL_END, _SEPARATOR),
)

DEEPSEEK_V3_1 = replace(
    DEEPSEEK_R1,
    name="deepseek-v3.1",
    recognises=lambda template: _OPENING in template,
    rank=-52,
    write=_write_v3_1,
    template_inputs=_with_thinking,
)
