"""From worker threads to the event loop."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")

_PAUSE_S = 0.025


class Mailbox(Generic[T]):
    """Waking the loop takes a core from the model, so items that come faster than anyone reads go in bundles."""

    def __init__(self) -> None:
        self._loop, self._items, self._filled = asyncio.get_running_loop(), deque[T](), asyncio.Event()
        self._is_awaited, self._next_turn = False, 0.0

    def put(self, item: T) -> None:
        """From any thread."""
        self._items.append(item)
        if self._is_awaited:
            self._is_awaited = False
            self._loop.call_soon_threadsafe(self._filled.set)

    async def take(self) -> list[T]:
        """All that there is, and at least one."""
        await asyncio.sleep(self._next_turn - self._loop.time())
        try:
            while True:
                self._filled.clear()
                self._is_awaited = True  # Before looking, or an item could slip in between.
                if self._items:
                    break
                await self._filled.wait()
        finally:
            self._is_awaited = False
        self._next_turn = self._loop.time() + _PAUSE_S
        return [self._items.popleft() for _ in range(len(self._items))]
