"""Writes the grammar of a constrained reply, in llguidance's Lark."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

from infer.text.dialects import ChannelDialect
from infer.text.reply_parser import ReplyFormat
from infer.text.schemas.bytewise import NO_FORCING
from infer.text.schemas.compiler import DISTINCT, JsonRules

_ANYTHING = "(?s:.*)"
_MAX_FORCED = 1 << 16


def schemas_of(form: ReplyFormat, schema: Mapping[str, Any] | None) -> dict[str, Mapping[str, Any]]:
    """The schemas that a reply may have to fit, each under the name that `grammar_for` gives its rule."""
    tools = {f"arguments{index}": _closed(each) for index, each in enumerate(form.tools.schemas.values())}
    return {**tools} if schema is None else {"json": schema, **tools}


def grammar_for(
    form: ReplyFormat, json_rules: JsonRules, regex: str | None, controls: Mapping[str, int], probe: int | None = None
) -> str:
    """`controls` has the ids of those of the form's markers that are control tokens, and so match no text.

    `probe` is a token that the grammar then allows wherever items must be distinct.
    """
    rules = json_rules.rules | {DISTINCT: '""' if probe is None else f"<[{probe}]>?"}
    answers = ["json"] if "json" in rules else []
    if regex is not None:
        rules["MATCH"] = _regex(regex)
        answers.append("MATCH")
    if form.channels:
        rules |= _messages(form, form.channels, answers, controls)
    else:
        if form.tools.schemas:
            rules |= _calls(form, controls)
            answers.append("calls")
        rules["start"] = rules["answer"] = " | ".join(answers)

    reasoning = form.reasoning
    if reasoning:
        closing = re.escape(reasoning.closing)
        if reasoning.closing in controls:
            rules["THOUGHT"] = f"{_regex(_ANYTHING)} & ~{_regex(_ANYTHING + closing + _ANYTHING)}"
            rules["thought"] = f"THOUGHT {_literal(reasoning.closing, controls)}"
        else:
            rules["thought[lazy]"] = _regex(_ANYTHING + closing)
        block = f"thought {_literal(reasoning.gap, {})} answer"
        if regex is not None:  # An answer that began as a block does would be read as one.
            rules["DIRECT"] = f"MATCH & ~{_regex(re.escape(reasoning.opening) + _ANYTHING)}"
        direct = "answer" if regex is None else "DIRECT"
        rules["start"] = (
            block if form.starts_in_reasoning else f"{direct} | {_literal(reasoning.opening, controls)} {block}"
        )
    # llguidance runs ahead through forced text to spell it in the tokenizer's own tokens, and knows no limit in that.
    may_force = max(json_rules.longest_run, _longest_run(regex or "")) <= _MAX_FORCED
    return ("" if may_force else NO_FORCING) + "\n".join(f"{name}: {body}" for name, body in rules.items())


def _longest_run(regex: str) -> float:
    """An upper bound on the length of a text that a regular expression can force."""
    return len(regex) * math.prod(max(float(count), 1) for count in re.findall(r"\{\s*([0-9]+)", regex))


def _calls(form: ReplyFormat, controls: Mapping[str, int]) -> dict[str, str]:
    """The rules for calls, which are JSON between the dialect's markers."""
    calling = form.calling
    options = []
    for index, name in enumerate(form.tools.schemas):
        head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{calling.arguments_key}": '
        options.append(f"{_literal(head, {})} arguments{index}")
    opening = _literal(calling.opening + calling.padding, controls)
    closing = _literal("}" + calling.padding + calling.closing, controls)
    more = f" ({_literal(calling.padding, {})} call)*" if calling.opening and not form.tools.is_single else ""
    return {"call": f"{opening} ({' | '.join(options)}) {closing}", "calls": f"call{more}"}


def _messages(
    form: ReplyFormat, dialect: ChannelDialect, answers: list[str], controls: Mapping[str, int]
) -> dict[str, str]:
    """The rules for a reply in channels: free reasoning, and then an answer or calls.

    If the form is not constrained, only its calls are, and any message of text is free too.
    """

    def header(choices: Iterable[str]) -> str:
        return f"({' | '.join(_literal(choice + dialect.separator + dialect.gap, controls) for choice in choices)})"

    # The parser would take a marker for one even if it were spelled in ordinary tokens.
    markers = "|".join(map(re.escape, (dialect.closing, *dialect.header_markers)))
    rules = {"FREE": f"{_regex(_ANYTHING)} & ~{_regex(f'{_ANYTHING}({markers}){_ANYTHING}')}"}
    closing = _literal(dialect.closing, controls)
    opening = _literal(dialect.opening, controls)
    closed = "closed" if dialect.closing in controls else "CLOSED"  # As text, the marker must be in the same lexeme.
    rules[closed] = f"FREE {closing}"

    earlier = [dialect.reasoning_header]
    if not form.is_constrained:
        earlier += [dialect.preamble_header, *dialect.answer_headers]
        answers = ["FREE"]
    last = []
    if answers:
        rules["answer"] = " | ".join(answers)
        last.append(f"{header(dialect.answer_headers)} answer")
    if form.tools.schemas:
        calls = (f"{header(dialect.call_headers(name))} arguments{n}" for n, name in enumerate(form.tools.schemas))
        rules["call"] = " | ".join(calls)
        last.append("call" if form.tools.is_single else f"call ({closing} {opening} call)*")
    rules["messages"] = f"({header(earlier)} {closed} {opening})* ({' | '.join(last)})"

    if form.open_header is None:
        rules["start"] = "messages"
    elif form.open_header.is_reasoning:
        rules["start"] = f"{closed} {opening} messages"
    elif form.is_constrained:
        rules["start"] = "answer" if answers else f"{closing} {opening} messages"
    else:
        rules["start"] = f"answer | {closed} {opening} messages"
    return rules


def _closed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes only the parameters that it lists, unless its schema says otherwise."""
    is_composed = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}
    lists_all = not is_composed and set(schema.get("required", ())) <= schema.get("properties", {}).keys()
    is_free = schema.get("type") == "object" and "properties" not in schema
    return {"type": "object", **({"additionalProperties": False} if lists_all and not is_free else {}), **schema}


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""'


def _literal(text: str, controls: Mapping[str, int]) -> str:
    parts = filter(None, re.split(f"({'|'.join(map(re.escape, controls))})", text) if controls else [text])
    return " ".join(
        f"<[{controls[part]}]>" if part in controls else json.dumps(part, ensure_ascii=False) for part in parts
    )
