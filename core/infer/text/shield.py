"""Keeps the name of a control token text, when it comes from a message and not from the template.

Such a name gets a seal after its first character before the template sees it. The seal is made of digits, which
survive trimming, changes of case and every kind of quoting. It comes off when the rendered prompt is encoded.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from infer.text.vocabulary import Vocabulary


class Shield:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._seal = vocabulary, f"{secrets.randbits(96):029}"
        names = vocabulary.special_names
        # A template may complete a name, as `'<function=' + name + '>'` would.
        self._suspects = re.compile(f"(?={_any_of(names)}|{_any_of(n[:-1] for n in names if len(n) > 3)}\\Z)(?s:.)")
        self._controls = re.compile(f"({_any_of(names)})(?!{self._seal})")

    def sealed(self, value: Any, spared: tuple[str, ...] = ()) -> Any:
        """A copy, with a seal on each name in any of its strings, other than the `spared` ones."""
        if isinstance(value, str):
            return self._suspects.sub(lambda at: at[0] + self._seal * (not value.startswith(spared, at.start())), value)
        if isinstance(value, Mapping):
            return {self.sealed(key): self.sealed(item) for key, item in value.items()}
        return [self.sealed(item) for item in value] if isinstance(value, list | tuple) else value

    def unsealed(self, text: str) -> str:
        return text.replace(self._seal, "")

    def encode(self, text: str) -> list[int]:
        """Only a stretch between control tokens that has a seal in it is encoded apart from the rest."""
        vocabulary, ids, plain = self._vocabulary, [], ""
        for stretch in self._controls.split(text) if self._seal in text else [text]:
            if self._seal in stretch:
                ids += vocabulary.encode(plain)
                ids += vocabulary.encode_literal(self.unsealed(stretch), is_first=not ids)
                plain = ""
            else:
                plain += stretch
        return ids + vocabulary.encode(plain)


def _any_of(names: Iterable[str]) -> str:
    """A pattern that takes the longest, and looks at the first character before it tries them all."""
    ordered = sorted(filter(None, names), key=len, reverse=True)
    initials = "".join({re.escape(name[0]) for name in ordered})
    return f"(?=[{initials}])(?:{'|'.join(map(re.escape, ordered))})" if ordered else "(?!)"
