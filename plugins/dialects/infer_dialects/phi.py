"""Phi-4-mini: `<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]<|/tool_call|>`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from infer.text.dialects import Call, CallDialect

_USUAL_SYSTEM = {"role": "system", "content": "You are a helpful assistant with some tools."}
"""The model card's system message, for a chat that has none to put the tools in."""


def _with_tools_in_the_system_message(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """The template passes over `tools`, and takes them as JSON text from a system message."""
    tools = inputs["tools"]
    if not tools:
        return inputs
    functions = [tool.get("function", tool) if isinstance(tool, Mapping) else tool for tool in tools]
    messages = inputs["messages"]
    system, *rest = messages if messages[0]["role"] == "system" else [_USUAL_SYSTEM, *messages]
    listing = json.dumps(functions, ensure_ascii=False, default=str)
    return {**inputs, "messages": [{**system, "tools": listing}, *rest]}


def _write(call: Call) -> str:
    return json.dumps([{"name": call.name, "arguments": call.arguments}], ensure_ascii=False)


PHI4_MINI = CallDialect(
    name="phi4-mini",
    recognises=lambda template: "<|/tool|>" in template and "message['tools']" in template,
    rank=-58,
    opening="<|tool_call|>",
    closing="<|/tool_call|>",
    write=_write,
    starts=("[", "{"),
    template_inputs=_with_tools_in_the_system_message,
)
