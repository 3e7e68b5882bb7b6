"""The messages of Anthropic's API and their blocks, each put in the model's terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from infer_server.bodies import Cacheable, Callers, HostedTool, Items, Shape, Unused, or_text
from infer_server.problems import Json, Problem
from infer_server.routes import conversation


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str
    citations: Unused = None
    parsed_output: Unused = None

    def parts(self) -> list[Json]:
        return [conversation.text_part(self.text)]


class Base64Source(Shape):
    type: Literal["base64"]
    media_type: str = ""
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Shape):
    type: Literal["url"]
    url: str


class Transformations(Shape):
    oversized_image: Literal["downsize"] = "downsize"


class ImageBlock(Cacheable):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, Field(discriminator="type")]
    transformations: Transformations | None = None

    def parts(self) -> list[Json]:
        return [conversation.image_part(self.source.url)]


class TextSource(Shape):
    type: Literal["text"]
    media_type: Unused = None
    data: str


class ContentSource(Shape):
    type: Literal["content"]
    content: Annotated[Items[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]], or_text("text")]


class Document(Cacheable):
    """One of text. A PDF is refused."""

    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, Field(discriminator="type")]
    title: str = ""
    context: str = ""
    citations: Unused = None

    def parts(self) -> list[Json]:
        heading = [conversation.text_part(text) for text in (self.title, self.context) if text]
        if isinstance(self.source, TextSource):
            return [*heading, conversation.text_part(self.source.data)]
        return heading + [part for block in self.source.content for part in block.parts()]


class SearchResult(Cacheable):
    type: Literal["search_result"]
    title: str
    source: str
    content: Items[TextBlock]
    citations: Unused = None

    def parts(self) -> list[Json]:
        texts = (f"{self.title} ({self.source})", *(block.text for block in self.content))
        return list(map(conversation.text_part, texts))


class ToolReference(Cacheable):
    """What a search for tools has found. The model is shown every tool from the start, deferred or not."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Json]:
        return [conversation.text_part(f"The tool {self.tool_name} is available.")]


class HostedWork(Cacheable):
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
        return [conversation.text_part(conversation.hosted_work(self.model_dump(exclude_none=True)))]

    def passed_over(self) -> Iterator[str]:
        return iter(())


class Compaction(Cacheable):
    """A hosted model's summary of what came before."""

    type: Literal["compaction"]
    content: str = ""

    def parts(self) -> list[Json]:
        return [conversation.text_part(self.content)]


class ThinkingBlock(Cacheable):
    type: Literal["thinking"]
    thinking: str = ""
    signature: Any = None

    @property
    def reasoning(self) -> str:
        return self.thinking or conversation.unpacked(self.signature)


class RedactedThinking(Cacheable):
    """Only the hosted model that wrote it can read it."""

    type: Literal["redacted_thinking"]
    data: Unused = None


class ToolUse(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json | str = ""
    caller: Unused = None

    def plain(self) -> Json:
        return conversation.tool_call(self.id, self.name, self.input)


Shown = TextBlock | ImageBlock | Document | SearchResult | ToolReference | HostedWork | Compaction


class ToolResult(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[Annotated[Shown, Field(discriminator="type")]], or_text("text")] = Field([])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def plain(self) -> Json:
        parts = [conversation.text_part("Error: ")] * (self.is_error or self.status == "failed") + _parts(self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


class Tool(Cacheable):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: Items[Json] = Field([])
    strict: bool | None = None
    allowed_callers: Callers | None = None
    defer_loading: Unused = None
    eager_input_streaming: Unused = None

    def plain(self) -> Json:
        examples = [f"An example of its input: {conversation.as_text(each)}" for each in self.input_examples]
        description = conversation.paragraphs([self.description or "", *examples]) if examples else self.description
        return conversation.tool(self.name, description, self.input_schema, self.strict)


def _kind_of_tool(tool: Any) -> str:
    """Claude knows the schemas of some tools that the client runs. No other model does, so those are refused."""
    kind = tool.get("type") if isinstance(tool, dict) else None
    is_clients = kind in (None, "custom") or str(kind).startswith(("bash_", "text_editor_", "computer_", "memory_"))
    return "own" if is_clients else "hosted"


AnyTool = Annotated[Annotated[Tool, Tag("own")] | Annotated[HostedTool, Tag("hosted")], Discriminator(_kind_of_tool)]


class ChangedTool(Shape):
    type: str
    name: str = ""
    definition: AnyTool | None = None


class ToolChange(Cacheable):
    """It offers a tool from here on, or withdraws one."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


Block = Shown | ThinkingBlock | RedactedThinking | ToolUse | ToolResult | ToolChange
Effort = Literal["low", "medium", "high", "xhigh", "max"]


class TurnConfig(Shape):
    effort: Effort | None = None


class Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[Block, Field(discriminator="type")]], or_text("text")] = Field([])
    output_config: TurnConfig = TurnConfig()
    clear_at: Literal["never", "next_user_message"] = "never"


def turn(role: str, blocks: Sequence[Block]) -> Iterator[Json]:
    """The messages that the blocks of one turn come to. Tools' results are messages of their own."""
    results = [block.plain() for block in blocks if isinstance(block, ToolResult)]
    yield from results
    parts = _parts([block for block in blocks if isinstance(block, Shown)])
    thoughts = conversation.paragraphs(block.reasoning for block in blocks if isinstance(block, ThinkingBlock))
    calls = [block.plain() for block in blocks if isinstance(block, ToolUse)]
    if (thoughts or calls) and role != "assistant":
        raise Problem(400, f"a {role} message has thinking or tool_use. Only the assistant's may.", param="messages")
    if parts or calls or thoughts or not (results or role == "system"):
        more = {"reasoning_content": thoughts, "tool_calls": calls}
        yield {"role": role, "content": parts} | {key: value for key, value in more.items() if value}


def _parts(blocks: Sequence[Shown]) -> list[Json]:
    return conversation.as_paragraphs([part for block in blocks for part in block.parts()])
