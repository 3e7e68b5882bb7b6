"""Turns text into ids and ids into bytes, with excerpts of the vocabulary until it pays to load the whole."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager

from infer.checkpoints.files import damaged
from infer.errors import UsageError
from infer.forking import ForkSafeLock
from infer.host import release_free_memory
from infer.text.definition import MAX_TOKENS
from infer.text.excerpts import ExcerptTokenizer
from infer.text.library import LibraryTokenizer, Piece
from infer.text.stored_vocabulary import StoredVocabulary

_COST_OF_AN_EXCERPT = 1000
"""Loading a token of the whole vocabulary costs 1, and so does a character of a text that gets an excerpt."""


class Vocabulary:
    """Turns text into ids, and each id into bytes. `rows` is the height of the embedding table, which may be padded."""

    def __init__(self, stored: StoredVocabulary, rows: int) -> None:
        self.source = stored.source
        self._state = _Tokenizers(stored)
        with self._state.current() as tokenizer:
            added = tokenizer.added
            self.size: int = max(rows, tokenizer.size)
        if self.size > MAX_TOKENS:
            raise damaged(self.source, f"its vocabulary has {self.size:,} tokens, and the limit is {MAX_TOKENS:,}")
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.special_names = [added[id].content for id in self.special_ids]
        self.plain_added_names = [added[id].content for id in self.added_ids - self.special_ids]
        self.piece = functools.cache(self._state.piece)
        self.frame = stored.frame or self._state.whole().frame()
        """The ids that the post-processor puts before a text, and those after it."""
        self.pair_frame = stored.pair_frame

    def encode(self, text: str, *, parse_special: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise UsageError(f"only text can be encoded, not {type(text).__name__}. Pass a str.")
        surrogate = re.search("[\ud800-\udfff]", text)
        if surrogate:
            raise UsageError(
                f"the text is not valid Unicode: character {surrogate.start()} is the lone surrogate "
                f"U+{ord(surrogate[0]):04X}. Check the encoding that it was read with."
            )
        with self._state.current(cost=_COST_OF_AN_EXCERPT + len(text)) as tokenizer:
            return tokenizer.encode(text, parse_special=parse_special)

    def encode_literal(self, text: str, *, is_first: bool) -> list[int]:
        """Encodes with no control tokens. Only the first text gets the space that some tokenizers imply."""
        if not is_first and self._marks_start:
            return self.encode_inside(text)
        return self.encode(text, parse_special=False)

    def encode_inside(self, text: str) -> list[int]:
        """Encodes as in the middle of a text, with no implied space: after a line end, unless the two would merge."""
        for lead in ("\n", "\0"):
            before = self.encode(lead)
            ids = self.encode(lead + text, parse_special=False)
            if ids[: len(before)] == before:
                return ids[len(before) :]
        return self.encode(text, parse_special=False)

    def all_bytes(self) -> list[bytes]:
        """What each id adds to a text. It goes past the cache, which would keep them all."""
        whole = self._state.whole()
        return [whole.piece(id).continuing for id in range(self.size)]

    def checked(self, id: int) -> int:
        """The id as a plain int, if the model has such a token."""
        try:
            token = operator.index(id)
        except TypeError:
            token = -1
        if 0 <= token < self.size and not isinstance(id, bool):
            return token
        raise UsageError(f"{id!r} is not a token id of this model. Use integers from 0 to {self.size - 1}.")

    def id_of(self, name: str) -> int | None:
        with self._state.current() as tokenizer:
            return tokenizer.id_of(name)

    @functools.cached_property
    def _marks_start(self) -> bool:
        return any(self.encode(name + "a")[1:] != self.encode("a") for name in self.special_names[:1])


class _Tokenizers:
    """Lends out the excerpts until they have cost as much as loading the whole vocabulary, and the whole after that."""

    def __init__(self, stored: StoredVocabulary) -> None:
        self._held: StoredVocabulary | LibraryTokenizer = stored
        self._spent = 0
        self._lock = ForkSafeLock()

    @contextmanager
    def current(self, cost: int = 0) -> Iterator[ExcerptTokenizer | LibraryTokenizer]:
        held = self._held
        self._spent += cost
        # What costs nothing never waits for the whole, so a reply goes on while another thread loads it.
        if isinstance(held, StoredVocabulary) and held.excerpts and (self._spent < held.excerpts.size or not cost):
            try:
                yield held.excerpts
            finally:
                held.check()
        else:
            yield self.whole()

    def whole(self) -> LibraryTokenizer:
        with self._lock:
            if isinstance(self._held, StoredVocabulary):
                release_free_memory()
                self._held = self._held.whole()
                release_free_memory()
            return self._held

    def piece(self, id: int) -> Piece:
        with self.current() as tokenizer:
            return tokenizer.piece(id)
