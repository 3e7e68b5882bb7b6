"""OpenAI's responses: what is answered."""

from __future__ import annotations

import itertools
import json
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

from infer.text.reply import Delta, PartialCall
from infer_server.exchange import event, new_id
from infer_server.problems import ContextOverflow, Json, Problem
from infer_server.routes import conversation
from infer_server.routes.response_tools import CUSTOM_INPUT, Toolbox
from infer_server.service import Reply, Run

_TEXT = "output_text"
_REASONING = "reasoning_text"
_ARGUMENTS = "function_call_arguments"
_INPUT = "custom_tool_call_input"
"""What an item is made of, as the names of its events have it."""

_INPUT_START = f'{{"{CUSTOM_INPUT}": "'
_IN_A_STRING = re.compile(r'(?:[^"\\]++|\\.)*+')


class ResponseWriter:
    """The output is a list of items, of which only the last can be open."""

    def __init__(self, model: str, echoed: Json, toolbox: Toolbox, *, packs_reasoning: bool) -> None:
        """`packs_reasoning` gives reasoning as `encrypted_content` too, for clients that send back only that."""
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= {**echoed, "store": False, "service_tier": "default"}
        self._head |= dict.fromkeys(("error", "incomplete_details", "previous_response_id", "completed_at", "usage"))
        self._toolbox = toolbox
        self._packs_reasoning = packs_reasoning
        self._numbers = itertools.count()
        self._has_started = False
        self._items: list[Json] = []
        self._open = ""
        """What the open item is made of."""
        self._pieces: list[str] = []
        self._input = _CustomInput()

    def whole(self, replies: Sequence[Reply]) -> Json:
        """It is what a stream would end with."""
        (reply,) = replies
        calls = tuple(PartialCall(call.name, call.arguments) for call in reply.tool_calls)
        delta = Delta(reply.text, reply.reasoning, reply.tool_calls, partial_calls=calls)
        for _ in itertools.chain(self.add(0, delta), self._end(_status(reply))):
            pass
        return self._finished(reply)

    def start(self, run: Run) -> Iterator[bytes]:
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
                if self._open != kind:
                    yield from self._begin(kind, _item(kind))
                    yield self._about_part("content_part.added", part=_part(kind, ""))
                self._pieces.append(text)
                yield self._about_part(f"{kind}.delta", delta=text, logprobs=[])
        for call in delta.partial_calls:
            if call.name:
                yield from self._begin_call(call.name)
            self._pieces.append(call.arguments)
            piece = call.arguments if self._open == _ARGUMENTS else self._input.more(call.arguments)
            if piece:
                yield self._about_item(f"{self._open}.delta", delta=piece)

    def finish(self, index: int, reply: Reply) -> Iterator[bytes]:
        yield from self._end(_status(reply))
        yield self._event(_status(reply), response=self._finished(reply))

    def fail(self, problem: Problem) -> Iterator[bytes]:
        if not self._has_started:
            yield from self.keep_alive()
        yield from self._end("incomplete")
        code = "invalid_prompt" if problem.status < 500 else "server_error"
        error = {"code": problem.code if isinstance(problem, ContextOverflow) else code, "message": problem.message}
        yield self._event("failed", response=self._response("failed", error=error))

    def _begin_call(self, name: str) -> Iterator[bytes]:
        target = self._toolbox.targets[name]
        item = {"call_id": new_id("call_"), "name": target.name, "status": "in_progress"}
        if target.namespace:
            item["namespace"] = target.namespace
        if target.is_custom:
            yield from self._begin(_INPUT, {"type": "custom_tool_call", "id": new_id("ctc_"), **item, "input": ""})
            self._input = _CustomInput()
        else:
            yield from self._begin(_ARGUMENTS, {"type": "function_call", "id": new_id("fc_"), **item, "arguments": ""})

    def _begin(self, kind: str, item: Json) -> Iterator[bytes]:
        yield from self._end("completed")
        self._items.append(item)
        self._open = kind
        self._pieces = []
        yield self._about_item("output_item.added", item=item)

    def _end(self, status: str) -> Iterator[bytes]:
        """`status` is that of text. A call is complete if its arguments are."""
        kind, text = self._open, "".join(self._pieces)
        self._open = ""
        if kind in (_TEXT, _REASONING):
            yield self._about_part(f"{kind}.done", text=text, logprobs=[])
            yield self._about_part("content_part.done", part=_part(kind, text))
            if kind == _REASONING and self._packs_reasoning:
                self._items[-1]["encrypted_content"] = conversation.packed(text)
            yield self._done(content=[_part(kind, text)], status=status)
        elif kind == _ARGUMENTS:
            yield self._about_item(f"{kind}.done", name=self._items[-1]["name"], arguments=text)
            yield self._done(arguments=text, status="incomplete" if _parsed(text) is None else "completed")
        elif kind == _INPUT:
            yield from self._end_custom_call(text)

    def _end_custom_call(self, text: str) -> Iterator[bytes]:
        """Half an input would look whole, so a call that has broken off is never reported as done."""
        arguments = _parsed(text)
        if arguments is None:
            self._items[-1]["status"] = "incomplete"
            return
        value = arguments.get(CUSTOM_INPUT, next(iter(arguments.values())) if len(arguments) == 1 else arguments)
        whole = value if isinstance(value, str) else conversation.as_text(value)
        if not self._input.has_begun:
            yield self._about_item(f"{_INPUT}.delta", delta=whole)
        yield self._about_item(f"{_INPUT}.done", input=whole)
        yield self._done(input=whole, status="completed")

    def _done(self, **fields: Any) -> bytes:
        self._items[-1] |= fields
        return self._about_item("output_item.done", item=self._items[-1])

    def _finished(self, reply: Reply) -> Json:
        read, written = reply.usage.prompt_tokens, reply.usage.completion_tokens
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": reply.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": read + written,
        }
        ending: Json = {"completed_at": int(time.time())}
        if reply.finish_reason == "length":
            ending = {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response(_status(reply), usage=usage, temperature=reply.temperature, top_p=reply.top_p, **ending)

    def _response(self, status: str, **fields: Any) -> Json:
        return {**self._head, "status": status, "output": self._items, **fields}

    def _about_part(self, kind: str, **fields: Any) -> bytes:
        return self._about_item(kind, content_index=0, **fields)

    def _about_item(self, kind: str, **fields: Any) -> bytes:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._numbers), **fields}, name)


class _CustomInput:
    """Takes the text of a custom call out of its arguments as they come. No piece of those ends inside an escape."""

    def __init__(self) -> None:
        self._start = ""
        self.has_begun = False
        self._has_ended = False

    def more(self, arguments: str) -> str:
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
