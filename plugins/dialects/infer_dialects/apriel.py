"""Apriel and MiniMax-M1: `<tool_calls>[{"name": "f", "arguments": {"x": 1}}]</tool_calls>`."""

from infer.text.dialects import CallDialect

APRIEL = CallDialect(
    name="apriel",
    recognises=lambda template: "<tool_calls>" in template and '"arguments"' in template,
    rank=-25,  # Apriel 1.5 also names the markers of Hermes.
    opening="<tool_calls>",
    closing="</tool_calls>",
)
