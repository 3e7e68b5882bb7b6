"""Holds the calls of strict tools to their schemas, amid text that is free."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from infer.text.reply_parser import ReplyParser

if TYPE_CHECKING:
    from infer.text.masks import Matcher


@dataclass
class StrictCalls:
    """Leaves reasoning and text free, and holds each call to a grammar from the end of its opening marker."""

    matcher: Matcher
    parser: ReplyParser
    overruns: Mapping[str, list[int]]
    vocab: int
    was_in_call: bool = False

    def allowed(self) -> NDArray[np.bool_] | None:
        if self.parser.is_in_call:
            return self.matcher.allowed()
        banned = [id for start, ids in self.overruns.items() if self.parser.held.endswith(start) for id in ids]
        return np.isin(np.arange(self.vocab), banned, invert=True) if banned else None

    def accept(self, token: int) -> None:
        """It is called before the parser sees the token."""
        if self.parser.is_in_call:
            self.matcher.accept(token)
        elif self.was_in_call:
            self.matcher.reset()
        self.was_in_call = self.parser.is_in_call


def overruns(marker: str, tokens: Sequence[bytes]) -> dict[str, list[int]]:
    """After each start of a marker, the tokens that finish it and go on, and so would begin a call unchecked."""
    marker_bytes = marker.encode()
    likely = [(id, piece[:-1]) for id, piece in enumerate(tokens) if marker_bytes[-1] in piece[:-1]]
    starts = (marker[:size] for size in range(len(marker)))
    return {start: [id for id, piece in likely if marker_bytes in start.encode() + piece] for start in starts}
