"""Puts tools, calls and results into plain messages, as far as a template would leave them out or refuse them."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from infer.errors import InferError
from infer.text.dialect_choice import EXAMPLE_CALL
from infer.text.dialects import Call, CallDialect
from infer.text.messages import Message


@dataclass(frozen=True)
class TemplateFeatures:
    """What a template writes by itself, as found by rendering a sample chat."""

    tools: bool
    calls: bool
    several_calls: bool
    results: bool

    @classmethod
    def probed(cls, render: Callable[[Sequence[Message], Mapping[str, Any]], str]) -> TemplateFeatures:
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": "probe_tool", "description": "A.", "parameters": parameters}}
        function = {"name": "probe_tool", "arguments": {"x": "probe_argument"}}
        call = {"id": "123456789", "type": "function", "function": function}
        result = {"role": "tool", "tool_call_id": call["id"], "name": "probe_tool", "content": "probe_result"}

        def render_calls(count: int) -> str:
            turns = [{"role": "assistant", "content": "", "tool_calls": [call] * count}, *[result] * count]
            messages = [{"role": "user", "content": "Hello"}, *(turns if count else ())]
            try:
                return render(messages, {"tools": [tool], "add_generation_prompt": True})
            except InferError:
                return ""

        one_call = render_calls(1)
        tools = "probe_tool" in render_calls(0)
        calls = "probe_argument" in one_call
        several_calls = render_calls(2).count("probe_argument") > 1
        # A template that knows nothing of tools may print any role, but its model has not seen that one.
        return cls(tools, calls, several_calls, results="probe_result" in one_call and (tools or calls))


def with_tools_as_text(
    messages: Sequence[Message], tools: object, features: TemplateFeatures, calling: CallDialect
) -> Sequence[Message]:
    if not features.calls:
        messages = [with_calls_as_text(message, calling) for message in messages]
    elif not features.several_calls:
        messages = _with_one_call_per_turn(messages)
    if not features.results:
        messages = with_results_from_the_user(messages)
    return _with_tools_described(messages, tools, calling) if tools and not features.tools else messages


def with_calls_as_text(message: Message, calling: CallDialect) -> Message:
    written = [calling.text_of(Call(**call["function"])) for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": calling.padding.join(filter(None, [message["content"], *written]))}


def _with_one_call_per_turn(messages: Sequence[Message]) -> list[Message]:
    """Each result follows its own call, by its id or else by its place."""
    turns: list[Message] = []
    rest = deque(messages)
    while rest:
        message = rest.popleft()
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            turns.append(message)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        for call in calls:
            turns.append({**message, "tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            if results:
                ids = [result.get("tool_call_id") for result in results]
                turns.append(results.pop(ids.index(call.get("id")) if call.get("id") in ids else 0))
        turns += results
    return turns


def with_results_from_the_user(messages: Sequence[Message]) -> list[Message]:
    """A result joins the user's turns next to it, since templates may insist that the roles alternate."""
    turns: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if (is_result or follows_result) and turns and turns[-1]["role"] == message["role"] == "user":
            message = {**message, "content": f"{turns.pop()['content']}\n{message['content']}"}
        turns.append(message)
        follows_result = is_result
    return turns


def _with_tools_described(messages: Sequence[Message], tools: Any, calling: CallDialect) -> list[Message]:
    """The description goes in the first message, because not every template takes a system message."""
    listing = "\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools)
    example = calling.text_of(EXAMPLE_CALL)
    about = f"You may call these functions:\n<tools>\n{listing}\n</tools>\n\nTo call one, write:\n{example}"
    first, *rest = messages
    if first["role"] not in ("system", "developer", "user"):
        return [{"role": "user", "content": about}, *messages]
    texts = (about, first["content"]) if first["role"] == "user" else (first["content"], about)
    return [{**first, "content": "\n\n".join(texts)}, *rest]
