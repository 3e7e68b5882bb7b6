"""Lets a dialect's tests parse a reply without a model."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from infer.text.calls import Call, Schemas
from infer.text.dialect_choice import TemplateDialects
from infer.text.dialects import Dialect
from infer.text.reply_channels import parser_for
from infer.text.reply_parser import ReplyFormat
from infer.text.reply_parts import Kind
from infer.text.tools import Tools

__all__ = ["ParsedReply", "parse_reply"]


class ParsedReply(NamedTuple):
    """What a user would get of a reply."""

    reasoning: str
    text: str
    calls: list[Call]


def parse_reply(dialects: Sequence[Dialect], template: str, reply: str, tools: Schemas) -> ParsedReply:
    """Parses a reply with the dialects that recognise the template. Streaming it must give the same result."""
    form = ReplyFormat.after("", TemplateDialects.choose(template, dialects), Tools(schemas=tools))
    at_once = _parse(form, [reply])
    streamed = _parse(form, reply)
    if streamed != at_once:
        raise AssertionError(f"the reply is {at_once} at once, but {streamed} character by character")
    return at_once


def _parse(form: ReplyFormat, pieces: Iterable[str]) -> ParsedReply:
    parser = parser_for(form)
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.push("", is_last=True)
    return ParsedReply(
        "".join(part.text for part in parts if part.kind is Kind.REASONING),
        "".join(part.text for part in parts if part.kind is Kind.TEXT),
        [Call(part.name, json.loads(part.text)) for part in parts if part.kind is Kind.CALL],
    )
