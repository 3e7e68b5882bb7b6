"""Llama-Nemotron and Nemotron Nano 2: `<TOOLCALL>[{"name": "f", "arguments": {"x": 1}}]</TOOLCALL>`."""

from __future__ import annotations

import json

from infer.text.dialects import CallDialect

NEMOTRON = CallDialect(
    name="nemotron",
    recognises=lambda template: "<TOOLCALL>" in template,
    rank=-57,
    opening="<TOOLCALL>",
    closing="</TOOLCALL>",
    write=lambda call: json.dumps([call._asdict()], ensure_ascii=False),
)
