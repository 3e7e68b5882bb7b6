"""Rearranges a conversation that a template would refuse, or would leave some text out of.

A template is tried on a sample of the chat that has a short number in place of each text. If one is missing, the
rewrites below are added one by one until none is, and then those that were not needed are taken back.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Callable, Sequence

from infer.errors import InferError
from infer.text.dialects import CallDialect
from infer.text.messages import Message
from infer.text.tool_fallback import with_calls_as_text, with_results_from_the_user

Messages = Sequence[Message]
Rewrite = Callable[[Messages], Messages]

_TAG = re.compile("70707[0-9]{9}")
_SYSTEM_ROLES = ("system", "developer")


def arranged(messages: Messages, calling: CallDialect, render: Callable[[Messages], str]) -> Messages:
    """The messages with the fewest changes that make the template show every text; or as they are, if none do."""
    return _rewritten(messages, _needed_rewrites(_sample(messages), _rewrites(calling), render))


def _sample(messages: Messages) -> Messages:
    """A long chat without the rounds whose shape it has had before. A round starts at a turn of the assistant's."""
    rounds: list[list[Message]] = [[]]
    for message in messages:
        if message["role"] == "assistant":
            rounds.append([])
        rounds[-1].append(message)
    first_of_shape: dict[object, list[Message]] = {}
    for each in rounds[:-2]:
        first_of_shape.setdefault(tuple(map(_shape, each)), each)
    return [message for each in (*first_of_shape.values(), *rounds[-2:]) for message in each]


def _shape(message: Message) -> object:
    id_lengths = tuple(len(str(call.get("id"))) for call in message.get("tool_calls", ()))
    return message["role"], bool(message["content"].strip()), id_lengths


def _needed_rewrites(
    messages: Messages, rewrites: Sequence[Rewrite], render: Callable[[Messages], str]
) -> list[Rewrite]:
    if _shows_every_text(messages, render):
        return []
    needed: list[Rewrite] = []
    result = messages
    for rewrite in rewrites:
        changed = rewrite(result)
        if changed != result:
            needed.append(rewrite)
            result = changed
            if _shows_every_text(result, render):
                break
    else:
        return []
    for index in reversed(range(len(needed) - 1)):
        fewer = needed[:index] + needed[index + 1 :]
        if _shows_every_text(_rewritten(messages, fewer), render):
            needed = fewer
    return needed


def _rewritten(messages: Messages, rewrites: Sequence[Rewrite]) -> Messages:
    for rewrite in rewrites:
        messages = rewrite(messages)
    return messages


def _rewrites(calling: CallDialect) -> list[Rewrite]:
    """The rewrites, mildest first. Each leaves a text where it stood, so the next turn can use the prefix cache."""
    return [
        _with_one_opening_system_message,
        _with_later_system_messages_from_the_user,
        _with_stray_results_from_the_user,
        _with_short_call_ids,
        _with_neighbours_joined,
        _with_text_apart_from_calls,
        _with_system_messages_from_the_user,
        _with_neighbours_joined,
        _with_the_user_first,
        lambda messages: [with_calls_as_text(message, calling) for message in messages],
        with_results_from_the_user,
        _with_only_user_and_assistant,
        _with_neighbours_joined,
        _with_the_user_last,
        _as_one_transcript,
    ]


def _shows_every_text(messages: Messages, render: Callable[[Messages], str]) -> bool:
    tags: list[str] = []

    def tag() -> str:
        tags.append(f"70707{len(tags):09}")
        return tags[-1]

    def tagged(message: Message) -> Message:
        copy = {**message, "content": tag() if message["content"].strip() else message["content"]}
        if "tool_calls" in message:
            calls = message["tool_calls"]
            copy["tool_calls"] = [call | {"function": call["function"] | {"arguments": {"x": tag()}}} for call in calls]
        return copy

    try:
        return set(_TAG.findall(render(list(map(tagged, messages))))).issuperset(tags)
    except InferError:
        return False


def _joined(messages: Messages) -> Message:
    """One message, with the other fields of them all."""
    fields = {key: value for message in messages for key, value in message.items()}
    return fields | {"content": "\n\n".join(message["content"] for message in messages if message["content"])}


def _from_the_user(message: Message) -> Message:
    return {"role": "user", "content": message["content"]}


def _opening_system_messages(messages: Messages) -> Messages:
    return list(itertools.takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))


def _with_one_opening_system_message(messages: Messages) -> Messages:
    opening = _opening_system_messages(messages)
    return [{**_joined(opening), "role": "system"}, *messages[len(opening) :]] if opening else messages


def _with_later_system_messages_from_the_user(messages: Messages) -> Messages:
    opening = _opening_system_messages(messages)
    return [*opening, *_with_system_messages_from_the_user(messages[len(opening) :])]


def _with_system_messages_from_the_user(messages: Messages) -> Messages:
    return [_from_the_user(message) if message["role"] in _SYSTEM_ROLES else message for message in messages]


def _with_only_user_and_assistant(messages: Messages) -> Messages:
    return [message if message["role"] in ("user", "assistant") else _from_the_user(message) for message in messages]


def _with_stray_results_from_the_user(messages: Messages) -> Messages:
    """A result is stray unless it stands right after a call that has none yet."""
    turns = []
    unanswered = 0
    for message in messages:
        if message["role"] != "tool":
            unanswered = len(message.get("tool_calls", ()))
        elif unanswered:
            unanswered -= 1
        else:
            message = {"role": "user", "content": f"A tool's result:\n{message['content']}"}
        turns.append(message)
    return turns


def _with_short_call_ids(messages: Messages) -> Messages:
    """Mistral's templates insist on nine letters or digits."""

    def short(call_id: object) -> str:
        return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    def changed(message: Message) -> Message:
        if "tool_calls" in message:
            return {**message, "tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
        return {**message, "tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message

    return list(map(changed, messages))


def _with_neighbours_joined(messages: Messages) -> Messages:
    """Some templates insist that the roles alternate. Nothing is joined on after calls, nor to a result."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if last and last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_joined, runs))


def _with_text_apart_from_calls(messages: Messages) -> Messages:
    """Llama's templates write a turn's calls or its text, and never both."""
    turns: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            turns.append({"role": message["role"], "content": message["content"]})
            message = {**message, "content": ""}
        turns.append(message)
    return turns


def _with_the_user_first(messages: Messages) -> Messages:
    return messages if messages[0]["role"] == "user" else [{"role": "user", "content": ""}, *messages]


def _with_the_user_last(messages: Messages) -> Messages:
    return messages if messages[-1]["role"] == "user" else [*messages, {"role": "user", "content": ""}]


def _as_one_transcript(messages: Messages) -> Messages:
    """The last resort, for a template that shows only one turn."""
    turns = [message for message in messages if message["content"]]
    if len(turns) < 2:
        return [_from_the_user(_joined(messages))]
    return [{"role": "user", "content": "\n\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in turns)}]
