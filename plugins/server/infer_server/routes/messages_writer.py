"""Anthropic's messages API: its responses and their events."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from infer.serving import Delta
from infer_server.errors import ApiError, Json
from infer_server.protocols import GenerationGroup, Reply
from infer_server.request import new_id, sse_event
from infer_server.routes import conversation

_FIXED_USAGE = {
    "cache_creation": {"ephemeral_1h_input_tokens": 0, "ephemeral_5m_input_tokens": 0},
    "service_tier": "standard",
    "speed": "standard",
}
"""The part of the usage that is the same for every message."""


class MessageWriter:
    """Writes one message, or its events. A message is a list of blocks, of which only the last can be open.

    Thinking that is not to be shown goes into its block's signature, so that the model has it again in the next turn.
    """

    def __init__(self, model: str, max_tokens: int, edits: list[Json] | None, *, shows_thinking: bool) -> None:
        """`edits` are those that `context_management` has made, if the request has that."""
        self._common = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._max_tokens = max_tokens
        self._edits = {} if edits is None else {"context_management": {"applied_edits": edits}}
        self._shows_thinking = shows_thinking
        self._index = -1
        self._open_type = ""
        """The type of the open block, or the empty string if none is open."""
        self._hidden_thinking: list[str] = []

    def full_response(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        content = []
        if reply.reasoning:
            shown, hidden = (reply.reasoning, "") if self._shows_thinking else ("", reply.reasoning)
            content.append({"type": "thinking", "thinking": shown, "signature": conversation.encode_reasoning(hidden)})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        content += [_tool_use(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
        return {
            **self._common,
            "content": content,
            **self._stop_fields(reply),
            "usage": _usage(reply) | _FIXED_USAGE,
            **self._edits,
        }

    def start(self, group: GenerationGroup) -> Iterator[bytes]:
        cached = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
        usage = {"input_tokens": group.prompt_tokens[0], "output_tokens": 0, **cached, **_FIXED_USAGE}
        message: Json = {**self._common, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield _event("message_start", message=message)

    def keep_alive(self) -> Iterator[bytes]:
        """Clients that time only the events of a message ignore a ping, so hidden thinking sends a delta too."""
        if self._open_type == "thinking":
            yield self._delta("thinking", thinking="")
        yield _event("ping")

    def add(self, index: int, delta: Delta) -> Iterator[bytes]:
        if delta.reasoning:
            if self._open_type != "thinking":
                yield from self._begin_block({"type": "thinking", "thinking": "", "signature": ""})
            if self._shows_thinking:
                yield self._delta("thinking", thinking=delta.reasoning)
            else:
                self._hidden_thinking.append(delta.reasoning)
        if delta.text:
            if self._open_type != "text":
                yield from self._begin_block({"type": "text", "text": ""})
            yield self._delta("text", text=delta.text)
        for call in delta.partial_calls:
            if call.name:
                yield from self._begin_block(_tool_use(call.name, {}))
            yield self._delta("input_json", partial_json=call.arguments)

    def finish(self, index: int, reply: Reply) -> Iterator[bytes]:
        yield from self._end_block()
        yield _event("message_delta", delta=self._stop_fields(reply), usage=_usage(reply), **self._edits)
        yield _event("message_stop")

    def fail(self, error: ApiError) -> Iterator[bytes]:
        yield sse_event(error.anthropic_body(), "error")

    def _begin_block(self, block: Json) -> Iterator[bytes]:
        yield from self._end_block()
        self._index += 1
        self._open_type = block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: str, **fields: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": f"{kind}_delta", **fields})

    def _end_block(self) -> Iterator[bytes]:
        if self._open_type == "thinking":
            yield self._delta("signature", signature=conversation.encode_reasoning("".join(self._hidden_thinking)))
        if self._open_type:
            self._open_type = ""
            yield _event("content_block_stop", index=self._index)

    def _stop_fields(self, reply: Reply) -> Json:
        is_cut_short = len(reply.token_ids) < self._max_tokens
        reasons = {
            "stop": "stop_sequence" if reply.stop else "end_turn",
            "length": "model_context_window_exceeded" if is_cut_short else "max_tokens",
            "tool_calls": "tool_use",
        }
        return {"stop_reason": reasons[reply.finish_reason], "stop_sequence": reply.stop, "stop_details": None}


def _tool_use(name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": arguments, "caller": {"type": "direct"}}


def _usage(reply: Reply) -> Json:
    """Here the cached tokens are not among the input tokens."""
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
    }


def _event(kind: str, **fields: Any) -> bytes:
    return sse_event({"type": kind, **fields}, kind)
