"""The items in the input of OpenAI's responses, each added to a chat in the model's terms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from infer_server.bodies import Cacheable, Items, Shape, Some, Unused, or_text
from infer_server.problems import Json, Problem
from infer_server.routes import conversation
from infer_server.routes.choices import Refusal
from infer_server.routes.response_tools import CUSTOM_INPUT, AnyTool, Toolbox


class TextPart(Cacheable):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str
    annotations: Unused = None
    logprobs: Unused = None
    parsed: Unused = None

    def plain(self) -> Json:
        return conversation.text_part(self.text)


class ImagePart(Cacheable):
    type: Literal["input_image"]
    image_url: str
    detail: Unused = None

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

    def add_to(self, chat: list[Json], toolbox: Toolbox) -> None:
        parts = [part.plain() for part in self.content]
        if self.role == "assistant":
            _extend(_assistants_turn(chat), parts)
        elif self.role != "user" and len(chat) == 1 and chat[0]["role"] in ("system", "developer"):
            _extend(chat[0], parts)
        else:
            chat.append({"role": self.role, "content": parts})


class Thought(Item):
    type: Literal["reasoning"]
    content: Items[TextPart] = Field([])
    summary: Items[TextPart] = Field([])
    encrypted_content: Any = None

    def add_to(self, chat: list[Json], toolbox: Toolbox) -> None:
        turn = _assistants_turn(chat)
        text = _joined(self.content) or conversation.unpacked(self.encrypted_content) or _joined(self.summary)
        turn["reasoning_content"] = conversation.paragraphs([turn.get("reasoning_content", ""), text])


class Call(Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: str | Json = ""
    input: str = ""
    caller: Unused = None
    parsed_arguments: Unused = None

    def add_to(self, chat: list[Json], toolbox: Toolbox) -> None:
        arguments = self.arguments if self.type == "function_call" else {CUSTOM_INPUT: self.input}
        call = conversation.tool_call(self.call_id, toolbox.name_for_model(self.name, self.namespace), arguments)
        _assistants_turn(chat).setdefault("tool_calls", []).append(call)


class CallOutput(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Parts = Field([])
    caller: Unused = None
    name: Unused = None
    namespace: Unused = None

    def add_to(self, chat: list[Json], toolbox: Toolbox) -> None:
        chat.append({"role": "tool", "tool_call_id": self.call_id, "content": [part.plain() for part in self.output]})


class MoreTools(Item):
    """Tools that the client has added in the middle of a chat."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: Items[AnyTool]
    role: Unused = None
    call_id: Unused = None
    execution: Unused = None

    def add_to(self, chat: list[Json], toolbox: Toolbox) -> None:
        """They are in the toolbox already."""


class HostedWork(Item):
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

    def add_to(self, chat: list[Json], toolbox: Toolbox) -> None:
        parts = [conversation.text_part(conversation.hosted_work(self.model_dump(exclude_none=True)))]
        if self.type.endswith("_output"):
            chat.append({"role": "user", "content": parts})
        else:
            _extend(_assistants_turn(chat), parts)

    def passed_over(self) -> Iterator[str]:
        return iter(())


class Reference(Item):
    type: Literal["item_reference"]

    def add_to(self, chat: list[Json], toolbox: Toolbox) -> None:
        message = "input has an item_reference, and nothing is stored here. Set store to false, and send the items."
        raise Problem(400, message, param="input")


def _as_items(given: object) -> object:
    """A string is a user's message, and an item with no type is a message."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


AnyItem = Message | Thought | Call | CallOutput | MoreTools | HostedWork | Reference
Input = Annotated[Some[Annotated[AnyItem, Field(discriminator="type")]], BeforeValidator(_as_items)]


def _assistants_turn(chat: list[Json]) -> Json:
    """Reasoning, text and calls are separate items here, and one message to a template."""
    if not chat or chat[-1]["role"] != "assistant":
        chat.append({"role": "assistant", "content": []})
    return chat[-1]


def _extend(message: Json, parts: list[Json]) -> None:
    """An item that joins a message starts a paragraph."""
    message["content"] += [conversation.text_part("\n\n"), *parts] if message["content"] else parts


def _joined(parts: list[TextPart]) -> str:
    return conversation.paragraphs(part.text for part in parts)
