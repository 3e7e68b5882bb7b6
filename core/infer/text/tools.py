"""The tools of one request, checked."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from infer.errors import UsageError, unknown
from infer.text.calls import Schemas
from infer.text.unicode import well_formed

_TOOL = '{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}'
_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": "add"}}'


@dataclass(frozen=True)
class Tools:
    """A request's tools, with what `tool_choice` and `parallel_tool_calls` say about calling them."""

    definitions: list[dict[str, Any]] | None = None
    """The tools that the model is told of."""
    schemas: Schemas = field(default_factory=dict)
    """The parameters of the tools that it may call."""
    is_forced: bool = False
    is_single: bool = False

    @property
    def strict(self) -> Schemas:
        """The schemas that a call must fit even amid free text."""
        names = {each["function"]["name"] for each in self.definitions or () if each["function"].get("strict")}
        return {name: schema for name, schema in self.schemas.items() if name in names}

    @classmethod
    def checked(cls, tools: object, choice: object, parallel: object) -> Tools:
        if not isinstance(tools, list | tuple | None):
            raise UsageError(f"tools cannot be {tools!r:.80}. Give a list, such as [{_TOOL}].")
        if not isinstance(parallel, bool):
            raise UsageError(f"parallel_tool_calls cannot be {parallel!r:.80}: it should be true or false.")
        definitions = [_definition(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())]
        schemas: dict[str, Any] = {}
        for function in (definition["function"] for definition in definitions):
            if function["name"] in schemas:
                raise UsageError(f"two of the tools are named {function['name']!r}. Rename one.")
            schemas[function["name"]] = function.get("parameters", {})

        if choice is None or (isinstance(choice, str) and choice in ("auto", "none")):
            return cls(definitions or None, {} if choice == "none" else schemas, False, not parallel)
        name = None if isinstance(choice, str) and choice == "required" else _chosen(choice)
        if not schemas:
            raise UsageError("tool_choice asks for a call, and there are no tools. Give some, or leave it out.")
        if name is None:
            return cls(definitions, schemas, True, not parallel)
        if name not in schemas:
            raise UsageError(f"tool_choice names an {unknown('tool', name, schemas)}")
        return cls(definitions, {name: schemas[name]}, True, True)


def _definition(tool: object, where: str) -> dict[str, Any]:
    try:
        copy = json.loads(well_formed(json.dumps(tool, allow_nan=False, ensure_ascii=False)))
    except (RecursionError, TypeError, ValueError) as error:
        raise UsageError(f"{where} is not JSON ({error}). A tool looks like {_TOOL}.") from None
    if not isinstance(copy, dict) or copy.get("type") != "function" or not isinstance(copy.get("function"), dict):
        raise UsageError(f"{where} is not a function. A tool looks like {_TOOL}.")
    function = {key: value for key, value in copy["function"].items() if value is not None}
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise UsageError(f"{where} has no name. A tool looks like {_TOOL}.")
    if not isinstance(function.get("description", ""), str):
        raise UsageError(f"{where} has a description that is not text. Give a string.")
    if not isinstance(function.get("strict", False), bool):
        raise UsageError(f"{where} cannot have strict {function['strict']!r:.80}: it should be true or false.")
    parameters = function.get("parameters")
    if isinstance(parameters, dict):  # Clients in Go write an empty list as null.
        nullable = ("properties", "required")
        function["parameters"] = {
            key: value for key, value in parameters.items() if value is not None or key not in nullable
        }
    if not _describes_object(function.get("parameters", {})):
        raise UsageError(
            f"{where} has parameters that are not the JSON schema of an object. A tool looks like {_TOOL}."
        )
    return copy | {"function": function}


def _describes_object(schema: object) -> bool:
    return (
        isinstance(schema, dict)
        and schema.get("type", "object") == "object"
        and isinstance(schema.get("properties", {}), dict)
        and isinstance(schema.get("required", []), list)
        and all(isinstance(name, str) for name in schema.get("required", []))
    )


def _chosen(choice: object) -> str:
    function = choice.get("function") if isinstance(choice, Mapping) and choice.get("type") == "function" else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if isinstance(name, str):
        return name
    raise UsageError(f"tool_choice cannot be {choice!r:.80}. Give {_CHOICES}.")
