"""The context-free rules of a grammar, which are pruned to those that can be finished before they are written out."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

from infer.text.schemas.limits import MAX_COUNTED, MAX_RULE_DEPTH, MAX_SYMBOLS, Budget, SchemaError
from infer.text.schemas.terminals import repeated

Alternative = tuple[str, ...]
"""Symbols in a row. Each is Lark: a rule's name with or without a count, a terminal, or a literal."""

COMMA = '", "'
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


def separated(rules: Rules, item: Alternative, least: int, most: float) -> Alternative:
    """From `least` to `most` of an item, with commas between them. Both counts are at least one."""
    if most == 1:
        return item
    more = rules.new((COMMA, *item))
    return (*item, repeated(more, least - 1, None if math.isinf(most) else int(most) - 1))


class Members:
    """Writes the rules for the inside of an object: its properties in order, any of the optional ones left out.

    The rules form a balanced tree over the properties, so their number is linear and their depth logarithmic.
    """

    def __init__(
        self, rules: Rules, budget: Budget, listed: Sequence[tuple[Alternative, bool]], other: Alternative | None
    ) -> None:
        """Each listed member comes with whether it is required. Any number of `other` may follow them."""
        self._rules = rules
        self._budget = budget
        self._listed = len(listed)
        self._members = [member for member, _ in listed] + ([other] if other else [])
        self._required_before = [0, *accumulate([*(int(is_required) for _, is_required in listed), 0])]
        self._runs: dict[tuple[int, int, float, float], Alternative | None] = {}

    def between(self, least: int, most: float) -> Iterator[Alternative]:
        """The ways to write so many members."""
        required = self._required(0, self._listed)
        optional = self._listed - required
        counted = min((most if most < self._capacity(0, len(self._members)) else least) - required, optional)
        if counted > 1 and counted * optional > MAX_COUNTED:
            raise SchemaError(
                f"minProperties or maxProperties counts {counted} of {optional} optional properties, "
                f"and the limit for their product is {MAX_COUNTED:,}"
            )
        return self._ways(0, len(self._members), least, most)

    def _ways(self, start: int, end: int, least: float, most: float) -> Iterator[Alternative]:
        if least <= 0 <= most and not self._required(start, end):
            yield ()
        least = max(least, 1, self._required(start, end))
        most = min(most, self._capacity(start, end))
        key = (start, end, least, most)
        if key not in self._runs:
            self._runs[key] = self._run(start, end, int(least), most) if least <= most else None
        run = self._runs[key]
        if run:
            yield run

    def _run(self, start: int, end: int, least: int, most: float) -> Alternative:
        """At least one member."""
        members = self._members
        if start == self._listed:
            return separated(self._rules, members[start], least, most)
        if end - start == 1:
            return members[start]
        if self._required(start, end) == end - start:
            return (self._rules.new(tuple(symbol for each in members[start:end] for symbol in (COMMA, *each))[1:]),)

        middle = (start + end) // 2
        # The first half's count matters only up to the point where it settles both bounds.
        enough = 1 if least <= max(self._required(start, end), 1) else least
        has_room = most == self._capacity(start, end)
        exact = enough if has_room else int(min(middle - start, most)) + 1
        counts = [(count, float(count)) for count in range(exact)] + ([(enough, math.inf)] if has_room else [])
        self._budget.spend(len(counts))
        alternatives = [
            (*first, COMMA, *second) if first and second else first + second
            for fewest, highest in counts
            for first in self._ways(start, middle, fewest, highest)
            for second in self._ways(middle, end, least - highest, most - fewest)
        ]
        return (self._rules.new(*alternatives),)

    def _required(self, start: int, end: int) -> int:
        return self._required_before[end] - self._required_before[start]

    def _capacity(self, start: int, end: int) -> float:
        return math.inf if end > self._listed else end - start
