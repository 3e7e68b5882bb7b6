"""Turns the ids of one sequence into text as they arrive."""

from __future__ import annotations

import codecs
from collections.abc import Sequence, Set
from itertools import islice

from infer.text.vocabulary import Vocabulary


class StreamDecoder:
    """The text that new tokens add to a prompt. It belongs to one sequence; `Tokenizer.decoder` makes one."""

    def __init__(
        self, vocabulary: Vocabulary, prompt_ids: Sequence[int], skipped: Set[int], *, started: bool = False
    ) -> None:
        """Once a text has `started`, no token loses its leading space."""
        self._vocabulary = vocabulary
        self._skipped = skipped
        self._started = started
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        # The prompt may end inside a character, whose first bytes then lie in its last three tokens at most.
        visible = (token for token in reversed(prompt_ids) if self._is_visible(vocabulary.checked(token)))
        for token in reversed(list(islice(visible, 3))):
            self.push(token)

    def push(self, id: int) -> str:
        """The characters that this token completes."""
        token = self._vocabulary.checked(id)
        if not self._is_visible(token):
            return ""
        piece = self._vocabulary.piece(token)
        data = piece.continuing if self._started else piece.opening
        self._started = True
        return self._utf8.decode(data)

    def flush(self) -> str:
        """U+FFFD if the sequence ends inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)

    def _is_visible(self, token: int) -> bool:
        return token not in self._skipped and bool(self._vocabulary.piece(token).continuing)
