"""Gives an argument that a model wrote as bare text the type that the tool's schema has for it."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from infer.text.dialects import Mismatch, as_json, escaped

Schema = Mapping[str, Any]

_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_ALL_TYPES = frozenset((*_TYPES.values(), "string"))
_IMPLIED_TYPES = {
    "object": ("properties", "additionalProperties", "required"),
    "array": ("items", "prefixItems"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("pattern", "minLength", "maxLength"),
}


@dataclass(frozen=True)
class ValueTypes:
    """What a schema lets a value be."""

    names: frozenset[str] = _ALL_TYPES
    """JSON's types."""
    strings: frozenset[str] = frozenset()
    """The strings that the schema spells out, which stay strings even if they look like something else."""
    is_declared: bool = False
    """Whether the schema speaks of the value at all."""

    def __and__(self, other: ValueTypes) -> ValueTypes:
        return ValueTypes(self.names & other.names, self.strings | other.strings, self.is_declared or other.is_declared)

    def __or__(self, other: ValueTypes) -> ValueTypes:
        """A branch that does not speak of the value is not the one that the model has followed."""
        if self.is_declared != other.is_declared:
            return self if self.is_declared else other
        return ValueTypes(self.names | other.names, self.strings | other.strings, self.is_declared)

    def is_string(self, start: str) -> bool:
        """Whether every text with this start is a string."""
        initials = {"array": "[(", "object": "{", "integer": "-0123456789", "number": "-0123456789"}
        start = start.strip()
        is_word = any(word.startswith(start.lower()) for word in ("true", "false", "null", "none"))
        may_convert = is_word or any(start[0] in initials.get(name, "") for name in self.names)
        return not (self.is_declared and may_convert and self.names - {"string"})

    def json_of(self, text: str) -> str:
        """The JSON of the text as a value of one of the types, or else as a string."""
        string = f'"{escaped(text)}"'
        if self.is_string(text) or text in self.strings:
            return string
        try:
            written = as_json(text)
        except Mismatch:
            return string
        value = json.loads(written)
        if type(value) is float and value.is_integer() and self.names & {"integer", "number"} == {"integer"}:
            return str(int(value))
        is_word = value is None and "string" in self.names and text not in ("null", "None")
        return written if _TYPES.get(type(value)) in self.names and not is_word else string


class Parameters:
    """The schema of a tool's arguments, through any references and combinations."""

    def __init__(self, root: Schema) -> None:
        self._root = root

    def types_of(self, name: str, earlier: Mapping[str, str]) -> ValueTypes:
        """What a parameter may be. The `earlier` arguments, as written, rule out union branches with another tag."""

        def declared(schema: Schema) -> ValueTypes:
            properties = _mapping(schema.get("properties"))
            if any(_contradicts(properties.get(key), text) for key, text in earlier.items()):
                return ValueTypes(frozenset())
            if name in properties:
                return self._of_value(properties[name])
            # Patterns are not run, since a client's could take any time. Each is a possibility.
            others = [*_mapping(schema.get("patternProperties")).values(), schema.get("additionalProperties")]
            found = [self._of_value(other) for other in others if other and isinstance(other, Mapping)]
            return functools.reduce(operator.or_, found, ValueTypes())

        try:
            found = self._combined(self._root, declared, {})
            return found if found.names or not earlier else self.types_of(name, {})
        except RecursionError:
            raise Mismatch from None

    def _of_value(self, schema: object) -> ValueTypes:
        return self._combined(schema, _own_types, {}) & ValueTypes(is_declared=True)

    def _combined(self, schema: object, own: Callable[[Schema], ValueTypes], seen: dict[int, ValueTypes]) -> ValueTypes:
        """What `own` finds in the schema and in those that it is composed of. Each is visited once."""
        if not isinstance(schema, Mapping):
            return ValueTypes()
        if id(schema) in seen:
            return seen[id(schema)]
        seen[id(schema)] = ValueTypes()
        result = own(schema)
        if not result.names:
            seen[id(schema)] = result
            return result
        for part in (*_listed(schema.get("allOf", [])), self._target(schema.get("$ref"))):
            result &= self._combined(part, own, seen)
        conditional = [schema.get("then"), schema.get("else"), *_mapping(schema.get("dependentSchemas")).values()]
        for branches in (_listed(schema.get("anyOf", [])), _listed(schema.get("oneOf", [])), conditional):
            if branches:
                result &= functools.reduce(operator.or_, (self._combined(each, own, seen) for each in branches))
        if schema.get("nullable") is True and own is _own_types:
            result = ValueTypes(result.names | {"null"}, result.strings, result.is_declared)
        seen[id(schema)] = result
        return result

    def _target(self, reference: object) -> object:
        """What a `$ref` points to: by a JSON pointer, or by the `$anchor` or `$id` of a definition."""
        if not isinstance(reference, str):
            return None
        for definition in map(_mapping, _mapping(self._root.get("$defs") or self._root.get("definitions")).values()):
            if reference in (definition.get("$id"), f"#{definition.get('$anchor')}"):
                return definition
        target: object = self._root
        for step in unquote(reference.partition("#")[2]).split("/")[1:]:
            children = {str(n): item for n, item in enumerate(target)} if isinstance(target, list) else _mapping(target)
            target = children.get(step.replace("~1", "/").replace("~0", "~"))
        return target


def _own_types(schema: Schema) -> ValueTypes:
    constants = _constants(schema)
    names = {str(name) for name in _listed(schema.get("type", []))} & _ALL_TYPES
    names = names or {_TYPES.get(type(constant), "string") for constant in constants}
    names = names or {name for name, keywords in _IMPLIED_TYPES.items() if schema.keys() & keywords}
    if "number" in names:
        names.add("integer")
    strings = frozenset(constant for constant in constants if isinstance(constant, str))
    return ValueTypes(frozenset(names), strings, is_declared=True) if names else ValueTypes()


def _contradicts(schema: object, text: str) -> bool:
    constants = _constants(_mapping(schema))
    return len(constants) == 1 and isinstance(constants[0], str) and constants[0] != text


def _constants(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum", []))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _mapping(value: object) -> Schema:
    return value if isinstance(value, Mapping) else {}
