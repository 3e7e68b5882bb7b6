"""A shape is the values of one JSON type that meet some keywords. Any schema is a union of shapes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from infer.text.schemas.document import Node, Schema
from infer.text.schemas.limits import MAX_COUNT, SchemaError

Term = tuple[Schema, ...]
"""Schemas that a value must meet all at once."""

KEYWORDS = {
    "null": frozenset[str](),
    "boolean": frozenset[str](),
    "number": frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}),
    "string": frozenset({"minLength", "maxLength", "pattern", "format", "contentEncoding"}),
    "array": frozenset({"minItems", "maxItems", "items", "prefixItems", "uniqueItems"}),
    "object": frozenset({"minProperties", "maxProperties", "properties", "required"})
    | {"patternProperties", "additionalProperties", "propertyNames"},
}
"""What constrains the values of each type, and those of no other."""


@dataclass(frozen=True, eq=False)
class Shape:
    """What an array or an object holds stays a term until it is asked for, so a schema may refer to itself."""

    kind: str
    parts: tuple[Node, ...] = ()
    """Schemas whose `KEYWORDS` all hold. Their unions and references have been dealt with."""
    choices: tuple[Any, ...] | None = None
    """The only values that a scalar may have."""
    is_integer: bool = False
    excluded_patterns: tuple[str, ...] = ()
    excluded_texts: tuple[str, ...] = ()

    def meeting(self, part: Node) -> Shape:
        if KEYWORDS[self.kind].isdisjoint(part) or any(part is each for each in self.parts):
            return self
        return replace(self, parts=(*self.parts, part))

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for shapes that have the very same parts, as two references to one definition do."""
        parts = tuple(map(id, self.parts))
        return self.kind, parts, self.choices, self.is_integer, self.excluded_patterns, self.excluded_texts

    def values(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def counts(self, noun: str) -> tuple[int, float]:
        """The least and the most `Length`, `Items` or `Properties`."""
        least = int(max(self.values(f"min{noun}"), default=0))
        if least > MAX_COUNT:
            raise SchemaError(f"min{noun} is above the limit of {MAX_COUNT:,}")
        most = min(self.values(f"max{noun}"), default=math.inf)
        return least, int(most) if most <= MAX_COUNT else math.inf

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for names in self.values("required") for name in names)

    @cached_property
    def listed(self) -> dict[str, None]:
        """The names of an object's properties, in the order in which they are written."""
        return dict.fromkeys(name for names in self.values("properties") for name in names) | self.required

    def member(self, name: str | None, is_match: Callable[[str], bool]) -> Term:
        """What a property must meet. None is a name that is not listed, and `is_match` tells the name's patterns."""
        term: list[Schema] = []
        for part in self.parts:
            own = [schema for pattern, schema in part.get("patternProperties", {}).items() if is_match(pattern)]
            if name in part.get("properties", ()):
                own.insert(0, part["properties"][name])
            term += own or [part.get("additionalProperties", True)]
        return tuple(term)

    @property
    def positions(self) -> int:
        """How many of an array's first items have schemas of their own."""
        return max((len(items_of(part)[0]) for part in self.parts), default=0)

    def item(self, index: int) -> Term:
        return tuple(first[index] if index < len(first) else rest for first, rest in map(items_of, self.parts))


def items_of(node: Node) -> tuple[list[Schema], Schema]:
    """The schemas of an array's first items and of the rest, as any draft writes them."""
    if isinstance(node.get("items"), list):
        return node["items"], node.get("additionalItems", True)
    return node.get("prefixItems", []), node.get("items", True)


def kind_of(value: object) -> str:
    kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "number")
