"""The terminals of JSON strings."""

from __future__ import annotations

import json
from collections.abc import Iterable

from infer.text.schemas.formats import FORMATS, FREE_FORMATS, WIDER_FORMATS, time_zones
from infer.text.schemas.limits import Budget, SchemaError
from infer.text.schemas.patterns import parse
from infer.text.schemas.searches import Searches
from infer.text.schemas.shapes import Shape
from infer.text.schemas.terminals import Terminals, json_literal, literal, repeated

_PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
"""How pydantic's pattern for a `Decimal` starts. It may lack an end, and any text could then follow the digits."""
_UNDISPUTED = r"^[^\x1C-\x1F\x85\uFEFF]*$"
"""Text without the characters that are white space to only some of JavaScript, Python and Rust."""


class Strings:
    """Every terminal here has its quotes. None is the one that matches nothing."""

    def __init__(self, terminals: Terminals, budget: Budget) -> None:
        self._terminals = terminals
        self._searches = Searches(terminals, budget)
        self._patterns: dict[str, str | None] = {}

    def terminal(self, shape: Shape) -> str | None:
        """The strings of a shape."""
        if shape.choices is not None:
            return self.among(self.choices(shape))
        return self._constrained(shape)

    def choices(self, shape: Shape) -> list[str]:
        """Those of a shape's choices that meet its other constraints. A format overrules none of them."""
        least, most = shape.counts("Length")
        wanted = shape.values("pattern")
        return [
            text
            for text in shape.choices or ()
            if least <= len(text) <= most
            and text not in shape.excluded_texts
            and all(self.is_match(pattern, text) for pattern in wanted)
            and not any(self.is_match(pattern, text) for pattern in shape.excluded_patterns)
        ]

    def among(self, texts: Iterable[str]) -> str | None:
        return self._terminals.any_of(map(json_literal, texts))

    def is_match(self, pattern: str, text: str) -> bool:
        return self._terminals.matches(self.matching(pattern), json.dumps(text, ensure_ascii=False))

    def matching(self, pattern: str) -> str | None:
        """The strings in which a pattern is found."""
        if pattern not in self._patterns:
            try:
                self._patterns[pattern] = self.unless_empty(self._quoted(self._searches.containing(parse(pattern))))
            except SchemaError as error:
                raise SchemaError(f"in the pattern {pattern!r:.200}, {error}") from None
        return self._patterns[pattern]

    def unless_empty(self, terminal: str | None) -> str | None:
        """A grammar that led to a terminal with no match would leave the model with nothing to write."""
        return terminal if terminal and self._terminals.first_bytes(terminal) else None

    def _constrained(self, shape: Shape) -> str | None:
        terminals = self._terminals
        least, most = shape.counts("Length")
        if least > most:
            return None
        is_bounded = most != float("inf")
        sized = self._quoted(repeated(self._searches.character, least, int(most) if is_bounded else None))
        patterns = [
            f"(?:{pattern})$" if pattern.startswith(_PYDANTIC_DECIMAL) else pattern
            for pattern in shape.values("pattern")
        ]
        formats = [name for name in shape.values("format") if name not in FREE_FORMATS]
        if "base64" in shape.values("contentEncoding") and not formats and not patterns:
            formats.append("base64")
        if not (patterns or formats or shape.excluded_patterns or shape.excluded_texts):
            return sized
        unknown = [name for name in formats if name not in (*FORMATS, "zoneinfo")]
        if unknown and not patterns:
            raise SchemaError(f"it has no pattern for an unknown format: {unknown[0]:.80}")

        written = [self.matching(pattern) for pattern in patterns]
        if any(r"\s" in pattern.lower() for pattern in patterns):
            written.append(self.matching(_UNDISPUTED))
        known = FORMATS | WIDER_FORMATS if patterns else FORMATS
        formatted = [self.matching(f"^(?:{known[name]})$") for name in formats if name in known]
        if "zoneinfo" in formats:
            formatted.append(self.among(time_zones()))
        # Zod names a format beside a pattern of its own, and for a local time they disagree.
        for wanted in (written + formatted, written) if written else (formatted,):
            terminal = terminals.all_of([*wanted, sized] if least or is_bounded or not wanted else wanted)
            for pattern in shape.excluded_patterns:
                terminal = terminals.without(terminal, self.matching(pattern))
            terminal = self.unless_empty(terminals.without(terminal, self.among(shape.excluded_texts)))
            if terminal:
                return terminal
        return None

    def _quoted(self, text: str | None) -> str | None:
        return self._terminals.joined(literal('"'), text, literal('"'))
