"""OpenAI's Harmony format, in which gpt-oss and LLM-jp 4.1 reply.

A reply is a series of messages, such as `<|start|>assistant<|channel|>final<|message|>Hello<|end|>`. The analysis
channel is reasoning. A header with `to=functions.NAME`, before or after the channel, makes the message a call.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from infer.text.dialects import ChannelDialect, Header

_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=([^<]*)")
_CONTENT_TYPES = ("json", "code")
_PREAMBLE = "<|end|><|start|>assistant<|channel|>commentary<|message|>"
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
"""The nearest of low, medium and high, which are all that the models know. The template would take any word."""


def _read_header(header: str) -> Header:
    """A model may name two channels, of which the last counts, and may address a message to itself."""
    for addressed in _RECIPIENT.findall(header):
        name, _, last_word = addressed.strip().rpartition(" ")
        recipient = name.strip() if name and last_word.lower() in _CONTENT_TYPES else addressed.strip()
        if recipient not in ("assistant", "user"):
            return Header(recipient=recipient.removeprefix("functions."))
    return Header(is_reasoning=_CHANNEL.findall(header)[-1:] == ["analysis"])


def _call_headers(name: str) -> list[str]:
    headers = f"<|channel|>commentary to=functions.{name}", f" to=functions.{name}<|channel|>commentary"
    return [header + kind for header in headers for kind in (" <|constrain|>json", "<|constrain|>json", " json", "")]


def _template_inputs(given: Mapping[str, Any]) -> dict[str, Any]:
    """The models always reason, so a chat that asks for no reasoning gets the least."""
    inputs = {name: value for name, value in given.items() if name != "reasoning_effort"}
    inputs["messages"] = list(_with_preambles(given["messages"]))
    effort = given.get("reasoning_effort") or ("none" if given.get("enable_thinking") is False else None)
    if effort:
        inputs["reasoning_effort"] = _EFFORTS.get(str(effort), effort)
    if isinstance(given.get("tools"), list):
        inputs["tools"] = list(map(_printable_tool, given["tools"]))
    return inputs


def _with_preambles(messages: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """The template refuses a call that has both reasoning and text, and drops both once an answer has followed."""
    answers = (n for n, each in enumerate(messages) if each["role"] == "assistant" and "tool_calls" not in each)
    last_answer = max(answers, default=-1)
    for n, message in enumerate(messages):
        if not (message.get("tool_calls") and message["content"]):
            yield message
        elif n < last_answer:
            yield {"role": "assistant", "content": message["content"]}
            yield {**message, "content": ""}
        elif message.get("thinking"):
            yield {**message, "content": "", "thinking": message["thinking"] + _PREAMBLE + message["content"]}
        else:
            yield message


def _printable_tool(tool: Any) -> Any:
    """The template adds a tool's description and some of its defaults to text, and fails unless they are text."""
    match tool:
        case {"function": {"parameters": {"properties": dict(properties)} as parameters} as function}:
            printable = {name: _printable_parameter(schema) for name, schema in properties.items()}
            function = {**function, "parameters": {**parameters, "properties": printable}}
        case {"function": dict(function)}:
            pass
        case _:
            return tool
    return {**tool, "function": {"description": "", **function}}


def _printable_parameter(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return {**schema, "default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema


def _spaced(markup: str) -> str:
    return markup.replace("|>", "|> ")


HARMONY = ChannelDialect(
    name="harmony",
    recognises=lambda template: all(sign in template for sign in ("<|channel|>", "<|message|>", "analysis")),
    rank=-2,
    opening="<|start|>assistant",
    separator="<|message|>",
    closing="<|end|>",
    end_tokens=("<|return|>", "<|call|>"),
    header_starts=("<|start|>", "<|channel|>", "to="),
    other_markers=("<|constrain|>",),
    read_header=_read_header,
    reasoning_header="<|channel|>analysis",
    preamble_header="<|channel|>commentary",
    answer_headers=("<|channel|>final", "<|channel|>final <|constrain|>json", "<|channel|>final <|constrain|>JSON"),
    call_headers=_call_headers,
    template_inputs=_template_inputs,
)

# Its tokenizer puts a space after each control token.
LLM_JP = replace(
    HARMONY,
    name="llm-jp",
    recognises=lambda template: "chat_format=llm-jp-harmony-v1" in template,
    rank=-1,
    opening=_spaced(HARMONY.opening),
    gap=" ",
    reasoning_header=_spaced(HARMONY.reasoning_header),
    preamble_header=_spaced(HARMONY.preamble_header),
    answer_headers=tuple(map(_spaced, HARMONY.answer_headers)),
    call_headers=lambda name: list(map(_spaced, _call_headers(name))),
)
