"""Writes the grammar of a constrained reply, in llguidance's Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from infer.text.splitting import Form

# One way to lay JSON out leaves a model no white space to get lost in. This also replaces a schema's own wishes,
# which could have llguidance pass over what it cannot enforce.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_ANYTHING = "(?s:.*)"


def grammar_for(form: Form, schema: Mapping[str, Any] | None, regex: str | None, controls: Mapping[str, int]) -> str:
    """`controls` has the ids of those of the form's markers that are control tokens, and so match no text."""
    rules: dict[str, str] = {}
    answers = []
    if schema is not None:
        rules["json"] = _json(schema)
        answers.append("json")
    if regex is not None:
        rules["MATCH"] = _regex(regex)
        answers.append("MATCH")
    if form.tools.schemas:
        rules |= _calls(form, controls)
        answers.append("calls")
    rules["start"] = rules["answer"] = " | ".join(answers)

    if thinking := form.thinking:
        closing = re.escape(thinking.closing)
        if thinking.closing in controls:
            rules["THOUGHT"] = f"{_regex(_ANYTHING)} & ~{_regex(_ANYTHING + closing + _ANYTHING)}"
            rules["thought"] = f"THOUGHT {_literal(thinking.closing, controls)}"
        else:
            rules["thought[lazy]"] = _regex(_ANYTHING + closing)
        block = f"thought {_literal(thinking.gap, {})} answer"
        if regex is not None:  # An answer that began as a block does would be read as one.
            rules["DIRECT"] = f"MATCH & ~{_regex(re.escape(thinking.opening) + _ANYTHING)}"
        direct = "answer" if regex is None else "DIRECT"
        rules["start"] = block if form.is_thinking else f"{direct} | {_literal(thinking.opening, controls)} {block}"
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def _calls(form: Form, controls: Mapping[str, int]) -> dict[str, str]:
    """JSON between the dialect's markers. Each tool's schema is a grammar of its own, so its references hold."""
    calling, rules, options = form.calling, {}, []
    for index, (name, schema) in enumerate(form.tools.schemas.items()):
        rules[f"arguments{index}"] = _json(_closed(schema))
        head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{calling.arguments_key}": '
        options.append(f"{_literal(head, {})} arguments{index}")
    opening = _literal(calling.opening + calling.padding, controls)
    closing = _literal("}" + calling.padding + calling.closing, controls)
    more = f" ({_literal(calling.padding, {})} call)*" if calling.opening and not form.tools.is_single else ""
    return rules | {"call": f"{opening} ({' | '.join(options)}) {closing}", "calls": f"call{more}"}


def _closed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes only the parameters that it lists, unless its schema says otherwise."""
    is_composed = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}
    lists_all = not is_composed and set(schema.get("required", ())) <= schema.get("properties", {}).keys()
    is_free = schema.get("type") == "object" and "properties" not in schema
    return {"type": "object", **({"additionalProperties": False} if lists_all and not is_free else {}), **schema}


def _json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, **_LAYOUT})}"


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""'


def _literal(text: str, controls: Mapping[str, int]) -> str:
    parts = filter(None, re.split(f"({'|'.join(map(re.escape, controls))})", text) if controls else [text])
    return " ".join(
        f"<[{controls[part]}]>" if part in controls else json.dumps(part, ensure_ascii=False) for part in parts
    )
