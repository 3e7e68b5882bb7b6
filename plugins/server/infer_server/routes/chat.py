"""OpenAI's chat completions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from infer import Completion, Logprob, ToolCall
from infer.text.reply import Delta
from infer_server.bodies import Cacheable, Detail, Items, Shape, Some, Unused, or_text
from infer_server.exchange import Current, new_id
from infer_server.problems import Json, Problem
from infer_server.routes import conversation
from infer_server.routes.choices import ChoicesBody, ChoicesWriter, Effort, Hosting, Refusal, finite
from infer_server.service import Runner

router = APIRouter()


class TextPart(Cacheable):
    type: Literal["text"]
    text: str

    def plain(self) -> Json:
        return conversation.text_part(self.text)


class ImageUrl(Shape):
    url: str
    detail: Detail = "auto"


class ImagePart(Cacheable):
    type: Literal["image_url"]
    image_url: ImageUrl | str

    def plain(self) -> Json:
        return conversation.image_part(self.image_url if isinstance(self.image_url, str) else self.image_url.url)


Parts = Annotated[Items[Annotated[TextPart | ImagePart | Refusal, Field(discriminator="type")]], or_text("text")]


class CalledFunction(Shape):
    name: str
    arguments: str
    parsed_arguments: Unused = None


class Call(Shape):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: Unused = None


class Message(Cacheable):
    role: str
    content: Parts | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Items[Call] = Field([])
    tool_call_id: str | None = None
    prefix: bool | None = None
    # Clients send back the messages that they were given, with whatever their library has added.
    annotations: Unused = None
    parsed: Unused = None
    provider_specific_fields: Unused = None

    def plain(self) -> Json:
        kept = {"role", "name", "reasoning_content", "reasoning", "thinking", "tool_call_id", "prefix"}
        message = self.model_dump(include=kept, exclude_none=True)
        if self.content is not None:
            message["content"] = [part.plain() for part in self.content]
        if self.refusal:
            message.setdefault("content", []).append(conversation.text_part(self.refusal))
        calls = [
            conversation.tool_call(each.id, each.function.name, each.function.arguments) for each in self.tool_calls
        ]
        return message | ({"tool_calls": calls} if calls else {})


class Function(Shape):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Cacheable):
    type: Literal["function"]
    function: Function

    def plain(self) -> Json:
        return conversation.tool(**dict(self.function))


class AllowedTools(Shape):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class AllowedChoice(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatBody(ChoicesBody, Hosting):
    messages: Some[Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=64)
    tools: Items[Tool] = Field([])
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = Field({})
    modalities: Items[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    metadata: Unused = None
    prediction: Unused = None

    def tool_options(self) -> Json:
        tools, choice = [tool.plain() for tool in self.tools], self.tool_choice
        if isinstance(choice, AllowedChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return {"tools": conversation.allowed(tools, names) or None, "tool_choice": choice.allowed_tools.mode}
        return {"tools": tools or None, "tool_choice": choice.plain() if isinstance(choice, Tool) else choice}


@router.post("/v1/chat/completions")
async def chat(exchange: Current) -> Response:
    body = exchange.read(ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise Problem(400, "top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
    options = body.options_of_choices(
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        **body.tool_options(),
        parallel_tool_calls=body.parallel_tool_calls,
        template_variables=conversation.effort_variables(body.reasoning_effort) | body.chat_template_kwargs,
    )
    runner = await exchange.lease(body.model, body.n)
    run = await exchange.prepare_chat(runner, [message.plain() for message in body.messages], options)
    return await exchange.answer(runner, run, ChatWriter(body, runner), stream=body.stream)


class ChatWriter(ChoicesWriter):
    prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, runner: Runner) -> None:
        super().__init__(body, runner, body.n)
        self._with_logprobs, self._calls = body.logprobs, Counter[int]()

    def choice(self, index: int, completion: Completion) -> Json:
        message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
        if completion.reasoning:
            message["reasoning_content"] = completion.reasoning
        if completion.tool_calls:
            message |= {"content": completion.text or None, "tool_calls": list(map(_call, completion.tool_calls))}
        return {"message": message, "logprobs": self._logprobs(completion.logprobs) if self._with_logprobs else None}

    def opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def piece(self, index: int, delta: Delta) -> Json:
        piece: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            piece["reasoning_content"] = delta.reasoning
        if calls := delta.tool_calls:
            piece["tool_calls"] = [{"index": n, **_call(call)} for n, call in enumerate(calls, self._calls[index])]
            self._calls[index] += len(calls)
        return {"delta": piece, "logprobs": self._logprobs(delta.logprobs) if delta.logprobs else None}

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        content = [
            self._token(each.token, each.logprob) | {"top_logprobs": [self._token(*rival) for rival in each.top]}
            for each in logprobs
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": self.name_of(token), "logprob": finite(logprob), "bytes": list(data)}


def _call(call: ToolCall) -> Json:
    return conversation.tool_call(new_id("call_"), call.name, call.arguments)
