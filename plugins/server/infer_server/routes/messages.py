"""Anthropic's messages API: its requests and routes."""

from __future__ import annotations

import asyncio
from itertools import groupby
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from infer.serving import PromptTooLong
from infer_server.bodies import GenerationBody, Ignored, Items, JsonObject, NonEmpty, Stops, string_as_part
from infer_server.errors import ApiError, Json
from infer_server.protocols import GenerationGroup, Runner
from infer_server.request import ApiRequest, CurrentRequest, json_response
from infer_server.routes import conversation
from infer_server.routes.context_edits import ContextManagement
from infer_server.routes.message_blocks import AnyTool, Effort, Message, TextBlock, Tool, ToolChange, turn_messages
from infer_server.routes.messages_writer import MessageWriter

router = APIRouter()


class ToolChoice(JsonObject):
    """Whether the model may, must or must not call a tool, and which one."""

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_model(self) -> str | Json:
        return conversation.tool_named(self.name) if self.type == "tool" else self.type.replace("any", "required")


class Thinking(JsonObject):
    """Whether the model reasons, and whether the client is shown that."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str = "summarized"


class Format(JsonObject):
    """A JSON schema that the reply must follow."""

    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(JsonObject):
    """The reply's format and the reasoning effort."""

    format: Format | None = None
    effort: Effort | None = None


class CountBody(GenerationBody):
    """The body of `/v1/messages/count_tokens`. It is that of `/v1/messages`, except that `max_tokens` is optional."""

    unsupported = {  # noqa: RUF012
        **GenerationBody.unsupported,
        **dict.fromkeys(("container", "thread", "compaction", "resumption"), ()),
    }

    messages: NonEmpty[Message]
    system: Annotated[Items[TextBlock], string_as_part("text")] = Field([])
    max_tokens: int = 0
    stop_sequences: Stops | None = None
    tools: Items[AnyTool] = Field([])
    tool_choice: ToolChoice | None = None
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    context_management: ContextManagement | None = None
    metadata: dict[str, Any] = Field({})
    chat_template_kwargs: Json = Field({})
    cache_control: Ignored = None
    diagnostics: Ignored = None
    inference_geo: Ignored = None
    service_tier: Ignored = None
    speed: Ignored = None

    def users(self) -> list[object]:
        return [*super().users(), self.metadata.get("user_id")]

    def chat(self) -> list[Json]:
        """Messages of one role that follow each other are one turn. A last one of the assistant's is continued."""
        chat: list[Json] = []
        system = Message(role="system", content=[block for block in self.system if block.text])
        last_question = max((index for index, each in enumerate(self.messages) if each.role == "user"), default=0)
        shown = (each for index, each in enumerate(self.messages) if each.clear_at == "never" or index > last_question)
        for role, messages in groupby([system, *shown], lambda message: message.role):
            chat += turn_messages(role, [block for message in messages for block in message.content])
        if chat and chat[-1]["role"] == "assistant" and "tool_calls" not in chat[-1]:
            self._check_prefill()
            chat[-1]["prefix"] = True
        return chat

    def _check_prefill(self) -> None:
        """A format and a forced call would each have to start the reply, which has begun."""
        obstacles = {
            "a format": self._format or self.json_schema is not None or self.regex is not None,
            "a forced tool_choice": self.tool_choice and self.tool_choice.type in ("any", "tool"),
        }
        for name, is_present in obstacles.items():
            if is_present:
                message = f"an assistant's message cannot be continued with {name}. End with a user's message."
                raise ApiError(400, message, param="messages")

    @property
    def _format(self) -> Format | None:
        return self.output_config.format or self.output_format

    def chat_options(self, chat: list[Json]) -> Json:
        choice = self.tool_choice
        return self.options(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            json_schema=self._format and self._format.schema_,
            tools=self._offered_tools() or None,
            tool_choice=choice and choice.for_model(),
            parallel_tool_calls=choice and not choice.disable_parallel_tool_use,
            template_variables=self._template_variables(chat) | self.chat_template_kwargs,
        )

    def _template_variables(self, chat: list[Json]) -> Json:
        """A system message may change the effort. A reply that has begun with text has no reasoning to come."""
        efforts = [self.output_config.effort, *(message.output_config.effort for message in self.messages)]
        hints = {
            "reasoning_effort": next(filter(None, reversed(efforts)), None),
            "thinking_budget": self.thinking.budget_tokens,
        }
        thinks = self.thinking.type != "disabled"
        if chat and chat[-1].get("prefix") and (chat[-1]["content"] or "reasoning_content" in chat[-1]):
            thinks = "reasoning_content" in chat[-1]
        return {name: value for name, value in hints.items() if value is not None} | {"enable_thinking": thinks}

    def _offered_tools(self) -> list[Json]:
        """The request's tools, with the changes that its system messages make."""
        tools = [tool for tool in self.tools if isinstance(tool, Tool)]
        withdrawn = set()
        for change in (block for message in self.messages for block in message.content):
            if not isinstance(change, ToolChange):
                continue
            name = change.tool.name
            if isinstance(change.tool.definition, Tool):
                name = change.tool.definition.name
                tools = [*(tool for tool in tools if tool.name != name), change.tool.definition]
            if change.type == "tool_removal":
                withdrawn.add(name)
            else:
                withdrawn.discard(name)
        return [tool.for_model() for tool in tools if tool.name not in withdrawn]


class MessagesBody(CountBody):
    """The body of `/v1/messages`."""

    max_tokens: int = Field()


@router.post("/v1/messages")
async def create(request: CurrentRequest) -> Response:
    body = await request.read(MessagesBody)
    runner = await request.lease(body.model)
    chat = body.chat()
    edits = await _edit(body, chat, runner)
    writer = MessageWriter(runner.name, body.max_tokens, edits, shows_thinking=body.thinking.display != "omitted")
    return await request.respond(runner, _prepare(request, body, chat, runner), writer, stream=body.stream)


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: CurrentRequest) -> Response:
    body = await request.read(CountBody)
    runner = await request.lease(body.model)
    chat = body.chat()
    await _edit(body, chat, runner)
    try:
        (count,) = (await request.prepare(runner, [chat], [body.chat_options(chat)])).prompt_tokens
    except PromptTooLong as error:  # Clients count in order to find that out.
        count = error.tokens
    return json_response({"input_tokens": count})


async def _edit(body: CountBody, chat: list[Json], runner: Runner) -> list[Json] | None:
    """Makes the edits that the request asks for, and returns the report of them."""
    if body.context_management is None:
        return None
    return await asyncio.to_thread(body.context_management.apply, chat, runner.tokenizer)


async def _prepare(request: ApiRequest, body: CountBody, chat: list[Json], runner: Runner) -> GenerationGroup:
    group = await request.prepare(runner, [chat], [body.chat_options(chat)])
    if body.context_management:
        body.context_management.refuse_due_edits(chat, group.prompt_tokens[0])
    return group
