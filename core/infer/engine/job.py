"""A request as the scheduler sees it: tokens to get into the KV cache, and rows of results that it wants back."""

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
from infer.ops.sampling_table import SamplingRequest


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
    """One sequence in the scheduler. Generating, scoring and embedding differ only in what they do with its rows."""

    def __init__(self, tokens: Sequence[int], media: Media | None = None) -> None:
        self.tokens = list(tokens)
        self.prompt_tokens = len(tokens)
        self.media = media
        self.can_chunk = True
        """Whether its prompt may be spread over steps. That of a bidirectional model may not."""
        self.second_text: int | None = None
        """If it is a pair of texts, the position from which tokens have the type 1."""
        self.first_pooled = 0
        """The first position that pooling takes in. It is above 0 for a model that leaves out its prompt."""
        self.uses_cache = True
        """Whether it may start from the prefix cache, and leave its own state there."""
        self.is_repeatable = False
        """Whether it is greedy or has a seed, and so must give the same tokens each time that it runs alone."""
        self.cache_scope = ""
        """It shares cached prefixes only with jobs of the same scope."""
        self.adapter = 0
        """Which of the engine's adapters runs it, or 0 for the model itself. No prefix is shared between them."""
        self.is_long = False
        """Whether it is computed as a long sequence, and so shares no prefix with short ones."""
        self.branch_points = {len(tokens) - 1}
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
    def first_wanted(self) -> int:
        """The first position whose row it still needs. It needs those of all later ones too."""
        return len(self.tokens) - 1

    @abstractmethod
    def take_rows(self, rows: Any) -> int:
        """Takes the rows from `first_wanted` on, and then the draft's. Returns how much of the draft was right."""

    def write_text(self) -> None:  # noqa: B027
        """Does whatever `take_rows` has put off until the device is busy again."""

    def sampling_requests(self, *, deterministic: bool) -> Sequence[SamplingRequest]:
        """For each of those rows, how a GPU should draw a token in place of sending back the logits."""
        return ()

    @property
    def can_multi_step(self) -> bool:
        """Whether a GPU can go on choosing its tokens without hearing from the host."""
        return False

    def multi_step_request(self, steps: int) -> SamplingRequest:
        """If it `can_multi_step`: how a GPU should draw a token in each of so many steps."""
        raise NotImplementedError

    @property
    def max_draft(self) -> int:
        """How many guessed tokens it has a use for."""
        return 0

    @property
    def keys(self) -> NDArray[np.int64]:
        """What the prefix cache knows each token by. The first key also stands for what else must be the same."""
        if len(self._keys) < len(self.tokens):
            is_new = not len(self._keys)
            self._keys = np.concatenate([self._keys, np.array(self.tokens[len(self._keys) :], np.int64)])
            if is_new and self.media:
                self.media.write_keys(self._keys)
            if is_new and (self.adapter or self.is_long or self.cache_scope):
                scope = f"{self.adapter} {self.is_long} {self.cache_scope}"
                named = self._keys[:1].tobytes() + scope.encode(errors="surrogatepass")
                self._keys[0] = int.from_bytes(hashlib.sha256(named).digest()[:8], signed=True)
        return self._keys

    @property
    def can_be_stored(self) -> bool:
        """Whether its state may go to disk. Its keys do not say which adapter or which vision tower has made it."""
        return not (self.adapter or self.media)

    def become_long(self) -> None:
        self.is_long = True
        self._keys = self._keys[:0]

    def raise_error(self) -> None:
        """Raises the error of a job that has failed, and forgets it, since its traceback keeps the model alive."""
        try:
            if self.error:
                raise self.error
        finally:
            self.error = None

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.is_over = True
