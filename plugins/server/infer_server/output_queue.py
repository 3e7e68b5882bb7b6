"""Carries outputs from worker threads to the event loop."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")

_MIN_INTERVAL_S = 0.025


class OutputQueue(Generic[T]):
    """A queue that any thread fills and one coroutine empties, at most every 25 ms.

    Waking the event loop takes a core from the model, so items that come faster than that are delivered together.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._items = deque[T]()
        self._filled = asyncio.Event()
        self._is_awaited = False
        self._next_delivery = 0.0

    def put(self, item: T) -> None:
        self._items.append(item)
        if self._is_awaited:
            self._is_awaited = False
            self._loop.call_soon_threadsafe(self._filled.set)

    async def get_all(self) -> list[T]:
        """Wait for at least one item, and take all that there are."""
        await asyncio.sleep(self._next_delivery - self._loop.time())
        try:
            while True:
                self._filled.clear()
                self._is_awaited = True  # Before looking, or an item could slip in between.
                if self._items:
                    break
                await self._filled.wait()
        finally:
            self._is_awaited = False
        self._next_delivery = self._loop.time() + _MIN_INTERVAL_S
        return [self._items.popleft() for _ in range(len(self._items))]
