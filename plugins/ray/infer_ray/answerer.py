"""A pool for `infer batch`, whose threads each wait for one reply."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pickle import PicklingError
from typing import Any, TypeVar

from infer import Completion, Model
from infer.cli.choice import ModelChoice
from infer.errors import UsageError
from infer.model.model import Text
from infer.model.prompts import Messages
from infer_ray.marks import marks_of
from infer_ray.pool import Pool
from infer_ray.site import Site
from infer_server.service import name_of

T = TypeVar("T")


class PooledAnswerer:
    def __init__(self, pool: Pool, loop: asyncio.AbstractEventLoop) -> None:
        self._pool, self._loop, self._lock, self._is_closed = pool, loop, threading.Lock(), False

    def generate(self, prompt: Text, **options: Any) -> Completion:
        return self._answer(prompt, None, lambda model: model.generate(prompt, **options))

    def chat(self, messages: Messages, **options: Any) -> Completion:
        return self._answer(messages, options.get("tools"), lambda model: model.chat(messages, **options))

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

    def _answer(self, prompt: object, tools: object, work: Callable[[Model], Completion]) -> Completion:
        try:
            return self.wait_for(self._pool.ask(marks_of(prompt, tools), lambda runner: runner.apply(work)))
        except (PicklingError, RecursionError) as error:  # Nothing else is wrong with what was JSON.
            raise UsageError("it is nested too deeply to be sent to a replica. Flatten it.") from error


@contextmanager
def answering(site: Site, choice: ModelChoice) -> Iterator[tuple[PooledAnswerer, int]]:
    choices = [replace(choice, backend=backend or choice.backend) for backend in site.deployment.replica_backends]
    recipes, pool = site.recipes(choices, leaves_room=False), Pool(name_of(choice.source()), site)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # Leaving it cancels all that is on the loop.
        answerer = PooledAnswerer(pool, runner.get_loop())
        (thread := threading.Thread(target=runner.get_loop().run_forever, name="infer-pool")).start()
        try:
            answerer.wait_for(pool.grow(recipes))
            yield answerer, sum(facts.sequences for facts in pool.facts)
        finally:
            answerer.close()
            thread.join()
