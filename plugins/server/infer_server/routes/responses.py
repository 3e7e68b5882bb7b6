"""OpenAI's responses API: its requests and routes."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from infer_server.bodies import GenerationBody, Ignored, Items, JsonObject, Stops
from infer_server.errors import ApiError, Json
from infer_server.request import CurrentRequest, json_response
from infer_server.routes import conversation
from infer_server.routes.choices import Effort, HostedServiceFields, NamedSchema, PlainFormat
from infer_server.routes.response_history import History
from infer_server.routes.response_items import AddedTools, Input, WholeItem
from infer_server.routes.response_tools import AnyTool, ToolChoice, ToolSet
from infer_server.routes.responses_writer import ResponsesWriter

router = APIRouter()


class SchemaFormat(NamedSchema):
    """A text format with a JSON schema."""

    type: Literal["json_schema"]

    def enforced_schema(self) -> Json:
        return self.schema_


class TextConfig(JsonObject):
    """The reply's format and verbosity."""

    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(JsonObject):
    """How hard the model should reason."""

    effort: Effort | None = None
    context: Ignored = None  # The template decides which earlier reasoning the model sees.
    mode: Literal["standard"] | None = None
    # No summary is needed, since the response has the reasoning itself.
    generate_summary: Ignored = None
    summary: Ignored = None


class ResponsesBody(GenerationBody, HostedServiceFields):
    """The body of `/v1/responses`."""

    unsupported = {  # noqa: RUF012
        **GenerationBody.unsupported,
        **dict.fromkeys(("conversation", "prompt", "moderation", "image"), ("",)),
        "context_management": ([],),
    }

    input: Input
    previous_response_id: str | None = None
    store: bool = True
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
    storage_routing: Ignored = None
    stream_options: Ignored = None

    def users(self) -> list[object]:
        return [*super().users(), self.metadata.get("user_id")]

    def tool_set(self, items: Sequence[WholeItem]) -> ToolSet:
        added = [tool for item in items if isinstance(item, AddedTools) for tool in item.tools]
        return ToolSet(self.tools, added)

    def chat(self, items: Sequence[WholeItem], tool_set: ToolSet) -> list[Json]:
        chat: list[Json] = []
        if self.instructions:
            chat.append({"role": "system", "content": [conversation.text_part(self.instructions)]})
        for item in items:
            item.add_to(chat, tool_set)
        return chat

    def template_variables(self) -> Json:
        hint = {"verbosity": self.text.verbosity} if self.text.verbosity else {}
        return conversation.effort_variables(self.reasoning.effort) | hint | self.chat_template_kwargs


_ECHOED = {
    *("background", "instructions", "max_output_tokens", "max_tool_calls", "metadata", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "reasoning", "safety_identifier", "temperature", "text"),
    *("tool_choice", "tools", "top_logprobs", "top_p", "truncation", "user", "previous_response_id"),
}


@router.post("/v1/responses")
async def respond(request: CurrentRequest) -> Response:
    body = await request.read(ResponsesBody)
    if "message.output_text.logprobs" in body.include:
        raise ApiError(
            400, "include asks for logprobs, which only chat completions have. Leave it out.", param="include"
        )
    history = await asyncio.to_thread(History, request, body.previous_response_id, body.input)
    tool_set = body.tool_set(history.items)
    chat = body.chat(history.items, tool_set)
    options = body.options(
        max_tokens=body.max_output_tokens,
        stop=body.stop,
        json_schema=body.text.format.enforced_schema(),
        **tool_set.options(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        template_variables=body.template_variables(),
    )
    runner = await request.lease(body.model)
    echoed = dict.fromkeys(_ECHOED) | body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
    save = history.save if body.store and request.responses.limit else None
    writer = ResponsesWriter(
        runner.name, echoed, tool_set, save, encodes_reasoning="reasoning.encrypted_content" in body.include
    )
    return await request.respond(runner, request.prepare(runner, [chat], [options]), writer, stream=body.stream)


@router.get("/v1/responses/{id}")
async def retrieve(request: CurrentRequest, id: str, stream: bool = False) -> Response:
    if stream:
        raise ApiError(400, "a stored response cannot be streamed again. Leave out stream.", param="stream")
    response = request.responses.get(id, request.owner)
    if response is None:
        raise _not_found(id)
    return Response(response.body, media_type="application/json")


@router.delete("/v1/responses/{id}")
async def delete(request: CurrentRequest, id: str) -> Response:
    if not request.responses.delete(id, request.owner):
        raise _not_found(id)
    return json_response({"id": id, "object": "response", "deleted": True})


def _not_found(id: str) -> ApiError:
    reason = "It may have been deleted or evicted, or belong to another key."
    return ApiError(404, f"Response with id {id!r:.200} not found. {reason}")
