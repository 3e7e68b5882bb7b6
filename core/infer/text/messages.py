"""Checks chat messages, and gives them the one shape that templates expect."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from infer.errors import UsageError, unknown
from infer.text.dialect_choice import TemplateDialects
from infer.text.marker_escaping import MarkerEscaper
from infer.text.unicode import well_formed

Message = Mapping[str, Any]

MAX_MESSAGES = 100_000

_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_CALL = '{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}'
_TRIMS_PARTS = re.compile(r"""(\.text|\[['"]text['"]\])\s*\|\s*trim""")
"""Finds a template that would trim each text beside an image, if it were given the parts."""


class _Markup(str):
    """Text that infer itself puts in a message. Its control tokens are not escaped."""


def take_images(messages: Any, markup: Callable[[], str]) -> tuple[Any, list[Any]]:
    """The messages with text in place of each image, and the images. Faults are left for `normalized`."""
    images = []

    def as_text(part: object) -> object:
        if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_url"):
            return part
        source = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None), None)
        images.append(source.get("url") if isinstance(source, Mapping) else source)
        return {"type": "text", "text": _Markup(markup())}

    def changed(message: object) -> object:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            return {**message, "content": list(map(as_text, message["content"]))}
        return message

    is_list = isinstance(messages, Sequence) and not isinstance(messages, str)
    return list(map(changed, messages)) if is_list else messages, images


def certain_text(messages: object) -> str:
    """The contents that are sure to reach the prompt. A reply that opens with a marker may lose its reasoning."""
    listed = messages if isinstance(messages, Sequence) else ()
    texts: list[str] = []
    for index, message in enumerate(listed[:MAX_MESSAGES]):
        if isinstance(message, Mapping) and message.get("role") in _ROLES:
            own = _texts(message, f"messages[{index}]")
            may_have_reasoning = message["role"] == "assistant" and any(re.match(r"\s*<", text) for text in own)
            texts += () if may_have_reasoning else own
    return "".join(texts)


def normalized(messages: object, template: str, escaper: MarkerEscaper, dialects: TemplateDialects) -> list[Message]:
    """Checked copies of the messages, with their content as one string and their markers escaped."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise UsageError(f"a chat needs a list of one or more messages, such as [{_EXAMPLE}].")
    if len(messages) > MAX_MESSAGES:
        raise UsageError(f"the chat has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}. Send fewer.")
    result: list[Message] = []
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        role = _role(message, where, template)
        texts = _texts(message, where)
        if any(isinstance(text, _Markup) for text in texts) and _TRIMS_PARTS.search(template):
            texts = [text if isinstance(text, _Markup) else text.strip() for text in texts]
        content = ""
        for is_markup, run in itertools.groupby(texts, lambda text: isinstance(text, _Markup)):
            text = well_formed("".join(run))
            if is_markup:
                content += escaper.untrimmable(text)
            else:
                content += _escaped_reply(text, escaper, dialects) if role == "assistant" else escaper.escape(text)
        result.append({"role": role, "content": content} | escaper.escape(well_formed(_other_fields(message, where))))
    return result


def _escaped_reply(text: str, escaper: MarkerEscaper, dialects: TemplateDialects) -> str:
    """The model's own call markers stay tokens, as when it wrote them, and so do those of a block at the start.

    Any other reasoning marker is text, since templates cut a reply at each one and drop what comes before.
    """
    block_dialect = dialects.reasoning
    block = ""
    if block_dialect and text.lstrip().startswith(block_dialect.opening):
        reasoning, closing, text = text.partition(block_dialect.closing)
        block = escaper.escape(reasoning + closing, (*block_dialect.markers, *dialects.calling.markers))
    escaped: str = block + escaper.escape(text, dialects.calling.markers)
    return escaped


def _role(message: object, where: str, template: str) -> str:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str):
        raise UsageError(f"{where} has no role. A message looks like {_EXAMPLE}.")
    if re.search(rf"""['"]{re.escape(role)}['"]""", template) and re.fullmatch(r"[\w -]+", role):
        return role  # A template may have roles of its own.
    if role not in _ROLES:
        raise UsageError(f"{where} has an {unknown('role', role, _ROLES)}")
    return "system" if role == "developer" else role


def _texts(message: Message, where: str) -> list[str]:
    content = message.get("content")
    if content is None and message["role"] == "assistant":  # As when it only calls tools.
        return []
    if isinstance(content, list | tuple):
        return [_text_of(part, f"{where}.content[{index}]") for index, part in enumerate(content)]
    if not isinstance(content, str):
        found = "no content" if content is None else f"content of type {type(content).__name__}"
        raise UsageError(f"{where} has {found}. Give a string, or a list of text parts.")
    return [content]


def _text_of(part: object, where: str) -> str:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else None
    if isinstance(text, str):
        return text
    raise UsageError(f'{where} is not a text part. Give parts such as {{"type": "text", "text": "Hello"}}.')


def _other_fields(message: Message, where: str) -> dict[str, Any]:
    """The fields besides role and content that are not null, with the reasoning under each name that templates use."""
    fields = {key: value for key, value in message.items() if value is not None and key not in ("role", "content")}
    reasoning = next((fields[key] for key in _REASONING_KEYS if fields.get(key)), None)
    if reasoning:
        if not isinstance(reasoning, str):
            raise UsageError(f"{where} has reasoning of type {type(reasoning).__name__}. Give a string.")
        fields |= dict.fromkeys(_REASONING_KEYS, reasoning)
    calls = fields.pop("tool_calls", ())
    if not isinstance(calls, list | tuple):
        raise UsageError(f"{where}.tool_calls is not a list. Give one such as [{_CALL}].")
    if calls:
        fields["tool_calls"] = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return fields


def _call(call: Any, where: str) -> dict[str, Any]:
    """Clients send arguments back as JSON text, and templates loop over them. A `ToolCall` is taken as it came."""
    call = dataclasses.asdict(call) if dataclasses.is_dataclass(type(call)) else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UsageError(f"{where} names no function. A call looks like {_CALL}.")
    try:
        arguments = _arguments(function.get("arguments"))
    except (TypeError, ValueError):
        raise UsageError(f"the arguments of {where} are not JSON. A call looks like {_CALL}.") from None
    rest = {key: value for key, value in call.items() if value is not None and key not in ("name", "arguments")}
    return {**rest, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _arguments(given: object) -> dict[str, Any]:
    """A call may have broken off, and is in the history for good. What is no object is kept under one key."""
    text = given if isinstance(given, str) else json.dumps(given)
    try:
        value = json.loads(text.strip() or "null", strict=False)
    except (RecursionError, ValueError):
        value = text
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"arguments": value}
