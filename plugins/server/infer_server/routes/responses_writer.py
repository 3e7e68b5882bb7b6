"""OpenAI's responses API: its responses and their events."""

from __future__ import annotations

import itertools
import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from infer.serving import Delta, PartialCall
from infer_server.errors import ApiError, ContextOverflow, Json
from infer_server.protocols import GenerationGroup, Reply
from infer_server.request import new_id, sse_event
from infer_server.routes import conversation
from infer_server.routes.response_tools import CUSTOM_INPUT, ToolSet

_TEXT = "output_text"
_REASONING = "reasoning_text"
_ARGUMENTS = "function_call_arguments"
_INPUT = "custom_tool_call_input"
"""These are the kinds of content that an item can have, as the names of its events spell them."""

_INPUT_START = f'{{"{CUSTOM_INPUT}": "'
_IN_A_STRING = re.compile(r'(?:[^"\\]++|\\.)*+')


class ResponsesWriter:
    """Writes one response, or its events. Its output is a list of items, of which only the last can be open."""

    def __init__(
        self,
        model: str,
        echoed: Json,
        tool_set: ToolSet,
        save: Callable[[Json], bool] | None,
        *,
        encodes_reasoning: bool,
    ) -> None:
        """`save` gets the finished response before the client does, and says whether it has been stored.

        `encodes_reasoning` gives reasoning as `encrypted_content` too, for clients that send back only that.
        """
        self._save = save
        self._common = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
        self._common |= {**echoed, "store": save is not None, "service_tier": "default"}
        self._common |= dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        self._toolbox = tool_set
        self._encodes_reasoning = encodes_reasoning
        self._sequence_numbers = itertools.count()
        self._has_started = False
        self._items: list[Json] = []
        self._open_kind = ""
        """The kind of the open item, or the empty string if none is open."""
        self._pieces: list[str] = []
        self._input = _CustomInput()

    def full_response(self, replies: Sequence[Reply]) -> Json:
        """The response that a stream of this reply would end with."""
        (reply,) = replies
        calls = tuple(PartialCall(call.name, call.arguments) for call in reply.tool_calls)
        delta = Delta(reply.text, reply.reasoning, reply.tool_calls, partial_calls=calls)
        for _ in itertools.chain(self.add(0, delta), self._end_item(_status(reply))):
            pass
        return self._finished(reply)

    def start(self, group: GenerationGroup) -> Iterator[bytes]:
        return self.keep_alive()

    def keep_alive(self) -> Iterator[bytes]:
        """Codex does not count a comment as a sign of life."""
        if not self._has_started:
            self._has_started = True
            yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def add(self, index: int, delta: Delta) -> Iterator[bytes]:
        for kind, text in ((_REASONING, delta.reasoning), (_TEXT, delta.text)):
            if text:
                if self._open_kind != kind:
                    yield from self._begin_item(kind, _item(kind))
                    yield self._part_event("content_part.added", part=_part(kind, ""))
                self._pieces.append(text)
                yield self._part_event(f"{kind}.delta", delta=text, logprobs=[])
        for call in delta.partial_calls:
            if call.name:
                yield from self._begin_call(call.name)
            self._pieces.append(call.arguments)
            piece = call.arguments if self._open_kind == _ARGUMENTS else self._input.push(call.arguments)
            if piece:
                yield self._item_event(f"{self._open_kind}.delta", delta=piece)

    def finish(self, index: int, reply: Reply) -> Iterator[bytes]:
        yield from self._end_item(_status(reply))
        yield self._event(_status(reply), response=self._finished(reply))

    def fail(self, error: ApiError) -> Iterator[bytes]:
        if not self._has_started:
            yield from self.keep_alive()
        yield from self._end_item("incomplete")
        code = "invalid_prompt" if error.status < 500 else "server_error"
        failure = {"code": error.code if isinstance(error, ContextOverflow) else code, "message": error.message}
        yield self._event("failed", response=self._response("failed", error=failure, store=False))

    def _begin_call(self, name: str) -> Iterator[bytes]:
        target = self._toolbox.targets[name]
        item = {"call_id": new_id("call_"), "name": target.name, "status": "in_progress"}
        if target.namespace:
            item["namespace"] = target.namespace
        if target.is_custom:
            yield from self._begin_item(_INPUT, {"type": "custom_tool_call", "id": new_id("ctc_"), **item, "input": ""})
            self._input = _CustomInput()
        else:
            yield from self._begin_item(
                _ARGUMENTS, {"type": "function_call", "id": new_id("fc_"), **item, "arguments": ""}
            )

    def _begin_item(self, kind: str, item: Json) -> Iterator[bytes]:
        yield from self._end_item("completed")
        self._items.append(item)
        self._open_kind = kind
        self._pieces = []
        yield self._item_event("output_item.added", item=item)

    def _end_item(self, status: str) -> Iterator[bytes]:
        """Close the open item. `status` applies to text only: a call is complete if its arguments are."""
        kind = self._open_kind
        text = "".join(self._pieces)
        self._open_kind = ""
        if kind in (_TEXT, _REASONING):
            yield self._part_event(f"{kind}.done", text=text, logprobs=[])
            yield self._part_event("content_part.done", part=_part(kind, text))
            if kind == _REASONING and self._encodes_reasoning:
                self._items[-1]["encrypted_content"] = conversation.encode_reasoning(text)
            yield self._item_done(content=[_part(kind, text)], status=status)
        elif kind == _ARGUMENTS:
            yield self._item_event(f"{kind}.done", name=self._items[-1]["name"], arguments=text)
            yield self._item_done(arguments=text, status="incomplete" if _parsed(text) is None else "completed")
        elif kind == _INPUT:
            yield from self._end_custom_call(text)

    def _end_custom_call(self, text: str) -> Iterator[bytes]:
        """Half an input would look whole, so a call that has broken off is never reported as done."""
        arguments = _parsed(text)
        if arguments is None:
            self._items[-1]["status"] = "incomplete"
            return
        value = arguments.get(CUSTOM_INPUT, next(iter(arguments.values())) if len(arguments) == 1 else arguments)
        tool_input = value if isinstance(value, str) else conversation.as_json(value)
        if not self._input.has_begun:
            yield self._item_event(f"{_INPUT}.delta", delta=tool_input)
        yield self._item_event(f"{_INPUT}.done", input=tool_input)
        yield self._item_done(input=tool_input, status="completed")

    def _item_done(self, **fields: Any) -> bytes:
        self._items[-1] |= fields
        return self._item_event("output_item.done", item=self._items[-1])

    def _finished(self, reply: Reply) -> Json:
        usage = {
            "input_tokens": reply.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.usage.prompt_tokens + reply.usage.completion_tokens,
        }
        ending: Json = {"completed_at": int(time.time())}
        if reply.finish_reason == "length":
            ending = {"incomplete_details": {"reason": "max_output_tokens"}}
        sampling = {"temperature": reply.temperature, "top_p": reply.top_p}
        response = self._response(_status(reply), usage=usage, **sampling, **ending)
        return response | {"store": self._save is not None and self._save(response)}

    def _response(self, status: str, **fields: Any) -> Json:
        return {**self._common, "status": status, "output": self._items, **fields}

    def _part_event(self, kind: str, **fields: Any) -> bytes:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> bytes:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        name = f"response.{kind}"
        return sse_event({"type": name, "sequence_number": next(self._sequence_numbers), **fields}, name)


class _CustomInput:
    """Takes the text of a custom call out of its arguments as they come. No piece of those ends inside an escape."""

    def __init__(self) -> None:
        self._start = ""
        self.has_begun = False
        self._has_ended = False

    def push(self, arguments: str) -> str:
        if not self.has_begun and not self._has_ended:
            self._start += arguments
            self.has_begun = self._start.startswith(_INPUT_START)
            self._has_ended = not self.has_begun and not _INPUT_START.startswith(self._start)
            arguments = self._start.removeprefix(_INPUT_START)
        if self._has_ended or not self.has_begun:
            return ""
        inside = _IN_A_STRING.findall(arguments)[0]
        self._has_ended = inside != arguments
        return str(json.loads(f'"{inside}"'))


def _parsed(arguments: str) -> Json | None:
    try:
        return dict(json.loads(arguments))
    except ValueError:
        return None


def _status(reply: Reply) -> str:
    return "incomplete" if reply.finish_reason == "length" else "completed"


def _item(kind: str) -> Json:
    if kind == _TEXT:
        return {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": [], "status": "in_progress"}
    return {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": [], "status": "in_progress"}


def _part(kind: str, text: str) -> Json:
    return {"type": kind, "text": text, **({"annotations": [], "logprobs": []} if kind == _TEXT else {})}
