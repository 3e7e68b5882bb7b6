"""The terminals of a grammar: regular languages in llguidance's Lark, which has `&` for both and `~` for not."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Sequence

from llguidance import LLMatcher, LLTokenizer

from infer.text.schemas.bytewise import NO_FORCING, new_matcher, next_bytes, reason_for
from infer.text.schemas.limits import Budget, SchemaError

EMPTY = '""'

_SYMBOL = re.compile(r'("(?:[^"\\]|\\.)*+"|/(?:[^/\\]|\\.)++/|T\d+)(?:\{(\d+))?')
"""A string, a regular expression or a terminal's name, and the least count of it."""
_MAX_DEPTH = 200
_MATCHERS_KEPT = 16


def literal(text: str) -> str:
    """Lark for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_literal(value: object) -> str:
    """Lark for exactly this value's JSON."""
    return literal(json.dumps(value, ensure_ascii=False))


def repeated(symbol: str, least: int, most: int | None) -> str:
    """Lark for so many of a symbol."""
    return EMPTY if most == 0 else f"{symbol}{{{least},{'' if most is None else most}}}"


class Terminals:
    """Names each distinct terminal once. Wherever a terminal may be None, that is the one which matches nothing."""

    def __init__(self, byte_tokenizer: LLTokenizer, budget: Budget) -> None:
        self._tokenizer = byte_tokenizer
        self._budget = budget
        self._names: dict[str, str] = {}
        self._bodies: dict[str, str] = {}
        self._uses: dict[str, list[str]] = {}
        self._depths: dict[str, int] = {}
        self._lengths: dict[str, int] = {}
        self._first_bytes: dict[str, bytes] = {}
        self._matcher = functools.lru_cache(_MATCHERS_KEPT)(self._compile)

    def define(self, body: str) -> str:
        self._budget.spend(1 + len(body) // 64)
        if body in self._bodies:
            return body
        if body not in self._names:
            name = f"T{len(self._names)}"
            self._names[body] = name
            self._bodies[name] = body
            symbols = _SYMBOL.findall(body)
            self._uses[name] = [symbol for symbol, _ in symbols if symbol in self._bodies]
            lengths = [self.length(symbol) * max(int(count or 1), 1) for symbol, count in symbols]
            self._lengths[name] = max(lengths) if body.startswith(f"{symbols[0][0]} | ") else sum(lengths)
            self._depths[name] = 1 + max((self._depths[used] for used in self._uses[name]), default=0)
            if self._depths[name] > _MAX_DEPTH:
                raise SchemaError(f"a pattern's groups and assertions are more than the limit of {_MAX_DEPTH} deep")
        return self._names[body]

    def length(self, symbol: str) -> int:
        """Roughly, the most text in a row that a terminal or a literal can leave no choice in."""
        return self._lengths.get(symbol, len(symbol))

    def any_of(self, terminals: Iterable[str | None]) -> str | None:
        distinct = dict.fromkeys(filter(None, terminals))
        return self.define(" | ".join(distinct)) if distinct else None

    def joined(self, *terminals: str | None) -> str | None:
        if None in terminals:
            return None
        return self.define(" ".join(each for each in terminals if each and each != EMPTY) or EMPTY)

    def all_of(self, terminals: Sequence[str | None]) -> str | None:
        return None if None in terminals else self.define(" & ".join(dict.fromkeys(filter(None, terminals))))

    def without(self, first: str | None, second: str | None) -> str | None:
        return self.define(f"{first} & ~{second}") if first and second else first

    def first_bytes(self, terminal: str) -> bytes:
        """The bytes that a match can start with. There are none if the terminal matches nothing."""
        if terminal not in self._first_bytes:
            with self._budget.timed():
                self._first_bytes[terminal] = next_bytes(self._matcher(terminal))
        return self._first_bytes[terminal]

    def matches(self, terminal: str | None, text: str) -> bool:
        """`text` is a JSON string, so it is the start of no longer match."""
        if terminal is None:
            return False
        data = text.encode()
        with self._budget.timed():
            matcher = self._matcher(terminal)
            is_match = matcher.validate_tokens(list(data)) == len(data)
        if matcher.is_error():
            raise SchemaError(reason_for(matcher.get_error()))
        return is_match

    def definitions(self, terminals: Iterable[str]) -> dict[str, str]:
        """These terminals, and those that they use."""
        found: dict[str, str] = {}
        waiting = list(terminals)
        while waiting:
            name = waiting.pop()
            if name in self._bodies and name not in found:
                found[name] = self._bodies[name]
                waiting += self._uses[name]
        return found

    def _compile(self, terminal: str) -> LLMatcher:
        rules = {"start": terminal} | self.definitions([terminal])
        matcher = new_matcher(
            self._tokenizer, NO_FORCING + "\n".join(f"{name}: {body}" for name, body in rules.items())
        )
        if matcher.is_error():
            raise SchemaError(reason_for(matcher.get_error()))
        return matcher
