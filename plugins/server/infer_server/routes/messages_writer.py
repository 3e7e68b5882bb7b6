"""Anthropic's messages: what is answered."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from infer import Completion, ToolCall
from infer.text.reply import Delta
from infer_server.exchange import event, new_id
from infer_server.problems import Json, Problem


class MessageWriter:
    def __init__(self, model: str, prompt_tokens: int, max_tokens: int, *, shows_thinking: bool) -> None:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._prompt_tokens, self._max_tokens, self._shows_thinking = prompt_tokens, max_tokens, shows_thinking
        self._index, self._open = -1, ""

    def whole(self, completions: Sequence[Completion]) -> Json:
        (completion,) = completions
        content = [_block(kind, text) for kind, text in self._texts(completion) if text]
        content += [_tool_use(call, json.loads(call.arguments)) for call in completion.tool_calls]
        return {**self._head, "content": content, **self._ending(completion), "usage": _usage(completion)}

    def start(self) -> Iterator[bytes]:
        usage = {"input_tokens": self._prompt_tokens, "output_tokens": 0}
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield _event("message_start", message=message)

    def add(self, index: int, delta: Delta) -> Iterator[bytes]:
        for kind, text in self._texts(delta):
            if text:
                if self._open != kind:
                    yield from self._begin(_block(kind, ""))
                yield self._delta({"type": f"{kind}_delta", kind: text})
        for call in delta.tool_calls:
            yield from self._begin(_tool_use(call, {}))
            yield self._delta({"type": "input_json_delta", "partial_json": call.arguments})
            yield from self._end()

    def finish(self, index: int, completion: Completion) -> Iterator[bytes]:
        yield from self._end()
        yield _event("message_delta", delta=self._ending(completion), usage=_usage(completion))
        yield _event("message_stop")

    def fail(self, problem: Problem) -> Iterator[bytes]:
        yield event(problem.for_anthropic(), "error")

    def _texts(self, reply: Delta | Completion) -> list[tuple[str, str]]:
        return [("thinking", reply.reasoning if self._shows_thinking else ""), ("text", reply.text)]

    def _begin(self, block: Json) -> Iterator[bytes]:
        yield from self._end()
        self._index, self._open = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _end(self) -> Iterator[bytes]:
        if self._open:
            self._open = ""
            yield _event("content_block_stop", index=self._index)

    def _ending(self, completion: Completion) -> Json:
        is_cut_short = len(completion.token_ids) < self._max_tokens
        reasons = {
            "stop": "stop_sequence" if completion.stop else "end_turn",
            "length": "model_context_window_exceeded" if is_cut_short else "max_tokens",
            "tool_calls": "tool_use",
        }
        return {"stop_reason": reasons[completion.finish_reason], "stop_sequence": completion.stop}


def _block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": arguments}


def _usage(completion: Completion) -> Json:
    """Here the cached tokens are not among the input tokens."""
    usage = completion.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _event(kind: str, **fields: Any) -> bytes:
    return event({"type": kind, **fields}, kind)
