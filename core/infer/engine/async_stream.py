"""A generation, as a reader on an event loop sees it. Threads take the steps, so the loop is never held up."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from infer.engine.generation import Completion
from infer.engine.stream import Stream
from infer.errors import InferError
from infer.forking import repair_after_fork
from infer.text.reply import Delta


class Workers:
    """A thread for each reply that a model can run at once. Further replies wait without one."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.after_fork()
        repair_after_fork(self)

    def after_fork(self) -> None:
        self.executor = ThreadPoolExecutor(self._count, "infer-async")


class AsyncStream(AsyncIterator[str]):
    """A reply in pieces of text. It starts when it is first read, and stops when it is closed, dropped or cancelled."""

    def __init__(self, start: Callable[[], Stream], workers: Workers) -> None:
        self._producer = _Producer(start)
        self.deltas: AsyncIterator[Delta] = _deltas(self._producer, workers)
        """Iterate over this in place of the stream, to get reasoning, tool calls and log-probabilities too."""

    async def __anext__(self) -> str:
        async for delta in self.deltas:
            if delta.text:
                return delta.text
        raise StopAsyncIteration

    @property
    def completion(self) -> Completion | None:
        """The reply, once the stream has run to its end."""
        return self._producer.completion

    async def finish(self) -> Completion:
        """Run to the end."""
        async for _ in self.deltas:
            pass
        if self.completion is None:
            raise InferError("the stream ended early, so it has no completion. Start another.")
        return self.completion

    def close(self) -> None:
        """Stop after the present step. Any task or thread may call it."""
        self._producer.close()

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class _Producer:
    """Builds the prompt and reads the reply, on a worker."""

    def __init__(self, start: Callable[[], Stream]) -> None:
        self._start = start
        self._stream: Stream | None = None
        self._work: Future[None] | None = None
        self.closed = threading.Event()
        self.completion: Completion | None = None

    def submit(self, workers: Workers, put: Callable[[Delta], object]) -> Future[None]:
        self._work = workers.executor.submit(self._run, put)
        if self.closed.is_set():
            self._work.cancel()
        return self._work

    def _run(self, put: Callable[[Delta], object]) -> None:
        if self.closed.is_set():
            return
        with self._start() as self._stream:
            if not self.closed.is_set():  # It may have been closed while the prompt was built.
                for delta in self._stream.deltas:
                    put(delta)
                self.completion = self._stream.completion

    def close(self) -> None:
        self.closed.set()
        if self._work:  # If it is still waiting for a worker, its reader need not wait with it.
            self._work.cancel()
        if self._stream:
            self._stream.close()


async def _deltas(producer: _Producer, workers: Workers) -> AsyncGenerator[Delta, None]:
    loop = asyncio.get_running_loop()
    unread = asyncio.Queue[Delta | None]()

    def put(delta: Delta | None) -> None:
        try:
            loop.call_soon_threadsafe(unread.put_nowait, delta)
        except RuntimeError:  # The loop has been closed, so nobody is left to read.
            producer.close()

    work = producer.submit(workers, put)
    work.add_done_callback(lambda _: put(None))
    try:
        while (delta := await unread.get()) is not None:
            if producer.closed.is_set():
                return
            yield delta
        if not work.cancelled():
            work.result()
    finally:
        producer.close()
