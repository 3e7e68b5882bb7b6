"""Granite 3: `<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]`. Granite 4 writes its calls as Hermes does."""

import json

from infer.text.dialects import Call, CallDialect


def _write(call: Call) -> str:
    """The template leaves it to the messages to hold their calls."""
    return json.dumps([{"name": call.name, "arguments": call.arguments}], ensure_ascii=False, default=str)


GRANITE3 = CallDialect(
    name="granite3",
    recognises=lambda template: "<|tool_call|>" in template and "<|start_of_role|>" in template,
    rank=-47,
    opening="<|tool_call|>",
    closing="",
    write=_write,
)
