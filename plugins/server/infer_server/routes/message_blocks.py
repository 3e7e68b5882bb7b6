"""The messages of Anthropic's API and their blocks, and their conversion to the form that the model takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from infer_server.bodies import Cacheable, Callers, HostedTool, Ignored, Items, JsonObject, string_as_part
from infer_server.errors import ApiError, Json
from infer_server.routes import conversation


class TextBlock(Cacheable):
    """A block of text."""

    type: Literal["text"]
    text: str
    citations: Ignored = None
    parsed_output: Ignored = None

    def parts(self) -> list[Json]:
        return [conversation.text_part(self.text)]


class Base64Source(JsonObject):
    """An image's bytes, inline."""

    type: Literal["base64"]
    media_type: str = ""
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(JsonObject):
    """An image by its URL. Only a data URL is accepted."""

    type: Literal["url"]
    url: str


class Transformations(JsonObject):
    """What to do with an image that is too large. Scaling it down is the only choice here."""

    oversized_image: Literal["downsize"] = "downsize"


class ImageBlock(Cacheable):
    """A block with an image."""

    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, Field(discriminator="type")]
    transformations: Transformations | None = None

    def parts(self) -> list[Json]:
        return [conversation.image_part(self.source.url)]


class TextSource(JsonObject):
    """A document's content as plain text."""

    type: Literal["text"]
    media_type: Ignored = None
    data: str


class ContentSource(JsonObject):
    """A document's content as blocks of text and images."""

    type: Literal["content"]
    content: Annotated[Items[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]], string_as_part("text")]


class Document(Cacheable):
    """A document of text or blocks. A PDF is refused."""

    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, Field(discriminator="type")]
    title: str = ""
    context: str = ""
    citations: Ignored = None

    def parts(self) -> list[Json]:
        heading = [conversation.text_part(text) for text in (self.title, self.context) if text]
        if isinstance(self.source, TextSource):
            return [*heading, conversation.text_part(self.source.data)]
        return heading + [part for block in self.source.content for part in block.parts()]


class SearchResult(Cacheable):
    """A search result, which the model sees as its title, its source and its text."""

    type: Literal["search_result"]
    title: str
    source: str
    content: Items[TextBlock]
    citations: Ignored = None

    def parts(self) -> list[Json]:
        texts = (f"{self.title} ({self.source})", *(block.text for block in self.content))
        return list(map(conversation.text_part, texts))


class ToolReference(Cacheable):
    """A tool that a search for tools has found. The model is shown every tool from the start, deferred or not."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Json]:
        return [conversation.text_part(f"The tool {self.tool_name} is available.")]


class HostedCall(Cacheable):
    """A call of a hosted tool or its result, in a chat that a hosted model has begun."""

    type: Literal[
        "server_tool_use",
        "mcp_tool_use",
        "mcp_tool_result",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "advisor_tool_result",
    ]

    def parts(self) -> list[Json]:
        return [conversation.text_part(conversation.hosted_call_as_text(self.model_dump(exclude_none=True)))]

    def ignored_parts(self) -> Iterator[str]:
        return iter(())


class Compaction(Cacheable):
    """A hosted model's summary of what came before."""

    type: Literal["compaction"]
    content: str = ""

    def parts(self) -> list[Json]:
        return [conversation.text_part(self.content)]


class ThinkingBlock(Cacheable):
    """The assistant's earlier reasoning, as text or hidden in the signature."""

    type: Literal["thinking"]
    thinking: str = ""
    signature: Any = None

    @property
    def reasoning(self) -> str:
        return self.thinking or conversation.decode_reasoning(self.signature)


class RedactedThinking(Cacheable):
    """Reasoning that only the hosted model that wrote it can read. It is dropped."""

    type: Literal["redacted_thinking"]
    data: Ignored = None


class ToolUse(Cacheable):
    """A tool call that the assistant made earlier in the chat."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json | str = ""
    caller: Ignored = None

    def for_model(self) -> Json:
        return conversation.tool_call(self.id, self.name, self.input)


ContentBlock = TextBlock | ImageBlock | Document | SearchResult | ToolReference | HostedCall | Compaction


class ToolResult(Cacheable):
    """A tool's result, which becomes a message with the role `tool`."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[Annotated[ContentBlock, Field(discriminator="type")]], string_as_part("text")] = Field([])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def for_model(self) -> Json:
        parts = [conversation.text_part("Error: ")] * (self.is_error or self.status == "failed") + _parts(self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


class Tool(Cacheable):
    """A tool that the client defines and runs."""

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: Items[Json] = Field([])
    strict: bool | None = None
    allowed_callers: Callers | None = None
    defer_loading: Ignored = None
    eager_input_streaming: Ignored = None

    def for_model(self) -> Json:
        examples = [f"An example of its input: {conversation.as_json(each)}" for each in self.input_examples]
        description = conversation.paragraphs([self.description or "", *examples]) if examples else self.description
        return conversation.tool(self.name, description, self.input_schema, self.strict)


def _kind_of_tool(tool: Any) -> str:
    """Claude knows the schemas of some tools that the client runs. No other model does, so those are refused."""
    kind = tool.get("type") if isinstance(tool, dict) else None
    is_clients = kind in (None, "custom") or str(kind).startswith(("bash_", "text_editor_", "computer_", "memory_"))
    return "own" if is_clients else "hosted"


AnyTool = Annotated[Annotated[Tool, Tag("own")] | Annotated[HostedTool, Tag("hosted")], Discriminator(_kind_of_tool)]


class ChangedTool(JsonObject):
    """The tool that a `ToolChange` is about, by its name or its definition."""

    type: str
    name: str = ""
    definition: AnyTool | None = None


class ToolChange(Cacheable):
    """A block that offers a tool from here on, or withdraws one."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


Block = ContentBlock | ThinkingBlock | RedactedThinking | ToolUse | ToolResult | ToolChange
Effort = Literal["low", "medium", "high", "xhigh", "max"]


class TurnConfig(JsonObject):
    """The reasoning effort from this message on."""

    effort: Effort | None = None


class Message(JsonObject):
    """One message of the chat, as a list of blocks."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[Block, Field(discriminator="type")]], string_as_part("text")] = Field([])
    output_config: TurnConfig = TurnConfig()
    clear_at: Literal["never", "next_user_message"] = "never"


def turn_messages(role: str, blocks: Sequence[Block]) -> Iterator[Json]:
    """Convert the blocks of one turn to messages. Each tool's result is a message of its own."""
    results = [block.for_model() for block in blocks if isinstance(block, ToolResult)]
    yield from results
    parts = _parts([block for block in blocks if isinstance(block, ContentBlock)])
    thoughts = conversation.paragraphs(block.reasoning for block in blocks if isinstance(block, ThinkingBlock))
    calls = [block.for_model() for block in blocks if isinstance(block, ToolUse)]
    if (thoughts or calls) and role != "assistant":
        raise ApiError(400, f"a {role} message has thinking or tool_use. Only the assistant's may.", param="messages")
    if parts or calls or thoughts or not (results or role == "system"):
        more = {"reasoning_content": thoughts, "tool_calls": calls}
        yield {"role": role, "content": parts} | {key: value for key, value in more.items() if value}


def _parts(blocks: Sequence[ContentBlock]) -> list[Json]:
    return conversation.as_paragraphs([part for block in blocks for part in block.parts()])
