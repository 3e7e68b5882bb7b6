"""One model of this process, as the event loop uses it. All of its work is done on threads."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from infer import Completion, InferError, Logprob, Model, Tokenizer
from infer.engine.stream import Stream
from infer.model.model import Text
from infer_server.mailbox import Mailbox
from infer_server.problems import Problem
from infer_server.service import MAX_PROMPT_TOKENS, News, Reply, Status, Task

T = TypeVar("T")

_GROUP = 16
"""Texts that are scored or embedded in one call. A client that has left is noticed between calls."""
_PREPARERS = 4


class LocalRunner:
    def __init__(self, name: str, model: Model) -> None:
        self.name, self.context, self.sequences = name, model.context, model.settings.sequences
        self._model, self._created = model, int(time.time())
        # Every thread inside the model wakes at every step. So a reply that cannot run yet waits here, without one.
        self._workers = ThreadPoolExecutor(self.sequences, "infer-reply")
        self._preparers = ThreadPoolExecutor(_PREPARERS, "infer-prompt")
        self._open = set[Future[None]]()

    @property
    def tokenizer(self) -> Tokenizer:
        return self._model.tokenizer

    def status(self) -> Status:
        load, held_back = self._model.load, sum(not (each.running() or each.done()) for each in self._open)
        load = replace(load, waiting=load.waiting + held_back)
        return Status(self.name, self._created, self.context, self._model.healthy, load)

    @asynccontextmanager
    async def prepare(self, tasks: Sequence[Task]) -> AsyncIterator[LocalRun]:
        streams: list[Stream] = []
        for task in tasks:
            streams.append(await self._call(self._preparers, partial(self._stream, task)))
            if task.prompt is tasks[-1].prompt and streams[-1].prompt_tokens * len(tasks) > MAX_PROMPT_TOKENS:
                raise Problem(413, f"the choices have over {MAX_PROMPT_TOKENS:,} prompt tokens. Lower n.", param="n")
        run = LocalRun(self, streams)
        try:
            yield run
        finally:
            run.stop()
            self._open.difference_update(run.readers)

    async def logprobs(
        self, prompt: Text, continuations: Sequence[Text], top: int, cache_scope: str
    ) -> list[list[Logprob]]:
        calls = (
            partial(self._model.logprobs, prompt, group, top, cache_scope=cache_scope)
            for group in _groups(continuations)
        )
        return [found for call in calls for found in await self._call(self._workers, call)]

    async def embed(self, texts: Sequence[Text]) -> NDArray[np.float32]:
        calls = (partial(self._model.embed, group) for group in _groups(texts))
        return np.concatenate([await self._call(self._workers, call) for call in calls])

    async def apply(self, work: Callable[[Model], T]) -> T:
        """Once it has begun, it runs to its end."""
        return await self._call(self._workers, partial(work, self._model))

    def close(self) -> None:
        """It blocks for the present step. Whatever is still running or waiting then fails."""
        self._model.close()
        self._workers.shutdown()
        self._preparers.shutdown()

    def start(self, read: Callable[[], None]) -> Future[None]:
        with self.blaming():
            self._open.add(reader := self._workers.submit(read))
        return reader

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """A model that is closed or has lost its device is no fault of the client's."""
        try:
            yield
        except (InferError, RuntimeError) as error:
            if self._model.healthy:
                raise
            raise Problem(503, f"{self.name} cannot answer: {error}") from None

    def _stream(self, task: Task) -> Stream:
        return self._model.stream(task.prompt, **task.options)

    async def _call(self, threads: Executor, work: Callable[[], T]) -> T:
        with self.blaming():
            future = threads.submit(work)
            try:
                return await asyncio.wrap_future(future)
            except asyncio.CancelledError:
                if not future.cancel():  # It has begun, so its request keeps its place in the queue until it ends.
                    await asyncio.gather(asyncio.wrap_future(future), return_exceptions=True)
                raise


class LocalRun:
    def __init__(self, runner: LocalRunner, streams: list[Stream]) -> None:
        self._runner, self._streams, self._mailbox = runner, streams, Mailbox[News | Exception]()
        self.prompt_tokens = [stream.prompt_tokens for stream in streams]
        self.readers: list[Future[None]] = []

    async def news(self, *, with_deltas: bool) -> AsyncIterator[list[News]]:
        for index in range(unfinished := len(self._streams)):
            self.readers.append(self._runner.start(partial(self._read, index, with_deltas)))
        while unfinished:
            items = await self._mailbox.take()
            news = [item for item in items if not isinstance(item, Exception)]
            unfinished -= sum(isinstance(part, Completion) for _, part in news)
            yield news
            for item in items:
                if isinstance(item, Exception):
                    raise item

    def stop(self) -> None:
        for reader in self.readers:
            reader.cancel()
        for stream in self._streams:
            stream.close()

    def _read(self, index: int, with_deltas: bool) -> None:
        stream, put = self._streams[index], self._mailbox.put
        try:
            with self._runner.blaming():
                for delta in stream.deltas:
                    if with_deltas:
                        put((index, delta))
            if completion := stream.completion:  # If not, it was stopped, and nobody is listening.
                put((index, _reply(completion, stream, self._runner.tokenizer)))
        except Exception as error:
            put(error)


def _reply(completion: Completion, stream: Stream, tokenizer: Tokenizer) -> Reply:
    return Reply(
        **vars(completion),
        reasoning_tokens=min(tokenizer.count_roughly(completion.reasoning), len(completion.token_ids)),
        image_tokens=stream.image_tokens,
        temperature=stream.options.temperature,
        top_p=stream.options.top_p,
    )


def _groups(texts: Sequence[Text]) -> Iterator[Sequence[Text]]:
    return (texts[start : start + _GROUP] for start in range(0, len(texts), _GROUP))
