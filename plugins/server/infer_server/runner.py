"""Runs a model of this process for the event loop."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from infer import Completion, InferError, Logprob, Model, Tokenizer
from infer.serving import Defaults, PoolingInput, PoolingRequest, Stream
from infer_server.errors import ApiError, without_paths
from infer_server.output_queue import OutputQueue
from infer_server.protocols import MAX_PROMPT_TOKENS, GenerationRequest, ModelStatus, Output, Reply, Text

T = TypeVar("T")

_PROMPT_THREADS = 4


class LocalRunner:
    """The `Runner` of a `Model` in this process. The model's calls block, so each of them runs on a thread."""

    def __init__(self, name: str, model: Model, base: str | None = None, hidden_path: str | None = None) -> None:
        """`base` names the model whose weights an adapter shares. No error shows the `hidden_path` of its files."""
        self.hidden_path = hidden_path
        self.name = name
        self._base = base
        self.sequences = model.settings.sequences
        self.model = model
        self._created = int(time.time())
        # Every thread inside the model wakes at every step. So a reply that cannot run yet waits here, without one.
        self._reply_threads = ThreadPoolExecutor(self.sequences, "infer-reply")
        self._prompt_threads = ThreadPoolExecutor(_PROMPT_THREADS, "infer-prompt")
        self._readers = set[Future[None]]()

    @property
    def context(self) -> int:
        return self.model.context

    @property
    def tokenizer(self) -> Tokenizer:
        return self.model.tokenizer

    @property
    def defaults(self) -> Defaults:
        return self.model.defaults

    def status(self) -> ModelStatus:
        load = self.model.load
        without_thread = sum(not (reader.running() or reader.done()) for reader in self._readers)
        load = replace(load, waiting=load.waiting + without_thread)
        portions = [] if self._base else self.model.placement
        return ModelStatus(
            self.name,
            self._created,
            self.context,
            self.model.healthy,
            load,
            base=self._base,
            nbytes=sum(portion.nbytes for portion in portions),
            gpu_bytes=sum(portion.nbytes for portion in portions if portion.is_remote),
        )

    @asynccontextmanager
    async def prepare(self, requests: Sequence[GenerationRequest]) -> AsyncIterator[LocalGroup]:
        streams: list[Stream] = []
        for request in requests:
            stream = await self._run_to_end(self._prompt_threads, partial(self._open_stream, request))
            if request.prompt is requests[-1].prompt and stream.prompt_tokens * len(requests) > MAX_PROMPT_TOKENS:
                raise ApiError(413, f"the choices have over {MAX_PROMPT_TOKENS:,} prompt tokens. Lower n.", param="n")
            streams.append(stream)
        group = LocalGroup(self, streams)
        try:
            yield group
        finally:
            group.stop()
            self._readers.difference_update(group.readers)

    async def logprobs(
        self, prompt: Text, continuations: Sequence[Text], top: int, cache_scope: str
    ) -> list[list[Logprob]]:
        return await self._run_cancellable(
            lambda cancel: self.model.logprobs(prompt, continuations, top, cache_scope=cache_scope, cancel=cancel)
        )

    async def embed(self, texts: Sequence[Text]) -> NDArray[np.float32]:
        return await self._run_cancellable(lambda cancel: self.model.embed(texts, cancel=cancel))

    async def pooling_inputs(self, request: PoolingRequest, field: str) -> list[PoolingInput]:
        def encoded() -> list[PoolingInput]:
            inputs = []
            total = 0
            for each in self.model.pooling_inputs(request):
                total += len(each.ids)
                if total > MAX_PROMPT_TOKENS:
                    message = f"{field} has over {MAX_PROMPT_TOKENS:,} tokens in all. Split it up."
                    raise ApiError(413, message, param=field)
                inputs.append(each)
            return inputs

        return await self._run_to_end(self._prompt_threads, encoded)

    async def run_pooling(self, inputs: Sequence[PoolingInput], cache_scope: str) -> NDArray[np.float32]:
        return await self._run_cancellable(
            lambda cancel: self.model.run_pooling(inputs, cache_scope=cache_scope, cancel=cancel)
        )

    async def apply(self, work: Callable[[Model], T]) -> T:
        """Call a function with the model. Once it has begun, it runs to its end."""
        return await self._run_to_end(self._reply_threads, partial(work, self.model))

    def close(self) -> None:
        """Block until the present step has ended. Whatever is still running or waiting then fails."""
        self.model.close()
        self._reply_threads.shutdown()
        self._prompt_threads.shutdown()

    def _open_stream(self, request: GenerationRequest) -> Stream:
        return self.model.stream(request.prompt, **request.options)

    def _start_reader(self, read: Callable[[], None]) -> Future[None]:
        with self._errors_for_client():
            reader = self._reply_threads.submit(read)
        self._readers.add(reader)
        return reader

    async def _run_cancellable(self, work: Callable[[threading.Event], T]) -> T:
        """Run work that stops at the model's next step once its event is set."""
        cancel = threading.Event()
        with self._errors_for_client():
            try:
                return await asyncio.wrap_future(self._reply_threads.submit(work, cancel))
            except asyncio.CancelledError:
                cancel.set()
                raise

    async def _run_to_end(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        """Run work that cannot be interrupted. Once it has begun, even a cancelled request keeps its lease for it."""
        with self._errors_for_client():
            future = threads.submit(work)
            try:
                return await asyncio.wrap_future(future)
            except asyncio.CancelledError:
                if not future.cancel():
                    await asyncio.gather(asyncio.wrap_future(future), return_exceptions=True)
                raise

    @contextmanager
    def _errors_for_client(self) -> Iterator[None]:
        """A model that is closed or has lost its device is a 503, since that is no fault of the client's."""
        try:
            yield
        except (InferError, RuntimeError) as error:
            if self.hidden_path and os.path.dirname(self.hidden_path) in str(error):
                error.args = (without_paths(str(error), self.hidden_path, self.name), *error.args[1:])
            if self.model.healthy:
                raise
            raise ApiError(503, f"{self.name} cannot answer: {error}") from None


class LocalGroup:
    """The `GenerationGroup` of a `LocalRunner`. Each stream is read by a thread, which queues its outputs."""

    def __init__(self, runner: LocalRunner, streams: list[Stream]) -> None:
        self.prompt_tokens = [stream.prompt_tokens for stream in streams]
        self.readers: list[Future[None]] = []
        self._runner = runner
        self._streams = streams
        self._queue = OutputQueue[Output | Exception]()

    async def outputs(self, *, with_deltas: bool) -> AsyncIterator[list[Output]]:
        for index in range(len(self._streams)):
            self.readers.append(self._runner._start_reader(partial(self._read, index, with_deltas)))
        unfinished = len(self._streams)
        while unfinished:
            items = await self._queue.get_all()
            outputs = [item for item in items if not isinstance(item, Exception)]
            unfinished -= sum(isinstance(part, Reply) for _, part in outputs)
            yield outputs
            for item in items:
                if isinstance(item, Exception):
                    raise item

    def stop(self) -> None:
        for reader in self.readers:
            reader.cancel()
        for stream in self._streams:
            stream.close()

    def _read(self, index: int, with_deltas: bool) -> None:
        stream = self._streams[index]
        try:
            with self._runner._errors_for_client():
                for delta in stream.deltas:
                    if with_deltas:
                        self._queue.put((index, delta))
            completion = stream.completion
            if completion:  # A stream that was stopped has none, and nobody is listening.
                self._queue.put((index, _reply(completion, stream, self._runner.tokenizer)))
        except Exception as error:
            self._queue.put(error)


def _reply(completion: Completion, stream: Stream, tokenizer: Tokenizer) -> Reply:
    return Reply(
        **vars(completion),
        reasoning_tokens=min(tokenizer.count_roughly(completion.reasoning), len(completion.token_ids)),
        image_tokens=stream.image_tokens,
        temperature=stream.options.temperature,
        top_p=stream.options.top_p,
        timings=stream.timings,
    )
