"""OpenAI's responses: what is answered."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from infer import Completion, ToolCall
from infer.text.reply import Delta
from infer_server.exchange import event, new_id
from infer_server.problems import Json, Problem
from infer_server.service import Runner

_TEXT, _REASONING = "output_text", "reasoning_text"


class ResponseWriter:
    """The output is a list of items. Only the last can be open, and `_open` is then the type of its one part."""

    def __init__(self, runner: Runner, echoed: Json) -> None:
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": runner.name}
        self._head |= {**echoed, "store": False, "error": None, "incomplete_details": None}
        self._tokenizer, self._numbers = runner.tokenizer, itertools.count()
        self._items, self._open, self._pieces = list[Json](), "", list[str]()

    def whole(self, completions: Sequence[Completion]) -> Json:
        (completion,) = completions
        texts = ((_REASONING, completion.reasoning), (_TEXT, completion.text))
        self._items = [_item(kind) | {"content": [_part(kind, text)]} for kind, text in texts if text]
        self._items += map(_call, completion.tool_calls)
        for item in self._items:
            is_cut = item is self._items[-1] and "content" in item
            item["status"] = _status(completion) if is_cut else "completed"
        return self._finished(completion)

    def start(self) -> Iterator[bytes]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def add(self, index: int, delta: Delta) -> Iterator[bytes]:
        for kind, text in ((_REASONING, delta.reasoning), (_TEXT, delta.text)):
            if text:
                if self._open != kind:
                    yield from self._begin(_item(kind))
                    yield self._about_part("content_part.added", part=_part(kind, ""))
                    self._open, self._pieces = kind, []
                self._pieces.append(text)
                yield self._about_part(f"{kind}.delta", delta=text, logprobs=[])
        for call in delta.tool_calls:
            yield from self._begin(_call(call) | {"arguments": ""})
            yield self._about_item("function_call_arguments.delta", delta=call.arguments)
            yield self._about_item("function_call_arguments.done", name=call.name, arguments=call.arguments)
            yield self._done(arguments=call.arguments, status="completed")

    def finish(self, index: int, completion: Completion) -> Iterator[bytes]:
        yield from self._end(_status(completion))
        yield self._event(_status(completion), response=self._finished(completion))

    def fail(self, problem: Problem) -> Iterator[bytes]:
        yield from self._end("incomplete")
        error = {"code": "invalid_prompt" if problem.status < 500 else "server_error", "message": problem.message}
        yield self._event("failed", response=self._response("failed", error=error))

    def _begin(self, item: Json) -> Iterator[bytes]:
        yield from self._end("completed")
        self._items.append(item)
        yield self._about_item("output_item.added", item=item)

    def _end(self, status: str) -> Iterator[bytes]:
        if self._open:
            part, self._open = _part(self._open, "".join(self._pieces)), ""
            yield self._about_part(f"{part['type']}.done", text=part["text"], logprobs=[])
            yield self._about_part("content_part.done", part=part)
            yield self._done(content=[part], status=status)

    def _done(self, **fields: Any) -> bytes:
        self._items[-1] |= fields
        return self._about_item("output_item.done", item=self._items[-1])

    def _finished(self, completion: Completion) -> Json:
        read, written = completion.usage.prompt_tokens, completion.usage.completion_tokens
        thought = min(len(self._tokenizer.encode(completion.reasoning)), written)
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": completion.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": thought},
            "total_tokens": read + written,
        }
        details = {"reason": "max_output_tokens"} if completion.finish_reason == "length" else None
        return self._response(_status(completion), usage=usage, incomplete_details=details)

    def _response(self, status: str, **fields: Any) -> Json:
        return {**self._head, "status": status, "output": self._items, **fields}

    def _about_part(self, kind: str, **fields: Any) -> bytes:
        return self._about_item(kind, content_index=0, **fields)

    def _about_item(self, kind: str, **fields: Any) -> bytes:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._numbers), **fields}, name)


def _status(completion: Completion) -> str:
    return "incomplete" if completion.finish_reason == "length" else "completed"


def _item(kind: str) -> Json:
    if kind == _TEXT:
        return {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": [], "status": "in_progress"}
    return {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": [], "status": "in_progress"}


def _part(kind: str, text: str) -> Json:
    return {"type": kind, "text": text, **({"annotations": []} if kind == _TEXT else {})}


def _call(call: ToolCall) -> Json:
    ids = {"id": new_id("fc_"), "call_id": new_id("call_")}
    return {"type": "function_call", **ids, "name": call.name, "arguments": call.arguments, "status": "in_progress"}
