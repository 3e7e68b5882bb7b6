"""The responses that clients may fetch or continue, in a bounded amount of memory. It holds bytes, and does no I/O."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

_OVERHEAD = 512
"""A bound on the bytes that Python takes to keep track of a turn, a response or an item's id."""


class Turn:
    """What one response added to its conversation. It points to the turn before, so a chain has each turn once."""

    __slots__ = ("chain_bytes", "holders", "items", "nbytes", "previous")

    def __init__(self, items: bytes, previous: Turn | None) -> None:
        self.items = items
        self.previous = previous
        self.nbytes = len(items) + _OVERHEAD
        self.chain_bytes: int = self.nbytes + (previous.chain_bytes if previous else 0)
        self.holders = 0
        """How many stored responses and later turns need it. While any does, it counts against the limit."""

    def conversation(self) -> list[bytes]:
        """The items of each turn, from the first to this one."""
        turns = []
        turn: Turn | None = self
        while turn:
            turns.append(turn.items)
            turn = turn.previous
        return turns[::-1]


@dataclass(frozen=True)
class StoredResponse:
    """A finished response, with whose it is."""

    id: str
    owner: str
    """It stands for the API key. To any other, the response does not exist."""
    scope: str
    """The cache scope of its request. Only a request of the same scope may continue it."""
    body: bytes
    item_ids: Sequence[str]
    """The ids of its output items."""
    turn: Turn

    @property
    def nbytes(self) -> int:
        return len(self.body) + _OVERHEAD * (1 + len(self.item_ids))


class ResponseStore:
    """Keeps responses up to a limit in bytes, and then forgets the least recently used. Any thread may call it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self._responses = OrderedDict[str, StoredResponse]()
        self._response_ids: dict[str, str] = {}
        """For the id of each output item, that of its response."""
        self._lock = threading.Lock()

    def add(self, response: StoredResponse) -> bool:
        """Store a response, unless its conversation alone is over the limit, and say whether it was stored."""
        if response.nbytes + response.turn.chain_bytes > self.limit:
            return False
        with self._lock:
            self._responses[response.id] = response
            self._response_ids |= dict.fromkeys(response.item_ids, response.id)
            self.nbytes += response.nbytes
            self._hold(response.turn)
            while self.nbytes > self.limit:
                self._forget(next(iter(self._responses.values())))
        return True

    def get(self, id: str, owner: str) -> StoredResponse | None:
        with self._lock:
            return self._use(id, owner)

    def with_item(self, item_id: str, owner: str) -> StoredResponse | None:
        """The response that has an item in its output."""
        with self._lock:
            return self._use(self._response_ids.get(item_id, ""), owner)

    def delete(self, id: str, owner: str) -> bool:
        """Forget a response, and say whether there was one. Those that continue it still have its turn."""
        with self._lock:
            response = self._use(id, owner)
            if response:
                self._forget(response)
        return response is not None

    def _use(self, id: str, owner: str) -> StoredResponse | None:
        response = self._responses.get(id)
        if response is None or response.owner != owner:
            return None
        self._responses.move_to_end(id)
        return response

    def _forget(self, response: StoredResponse) -> None:
        del self._responses[response.id]
        for item_id in response.item_ids:
            del self._response_ids[item_id]
        self.nbytes -= response.nbytes
        self._release(response.turn)

    def _hold(self, turn: Turn | None) -> None:
        """Earlier turns count again if they were forgotten while the request that continues them ran."""
        while turn:
            turn.holders += 1
            if turn.holders > 1:
                return
            self.nbytes += turn.nbytes
            turn = turn.previous

    def _release(self, turn: Turn | None) -> None:
        while turn:
            turn.holders -= 1
            if turn.holders:
                return
            self.nbytes -= turn.nbytes
            turn = turn.previous
