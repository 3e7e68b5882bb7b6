"""Anthropic's messages: what is asked."""

from __future__ import annotations

import asyncio
from itertools import groupby
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from infer.errors import PromptTooLong
from infer_server.bodies import Items, Sampled, Shape, Some, Stops, Unused, or_text
from infer_server.exchange import Current, Exchange, json_response
from infer_server.problems import Json, Problem
from infer_server.routes import conversation
from infer_server.routes.context_edits import ContextManagement
from infer_server.routes.message_blocks import AnyTool, Effort, Message, TextBlock, Tool, ToolChange, turn
from infer_server.routes.messages_writer import MessageWriter
from infer_server.service import Run, Runner

router = APIRouter()


class ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def plain(self) -> str | Json:
        return conversation.tool_named(self.name) if self.type == "tool" else self.type.replace("any", "required")


class Thinking(Shape):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str = "summarized"


class Format(Shape):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Shape):
    format: Format | None = None
    effort: Effort | None = None


class CountBody(Sampled):
    unsupported = {**Sampled.unsupported, **dict.fromkeys(("container", "thread", "compaction", "resumption"), ())}  # noqa: RUF012

    messages: Some[Message]
    system: Annotated[Items[TextBlock], or_text("text")] = Field([])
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
    cache_control: Unused = None
    diagnostics: Unused = None
    inference_geo: Unused = None
    service_tier: Unused = None
    speed: Unused = None

    def users(self) -> list[object]:
        return [*super().users(), self.metadata.get("user_id")]

    def chat(self) -> list[Json]:
        """Messages of one role that follow each other are one turn. A last one of the assistant's is continued."""
        chat: list[Json] = []
        system = Message(role="system", content=[block for block in self.system if block.text])
        last_question = max((index for index, each in enumerate(self.messages) if each.role == "user"), default=0)
        shown = (each for index, each in enumerate(self.messages) if each.clear_at == "never" or index > last_question)
        for role, run in groupby([system, *shown], lambda message: message.role):
            chat += turn(role, [block for message in run for block in message.content])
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
        if name := next((name for name, is_there in obstacles.items() if is_there), None):
            message = f"an assistant's message cannot be continued with {name}. End with a user's message."
            raise Problem(400, message, param="messages")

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
            tool_choice=choice and choice.plain(),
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
        """Those of the request, with the changes that its system messages make."""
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
        return [tool.plain() for tool in tools if tool.name not in withdrawn]


class MessagesBody(CountBody):
    max_tokens: int = Field()


@router.post("/v1/messages")
async def create(exchange: Current) -> Response:
    body = await exchange.read(MessagesBody)
    runner = await exchange.lease(body.model)
    chat = body.chat()
    edits = await _edit(body, chat, runner)
    writer = MessageWriter(runner.name, body.max_tokens, edits, shows_thinking=body.thinking.display != "omitted")
    return await exchange.answer(runner, _prepare(exchange, body, chat, runner), writer, stream=body.stream)


@router.post("/v1/messages/count_tokens")
async def count_tokens(exchange: Current) -> Response:
    body = await exchange.read(CountBody)
    runner = await exchange.lease(body.model)
    chat = body.chat()
    await _edit(body, chat, runner)
    try:
        (count,) = (await exchange.prepare_chat(runner, chat, [body.chat_options(chat)])).prompt_tokens
    except PromptTooLong as error:  # Clients count in order to find that out.
        count = error.tokens
    return json_response({"input_tokens": count})


async def _edit(body: CountBody, chat: list[Json], runner: Runner) -> list[Json] | None:
    """Makes the edits that the request asks for, and returns the report of them."""
    if body.context_management is None:
        return None
    return await asyncio.to_thread(body.context_management.apply, chat, runner.tokenizer)


async def _prepare(exchange: Exchange, body: CountBody, chat: list[Json], runner: Runner) -> Run:
    run = await exchange.prepare_chat(runner, chat, [body.chat_options(chat)])
    if body.context_management:
        body.context_management.refuse_due_edits(chat, run.prompt_tokens[0])
    return run
