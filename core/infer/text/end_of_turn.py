"""Finds what a chat template writes after a reply. The answer is cached, so that raw completion needs no Jinja."""

from __future__ import annotations

import importlib.util
import json
import os
from collections.abc import Callable, Sequence

from infer.cache import fingerprint, read_entry, replace_entry
from infer.code_version import identity_of
from infer.text.chat import ChatTemplate
from infer.text.messages import Message

_SECTION = "templates"
_REPLY = "The last word"
_CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}]
_MOST_CHARACTERS = 1000


def text_after_reply(template: ChatTemplate, render: Callable[[Sequence[Message]], str]) -> str:
    """`render` takes a finished chat through the template. If it raises, nothing is cached."""
    identity = identity_of(template.inputs)
    name = identity and fingerprint(identity, _jinja_version())
    stored = read_entry(_SECTION, name) if name else None
    if stored:
        return str(json.loads(stored))
    _, found, after = render(_CHAT).rpartition(_REPLY)
    text = after.strip()[:_MOST_CHARACTERS] if found else ""
    if name:
        replace_entry(_SECTION, name, json.dumps(text).encode())
    return text


def _jinja_version() -> str:
    """A text that changes when Jinja is installed anew, which is found without importing it."""
    spec = importlib.util.find_spec("jinja2")
    return f"{spec.origin} {os.stat(spec.origin).st_mtime_ns}" if spec and spec.has_location and spec.origin else ""
