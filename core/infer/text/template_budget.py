"""The time and the memory that one run of a chat template may take, and what its operations would cost."""

from __future__ import annotations

import re
import string
import time
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Sequence, ValuesView
from types import MethodType
from typing import Any, TypeVar

T = TypeVar("T")

SECONDS = 2.0
SECONDS_A_MESSAGE = 0.01
"""Times one more for each 500 messages, since some templates go through them all at each one."""
LARGEST = 1 << 20
"""The size of a value, beyond eight times that of the conversation. A character counts 1, and an item `_ITEM` more."""
TOTAL = 1 << 24
"""The size of all values together, beyond 32 times that of the conversation for each of its messages."""

_ITEM = 16
_NUMBER_BITS = 1 << 10
_ENDLESS = 1 << 62
_CONTAINERS = (list, tuple, dict, set, KeysView, ValuesView, ItemsView)


class Overdrawn(Exception):
    """Its text is a clause about the template."""


class Allowance:
    """It grows with the conversation, since templates look back over the messages and build on their own output."""

    def __init__(self, given: object = None, messages: int = 0) -> None:
        self._known: dict[int, tuple[int, object]] = {}
        size = self.size_of(given)
        self._largest, self._left = LARGEST + 8 * size, TOTAL + 32 * size * messages
        self._seconds = SECONDS + SECONDS_A_MESSAGE * messages * (1 + messages / 500) + size / TOTAL
        self._soonest, self._end = time.monotonic() + self._seconds, time.thread_time() + self._seconds

    def check(self, size: int = 0) -> None:
        """Before something of this size is made."""
        if size > self._largest or self._left < 0:
            raise Overdrawn("needs more memory than a template may have")
        # Only this thread's own work counts, but its clock is the slower one to read.
        if time.monotonic() > self._soonest and time.thread_time() > self._end:
            raise Overdrawn(f"did not finish in {self._seconds:.0f} seconds")

    def charged(self, value: T) -> T:
        self._left -= (size := self.size_of(value))
        self.check(size)
        return value

    def each(self, values: Iterable[T]) -> Iterator[T]:
        return map(self.charged, values)

    def joined(self, texts: Iterable[str]) -> str:
        parts, size = [], 0
        for text in texts:
            self.check(size := size + len(text))
            parts.append(text)
        return "".join(parts)

    def size_of(self, value: Any) -> int:
        """About the length of its text, in which a part that is shared counts each time."""
        if isinstance(value, (str, range)):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3 if value.bit_length() <= _NUMBER_BITS else _ENDLESS
        if isinstance(value, MethodType):
            return self.size_of(value.__self__)
        if not isinstance(value, _CONTAINERS):
            return 0
        if (
            id(value) not in self._known
        ):  # No template can change a container. It is held, so that its id stays its own.
            items = (*value, *value.values()) if isinstance(value, dict) else value
            self._known[id(value)] = _ITEM * (len(items) + 1) + sum(map(self.size_of, items)), value
        return self._known[id(value)][0]

    def check_call(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Before an operator, a filter or a method. Those named here can make far more than they are given."""
        size, others = self.size_of(subject), sum(map(self.size_of, arguments))
        self.check(max(size, others))
        numbers = sum(abs(each) for each in arguments if isinstance(each, int))
        match name, subject, *arguments:
            case "*", int(), int():
                pass
            case ("*", int(times), each) | ("*", each, int(times)):
                self.check(times * self.size_of(each))
            case "**", int(base), int(power):
                self.check(0 if base.bit_length() * power <= _NUMBER_BITS else _ENDLESS)
            case "%" | "format" | "format_map", str(form), *_:
                self.check(_formatted(form, others))
            case "replace", _, old, *_:
                self.check(str(subject).count(str(old)) * (others - self.size_of(old)))
            case "join", str(separator), items if hasattr(items, "__len__"):
                self.check(size * others if isinstance(items, str) else len(separator) * len(items))
            case "join" | "sum", items, *_ if hasattr(items, "__len__"):
                self.check(len(items) * (others if name == "join" else size * bool(others) // _ITEM))
            case "indent", *_:
                self.check(len(str(subject).splitlines()) * (numbers + others))
            case "center" | "ljust" | "rjust" | "zfill" | "batch" | "slice" | "tojson", *_:
                self.check(_ITEM * numbers)
            case "round", *_:
                self.check(numbers**2)
            case "strip" | "lstrip" | "rstrip" | "trim" | "rfind" | "rindex" | "rsplit" | "rpartition", *_:
                self.check(size * others >> 10)  # These take time, not room.


def _formatted(form: str, arguments: int) -> int:
    """The most that `%` or `format` can make of it."""
    try:
        specifications = [each or "" for _, name, each, _ in string.Formatter().parse(form) if name is not None]
    except ValueError:
        specifications = []
    specifications += re.findall(r"[%)](?=([-#+ \d.*]*))", form) if "%" in form else []
    if any(re.search(r"[{*]|\d{6}", each) for each in specifications):
        raise Overdrawn("formats a value to a width that has no bound")
    return sum(arguments + sum(map(int, re.findall(r"\d+", each))) for each in specifications)
