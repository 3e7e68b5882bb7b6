"""The time and the memory that one run of a chat template may take, and what its operations would cost."""

from __future__ import annotations

import re
import string
import time
from collections.abc import ItemsView, Iterable, KeysView, Sequence, ValuesView
from types import MethodType
from typing import Any, TypeVar

T = TypeVar("T")

SECONDS = 2.0
SECONDS_A_MESSAGE = 0.01
"""It is added again for each 500 messages, since some templates go through them all at each one."""
LARGEST = 1 << 20
"""The largest size of a value, beyond eight times that of the chat. A character counts 1, and an item `_ITEM` more."""
TOTAL = 1 << 24
"""The largest size of all values together, beyond 32 times that of the conversation for each of its messages."""

_ITEM = 16
_NUMBER_BITS = 1 << 10
_ENDLESS = 1 << 62
_CONTAINERS = (list, tuple, dict, set, KeysView, ValuesView, ItemsView)


class OverBudget(Exception):
    """A template has passed a limit. The message is a clause that says which."""


class TemplateBudget:
    """The limits of one run of a template. They grow with the conversation, since templates look back over it."""

    def __init__(self, given: object = None, messages: int = 0) -> None:
        self._known: dict[int, tuple[int, object]] = {}
        size = self.size_of(given)
        self._largest = LARGEST + 8 * size
        self._left = TOTAL + 32 * size * messages
        self._seconds = SECONDS + SECONDS_A_MESSAGE * messages * (1 + messages / 500) + size / TOTAL
        self._wall_deadline = time.monotonic() + self._seconds
        self._cpu_deadline = time.thread_time() + self._seconds

    def check(self, size: int = 0) -> None:
        """Raises `OverBudget` if the time is up, or if a value of this size may not be made."""
        if size > self._largest or self._left < 0:
            raise OverBudget("needs more memory than a template may have")
        # Only this thread's own work counts, but its clock is the slower one to read.
        if time.monotonic() > self._wall_deadline and time.thread_time() > self._cpu_deadline:
            raise OverBudget(f"did not finish in {self._seconds:.0f} seconds")

    def charged(self, value: T) -> T:
        size = self.size_of(value)
        self._left -= size
        self.check(size)
        return value

    def joined(self, texts: Iterable[str]) -> str:
        parts = []
        size = 0
        for text in texts:
            size += len(text)
            self.check(size)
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
        # No template can change a container. It is held, so that its id stays its own.
        if id(value) not in self._known:
            items = (*value, *value.values()) if isinstance(value, dict) else value
            self._known[id(value)] = _ITEM * (len(items) + 1) + sum(map(self.size_of, items)), value
        return self._known[id(value)][0]

    def check_call(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Checks an operator, a filter or a method before it runs. Those named here can make far more than they get."""
        size = self.size_of(subject)
        others = sum(map(self.size_of, arguments))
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
                self.check(size * others >> 10)  # These take time, not memory.


def _formatted(form: str, arguments: int) -> int:
    """The most that `%` or `format` can make of it."""
    try:
        specifications = [each or "" for _, name, each, _ in string.Formatter().parse(form) if name is not None]
    except ValueError:
        specifications = []
    specifications += re.findall(r"[%)](?=([-#+ \d.*]*))", form) if "%" in form else []
    if any(re.search(r"[{*]|\d{6}", each) for each in specifications):
        raise OverBudget("formats a value to a width that has no bound")
    return sum(arguments + sum(map(int, re.findall(r"\d+", each))) for each in specifications)
