"""Builds messages and tools in the form that the model takes. Each API's own form is converted with these."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Sequence
from itertools import pairwise

from infer_server.errors import ApiError, Json

ANY_OBJECT: Json = {"type": "object"}

_REASONING_PREFIX = b"infer-reasoning-1:"
_ENCODED_PREFIX = base64.b64encode(_REASONING_PREFIX).decode()


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def as_paragraphs(parts: list[Json]) -> list[Json]:
    """A template joins parts with nothing between them, but each part of text is a paragraph."""
    for part, following in pairwise(parts):
        if part["type"] == following["type"] == "text":
            part["text"] += "\n\n"
    return parts


def hosted_call_as_text(item: Json) -> str:
    """What a hosted service's own tool did earlier in a chat, as text. What only that service can read is left out."""

    def readable(value: object) -> object:
        if isinstance(value, dict):
            return {key: readable(each) for key, each in value.items() if not key.startswith("encrypted_")}
        return list(map(readable, value)) if isinstance(value, list) else value

    return as_json(readable(item)).replace("<", "\\u003c")  # In the assistant's turn, a marker would be a token.


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def encode_reasoning(reasoning: str) -> str:
    """Encode reasoning for a field that clients send back unread, when they have nothing stored. It is no secret."""
    return base64.b64encode(_REASONING_PREFIX + reasoning.encode()).decode()


def decode_reasoning(field: object) -> str:
    """Undo `encode_reasoning`. A field that a hosted service wrote cannot be read here, and gives no text."""
    if not isinstance(field, str) or not field.startswith(_ENCODED_PREFIX):
        return ""
    try:
        return base64.b64decode(field).removeprefix(_REASONING_PREFIX).decode()
    except ValueError:
        raise ApiError(400, "a signature or encrypted_content is damaged. Send it back as it came.") from None


def tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def tool_named(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def allowed_tools(tools: Sequence[Json], names: Sequence[str]) -> list[Json]:
    """The tools that a `tool_choice` allows. The model is not shown the others."""
    stray = set(names) - {each["function"]["name"] for each in tools}
    if stray:
        raise ApiError(
            400, f"tool_choice allows {min(stray)!r:.80}, which is not in tools. Add it.", param="tool_choice"
        )
    return [each for each in tools if each["function"]["name"] in names]


def tool_call(id: str | None, name: str, arguments: str | Json) -> Json:
    return ({"id": id} if id else {}) | {"type": "function", "function": {"name": name, "arguments": arguments}}


def effort_variables(effort: str | None) -> Json:
    """The template variables for a reasoning effort. Most templates know only whether to think."""
    if effort is None:
        return {}
    return {"enable_thinking": False} if effort == "none" else {"enable_thinking": True, "reasoning_effort": effort}
