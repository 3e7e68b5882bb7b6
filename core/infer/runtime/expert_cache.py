"""Keeps some of a layer's experts on a device, and uploads the others when tokens are routed to them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from infer.buffers import Buffer
from infer.runtime.streaming import Bytes


class ExpertLru:
    """Tracks which expert is in which slot, and evicts the least recently used. It is policy only, with no device."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.hits = self.misses = 0
        self._slot_of = OrderedDict[int, int]()

    def batches(self, wanted: Collection[int], load: Callable[[int, int], None]) -> Iterator[dict[int, int]]:
        """Yield the slots of as many wanted experts at a time as fit. `load(expert, slot)` is called for each miss."""
        hits_first = sorted(wanted, key=lambda expert: expert not in self._slot_of)  # No hit is evicted before its use.
        for start in range(0, len(hits_first), self.slots):
            batch = hits_first[start : start + self.slots]
            for expert in batch:
                if expert in self._slot_of:
                    self.hits += 1
                    self._slot_of.move_to_end(expert)
                else:
                    self.misses += 1
                    slot = self._free_slot()
                    load(expert, slot)
                    self._slot_of[expert] = slot
            yield {expert: self._slot_of[expert] for expert in batch}

    def _free_slot(self) -> int:
        if len(self._slot_of) < self.slots:
            return min(set(range(self.slots)).difference(self._slot_of.values()))
        return self._slot_of.popitem(last=False)[1]


class ExpertCache:
    """Runs one layer's experts from slots. The kernel takes slots for experts, so routing is renumbered around it."""

    def __init__(self, stacks: Sequence[tuple[Bytes, Buffer]], slots: int, experts_per_token: int, width: int) -> None:
        """Each stack is a pair: all the experts in the host's memory, and the buffer of slots on the device."""
        self.lru = ExpertLru(slots)
        self._stacks = stacks
        self._experts_per_token = experts_per_token
        self._width = width

    def run(self, launch: Callable[[], None], routing: Buffer, outputs: Buffer, rows: int) -> None:
        k = self._experts_per_token
        routed = routing.memory.read(8 * rows * k).view(np.float32).reshape(rows, 2, k).copy()
        wanted, which = np.unique(routed[:, 0].astype(np.intp), return_inverse=True)
        # Each launch overwrites the outputs, so those of several batches are gathered on the host.
        gathered = np.empty((rows, k, self._width), np.float32) if len(wanted) > self.lru.slots else None
        for slot_of in self.lru.batches(wanted.tolist(), self._load):
            slots = np.array([slot_of.get(expert, -1) for expert in wanted.tolist()])[which.reshape(rows, k)]
            renumbered = routed.copy()
            renumbered[:, 0] = np.where(slots < 0, self.lru.slots + np.arange(k), slots)  # Past the stack is no work.
            routing.memory.write(renumbered)
            launch()
            if gathered is not None:
                results = outputs.memory.read(gathered.nbytes).view(np.float32).reshape(gathered.shape)
                gathered[slots >= 0] = results[slots >= 0]
        if gathered is not None:
            outputs.memory.write(gathered)
        routing.memory.write(routed)

    def _load(self, expert: int, slot: int) -> None:
        for all_experts, buffer in self._stacks:
            size = buffer.nbytes // self.lru.slots
            buffer.memory.write(all_experts[expert * size : (expert + 1) * size], slot * size)
