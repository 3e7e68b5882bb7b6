"""The notations in which models write tool calls. Each reader takes what is between the markers, or raises."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

Schemas = Mapping[str, Mapping[str, Any]]
"""Each tool's parameters, by its name."""

GEMMA_QUOTE = '<|"|>'

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "/": "/", "'": "'", '"': '"'}
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def read_json(text: str, _: Schemas) -> list[Call]:
    """`{"name": "f", "arguments": {"x": 1}}`, or a list of such."""
    found, calls = json.loads(text, strict=False), []
    for call in found if isinstance(found, list) else [found]:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise ValueError("a call has a name")
        if call.keys() - {"name", "arguments", "parameters", "type", "id"}:
            raise ValueError("a call has nothing beside its arguments")
        arguments = call.get("arguments", call.get("parameters", {}))
        if not isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
            raise ValueError("arguments are an object")
        calls.append(Call(call["name"], arguments))
    return calls


def read_tags(text: str, schemas: Schemas) -> list[Call]:
    """`<function=f><parameter=x>1</parameter></function>`. The values have no types but those in the schema."""
    scanner, calls = _Scanner(text), []
    while function := scanner.take(r"<function=([^>\n]+)>"):
        schema, arguments = schemas.get(function[1], {}), {}
        while found := scanner.take(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))"):
            if "\n<parameter=" in found[2]:
                raise ValueError("a parameter is not closed")
            arguments[found[1]] = _typed(found[2], set(_types(schema.get("properties", {}).get(found[1]), schema)))
        scanner.expect("</function>")
        calls.append(Call(function[1], arguments))
    return scanner.ended(calls)


def read_python(text: str, _: Schemas) -> list[Call]:
    """`[f(x=1), g(y='a')]`"""
    scanner = _Scanner(text)

    def call() -> Call:
        return Call(scanner.expect(r"([^\s(]+)\(")[1], dict(scanner.items(lambda: scanner.pair("="), r"\)")))

    return scanner.ended(scanner.items(call, r"\]" if scanner.take(r"\[") else r"\Z"))


def read_gemma(text: str, _: Schemas) -> list[Call]:
    """`call:f{x:1,y:<|"|>a<|"|>}`"""
    scanner = _Scanner(text)
    return scanner.ended([Call(scanner.expect(r"call:([^\s{]+)(?=\s*\{)")[1], scanner.value())])


def write_json(call: Call) -> str:
    return json.dumps(call._asdict(), ensure_ascii=False)


def write_python(call: Call) -> str:
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call.arguments.items())
    return f"[{call.name}({', '.join(pairs)})]"


class _Scanner:
    """Literals as JSON, Python and Gemma write them. Models mix the three."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(rf"\s*+(?:{pattern})", re.DOTALL).match(self._text, self._at):
            self._at = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if not (found := self.take(pattern)):
            raise ValueError(f"expected {pattern} at {self._at}")
        return found

    def ended(self, result: T) -> T:
        self.expect(r"\Z")
        return result

    def items(self, item: Callable[[], T], closing: str) -> list[T]:
        found = []
        while not self.take(closing):
            found.append(item())
            self.expect(f",|(?={closing})")
        return found

    def pair(self, sign: str) -> tuple[str, Any]:
        key = self._string()
        key = self.expect(rf"[^{sign},(){{}}]+")[0].strip() if key is None else key
        self.expect(sign)
        return key, self.value()

    def value(self) -> Any:
        if (text := self._string()) is not None:
            return text
        if self.take(r"\{"):
            return dict(self.items(lambda: self.pair(":"), r"\}"))
        if self.take(r"[\[(]"):
            return self.items(self.value, r"[\])]")
        word = self.expect(r"[\w.+-]+")[0].strip()
        return _WORDS[word.lower()] if word.lower() in _WORDS else json.loads(word)

    def _string(self) -> str | None:
        if found := self.take(f"{re.escape(GEMMA_QUOTE)}(.*?){re.escape(GEMMA_QUOTE)}"):
            return found[1]
        # LFM2 escapes no apostrophe, so a quote only ends a string where one can end.
        if found := self.take(r"""(["'])((?:\\.|[^\\])*?)\1(?=\s*(?:[,:)\]}]|\Z))"""):
            return re.sub(r"((?:\\u[0-9a-fA-F]{4})+)|\\(.)", _unescaped, found[2])
        return None


def _unescaped(escape: re.Match[str]) -> str:
    return str(json.loads(f'"{escape[1]}"')) if escape[1] else _ESCAPES.get(escape[2], escape[0])


def _typed(text: str, types: set[str]) -> Any:
    """The text as a value of one of these JSON types, or else as it is."""
    with suppress(ValueError):
        scanner = _Scanner(text)
        value = scanner.ended(scanner.value())
        json.dumps(value, allow_nan=False)
        if type(value) is float and value.is_integer() and "integer" in types:
            return int(value)
        is_word = value is None and "string" in types and text not in ("null", "None")
        if (_TYPES.get(type(value)) in types and not is_word) or (type(value) is int and "number" in types):
            return value
    return text


def _types(schema: Any, root: Mapping[str, Any], seen: tuple[str, ...] = ()) -> Iterator[str]:
    """The JSON types that a schema names."""
    if not isinstance(schema, Mapping):
        return
    yield from map(str, _listed(schema.get("type", [])))
    constants = _listed(schema.get("enum", [])) + ([schema["const"]] if "const" in schema else [])
    yield from (_TYPES.get(type(constant), "string") for constant in constants)
    for key in ("anyOf", "oneOf", "allOf"):
        for option in _listed(schema.get(key, [])):
            yield from _types(option, root, seen)
    if isinstance(path := schema.get("$ref"), str) and path not in seen:
        target: Any = root
        for key in path.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        yield from _types(target, root, (*seen, path))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
