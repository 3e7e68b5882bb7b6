"""Drives generations through the engine: the prompt in chunks, then a token at a time."""

from __future__ import annotations

import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from infer.engine.engine import Engine, Feed
from infer.engine.generation import Completion, Generation
from infer.engine.pages import PageTable
from infer.errors import InferError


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


def advance(engine: Engine, running: Sequence[tuple[Generation, PageTable]], timings: Timings) -> list[str]:
    """One step, filled in order with the tokens that are not yet in the cache. Gives each generation's new text."""
    started, room = time.perf_counter(), engine.room(max(table.length for _, table in running))
    feeds = []
    for generation, table in running:
        tokens = generation.tokens[table.length : table.length + room]
        room -= len(tokens)
        wanted = table.length + len(tokens) == len(generation.tokens)
        picks = generation.sampler.picks(engine.program.width) if wanted and engine.can_pick else None
        feeds.append(Feed(table, tokens, int(wanted), picks, generation.media))
    prefilling = any(table.length < generation.prompt_tokens for generation, table in running)

    with engine.step([feed for feed in feeds if feed.tokens]) as logits:
        rows = iter(logits)
        texts = [g.advance(next(rows)) if feed.wanted else "" for (g, _), feed in zip(running, feeds, strict=True)]

    count, seconds = sum(len(feed.tokens) for feed in feeds), time.perf_counter() - started
    if prefilling:
        timings.prefill_tokens += count
        timings.prefill_s += seconds
    else:
        timings.decode_tokens += count
        timings.decode_s += seconds
    return texts


class Stream(Iterator[str]):
    """Pieces of text. Nothing is computed ahead of the reader, and a stream that is dropped or closed stops."""

    def __init__(self, engine: Engine, generation: Generation) -> None:
        self.timings = Timings()
        self._generation = generation
        self._cancelled = threading.Event()
        self._pieces = _pieces(engine, generation, self.timings, self._cancelled)

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def completion(self) -> Completion | None:
        """The whole, once the stream has run to its end."""
        return self._generation.completion()

    def finish(self) -> Completion:
        """Run to the end."""
        for _ in self:
            pass
        if (completion := self.completion) is None:
            raise InferError("the stream ended early, so it has no completion. Start another.")
        return completion

    def close(self) -> None:
        """Stop. If another thread is reading, the stream ends for it after the present step."""
        self._cancelled.set()
        with suppress(ValueError):  # It is running on that thread, which will see the flag.
            self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _pieces(
    engine: Engine, generation: Generation, timings: Timings, cancelled: threading.Event
) -> Generator[str, None, None]:
    with engine.sequence() as table:
        while generation.finish_reason is None and not cancelled.is_set():
            (text,) = advance(engine, [(generation, table)], timings)
            if text:
                yield text
