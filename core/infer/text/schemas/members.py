"""The rules for the inside of an object: its properties in order, any of the optional ones left out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

from infer.text.schemas.limits import MAX_COUNTED, Budget, SchemaError
from infer.text.schemas.rules import Alternative, Rules
from infer.text.schemas.searches import repeated

COMMA = '", "'


def separated(rules: Rules, item: Alternative, least: int, most: float) -> Alternative:
    """From `least` to `most` of an item, with commas between them. Both counts are at least one."""
    if most == 1:
        return item
    more = rules.new((COMMA, *item))
    return (*item, repeated(more, least - 1, None if math.isinf(most) else int(most) - 1))


class Members:
    """The rules form a balanced tree over the properties, so their number is linear and their depth logarithmic."""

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
