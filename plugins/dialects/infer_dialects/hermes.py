"""Hermes, Qwen2.5, Qwen3, SmolLM3, MiMo and many more: `<tool_call>{"name": "f", "arguments": {}}</tool_call>`."""

from __future__ import annotations

import re

from infer_dialects.notations.lenient import lenient_dialect


def _recognises(template: str) -> bool:
    """GLM and others use the same markers around another notation, so a template that writes calls must write JSON."""
    writes_json = re.search(r"""arguments\\?["']:""", template) is not None
    return "<tool_call>" in template and (writes_json or "tool_calls" not in template)


HERMES = lenient_dialect(
    name="hermes", recognises=_recognises, rank=-30, opening="<tool_call>", closing="</tool_call>", padding="\n"
)
