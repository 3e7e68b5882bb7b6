"""OpenAI's responses: what is asked. Nothing is stored, so each request brings the whole conversation."""

from __future__ import annotations

from typing import Annotated, Literal

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field

from infer_server.bodies import Cacheable, Callers, Detail, Items, Sampled, Shape, Some, Unused, or_text
from infer_server.exchange import Current
from infer_server.problems import Json
from infer_server.routes import conversation
from infer_server.routes.chat import Function
from infer_server.routes.choices import Effort, Hosting, NamedSchema, PlainFormat, Refusal
from infer_server.routes.responses_writer import ResponseWriter

router = APIRouter()


class TextPart(Cacheable):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: Unused = None
    logprobs: Unused = None
    parsed: Unused = None

    def plain(self) -> Json:
        return conversation.text_part(self.text)


class ImagePart(Cacheable):
    type: Literal["input_image"]
    image_url: str
    detail: Detail = "auto"

    def plain(self) -> Json:
        return conversation.image_part(self.image_url)


Parts = Annotated[Items[Annotated[TextPart | ImagePart | Refusal, Field(discriminator="type")]], or_text("input_text")]


class Item(Shape):
    id: Unused = None
    status: Unused = None


class Message(Item):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts
    phase: Unused = None

    def add_to(self, chat: list[Json]) -> None:
        parts = [part.plain() for part in self.content]
        if self.role == "assistant":
            _assistants_turn(chat)["content"] += parts
        elif self.role != "user" and len(chat) == 1 and chat[0]["role"] in ("system", "developer"):
            chat[0]["content"] += [conversation.text_part("\n\n"), *parts]  # Many templates take only one.
        else:
            chat.append({"role": self.role, "content": parts})


class Thought(Item):
    type: Literal["reasoning"]
    content: Items[TextPart] = Field([])
    summary: Items[TextPart] = Field([])
    encrypted_content: Unused = None

    def add_to(self, chat: list[Json]) -> None:
        turn, texts = _assistants_turn(chat), [part.text for part in self.content or self.summary]
        turn["reasoning_content"] = conversation.paragraphs([turn.get("reasoning_content", ""), *texts])


class Call(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    caller: Unused = None
    parsed_arguments: Unused = None

    def add_to(self, chat: list[Json]) -> None:
        call = conversation.tool_call(self.call_id, self.name, self.arguments)
        _assistants_turn(chat).setdefault("tool_calls", []).append(call)


class CallOutput(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts
    caller: Unused = None
    name: Unused = None

    def add_to(self, chat: list[Json]) -> None:
        chat.append({"role": "tool", "tool_call_id": self.call_id, "content": [part.plain() for part in self.output]})


def _as_items(given: object) -> object:
    """A string is a user's message, and so is an item with no type."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


Input = Some[Annotated[Message | Thought | Call | CallOutput, Field(discriminator="type")]]


class Tool(Function):
    type: Literal["function"]
    allowed_callers: Callers | None = None
    async_: Literal[False] = Field(False, alias="async", exclude=True)
    defer_loading: Literal[False] = False


class AllowedChoice(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]

    def wanted(self) -> Json:
        return self.schema_


class TextConfig(Shape):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    verbosity: Literal["medium"] | None = None


class Reasoning(Shape):
    effort: Effort | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None
    # The reasoning itself is given.
    generate_summary: Unused = None
    summary: Unused = None


Included = Literal[
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "reasoning.encrypted_content",
    "web_search_call.action.sources",
    "web_search_call.results",
]
"""Details of items that no output has here."""


class ResponsesBody(Sampled, Hosting):
    input: Annotated[Input, BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Items[Tool] = Field([])
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: Json = Field({})
    metadata: dict[str, str] = Field({})
    background: Literal[False] = False
    include: Items[Included] | None = None
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled"] = "disabled"
    max_tool_calls: Unused = None  # It counts built-in tools only.
    storage_routing: Unused = None
    stream_options: Unused = None
    user: Unused = None

    def tool_options(self) -> Json:
        tools = [conversation.tool(each.name, each.description, each.parameters, each.strict) for each in self.tools]
        if isinstance(choice := self.tool_choice, AllowedChoice):
            names = [tool.name for tool in choice.tools]
            return {"tools": conversation.allowed(tools, names) or None, "tool_choice": choice.mode}
        named = conversation.tool_named(choice.name) if isinstance(choice, Tool) else choice
        return {"tools": tools or None, "tool_choice": named}


_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "text", "tool_choice", "tools", "top_p", "truncation"),
}


@router.post("/v1/responses")
async def respond(exchange: Current) -> Response:
    body = exchange.read(ResponsesBody)
    chat: list[Json] = []
    if body.instructions:
        chat.append({"role": "system", "content": [conversation.text_part(body.instructions)]})
    for item in body.input:
        item.add_to(chat)
    options = body.options(
        max_tokens=body.max_output_tokens,
        json_schema=body.text.format.wanted(),
        **body.tool_options(),
        parallel_tool_calls=body.parallel_tool_calls,
        template_variables=conversation.effort_variables(body.reasoning.effort) | body.chat_template_kwargs,
    )
    runner = await exchange.lease(body.model)
    run = await exchange.prepare_chat(runner, chat, [options])
    writer = ResponseWriter(runner, body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True))
    return await exchange.answer(runner, run, writer, stream=body.stream)


def _assistants_turn(chat: list[Json]) -> Json:
    """Reasoning, text and calls are separate items here, and one message to a template."""
    if not chat or chat[-1]["role"] != "assistant":
        chat.append({"role": "assistant", "content": []})
    return chat[-1]
