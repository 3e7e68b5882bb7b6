"""OpenAI's chat completions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import Discriminator, Field, Tag

from infer import Logprob, ToolCall
from infer.serving import Delta, PartialCall
from infer_server.bodies import Cacheable, HostedTool, Ignored, Items, JsonObject, NonEmpty, string_as_part
from infer_server.errors import ApiError, Json
from infer_server.protocols import Reply, Runner
from infer_server.request import CurrentRequest, new_id
from infer_server.routes import conversation
from infer_server.routes.choices import ChoicesBody, ChoicesWriter, Effort, HostedServiceFields, Refusal, finite_logprob

router = APIRouter()


class TextPart(Cacheable):
    """A piece of text in a message's content."""

    type: Literal["text"]
    text: str

    def for_model(self) -> Json:
        return conversation.text_part(self.text)


class ImageUrl(JsonObject):
    """Where an image is. Only a data URL is accepted."""

    url: str
    detail: Ignored = None


class ImagePart(Cacheable):
    """An image in a message's content."""

    type: Literal["image_url"]
    image_url: ImageUrl | str

    def for_model(self) -> Json:
        return conversation.image_part(self.image_url if isinstance(self.image_url, str) else self.image_url.url)


Parts = Annotated[Items[Annotated[TextPart | ImagePart | Refusal, Field(discriminator="type")]], string_as_part("text")]


class CalledFunction(JsonObject):
    """The name and the arguments of a tool call."""

    name: str
    arguments: str | Json = ""
    parsed_arguments: Ignored = None


class Call(JsonObject):
    """A tool call that the assistant made earlier in the chat."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: Ignored = None


class Message(Cacheable):
    """One message of the chat, of any role."""

    role: str
    content: Parts | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Items[Call] = Field([])
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None
    prefix: bool | None = None
    # Clients send back the messages that they were given, with whatever their library has added.
    annotations: Ignored = None
    parsed: Ignored = None
    provider_specific_fields: Ignored = None

    def for_model(self) -> Json:
        kept = {"role", "name", "reasoning_content", "reasoning", "thinking", "tool_call_id", "prefix"}
        message = self.model_dump(include=kept, exclude_none=True)
        if self.role == "function":
            message["role"] = "tool"
        if self.content is not None or self.role in ("tool", "function"):
            message["content"] = [part.for_model() for part in self.content or ()]
        if self.refusal:
            message.setdefault("content", []).append(conversation.text_part(self.refusal))
        called = [Call(function=self.function_call)] if self.function_call else self.tool_calls
        calls = [conversation.tool_call(each.id, each.function.name, each.function.arguments) for each in called]
        return message | ({"tool_calls": calls} if calls else {})


class Function(JsonObject):
    """A function that the model may call, with the schema of its parameters."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def for_model(self) -> Json:
        return conversation.tool(self.name, self.description, self.parameters, self.strict)


class Tool(Cacheable):
    """A function in `tools`, or the one that `tool_choice` forces."""

    type: Literal["function"] = "function"
    function: Function


def _kind_of_tool(tool: Any) -> str:
    """A custom tool is the client's own, and is refused here, since a streamed choice has no way to call one."""
    kind = tool.get("type") if isinstance(tool, dict) else None
    return "function" if kind in (None, "function", "custom") else "hosted"


Tools = Items[
    Annotated[Annotated[Tool, Tag("function")] | Annotated[HostedTool, Tag("hosted")], Discriminator(_kind_of_tool)]
]


def function_tools(tools: Sequence[Tool | HostedTool]) -> list[Json]:
    return [tool.function.for_model() for tool in tools if isinstance(tool, Tool)]


class AllowedTools(JsonObject):
    """The tools that the model may call, and whether it must call one."""

    mode: Literal["auto", "required"]
    tools: Items[Tool]


class AllowedChoice(JsonObject):
    """A `tool_choice` that allows only some of the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Reasoning(JsonObject):
    """OpenRouter's way to ask for reasoning."""

    effort: Effort | None = None
    enabled: bool | None = None


class Thinking(JsonObject):
    """DeepSeek's and Anthropic's way to ask for reasoning."""

    type: Literal["enabled", "adaptive", "disabled"]


class ChatBody(ChoicesBody, HostedServiceFields):
    """The body of `/v1/chat/completions`."""

    unsupported = {**ChoicesBody.unsupported, "audio": (), "web_search_options": (), "moderation": (), "echo": (False,)}  # noqa: RUF012

    messages: NonEmpty[Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=64)
    tools: Tools = Field([])
    functions: Items[Function] = Field([])
    function_call: Literal["none", "auto"] | Function | None = None
    tool_choice: Literal["none", "auto", "required", "any"] | Tool | AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | None = None
    think: bool | Effort | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: Json = Field({})
    modalities: Items[Literal["text"]] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    metadata: Any = None
    prediction: Ignored = None

    def users(self) -> list[object]:
        return [*super().users(), self.metadata.get("user_id") if isinstance(self.metadata, dict) else None]

    def chat(self) -> list[Json]:
        *earlier, last = (message.for_model() for message in self.messages)
        if self.continue_final_message and last["role"] == "assistant":
            return [*earlier, last | {"prefix": True}]
        if not self.add_generation_prompt:
            raise ApiError(
                400,
                "add_generation_prompt can be false only where continue_final_message continues a reply.",
                param="add_generation_prompt",
            )
        return [*earlier, last]

    def tool_options(self) -> Json:
        """The generation options for tools. With `functions`, the API's older form, a reply has one call at most."""
        tools = function_tools(self.tools) + [function.for_model() for function in self.functions]
        given = self.tool_choice or self.function_call
        choice: object = "required" if given == "any" else given
        if isinstance(given, AllowedChoice):
            tools = conversation.allowed_tools(tools, [tool.function.name for tool in given.allowed_tools.tools])
            choice = given.allowed_tools.mode
        elif isinstance(given, Tool | Function):
            choice = conversation.tool_named(given.function.name if isinstance(given, Tool) else given.name)
        parallel = False if self.functions else self.parallel_tool_calls
        return {"tools": tools or None, "tool_choice": choice, "parallel_tool_calls": parallel}

    def template_variables(self) -> Json:
        effort = self.reasoning_effort or self.reasoning.effort or (self.think if isinstance(self.think, str) else None)
        switches = (
            self.enable_thinking,
            self.think,
            self.reasoning.enabled,
            self.thinking and self.thinking.type != "disabled",
        )
        thinks = next((switch for switch in switches if isinstance(switch, bool)), None)
        hints = {
            name: value
            for name, value in (("enable_thinking", thinks), ("verbosity", self.verbosity))
            if value is not None
        }
        return conversation.effort_variables(effort) | hints | self.chat_template_kwargs


@router.post("/v1/chat/completions")
async def chat(request: CurrentRequest) -> Response:
    body = await request.read(ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
    runner = await request.lease(body.model, body.n)
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    if body.logprobs:
        if max_tokens is None:
            max_tokens = runner.defaults.options.get("max_tokens")
        max_tokens = body.max_tokens_for_logprobs(
            max_tokens, body.top_logprobs, [0], runner.context, request.config.max_logprobs
        )
    options = body.options_per_choice(
        runner,
        max_tokens=max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        template_variables=body.template_variables(),
        **body.tool_options(),
    )
    writer = ChatWriter(body, runner)
    return await request.respond(runner, request.prepare(runner, [body.chat()], options), writer, stream=body.stream)


class ChatWriter(ChoicesWriter):
    """Writes a chat completion, or the chunks of a streamed one."""

    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, runner: Runner) -> None:
        super().__init__(body, runner, body.n)
        self._with_logprobs = body.logprobs
        self._has_functions = bool(body.functions)
        self._metadata = body.metadata
        self._calls = Counter[int]()
        """How many tool calls each choice has begun."""

    def full_response(self, replies: Sequence[Reply]) -> Json:
        return super().full_response(replies) | ({"metadata": self._metadata} if self._metadata else {})

    def finish_reason(self, reply: Reply) -> str:
        return "function_call" if self._has_functions and reply.finish_reason == "tool_calls" else reply.finish_reason

    def choice(self, index: int, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None, "annotations": []}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            calls = list(map(_call, reply.tool_calls))
            message["content"] = reply.text or None
            message |= {"function_call": calls[0]["function"]} if self._has_functions else {"tool_calls": calls}
        return {"message": message, "logprobs": self._logprobs(reply.logprobs) if self._with_logprobs else None}

    def first_chunk(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def add(self, index: int, delta: Delta) -> Iterator[bytes]:
        """A chunk has a piece of one call at most, which is what clients expect."""
        yield from super().add(index, replace(delta, partial_calls=delta.partial_calls[:1]))
        for call in delta.partial_calls[1:]:
            yield from super().add(index, Delta(partial_calls=(call,)))

    def delta_chunk(self, index: int, delta: Delta) -> Json:
        content: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            content["reasoning_content"] = delta.reasoning
        for partial in delta.partial_calls:
            self._calls[index] += bool(partial.name)
            call = _call(partial) if partial.name else {"function": {"arguments": partial.arguments}}
            numbered = [{"index": self._calls[index] - 1, **call}]
            content |= {"function_call": call["function"]} if self._has_functions else {"tool_calls": numbered}
        return {"delta": content, "logprobs": self._logprobs(delta.logprobs) if delta.logprobs else None}

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        content = [
            self._token(each.token, each.logprob) | {"top_logprobs": [self._token(*top) for top in each.top]}
            for each in logprobs
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": self.token_name(token), "logprob": finite_logprob(logprob), "bytes": list(data)}


def _call(call: ToolCall | PartialCall) -> Json:
    return conversation.tool_call(new_id("call_"), call.name, call.arguments)
