"""A pool of replicas for `infer batch`."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pickle import PicklingError
from typing import Any, TypeVar

from infer import Completion, Model
from infer.errors import UsageError
from infer.serving import ModelChoice
from infer_ray.pool import Pool
from infer_ray.prefix_hashes import prefix_hashes
from infer_ray.resources import ClusterResources
from infer_server.cluster_api import Messages, Text, default_name

T = TypeVar("T")


class BlockingPool:
    """Gives a `Pool` the blocking `generate` and `chat` of a `Model`, for threads other than its event loop's."""

    def __init__(self, pool: Pool, loop: asyncio.AbstractEventLoop) -> None:
        self._pool = pool
        self._loop = loop
        self._lock = threading.Lock()
        self._is_closed = False

    def generate(self, prompt: Text, **options: Any) -> Completion:
        return self._complete(prompt, None, lambda model: model.generate(prompt, **options))

    def chat(self, messages: Messages, **options: Any) -> Completion:
        return self._complete(messages, options.get("tools"), lambda model: model.chat(messages, **options))

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        with self._lock:  # What is handed to a loop that has stopped would never end.
            if self._is_closed:
                work.close()
                raise asyncio.CancelledError
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        return future.result()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _complete(self, prompt: object, tools: object, work: Callable[[Model], Completion]) -> Completion:
        try:
            return self.wait_for(self._pool.call(prefix_hashes(prompt, tools), lambda runner: runner.apply(work)))
        except (PicklingError, RecursionError) as error:  # Nothing else can be wrong with what was JSON.
            raise UsageError("it is nested too deeply to be sent to a replica. Flatten it.") from error


@contextmanager
def blocking_pool(resources: ClusterResources, choice: ModelChoice) -> Iterator[tuple[BlockingPool, int]]:
    """Load the replicas. Gives their pool, and how many requests they run at once."""
    choices = [replace(choice, backend=backend) for backend in resources.deployment.backends(choice)]
    specs = resources.replica_specs(choices, keep_half_free=False)
    pool = Pool(default_name(choice.source()), resources)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # Leaving it cancels all that is on the loop.
        blocking = BlockingPool(pool, runner.get_loop())
        thread = threading.Thread(target=runner.get_loop().run_forever, name="infer-pool")
        thread.start()
        try:
            blocking.wait_for(pool.grow(specs))
            yield blocking, pool.sequences
        finally:
            blocking.close()
            thread.join()
