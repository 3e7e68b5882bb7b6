"""Anthropic's messages: what is asked."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Annotated, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from infer.errors import PromptTooLong
from infer_server.bodies import Cacheable, Callers, Items, Sampled, Shape, Some, Stops, Unused, or_text
from infer_server.exchange import Current, json_response
from infer_server.problems import Json, Problem
from infer_server.routes import conversation
from infer_server.routes.messages_writer import MessageWriter

router = APIRouter()


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str
    citations: Unused = None
    parsed_output: Unused = None

    def plain(self) -> Json:
        return conversation.text_part(self.text)


class Base64Source(Shape):
    type: Literal["base64"]
    media_type: str
    data: str


class Transformations(Shape):
    oversized_image: Literal["downsize"] = "downsize"


class ImageBlock(Cacheable):
    type: Literal["image"]
    source: Base64Source
    transformations: Transformations | None = None

    def plain(self) -> Json:
        return conversation.image_part(f"data:{self.source.media_type};base64,{self.source.data}")


class ThinkingBlock(Cacheable):
    type: Literal["thinking"]
    thinking: str
    signature: Unused = None


class RedactedThinking(Cacheable):
    """Only the hosted model that wrote it can read it."""

    type: Literal["redacted_thinking"]
    data: Unused = None


class ToolUse(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json
    caller: Unused = None

    def plain(self) -> Json:
        return conversation.tool_call(self.id, self.name, json.dumps(self.input, ensure_ascii=False))


Content = Annotated[Items[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]], or_text("text")]


class ToolResult(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = Field([])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def plain(self) -> Json:
        parts = [conversation.text_part("Error: ")] * (self.is_error or self.status == "failed") + _parts(self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


Block = TextBlock | ImageBlock | ThinkingBlock | RedactedThinking | ToolUse | ToolResult


class Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[Block, Field(discriminator="type")]], or_text("text")]

    def plain(self) -> Iterator[Json]:
        """Tools' results are messages of their own."""
        yield from (results := [block.plain() for block in self.content if isinstance(block, ToolResult)])
        parts = _parts([block for block in self.content if isinstance(block, TextBlock | ImageBlock)])
        thoughts = conversation.paragraphs(each.thinking for each in self.content if isinstance(each, ThinkingBlock))
        calls = [block.plain() for block in self.content if isinstance(block, ToolUse)]
        if (thoughts or calls) and self.role != "assistant":
            raise Problem(400, f"a {self.role} message has thinking or tool_use. Only the assistant's may.")
        if parts or calls or not results:
            more = {"reasoning_content": thoughts, "tool_calls": calls}
            yield {"role": self.role, "content": parts} | {key: value for key, value in more.items() if value}


class Tool(Cacheable):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    allowed_callers: Callers | None = None
    defer_loading: Literal[False] = False
    eager_input_streaming: Unused = None


class ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def plain(self) -> str | Json:
        return conversation.tool_named(self.name) if self.type == "tool" else self.type.replace("any", "required")


class Thinking(Shape):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class Format(Shape):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Shape):
    format: Format | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class CountBody(Sampled):
    messages: Some[Message]
    system: Annotated[Items[TextBlock], or_text("text")] = Field([])
    max_tokens: int = 0
    stop_sequences: Stops | None = None
    tools: Items[Tool] = Field([])
    tool_choice: ToolChoice | None = None
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = Field({})
    cache_control: Unused = None
    diagnostics: Unused = None
    inference_geo: Unused = None
    metadata: Unused = None
    service_tier: Unused = None
    speed: Unused = None

    def chat(self) -> list[Json]:
        """Messages of one role that follow each other are one turn. A last one of the assistant's is continued."""
        system = [block for block in self.system if block.text]
        given = [Message(role="system", content=[*system]), *self.messages] if system else self.messages
        runs = groupby(given, lambda message: message.role)
        turns = (Message(role=role, content=[block for each in run for block in each.content]) for role, run in runs)
        *earlier, last = (each for turn in turns for each in turn.plain())
        if last["role"] != "assistant":
            return [*earlier, last]
        self._check_prefill(last, is_first=all(each["role"] == "system" for each in earlier))
        return [*earlier, last | {"prefix": True}]

    def _check_prefill(self, message: Json, *, is_first: bool) -> None:
        """Reasoning, a format and a forced call would each have to start the reply, which has begun."""
        obstacles = {
            "no user's message before it": is_first,
            "blocks other than text": message.keys() > {"role", "content"},
            "thinking": self.thinking.type != "disabled",
            "a format": self.output_config.format or self.json_schema is not None or self.regex is not None,
            "a forced tool_choice": self.tool_choice and self.tool_choice.type in ("any", "tool"),
        }
        if name := next((name for name, is_there in obstacles.items() if is_there), None):
            raise Problem(400, f"an assistant's message cannot be continued with {name}. End with a user's message.")

    def chat_options(self) -> Json:
        choice, output = self.tool_choice, self.output_config
        hints = {"reasoning_effort": output.effort, "thinking_budget": self.thinking.budget_tokens}
        variables = {name: value for name, value in hints.items() if value is not None}
        variables |= {"enable_thinking": self.thinking.type != "disabled", **self.chat_template_kwargs}
        tools = [conversation.tool(each.name, each.description, each.input_schema, each.strict) for each in self.tools]
        return self.options(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            json_schema=output.format and output.format.schema_,
            tools=tools or None,
            tool_choice=choice and choice.plain(),
            parallel_tool_calls=choice and not choice.disable_parallel_tool_use,
            template_variables=variables,
        )


class MessagesBody(CountBody):
    max_tokens: int = Field()


@router.post("/v1/messages")
async def create(exchange: Current) -> Response:
    body = exchange.read(MessagesBody)
    runner = await exchange.lease(body.model)
    run = await exchange.prepare_chat(runner, body.chat(), [body.chat_options()])
    shows_thinking = body.thinking.display != "omitted"
    writer = MessageWriter(runner.name, run.prompt_tokens[0], body.max_tokens, shows_thinking=shows_thinking)
    return await exchange.answer(runner, run, writer, stream=body.stream)


@router.post("/v1/messages/count_tokens")
async def count_tokens(exchange: Current) -> Response:
    body = exchange.read(CountBody)
    runner = await exchange.lease(body.model)
    try:
        (count,) = (await exchange.prepare_chat(runner, body.chat(), [body.chat_options()])).prompt_tokens
    except PromptTooLong as error:  # Clients count in order to find that out.
        count = error.tokens
    return json_response({"input_tokens": count})


def _parts(blocks: Sequence[TextBlock | ImageBlock]) -> list[Json]:
    """A template joins parts with nothing between them, but each block of text is a paragraph."""
    parts = [block.plain() for block in blocks]
    for part, following in pairwise(parts):
        if part["type"] == following["type"] == "text":
            part["text"] += "\n\n"
    return parts
