"""Kimi K2. Each call has markers inside those of the block, and an id such as `functions.f:0` that holds its name."""

from __future__ import annotations

import json
import re

from infer.text.dialects import Call, CallDialect, CallWriter, Literals, Reading, Scanner

_OPENING = "<|tool_calls_section_begin|>"
_CALL_BEGIN = "<|tool_call_begin|>"
_ARGUMENTS = "<|tool_call_argument_begin|>"
_CALL_END = "<|tool_call_end|>"
_ID = re.compile(r"[^\s<{]*")


def _read(scanner: Scanner, call: CallWriter) -> Reading[None]:
    yield from scanner.expect(_CALL_BEGIN)
    call.looks_like_a_call = True
    yield from scanner.spaces()
    id = yield from scanner.run(_ID)
    call.begin(re.sub(r":\d+$", "", id.removeprefix("functions.")))
    yield from scanner.take(_ARGUMENTS)
    yield from Literals(scanner).arguments(call.write)


def _write(call: Call) -> str:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return f"{_CALL_BEGIN}functions.{call.name}:0{_ARGUMENTS}{arguments}{_CALL_END}"


KIMI_K2 = CallDialect(
    name="kimi-k2",
    recognises=lambda template: _OPENING in template and _ARGUMENTS in template,
    rank=-49,
    opening=_OPENING,
    closing="<|tool_calls_section_end|>",
    read=_read,
    write=_write,
    skip_after=("}", _CALL_END),
    starts=(_CALL_BEGIN,),
    unmistakable_start=_CALL_BEGIN,
    other_markers=(_CALL_BEGIN, _ARGUMENTS, _CALL_END),
)
