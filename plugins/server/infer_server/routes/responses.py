"""OpenAI's responses: what is asked. Nothing is stored, so each request brings the whole conversation."""

from __future__ import annotations

from typing import Annotated, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from infer_server.bodies import Items, Sampled, Shape, Stops, Unused
from infer_server.exchange import Current
from infer_server.problems import Json, Problem
from infer_server.routes import conversation
from infer_server.routes.choices import Effort, Hosting, NamedSchema, PlainFormat
from infer_server.routes.response_items import Input, MoreTools
from infer_server.routes.response_tools import AnyTool, Toolbox, ToolChoice
from infer_server.routes.responses_writer import ResponseWriter

router = APIRouter()


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]

    def wanted(self) -> Json:
        return self.schema_


class TextConfig(Shape):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(Shape):
    effort: Effort | None = None
    context: Unused = None  # The template decides which earlier reasoning the model sees.
    mode: Literal["standard"] | None = None
    # The reasoning itself is given.
    generate_summary: Unused = None
    summary: Unused = None


class ResponsesBody(Sampled, Hosting):
    unsupported = {  # noqa: RUF012
        **Sampled.unsupported,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation", "image"), ("",)),
        "context_management": ([],),
    }

    input: Input
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: Stops | None = None
    tools: Items[AnyTool] = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: Json = Field({})
    metadata: dict[str, str] = Field({})
    background: Literal[False] = False
    include: Items[str] = Field([])
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled", "auto"] = "disabled"
    """No input is ever cut. One that is too long is refused, whatever this says."""
    max_tool_calls: int | None = None  # It counts built-in tools only.
    storage_routing: Unused = None
    stream_options: Unused = None

    def users(self) -> list[object]:
        return [*super().users(), self.metadata.get("user_id")]

    def toolbox(self) -> Toolbox:
        added = [tool for item in self.input if isinstance(item, MoreTools) for tool in item.tools]
        return Toolbox(self.tools, added)

    def chat(self, toolbox: Toolbox) -> list[Json]:
        chat: list[Json] = []
        if self.instructions:
            chat.append({"role": "system", "content": [conversation.text_part(self.instructions)]})
        for item in self.input:
            item.add_to(chat, toolbox)
        return chat

    def template_variables(self) -> Json:
        hint = {"verbosity": self.text.verbosity} if self.text.verbosity else {}
        return conversation.effort_variables(self.reasoning.effort) | hint | self.chat_template_kwargs


_ECHOED = {
    *("background", "instructions", "max_output_tokens", "max_tool_calls", "metadata", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "reasoning", "safety_identifier", "temperature", "text"),
    *("tool_choice", "tools", "top_logprobs", "top_p", "truncation", "user"),
}


@router.post("/v1/responses")
async def respond(exchange: Current) -> Response:
    body = await exchange.read(ResponsesBody)
    if "message.output_text.logprobs" in body.include:
        raise Problem(
            400, "include asks for logprobs, which only chat completions have. Leave it out.", param="include"
        )
    toolbox = body.toolbox()
    chat = body.chat(toolbox)
    options = body.options(
        max_tokens=body.max_output_tokens,
        stop=body.stop,
        json_schema=body.text.format.wanted(),
        **toolbox.options(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        template_variables=body.template_variables(),
    )
    runner = await exchange.lease(body.model)
    echoed = dict.fromkeys(_ECHOED) | body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
    writer = ResponseWriter(runner.name, echoed, toolbox, packs_reasoning="reasoning.encrypted_content" in body.include)
    return await exchange.answer(runner, exchange.prepare_chat(runner, chat, [options]), writer, stream=body.stream)
