"""Finds stop strings in text that arrives in pieces."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from infer.errors import UsageError


class StopMatcher:
    """Passes on the text before a stop string, holding back whatever may yet become one.

    The stop string that is completed first wins, and the longest of those that end together. So the outcome is the
    same however the text is cut.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = (stops,) if isinstance(stops, str) else tuple(stops)
        for stop in self._stops:
            if not isinstance(stop, str) or not stop:
                raise UsageError(f"{stop!r} cannot be a stop string. Give text of at least one character.")
        self._initials = re.compile("|".join(re.escape(stop[0]) for stop in self._stops))
        self._held = ""
        self.stopped = False
        self.found: str | None = None

    def push(self, text: str) -> str:
        """Take the next piece, and return what is now safe to send. Nothing is, once `stopped` is set."""
        if self.stopped:
            return ""
        if not self._stops:
            return text
        text = self._held + text
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            self._held = ""
            end, start = min(found)
            self.found = text[start:end]
            return text[:start]
        tails = (text[initial.start() :] for initial in self._initials.finditer(text))
        self._held = next((tail for tail in tails if any(stop.startswith(tail) for stop in self._stops)), "")
        return text.removesuffix(self._held)

    def flush(self) -> str:
        """The text that is still held back when no more will come."""
        held = self._held
        self._held = ""
        return held


class ControlStops:
    """Lets stop strings name control tokens, which a reply's text leaves out.

    While stops are looked for, a lone surrogate stands in for each such token. No decoded text has one.
    """

    def __init__(self, stops: Sequence[str], controls: Mapping[str, int], visible: Collection[str]) -> None:
        """`controls` has the ids of the control tokens that the stops name. The `visible` ones need no stand-in."""
        names = sorted((name for name in controls if name not in visible), key=len, reverse=True)
        stand_ins = dict(zip(names, map(chr, range(0xD800, 0xE000)), strict=False))
        self._of_token = {controls[name]: stand_in for name, stand_in in stand_ins.items()}
        self._removal = dict.fromkeys(map(ord, stand_ins.values()))
        self._given = {}
        for stop in stops:
            rewritten = stop
            for name, stand_in in stand_ins.items():
                rewritten = rewritten.replace(name, stand_in)
            self._given[rewritten] = stop
        self.stops = list(dict.fromkeys([*stops, *self._given]))
        """Each stop string twice: with stand-ins, and as it was given, since a model may spell a name out."""

    def stand_in(self, token: int) -> str:
        return self._of_token.get(token, "")

    def removed(self, text: str) -> str:
        """The text without stand-ins."""
        return text.translate(self._removal) if self._removal else text

    def as_given(self, stop: str) -> str:
        return self._given.get(stop, stop)
