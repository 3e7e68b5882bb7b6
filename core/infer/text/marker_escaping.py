"""Keeps the name of a marker token text, when it comes from a message and not from the template.

Before the template sees such a name, an escape is put after its first character. The escape is a random number, since
digits survive trimming, changes of case and every kind of quoting. It is removed when the prompt is encoded.
"""

from __future__ import annotations

import itertools
import re
import secrets
from collections.abc import Iterator, Mapping, Set
from typing import Any

from infer.text.vocabulary import Vocabulary

_BRACKETED = re.compile(r"[<\[].+[>\]]")
_BARS = re.compile("[|\uff5c]")


class MarkerEscaper:
    """Escapes markers: the control tokens, and those added tokens that give a chat its structure.

    Files often do not mark the latter as special, as with Qwen's `<tool_call>`. Other added tokens, such as Gemma's
    `<table>`, are how the model has always seen that text, and stay tokens.
    """

    def __init__(self, vocabulary: Vocabulary, templates: str, known: Set[str]) -> None:
        self._vocabulary = vocabulary
        self._escape = f"{secrets.randbits(96):029}"
        self._plain_names = frozenset(
            name for name in vocabulary.plain_added_names if _is_marker(name, templates, known)
        )
        self._names = frozenset(filter(None, vocabulary.special_names)) | self._plain_names
        # A template may complete a name, as `'<function=' + name + '>'` would.
        self._stems = frozenset(name[:-1] for name in self._names if len(name) > 3)
        self._lengths = sorted(set(map(len, self._names)), reverse=True)
        # One pattern of all the names would take seconds to compile, in vocabularies with tokens for sound.
        initials = "".join(map(re.escape, {name[0] for name in self._names}))
        self._initials = re.compile(f"[{initials}]" if initials else "(?!)")

    def escape(self, value: Any, spared: tuple[str, ...] = ()) -> Any:
        """A copy, with an escape in each name in any of its strings, other than the `spared` ones."""
        if isinstance(value, str):
            return self._initials.sub(lambda initial: self._escaped_initial(initial, spared), value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def untrimmable(self, text: str) -> str:
        """The text with an escape beyond any white space at its ends, so that a template's `trim` leaves that."""
        return self._escape * text[:1].isspace() + text + self._escape * text[-1:].isspace()

    def unescape(self, text: str) -> str:
        return text.replace(self._escape, "")

    def encode(self, text: str) -> list[int]:
        """Only a stretch between markers that has an escape in it is encoded apart from the rest."""
        ids: list[int] = []
        plain = ""
        for stretch in self._stretches(text) if self._escape in text else [text]:
            if self._escape in stretch:
                ids += self._vocabulary.encode(plain)
                ids += self._encode_as_text(self.unescape(stretch), is_first=not ids)
                plain = ""
            else:
                plain += stretch
        return ids + self._vocabulary.encode(plain)

    def _encode_as_text(self, text: str, *, is_first: bool) -> list[int]:
        """The library always matches a token that is not special, so the text is cut before each one's last letter."""
        starts = (initial.start() for initial in self._initials.finditer(text))
        cuts = {end - 1 for at in starts for end in self._ends_of_names(text, at) if text[at:end] in self._plain_names}
        first, *rest = (text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(text)]))
        ids = self._vocabulary.encode_literal(first, is_first=is_first)
        for piece in rest:
            ids += self._vocabulary.encode_inside(piece)
        return ids

    def _escaped_initial(self, initial: re.Match[str], spared: tuple[str, ...]) -> str:
        text = initial.string
        at = initial.start()
        is_stem = len(text) - at < self._lengths[0] and text[at:] in self._stems
        is_suspect = is_stem or any(self._ends_of_names(text, at))
        return initial[0] + self._escape * (is_suspect and not text.startswith(spared, at))

    def _stretches(self, text: str) -> Iterator[str]:
        """The markers that have no escape, and what lies between them."""
        start = 0
        for at in (initial.start() for initial in self._initials.finditer(text)):
            ends = (end for end in self._ends_of_names(text, at) if not text.startswith(self._escape, end))
            end = next(ends, None) if at >= start else None
            if end:
                yield from (text[start:at], text[at:end])
                start = end
        yield text[start:]

    def _ends_of_names(self, text: str, at: int) -> Iterator[int]:
        """Where each name that starts here ends, the longest first."""
        return (at + n for n in self._lengths if at + n <= len(text) and text[at : at + n] in self._names)


def _is_marker(name: str, templates: str, known: Set[str]) -> bool:
    return bool(_BRACKETED.fullmatch(name) and (name in known or _BARS.search(name) or name in templates))
