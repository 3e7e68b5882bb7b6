"""A JSON schema as it was given: where its references lead, and whether its keywords are well formed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from infer.text.schemas.limits import SchemaError

Node = Mapping[str, Any]
Schema = Node | bool

KINDS = ("null", "boolean", "number", "string", "array", "object")
"""JSON's types. An integer is a number with one more constraint."""

_UNSUPPORTED = ("contains", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef")
_ROOT = "file:///schema.json"
"""The address of a schema that states none. Nothing is ever read from an address."""

_Check = Callable[[Any], bool]


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_flag(value: object) -> bool:
    return isinstance(value, bool)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not _is_flag(value) and abs(value) <= sys.float_info.max


def _is_type(value: object) -> bool:
    return value in (*KINDS, "integer")


def _list_of(check: _Check) -> _Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _map_of(check: _Check) -> _Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _either(first: _Check, second: _Check) -> _Check:
    return lambda value: first(value) or second(value)


_FORMS: dict[str, tuple[_Check, str]] = {
    keyword: (check, description)
    for keywords, check, description in [
        ("type", _either(_is_type, _list_of(_is_type)), "a JSON type, or a list of them"),
        ("enum", lambda value: isinstance(value, list), "a list"),
        ("$ref pattern format", _is_text, "a string"),
        ("uniqueItems", _is_flag, "true or false"),
        ("required", _list_of(_is_text), "a list of names"),
        ("minimum maximum", _is_number, "a number"),
        ("exclusiveMinimum exclusiveMaximum", _either(_is_number, _is_flag), "a number"),
        ("multipleOf", lambda value: _is_number(value) and value > 0, "a number above 0"),
        (
            "minLength maxLength minItems maxItems minProperties maxProperties",
            lambda value: _is_number(value) and value >= 0 and value == int(value),
            "a count",
        ),
        ("not if then else additionalItems additionalProperties propertyNames", _is_schema, "a schema"),
        ("items", _either(_is_schema, _list_of(_is_schema)), "a schema"),
        ("allOf anyOf oneOf prefixItems", _list_of(_is_schema), "a list of schemas"),
        ("properties patternProperties dependentSchemas", _map_of(_is_schema), "an object of schemas"),
        ("dependentRequired", _map_of(_list_of(_is_text)), "an object of lists of names"),
        ("dependencies", _map_of(_either(_is_schema, _list_of(_is_text))), "an object of schemas or lists of names"),
    ]
    for keyword in keywords.split()
}


class Document:
    """One JSON schema, indexed so that its references can be followed."""

    def __init__(self, root: Node) -> None:
        self._addressed: dict[str, Any] = {_ROOT: root}
        self._targets: dict[int, tuple[str, str]] = {}
        """For each node with a `$ref`, by its identity, the address and the fragment that it names."""
        self._checked: dict[int, Node] = {}
        try:
            self._index(root, _ROOT)
        except ValueError as error:
            raise SchemaError(f"it has an $id or a $ref that is not a URL ({error})") from None

    def check(self, node: Node) -> None:
        """Keywords that JSON Schema does not define constrain nothing, and are passed over."""
        if id(node) in self._checked:
            return
        for keyword, value in node.items():
            if keyword in _UNSUPPORTED and value is not True:
                raise SchemaError(f"{keyword} is not supported")
            if keyword in _FORMS and not _FORMS[keyword][0](value):
                raise SchemaError(f"{keyword} is {value!r:.80}, and should be {_FORMS[keyword][1]}")
        self._checked[id(node)] = node

    def resolve(self, node: Node, followed: Collection[int] = ()) -> Schema:
        """What the node's `$ref` leads to. `followed` has the identities of the references that led to the node."""
        if id(node) in followed:
            raise SchemaError(f"the $ref {node['$ref']!r:.200} leads only back to itself")
        address, fragment = self._targets[id(node)]
        is_pointer = fragment[:1] in ("", "/")
        target = self._addressed.get(address if is_pointer else f"{address}#{fragment}")
        for step in unquote(fragment).split("/")[1:] if is_pointer else ():
            if isinstance(target, list):
                target = target[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(target) else None
            else:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        if not isinstance(target, dict | bool):
            raise SchemaError(f"the $ref {node['$ref']!r:.200} leads to nothing inside the schema")
        return target

    def _index(self, value: object, base: str) -> None:
        if isinstance(value, list):
            for item in value:
                self._index(item, base)
        if not isinstance(value, dict):
            return
        if isinstance(value.get("$id"), str):
            base, anchor = _located(value["$id"], base)
            self._addressed.setdefault(f"{base}#{anchor}" if anchor else base, value)
        if isinstance(value.get("$anchor"), str):
            self._addressed.setdefault(f"{base}#{value['$anchor']}", value)
        if isinstance(value.get("$ref"), str):
            self._targets[id(value)] = _located(value["$ref"], base)
        for item in value.values():
            self._index(item, base)


def _located(reference: str, base: str) -> tuple[str, str]:
    if reference.startswith("#"):
        return base, reference[1:]
    address, fragment = urldefrag(urljoin(base, reference))
    if len(address) > 2048:
        raise ValueError("it is longer than 2,048 characters")
    return address, fragment
