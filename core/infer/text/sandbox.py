"""Runs a chat template in Jinja's sandbox, in the dialect that transformers gives template authors."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from infer.errors import InferError


class Template:
    """A template is code from a stranger, so anything that it raises is the template's fault."""

    def __init__(self, source: str, model: Path) -> None:
        self._name = f"the chat template of {model}"
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse, strftime_now=_now)
        try:
            self._template = sandbox.from_string(source)
        except Exception as error:
            raise InferError(
                f"{self._name} is broken: {error}. Use raw completion (--raw), or another copy of the model."
            ) from error

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except _Refusal as refusal:
            raise InferError(f"{self._name} refuses these messages: {refusal}") from None
        except Exception as error:
            raise InferError(
                f"{self._name} failed on these messages: {error}. Check their fields, or use raw completion (--raw)."
            ) from error


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders what it encloses."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Refusal(Exception):
    """The template's own complaint about a conversation."""


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
