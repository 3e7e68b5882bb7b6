"""A generation, as its reader sees it."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Self

from infer.engine.batcher import Batcher
from infer.engine.generation import Completion, Generation
from infer.errors import InferError
from infer.text.reply import Delta


class Stream(Iterator[str]):
    """A reply in pieces of text. It starts when it is first read, and stops when it is closed or dropped."""

    def __init__(self, batcher: Batcher, generation: Generation) -> None:
        self.timings = generation.timings
        self.prompt_tokens = generation.prompt_tokens
        self._generation = generation
        self.options = generation.options
        """The caller's options, with the model's defaults for the rest."""
        self.image_tokens = sum(len(run) for run, _ in generation.media.external) if generation.media else 0
        self.deltas: Iterator[Delta] = _deltas(batcher, generation)
        """Iterate over this in place of the stream, to get reasoning, tool calls and log-probabilities too."""

    def __next__(self) -> str:
        while not (text := next(self.deltas).text):
            pass
        return text

    @property
    def completion(self) -> Completion | None:
        """The reply, once the stream has run to its end."""
        return self._generation.completion()

    @property
    def cached_tokens(self) -> int:
        return self._generation.cached_tokens or 0

    def finish(self) -> Completion:
        """Run to the end."""
        for _ in self.deltas:
            pass
        completion = self.completion
        if completion is None:
            raise InferError("the stream ended early, so it has no completion. Start another.")
        return completion

    def close(self) -> None:
        """Stop. If another thread is reading, the stream ends for it after the present step."""
        self._generation.is_over = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _deltas(batcher: Batcher, generation: Generation) -> Generator[Delta, None, None]:
    unread = generation.unread
    with batcher.submitted([generation]):
        while True:
            batcher.wait(generation, unread.__len__)
            was_closed = generation.is_over and not (generation.finish_reason or generation.error)
            if was_closed or not unread:
                break
            yield unread.popleft()
        generation.raise_error()
