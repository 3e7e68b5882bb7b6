"""Finds stop strings in text that arrives in pieces."""

from __future__ import annotations

import re
from collections.abc import Sequence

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
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            end, start = min(found)
            self.found = text[start:end]
            return text[:start]
        tails = (text[initial.start() :] for initial in self._initials.finditer(text))
        self._held = next((tail for tail in tails if any(stop.startswith(tail) for stop in self._stops)), "")
        return text.removesuffix(self._held)

    def flush(self) -> str:
        """The text that is still held back when no more will come."""
        held, self._held = self._held, ""
        return held
