"""LFM2 and LFM2.5: `<|tool_call_start|>[f(x=1)]<|tool_call_end|>`."""

from __future__ import annotations

import json

from infer.text.dialects import Call
from infer_dialects.notations.lenient import lenient_dialect


def _write(call: Call) -> str:
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call.arguments.items())
    return f"[{call.name}({', '.join(pairs)})]"


LFM2 = lenient_dialect(
    name="lfm2",
    # The templates that write no calls are known by how they list the tools.
    recognises=lambda template: "<|tool_call_start|>" in template or "List of tools: " in template,
    rank=-40,
    opening="<|tool_call_start|>",
    closing="<|tool_call_end|>",
    write=_write,
    starts=("[",),
)
