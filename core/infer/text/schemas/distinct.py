"""Keeps the items of a set distinct while a reply is written, which no context-free grammar can do.

A second matcher follows the reply byte by byte. Its grammar allows the token `PROBE` wherever the first has the rule
`DISTINCT`, so it knows which arrays are sets, through any unions and references. A token is forbidden if it finishes
a duplicate, or if all that the grammar allows after it does.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from infer.text.schemas.bytewise import PROBE, next_bytes

_SPENT_FRACTION = re.compile(rb"-?(?=\d*\.)(?:[0.]*[1-9][\d.]{17}|[0.]{40})")
"""More digits would no longer make this another double."""


class TokenIndex:
    """The tokens of a vocabulary that can matter to a set."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = tokens
        self.ids: dict[bytes, list[int]] = defaultdict(list)
        for id, piece in enumerate(tokens):
            self.ids[piece].append(id)
        self.longest = max(map(len, tokens))
        self.with_quote = [id for id, piece in enumerate(tokens) if b'"' in piece]
        whole_item = re.compile(rb"[\[{][^\]}].*,|\[[\[{].*,", re.DOTALL)
        self.with_whole_item = [id for id, piece in enumerate(tokens) if whole_item.search(piece)]


class _Container(NamedTuple):
    """An array or an object that is open. An object's items are its keys."""

    is_object: bool
    is_set: bool
    start: int | None
    """Where the current item starts in the text. None in an object's value."""
    seen: tuple[bytes, ...] = ()
    """The items so far, sorted."""

    def starting_with(self, prefix: bytes) -> Iterator[bytes]:
        for index in range(bisect_left(self.seen, prefix), len(self.seen)):
            if not self.seen[index].startswith(prefix):
                return
            yield self.seen[index]


class _State(NamedTuple):
    containers: tuple[_Container, ...] = ()
    """From the outermost set inwards. There are none outside sets."""
    text: bytes = b""
    """Since that set opened, with one spelling for each number."""
    number: bytes = b""
    """One that is being written, and is not yet in the text."""
    is_in_string: bool = False
    is_escaped: bool = False


class DistinctItems:
    """Enforces `uniqueItems` in one reply, by forbidding the tokens that would repeat an item of a set."""

    def __init__(self, matcher: LLMatcher, index: TokenIndex, controls: Mapping[int, int]) -> None:
        """`controls` gives the byte tokenizer's id for each of the model's control tokens that the grammar has."""
        self.matcher = matcher
        self._index = index
        self._controls = controls
        self._state = _State()

    def forbid(self, allowed: NDArray[np.bool_]) -> None:
        """Takes out of the grammar's mask the tokens that could lead only to a duplicate."""
        for id in self._suspects(allowed):
            if id < len(allowed) and allowed[id] and id not in self._controls:
                piece = self._index.tokens[id]
                state = self._after(piece)
                allowed[id] = state is not None and self._has_way_on(state, piece)

    def accept(self, token: int) -> None:
        if token in self._controls:
            self.matcher.consume_token(self._controls[token])
            return
        piece = self._index.tokens[token]
        state = self._after(piece)
        assert state is not None, "the mask forbids this token"
        self._state = state
        self.matcher.consume_tokens(list(piece))

    def _suspects(self, allowed: NDArray[np.bool_]) -> list[int]:
        state = self._state
        index = self._index
        if not state.containers:
            return index.with_whole_item
        if not state.is_in_string:
            return [int(id) for id in np.flatnonzero(allowed)]
        rests = {rest[: index.longest].partition(b'"')[0] for rest in _rests_of_duplicates(state)}
        pieces = {rest[:size] for rest in rests for size in range(1, len(rest) + 1)}
        return index.with_quote + [id for piece in pieces for id in index.ids.get(piece, ())]

    def _has_way_on(self, state: _State, path: bytes) -> bool:
        """Searches the bytes that may follow, until an item differs from all before it. `path` led to the state."""
        stack = [iter([(state, path)])]
        while stack:
            found = next(stack[-1], None)
            if found is None:
                stack.pop()
            elif next(_rests_of_duplicates(found[0]), None) is None:
                return True
            elif not _SPENT_FRACTION.match(found[0].number):
                stack.append(self._successors(*found))
        return False

    def _successors(self, state: _State, path: bytes) -> Iterator[tuple[_State, bytes]]:
        self.matcher.consume_tokens(list(path))
        choices = next_bytes(self.matcher)
        self.matcher.rollback(len(path))
        for byte in choices:
            longer = path + bytes([byte])
            successor = self._step(state, longer)
            if successor is not None:
                yield successor, longer

    def _after(self, piece: bytes) -> _State | None:
        state: _State | None = self._state
        for size in range(1, len(piece) + 1):
            state = state and self._step(state, piece[:size])
        return state

    def _step(self, state: _State, path: bytes) -> _State | None:
        """The state after the path's last byte, or None if that ends a duplicate. The matcher is at its start."""
        containers, text, number, is_in_string, is_escaped = state
        byte = path[-1:]
        if is_in_string:
            return _State(containers, text + byte, b"", is_escaped or byte != b'"', not is_escaped and byte == b"\\")
        if byte in b"[{":
            is_set = self._is_in_set(path)
            opened = _Container(byte == b"{", is_set, len(text) + 1)
            return _State((*containers, opened), text + byte) if is_set or containers else state
        if not containers:
            return state
        if byte in b"-0123456789" or (number and byte in b"+.eE"):
            return _State(containers, text, number + byte)

        text += _spelling(number) if number else b""
        *outer, inner = containers
        if inner.is_set and byte in (b":" if inner.is_object else b",]") and (item := text[inner.start :]):
            spellings = {item, _with_sorted_keys(item)}
            is_duplicate = not spellings.isdisjoint(inner.seen)
            if is_duplicate and self._is_in_set(path[:-1]):
                return None
            # A duplicate gets here once the items have ruled out every branch of a union in which this was a set.
            inner = _Container(inner.is_object, not is_duplicate, None, tuple(sorted({*inner.seen, *spellings})))
        if byte in b"]}":
            return _State(tuple(outer), text + byte) if outer else _State()
        if byte == b",":
            inner = inner._replace(start=len(text) + len(", "))
        return _State((*outer, inner), text + byte, b"", byte == b'"')

    def _is_in_set(self, path: bytes) -> bool:
        return self.matcher.validate_tokens([*path, PROBE]) > len(path)


def _rests_of_duplicates(state: _State) -> Iterator[bytes]:
    """For each earlier item that a current one could still turn out to be, what is left of it."""
    number = state.number.rstrip(b".")
    is_unsettled = not number.strip(b"-0.") or b"e" in number.lower()
    text = state.text if is_unsettled else state.text + _spelling(number)
    for container in state.containers:
        if container.is_set and container.start is not None:
            prefix = text[container.start :]
            yield from (item[len(prefix) :] for item in container.starting_with(prefix))
            is_whole = container is state.containers[-1] and not state.is_in_string and prefix.endswith((b"]", b"}"))
            if is_whole and _with_sorted_keys(prefix) in container.seen:
                yield b""


def _spelling(number: bytes) -> bytes:
    """The same for all numbers that a reader would find equal, such as 1, 1.0 and 1e0."""
    if number.lstrip(b"-").isdigit():
        return b"0" if number == b"-0" else number
    value = float(number)
    return (str(int(value)) if value.is_integer() else format(Decimal(str(value)), "f")).encode()


def _with_sorted_keys(item: bytes) -> bytes:
    """The same for objects that differ only in the order of their members."""
    return json.dumps(json.loads(item, parse_int=float), sort_keys=True).encode() if b'": ' in item else item
