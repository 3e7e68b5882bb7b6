"""A request as the scheduler sees it: tokens to get into the cache, and rows of logits that it wants back."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.engine.media import Media
from infer.engine.pages import PageTable
from infer.step import SamplingParams, TopKRequest


@dataclass
class Timings:
    """Time spent in steps, sampling and text decoding included. The first new token belongs to the prefill."""

    prefill_tokens: int = 0
    prefill_s: float = 0.0
    decode_tokens: int = 0
    decode_s: float = 0.0

    @property
    def prefill_tokens_per_s(self) -> float:
        return self.prefill_tokens / self.prefill_s if self.prefill_s else 0.0

    @property
    def decode_tokens_per_s(self) -> float:
        return self.decode_tokens / self.decode_s if self.decode_s else 0.0


class Job(ABC):
    def __init__(self, tokens: Sequence[int], media: Media | None = None) -> None:
        self.tokens, self.media, self.prompt_tokens = list(tokens), media, len(tokens)
        self.uses_cache = True
        """Whether it may start from the prefix cache, and leave its own state there."""
        self.cache_scope = ""
        """It shares cached prefixes only with jobs of the same scope."""
        self.marks = {len(tokens) - 1}
        """Positions from which a later request is likely to go on differently."""
        self.draft: list[int] = []
        """A guess at the tokens that come next, to be checked in the next step."""
        self.table: PageTable | None = None
        self.cached_tokens: int | None = None
        """How much of its prompt it did not have to compute, once it has started."""
        self.timings = Timings()
        self.is_over = False
        """Any thread may set it, and the job then takes no more steps."""
        self.error: BaseException | None = None
        self._keys = np.empty(0, np.int64)

    @property
    @abstractmethod
    def first_wanted(self) -> int:
        """The first position whose logits it still needs. It needs those of all later ones too."""

    @abstractmethod
    def take(self, rows: Any) -> int:
        """Logits or shortlists from `first_wanted` on, and then of the draft. Returns how much of that was right."""

    def picks(self, vocab: int) -> Sequence[TopKRequest]:
        """For each of those rows, what a device should pick; or nothing, for the logits themselves."""
        return ()

    def sampling_params(self, vocab: int, steps: int) -> SamplingParams | None:
        """How it will choose its next tokens from their picks, if a device could do the same."""
        return None

    @property
    def most_draft(self) -> int:
        """How many guessed tokens it has a use for."""
        return 0

    @property
    def keys(self) -> NDArray[np.int64]:
        """What the prefix cache knows each token by. The first key stands for the scope too, so scopes share none."""
        if len(self._keys) < len(self.tokens):
            is_new = not len(self._keys)
            self._keys = np.concatenate([self._keys, np.array(self.tokens[len(self._keys) :], np.int64)])
            if is_new and self.media:
                self.media.keys(self._keys)
            if is_new and self.cache_scope:
                named = self._keys[:1].tobytes() + self.cache_scope.encode(errors="surrogatepass")
                self._keys[0] = int.from_bytes(hashlib.sha256(named).digest()[:8], signed=True)
        return self._keys

    def raise_error(self) -> None:
        """If it has failed. It forgets the error, whose traceback would otherwise keep the model alive."""
        try:
            if self.error:
                raise self.error
        finally:
            self.error = None

    def fail(self, error: BaseException) -> None:
        self.error, self.is_over = error, True
