"""Turns a parsed pattern into the terminal of all texts that hold a match, as JSON spells them between quotes.

A lookahead says something of all the text after it. So a pattern is translated from its end, with a `tail` that is
the terminal of what may follow, and a lookahead intersects that. Each character has one spelling, which makes the
complement of a terminal the spelling of the complement.
"""

from __future__ import annotations

import json
import string
from enum import Flag, auto

from infer.text.schemas.limits import Budget, SchemaError
from infer.text.schemas.patterns import (
    ANY_CHARACTER,
    OTHER_CHARACTER,
    WORD_CHARACTER,
    Anchor,
    Characters,
    Choice,
    Lookahead,
    Pattern,
    Repeat,
    Sequence,
)
from infer.text.schemas.terminals import EMPTY, Terminals, literal, repeated

_ESCAPED = bytes(range(32)) + b'"\\'
_WORD_BYTES = frozenset((string.ascii_letters + string.digits + "_").encode())
_MAX_UNROLLED = 16


class _Before(Flag):
    """What may come just before a place in the text."""

    NOTHING = auto()
    WORD = auto()
    OTHER = auto()


class Searches:
    """Builds the terminals that match the JSON strings in which a pattern is found."""

    def __init__(self, terminals: Terminals, budget: Budget) -> None:
        self._terminals = terminals
        self._budget = budget
        self._classes: dict[Characters, str] = {}
        self.character = terminals.define(r'/[^"\\\x00-\x1F]|\\(["\\bfnrt]|u00(0[0-7bef]|1[0-9a-f]))/')
        self.anything = terminals.define(f"{self.character}*")

    def containing(self, pattern: Pattern) -> str | None:
        """The texts that have a match anywhere."""
        terminals = self._terminals
        at_start, after_word, after_other = (self._then(pattern, before, self.anything) for before in _Before)
        if at_start == after_word == after_other:
            return terminals.joined(self.anything, at_start)
        later = [
            terminals.joined(self.anything, self._plain(character), match)
            for character, match in ((WORD_CHARACTER, after_word), (OTHER_CHARACTER, after_other))
            if match
        ]
        return terminals.any_of([at_start, *later])

    def _then(self, pattern: Pattern, before: _Before, tail: str | None) -> str | None:
        """A match of the pattern, and then one of `tail` to the end of the text."""
        terminals = self._terminals
        if tail is None:
            return None
        if not self._asserts(pattern):
            return terminals.joined(self._plain(pattern), tail)
        match pattern:
            case Sequence(items):
                return self._sequence_then(items, before, tail)
            case Choice(branches):
                return terminals.any_of(self._then(branch, before, tail) for branch in branches)
            case Repeat():
                return self._repeat_then(pattern, before, tail)
            case Lookahead(item, is_negative):
                ahead = self._then(item, before, self.anything)
                return terminals.without(tail, ahead) if is_negative else terminals.all_of([tail, ahead])
            case Anchor.END:
                return EMPTY if tail in (self.anything, EMPTY) else terminals.all_of([tail, EMPTY])
            case Anchor.START:
                if _Before.NOTHING in before and before != _Before.NOTHING:
                    raise SchemaError("^ after something that may be empty is not supported")
                return tail if before == _Before.NOTHING else None
        if _Before.WORD in before and before != _Before.WORD:
            raise SchemaError(r"\b after something that may or may not end a word is not supported")
        word = terminals.joined(self._plain(WORD_CHARACTER), self.anything)
        needs_word = (before == _Before.WORD) == (pattern is Anchor.NO_WORD_BOUNDARY)
        return terminals.all_of([tail, word]) if needs_word else terminals.without(tail, word)

    def _sequence_then(self, items: tuple[Pattern, ...], before: _Before, tail: str | None) -> str | None:
        pieces: list[tuple[list[Pattern], _Before]] = []
        is_in_plain_run = False
        for item in items:
            is_plain = not self._asserts(item)
            if not (is_plain and is_in_plain_run):
                pieces.append(([], before))
            pieces[-1][0].append(item)
            is_in_plain_run = is_plain
            before = self._after(item, before)
        for run, before_run in reversed(pieces):
            tail = self._then(run[0] if len(run) == 1 else Sequence(tuple(run)), before_run, tail)
        return tail

    def _repeat_then(self, repeat: Repeat, before: _Before, tail: str) -> str | None:
        match repeat.item:
            case Sequence((Lookahead(banned, True), Characters() as allowed)) if tail == EMPTY:
                # As in `^((?!word).)*$`: the rest of the text has the word nowhere.
                ahead = self._then(banned, before | _Before.WORD | _Before.OTHER, self.anything)
                run = self._plain(Repeat(allowed, repeat.least, repeat.most))
                return self._terminals.without(run, self._terminals.joined(self.anything, ahead))
        if repeat.most is None or repeat.most > _MAX_UNROLLED:
            raise SchemaError(f"an assertion in a group that repeats more than {_MAX_UNROLLED} times is not supported")
        optional = Choice((repeat.item, Sequence(())))
        items = (repeat.item,) * repeat.least + (optional,) * (repeat.most - repeat.least)
        return self._sequence_then(items, before, tail)

    def _asserts(self, pattern: Pattern) -> bool:
        self._budget.spend()
        match pattern:
            case Sequence(items) | Choice(items):
                return any(map(self._asserts, items))
            case Repeat(item):
                return self._asserts(item)
        return isinstance(pattern, Lookahead | Anchor)

    def _after(self, pattern: Pattern, before: _Before) -> _Before:
        """What may come just before the place where a match ends."""
        self._budget.spend()
        after = _Before(0)
        match pattern:
            case str() | Characters():
                starts = set(pattern.encode() if isinstance(pattern, str) else self._first_bytes(pattern))
                if starts & _WORD_BYTES:
                    after |= _Before.WORD
                if starts - _WORD_BYTES:
                    after |= _Before.OTHER
            case Sequence(items):
                after = before
                for item in items:
                    after = self._after(item, after)
            case Choice(branches):
                for branch in branches:
                    after |= self._after(branch, before)
            case Repeat(item, least):
                after = self._after(item, before) | (after if least else before)
            case _:
                after = before
        return after

    def _plain(self, pattern: Pattern) -> str:
        """The matches of a pattern that has no assertion."""
        define = self._terminals.define
        match pattern:
            case str():
                return literal(json.dumps(pattern, ensure_ascii=False)[1:-1])
            case Characters():
                return self._class(pattern)
            case Sequence(items):
                return define(" ".join(map(self._plain, items)) or EMPTY)
            case Choice(branches):
                return define(" | ".join(map(self._plain, branches)))
        assert isinstance(pattern, Repeat)
        return define(repeated(self._plain(pattern.item), pattern.least, pattern.most))

    def _class(self, characters: Characters) -> str:
        if characters == ANY_CHARACTER:
            return self.character
        if characters not in self._classes:
            unescaped = _regex(rf'[{characters.members}&&[^"\\\x00-\x1F]]', characters.ignores_case)
            escapes = [self._plain(chr(byte)) for byte in self._first_bytes(characters) if byte in _ESCAPED]
            self._classes[characters] = self._terminals.define(" | ".join([unescaped, *escapes]))
        return self._classes[characters]

    def _first_bytes(self, characters: Characters) -> bytes:
        """llguidance has Unicode's tables, so it is asked what a class holds."""
        unspelled = self._terminals.define(_regex(characters.members, characters.ignores_case))
        return self._terminals.first_bytes(unspelled)


def _regex(members: str, ignores_case: bool) -> str:
    return f"/{members}/{'i' if ignores_case else ''}"
