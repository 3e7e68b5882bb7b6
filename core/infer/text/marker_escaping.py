"""Keeps the name of a marker token text, when it comes from a message and not from the template.

Such a name gets a seal after its first character before the template sees it. The seal is made of digits, which
survive trimming, changes of case and every kind of quoting. It comes off when the rendered prompt is encoded.
"""

from __future__ import annotations

import itertools
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from infer.text.dialects import KNOWN_MARKERS
from infer.text.vocabulary import Vocabulary

_BRACKETED = re.compile(r"[<\[].+[>\]]")
_BARS = re.compile("[|\uff5c]")


class MarkerEscaper:
    """Markers are the control tokens, and those added tokens that give a chat its structure.

    Files often do not mark the latter as special, as with Qwen's `<tool_call>`. Other added tokens, such as Gemma's
    `<table>`, are how the model has always seen that text, and stay tokens.
    """

    def __init__(self, vocabulary: Vocabulary, templates: str) -> None:
        self._vocabulary = vocabulary
        self._seal = f"{secrets.randbits(96):029}"
        self._unspecial = frozenset(name for name in vocabulary.unspecial_names if _is_marker(name, templates))
        self._names = frozenset(filter(None, vocabulary.special_names)) | self._unspecial
        # A template may complete a name, as `'<function=' + name + '>'` would.
        self._stems = frozenset(name[:-1] for name in self._names if len(name) > 3)
        self._lengths = sorted(set(map(len, self._names)), reverse=True)
        # One pattern of all the names would take seconds to compile, in vocabularies with tokens for sound.
        initials = "".join(map(re.escape, {name[0] for name in self._names}))
        self._initials = re.compile(f"[{initials}]" if initials else "(?!)")

    def sealed(self, value: Any, spared: tuple[str, ...] = ()) -> Any:
        """A copy, with a seal on each name in any of its strings, other than the `spared` ones."""
        if isinstance(value, str):
            return self._initials.sub(lambda initial: self._sealed_initial(initial, spared), value)
        if isinstance(value, Mapping):
            return {self.sealed(key): self.sealed(item) for key, item in value.items()}
        return [self.sealed(item) for item in value] if isinstance(value, list | tuple) else value

    def unsealed(self, text: str) -> str:
        return text.replace(self._seal, "")

    def encode(self, text: str) -> list[int]:
        """Only a stretch between markers that has a seal in it is encoded apart from the rest."""
        vocabulary, ids, plain = self._vocabulary, [], ""
        for stretch in self._stretches(text) if self._seal in text else [text]:
            if self._seal in stretch:
                ids += vocabulary.encode(plain)
                ids += self._encode_as_text(self.unsealed(stretch), is_first=not ids)
                plain = ""
            else:
                plain += stretch
        return ids + vocabulary.encode(plain)

    def _encode_as_text(self, text: str, *, is_first: bool) -> list[int]:
        """The library always matches a token that is not special, so the text is cut before each one's last letter."""
        starts = (initial.start() for initial in self._initials.finditer(text))
        cuts = {end - 1 for at in starts for end in self._ends_of_names(text, at) if text[at:end] in self._unspecial}
        first, *rest = (text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(text)]))
        ids = self._vocabulary.encode_literal(first, is_first=is_first)
        for piece in rest:
            ids += self._vocabulary.encode_inside(piece)
        return ids

    def _sealed_initial(self, initial: re.Match[str], spared: tuple[str, ...]) -> str:
        text, at = initial.string, initial.start()
        is_stem = len(text) - at < self._lengths[0] and text[at:] in self._stems
        is_suspect = is_stem or any(self._ends_of_names(text, at))
        return initial[0] + self._seal * (is_suspect and not text.startswith(spared, at))

    def _stretches(self, text: str) -> Iterator[str]:
        """The markers that have no seal, and what lies between them."""
        start = 0
        for at in (initial.start() for initial in self._initials.finditer(text)):
            ends = (end for end in self._ends_of_names(text, at) if not text.startswith(self._seal, end))
            if at >= start and (end := next(ends, None)):
                yield from (text[start:at], text[at:end])
                start = end
        yield text[start:]

    def _ends_of_names(self, text: str, at: int) -> Iterator[int]:
        """Of those that start here, the longest first."""
        return (at + n for n in self._lengths if at + n <= len(text) and text[at : at + n] in self._names)


def _is_marker(name: str, templates: str) -> bool:
    return bool(_BRACKETED.fullmatch(name) and (name in KNOWN_MARKERS or _BARS.search(name) or name in templates))
