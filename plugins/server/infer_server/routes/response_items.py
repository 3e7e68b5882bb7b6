"""The input items of OpenAI's responses API. Each adds itself to a chat in the form that the model takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from infer_server.bodies import Cacheable, Ignored, Items, JsonObject, NonEmpty, string_as_part
from infer_server.errors import Json
from infer_server.routes import conversation
from infer_server.routes.choices import Refusal
from infer_server.routes.response_tools import CUSTOM_INPUT, AnyTool, ToolSet


class TextPart(Cacheable):
    """A piece of text in an item's content."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str
    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None

    def for_model(self) -> Json:
        return conversation.text_part(self.text)


class ImagePart(Cacheable):
    """An image in an item's content. Only a data URL is accepted."""

    type: Literal["input_image"]
    image_url: str
    detail: Ignored = None

    def for_model(self) -> Json:
        return conversation.image_part(self.image_url)


Parts = Annotated[
    Items[Annotated[TextPart | ImagePart | Refusal, Field(discriminator="type")]], string_as_part("input_text")
]


class Item(JsonObject):
    """The base of every input item."""

    id: Ignored = None
    status: Ignored = None


class Message(Item):
    """A message of any role."""

    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts
    phase: Ignored = None

    def add_to(self, chat: list[Json], tool_set: ToolSet) -> None:
        parts = [part.for_model() for part in self.content]
        if self.role == "assistant":
            _extend(_assistant_message(chat), parts)
        elif self.role != "user" and len(chat) == 1 and chat[0]["role"] in ("system", "developer"):
            _extend(chat[0], parts)
        else:
            chat.append({"role": self.role, "content": parts})


class ReasoningItem(Item):
    """The assistant's earlier reasoning: in full, encoded by this server, or as a summary."""

    type: Literal["reasoning"]
    content: Items[TextPart] = Field([])
    summary: Items[TextPart] = Field([])
    encrypted_content: Any = None

    def add_to(self, chat: list[Json], tool_set: ToolSet) -> None:
        turn = _assistant_message(chat)
        text = _joined(self.content) or conversation.decode_reasoning(self.encrypted_content) or _joined(self.summary)
        turn["reasoning_content"] = conversation.paragraphs([turn.get("reasoning_content", ""), text])


class Call(Item):
    """A tool call that the assistant made earlier in the chat."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: str | Json = ""
    input: str = ""
    caller: Ignored = None
    parsed_arguments: Ignored = None

    def add_to(self, chat: list[Json], tool_set: ToolSet) -> None:
        arguments = self.arguments if self.type == "function_call" else {CUSTOM_INPUT: self.input}
        call = conversation.tool_call(self.call_id, tool_set.name_for_model(self.name, self.namespace), arguments)
        _assistant_message(chat).setdefault("tool_calls", []).append(call)


class CallOutput(Item):
    """A tool's result, which becomes a message with the role `tool`."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Parts = Field([])
    caller: Ignored = None
    name: Ignored = None
    namespace: Ignored = None

    def add_to(self, chat: list[Json], tool_set: ToolSet) -> None:
        chat.append(
            {"role": "tool", "tool_call_id": self.call_id, "content": [part.for_model() for part in self.output]}
        )


class AddedTools(Item):
    """Tools that the client has added in the middle of a chat."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: Items[AnyTool]
    role: Ignored = None
    call_id: Ignored = None
    execution: Ignored = None

    def add_to(self, chat: list[Json], tool_set: ToolSet) -> None:
        """It adds no message, and `ResponsesBody.tool_set` has collected its tools."""


class HostedCall(Item):
    """A call of a built-in tool or its result, in a chat that a hosted model has begun."""

    type: Literal[
        "web_search_call",
        "file_search_call",
        "code_interpreter_call",
        "tool_search_call",
        "mcp_call",
        "mcp_list_tools",
        "local_shell_call",
        "local_shell_call_output",
        "shell_call",
        "shell_call_output",
        "apply_patch_call",
        "apply_patch_call_output",
    ]

    def add_to(self, chat: list[Json], tool_set: ToolSet) -> None:
        parts = [conversation.text_part(conversation.hosted_call_as_text(self.model_dump(exclude_none=True)))]
        if self.type.endswith("_output"):
            chat.append({"role": "user", "content": parts})
        else:
            _extend(_assistant_message(chat), parts)

    def ignored_parts(self) -> Iterator[str]:
        return iter(())


class Reference(Item):
    """It stands for an output item of a stored response."""

    type: Literal["item_reference"]
    id: str


def _as_items(given: object) -> object:
    """A string is a user's message, and an item with no type is a message."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


WholeItem = Message | ReasoningItem | Call | CallOutput | AddedTools | HostedCall
AnyItem = WholeItem | Reference
Input = Annotated[NonEmpty[Annotated[AnyItem, Field(discriminator="type")]], BeforeValidator(_as_items)]


def _assistant_message(chat: list[Json]) -> Json:
    """The message to add to. Reasoning, text and calls are separate items here, and one message to a template."""
    if not chat or chat[-1]["role"] != "assistant":
        chat.append({"role": "assistant", "content": []})
    return chat[-1]


def _extend(message: Json, parts: list[Json]) -> None:
    """An item that joins a message starts a paragraph."""
    message["content"] += [conversation.text_part("\n\n"), *parts] if message["content"] else parts


def _joined(parts: list[TextPart]) -> str:
    return conversation.paragraphs(part.text for part in parts)
