"""The context-free rules of a grammar, which are pruned to those that can be finished before they are written out."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from infer.text.schemas.limits import MAX_RULE_DEPTH, MAX_SYMBOLS, SchemaError

Alternative = tuple[str, ...]
"""Symbols in a row. Each is Lark: a rule's name with or without a count, a terminal, or a literal."""

_RULE = re.compile(r"(r\d+)(?:\{(\d+))?")
"""A rule's name, and the least count of it."""


class Rules:
    """The named rules of a grammar, while it is being built."""

    def __init__(self) -> None:
        self._alternatives: dict[str, list[Alternative]] = {}
        self._symbols = 0
        self._finished: list[tuple[str, Alternative]] = []
        """After pruning, each alternative that is left. It comes after some alternative of each rule that it uses."""

    def new(self, *alternatives: Alternative) -> str:
        name = f"r{len(self._alternatives)}"
        self._alternatives[name] = []
        self.extend(name, alternatives)
        return name

    def extend(self, name: str, alternatives: Iterable[Alternative]) -> None:
        for alternative in alternatives:
            self._alternatives[name].append(alternative)
            self._symbols += len(alternative)
        if self._symbols > MAX_SYMBOLS:
            raise SchemaError(f"its grammar has more than the limit of {MAX_SYMBOLS:,} symbols")

    def prune(self) -> None:
        """Drops each alternative that no text can finish, such as one with a property that has no possible value."""
        rules = self._alternatives
        missing = {(name, each): set(_rules_in([each])) for name in rules for each in rules[name]}
        users = defaultdict(list)
        for entry, names in missing.items():
            for name in names:
                users[name].append(entry)
        self._finished = [entry for entry, names in missing.items() if not names]
        for name, _ in self._finished:
            for entry in users.pop(name, ()):
                missing[entry].remove(name)
                if not missing[entry]:
                    self._finished.append(entry)
        self._alternatives = {name: [each for each in rules[name] if not missing[name, each]] for name in rules}

    def longest_run(self, length_of: Callable[[str], int]) -> int:
        """Roughly, the most text in a row that the pruned rules can leave no choice in."""
        lengths: dict[str, int] = {}
        longest = 0
        for name, alternative in self._finished:
            length = 0
            for symbol in alternative:
                rule = _RULE.match(symbol)
                length += lengths[rule[1]] * int(rule[2] or 1) if rule else length_of(symbol)
            lengths.setdefault(name, length)
            longest = max(longest, length)
        return longest

    def is_empty(self, name: str) -> bool:
        return not self._alternatives[name]

    def reached_from(self, roots: Iterable[str]) -> dict[str, list[Alternative]]:
        reached: dict[str, list[Alternative]] = {}
        stack = [iter(roots)]
        while stack:
            name = next(stack[-1], None)
            if name is None:
                stack.pop()
            elif name not in reached:
                reached[name] = self._alternatives[name]
                stack.append(_rules_in(reached[name]))
            if len(stack) > MAX_RULE_DEPTH:
                raise SchemaError(f"its definitions lead more than the limit of {MAX_RULE_DEPTH:,} rules deep")
        return reached


def _rules_in(alternatives: Iterable[Alternative]) -> Iterator[str]:
    return (found[1] for symbols in alternatives for symbol in symbols if (found := _RULE.match(symbol)))
