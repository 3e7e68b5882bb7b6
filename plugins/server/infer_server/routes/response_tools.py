"""The tools of OpenAI's responses. The model sees each of the client's own as a plain function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from infer_server.bodies import Callers, HostedTool, Ignored, Items, JsonObject
from infer_server.errors import ApiError, Json
from infer_server.routes import conversation

CUSTOM_INPUT = "input"
"""The one parameter of the function that stands for a custom tool."""


class ClientTool(JsonObject):
    """The base of the tools that the client defines and runs."""

    name: str
    description: str | None = None
    allowed_callers: Callers | None = None
    async_: Literal[False] = Field(False, alias="async", exclude=True)
    defer_loading: bool = False
    """It has no effect, since every tool is shown from the start."""


class FunctionTool(ClientTool):
    """A tool whose arguments are a JSON object."""

    type: Literal["function"]
    parameters: Json | None = None
    strict: bool | None = None
    output_schema: Ignored = None

    def for_model(self, name: str, preface: str) -> Json:
        description = conversation.paragraphs([preface, self.description or ""]) if preface else self.description
        return conversation.tool(name, description, self.parameters, self.strict)


class InputFormat(JsonObject):
    """The form of a custom tool's input: free text, or a grammar."""

    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class CustomTool(ClientTool):
    """A tool that takes free text. The model is shown its grammar, if it has one, and is not held to it."""

    type: Literal["custom"]
    format: InputFormat = InputFormat(type="text")

    def for_model(self, name: str, preface: str) -> Json:
        grammar = self.format.definition
        about = f"Text in this {self.format.syntax} grammar:\n{grammar}" if grammar else "Free text."
        properties = {CUSTOM_INPUT: {"type": "string", "description": about}}
        parameters = {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
        return conversation.tool(name, conversation.paragraphs([preface, self.description or ""]), parameters, None)


class Namespace(JsonObject):
    """A named group of tools."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


def _kind(tool: Any) -> str:
    kind = tool.get("type", "function") if isinstance(tool, dict) else getattr(tool, "type", "function")
    return kind if kind in ("function", "custom", "namespace") else "hosted"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_kind),
]


class AllowedChoice(JsonObject):
    """A `tool_choice` that allows only some of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[Json]


class NamedChoice(JsonObject):
    """A `tool_choice` that forces one tool."""

    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


ToolChoice = Literal["none", "auto", "required"] | Annotated[NamedChoice | AllowedChoice, Field(discriminator="type")]


@dataclass(frozen=True)
class CallTarget:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ToolSet:
    """The tools of one request. One in a namespace keeps its own name for the model, unless another has it too."""

    def __init__(self, tools: Sequence[AnyTool], added: Sequence[AnyTool]) -> None:
        """A tool that is `added` in the chat takes the place of an earlier one of its name."""
        later = {
            (namespace and namespace.name, member.name): (namespace, member) for namespace, member in _members(added)
        }
        members = [
            (namespace, member)
            for namespace, member in _members(tools)
            if (namespace and namespace.name, member.name) not in later
        ]
        members += later.values()
        uses = Counter(member.name for _, member in members)
        self.targets: dict[str, CallTarget] = {}
        """Each tool, by the name that the model sees."""
        self._functions = []
        for namespace, member in members:
            name = member.name
            preface = ""
            if namespace:
                name = f"{namespace.name}__{name}" if uses[name] > 1 else name
                preface = (
                    f"Part of {namespace.name}. {namespace.description if member is namespace.tools[0] else ''}".strip()
                )
            self.targets[name] = CallTarget(
                member.name, namespace.name if namespace else None, isinstance(member, CustomTool)
            )
            self._functions.append(member.for_model(name, preface))
        self._names = {(target.name, target.namespace): name for name, target in self.targets.items()}

    def name_for_model(self, name: str, namespace: str | None) -> str:
        return self._names.get((name, namespace), name)

    def options(self, choice: ToolChoice) -> Json:
        functions = self._functions
        if isinstance(choice, NamedChoice):
            named = conversation.tool_named(self.name_for_model(choice.name, choice.namespace))
            return {"tools": functions or None, "tool_choice": named}
        if isinstance(choice, AllowedChoice):
            names = [name for tool in choice.tools for name in self._allowed_by(tool)]
            return {"tools": conversation.allowed_tools(functions, names) or None, "tool_choice": choice.mode}
        return {"tools": functions or None, "tool_choice": choice}

    def _allowed_by(self, tool: Json) -> list[str]:
        if _kind(tool) == "hosted":
            return []
        name = tool.get("name")
        namespace = tool.get("namespace")
        if not isinstance(name, str) or not isinstance(namespace, str | None):
            raise ApiError(400, "tool_choice allows a tool that has no name. Add one.", param="tool_choice")
        if _kind(tool) == "namespace":
            return [each for each, target in self.targets.items() if target.namespace == name]
        return [self.name_for_model(name, namespace)]


def _members(tools: Sequence[AnyTool]) -> Iterator[tuple[Namespace | None, FunctionTool | CustomTool]]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from ((tool, member) for member in tool.tools)
        elif not isinstance(tool, HostedTool):
            yield None, tool
