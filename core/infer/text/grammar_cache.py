"""Keeps a model's latest compiled grammars, so that the choices of a request and its repeats compile once."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from llguidance import LLMatcher

from infer.forking import repair_after_fork

MAX_GRAMMARS = 8
MAX_TOKENS = 1 << 16
"""Copies of a matcher share a lexer that grows with use, so a grammar is compiled anew after so many tokens."""


@dataclass
class Compiled:
    """A compiled grammar, as matchers that have read nothing. Each reply takes copies of them."""

    tokens: LLMatcher
    bytewise: LLMatcher | None
    """Only a grammar with sets has this, for `DistinctItems`."""
    tokens_served: int = 0


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    compiled: Compiled | None = None


class GrammarCache:
    """An LRU cache of compiled grammars. It is thread-safe, and a thread waits only for the grammar that it wants."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        repair_after_fork(self)

    def after_fork(self) -> None:
        """A child starts with no grammars, since an entry's lock or its shared lexer may have been in use."""
        self._lock = threading.Lock()
        self._entries = OrderedDict()

    def get(self, key: str, compile: Callable[[], Compiled]) -> Compiled:
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
            self._entries.move_to_end(key)
            if len(self._entries) > MAX_GRAMMARS:
                self._entries.popitem(last=False)
        with entry.lock:
            if entry.compiled is None or entry.compiled.tokens_served >= MAX_TOKENS:
                entry.compiled = compile()
            return entry.compiled
