"""`/api/chat`."""

from __future__ import annotations

import asyncio
import bisect
import json
from collections.abc import Sequence

from fastapi import Response
from pydantic import Field

from infer import Tokenizer, ToolCall
from infer.serving import PromptTooLong, well_formed
from infer_ollama.routes.replies import ReplyBody, ReplyWriter, content_of, load_or_unload
from infer_ollama.routes.wire import NDJSON, Stopwatch, error_body
from infer_server.api import (
    ApiRequest,
    CurrentRequest,
    Delta,
    GenerationGroup,
    Ignored,
    Items,
    Json,
    JsonObject,
    Router,
    Runner,
    new_id,
    tool,
    tool_call,
)

router = Router(error_format=error_body)

_REPLY_SHARE = 4
"""A chat that is truncated leaves one part in so many of the context to the reply."""


class CalledFunction(JsonObject):
    """The name and the arguments of a tool call."""

    name: str
    arguments: Json | str = Field({})
    index: Ignored = None


class Call(JsonObject):
    """A tool call that the assistant made earlier in the chat."""

    function: CalledFunction
    id: str | None = None
    type: Ignored = None


class Message(JsonObject):
    """One message of the chat, of any role."""

    role: str
    content: str = ""
    thinking: str = ""
    images: Items[str] = Field([])
    tool_calls: Items[Call] = Field([])
    tool_name: str = ""
    name: str = ""
    tool_call_id: str = ""

    def for_model(self) -> Json:
        calls = [tool_call(each.id, each.function.name, each.function.arguments) for each in self.tool_calls]
        optional = {
            "reasoning_content": self.thinking,
            "tool_calls": calls,
            "name": self.tool_name or self.name,
            "tool_call_id": self.tool_call_id,
        }
        message = {"role": self.role.lower(), "content": content_of(self.content, self.images)}
        return message | {name: value for name, value in optional.items() if value}


class Function(JsonObject):
    """A function that the model may call, with the schema of its parameters."""

    name: str
    description: str = ""
    parameters: Json = Field({})
    strict: bool = False

    def for_model(self) -> Json:
        """Clients in Go send a type that was not set as an empty one, and no properties as null."""
        given = self.parameters
        schema = given | {"type": given.get("type") or "object", "properties": given.get("properties") or {}}
        return tool(self.name, self.description, schema, self.strict)


class Tool(JsonObject):
    """An entry of `tools`. Ollama has only functions, whatever the type says."""

    function: Function
    type: Ignored = None


class ChatBody(ReplyBody):
    """The body of `/api/chat`."""

    messages: Items[Message] = Field([])
    tools: Items[Tool] = Field([])

    def chat(self) -> list[Json]:
        """As in Ollama, a reply at the end of the chat is continued."""
        *earlier, last = (message.for_model() for message in self.messages)
        return [*earlier, last | {"prefix": True} if last["role"] == "assistant" else last]


@router.post("/api/chat")
async def chat(request: CurrentRequest) -> Response:
    stopwatch = Stopwatch()
    body = await request.read(ChatBody)
    if not body.messages:
        return await load_or_unload(request, body, {"message": {"role": "assistant", "content": ""}})
    runner = await request.lease(body.model)
    stopwatch.mark_loaded()
    writer = ChatWriter(body, runner, stopwatch)
    preparing = _prepare(request, body, runner)
    return await request.respond(runner, preparing, writer, stream=body.stream, stream_type=NDJSON)


async def _prepare(request: ApiRequest, body: ChatBody, runner: Runner) -> GenerationGroup:
    messages = body.chat()
    tools = [each.function.for_model() for each in body.tools] or None
    variables = body.template_variables()
    if body.truncate:
        room = runner.context - runner.context // _REPLY_SHARE
        messages = await asyncio.to_thread(
            _latest_turns, messages, runner.tokenizer, variables | {"tools": tools}, room
        )
    options = body.generation_options(request, runner, tools=tools, template_variables=variables)
    return await request.prepare(runner, [messages], [options])


def _latest_turns(messages: Sequence[Json], tokenizer: Tokenizer, variables: Json, room: int) -> list[Json]:
    """The system messages, and as many of the latest turns as have their text fit in `room` tokens, or else the last.

    A turn starts with a message of the user's, so no tool result loses its call.
    """

    def from_message(start: int) -> list[Json]:
        return [each for index, each in enumerate(messages) if index >= start or each["role"] == "system"]

    def fits(start: int) -> bool:
        texts = [each | {"content": each["content"][-1:]} for each in from_message(start)]
        try:
            return len(tokenizer.chat_prompt(texts, variables, room).ids) <= room
        except PromptTooLong:
            return False

    if fits(0):
        return list(messages)
    starts = [0, *(index for index, each in enumerate(messages) if each["role"] == "user")]
    return from_message(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)])


class ChatWriter(ReplyWriter):
    """Writes a reply as a message of the assistant's."""

    _calls = 0
    """How many tool calls have been written."""

    def fields_of(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text}
        if delta.reasoning:
            message["thinking"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = list(map(self._next_call, delta.tool_calls))
        return {"message": message}

    def _next_call(self, call: ToolCall) -> Json:
        function = {"index": self._calls, "name": call.name, "arguments": well_formed(json.loads(call.arguments))}
        self._calls += 1
        return {"id": new_id("call_"), "function": function}
