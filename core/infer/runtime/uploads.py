"""Weights that wait in the host's memory, already in the device's layout, and are uploaded when a step needs them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from infer.backend import Device
from infer.buffers import Buffer, OutOfMemory
from infer.checkpoints import StoredTensor
from infer.errors import format_bytes
from infer.graph.ir import Weight
from infer.host import HostMemory
from infer.tensor import InPlace, Matrix

Bytes = NDArray[np.uint8]


def host_copy(device: Device, stored: StoredTensor, matrix: Matrix, rows: int) -> Bytes:
    """The device repacks so many rows at a time, and they are read back. In place, it is the mapped file itself."""
    if isinstance(matrix.layout, InPlace) and not matrix.nbytes % 4:
        return stored.data
    try:
        copy = HostMemory.allocate(-(-matrix.nbytes // 4) * 4).array
    except MemoryError:
        size = format_bytes(matrix.nbytes)
        raise OutOfMemory(f"out of memory: the host has no {size} for {stored.name}. Turn repack off.") from None
    for first in range(0, matrix.rows, rows):
        piece, start = replace(matrix, rows=min(rows, matrix.rows - first)), replace(matrix, rows=first).nbytes
        (buffer,) = device.store([(stored.rows(first, first + rows), piece)])
        try:
            nbytes = -(-piece.nbytes // 4) * 4
            copy[start : start + nbytes] = buffer.memory.read(nbytes)
        finally:
            device.pool.release(buffer)
    device.pool.trim()
    return copy


class Streamer:
    """Keeps the matrices of the node that is about to run, and of the one after it, in their slots."""

    def __init__(self, copies: Mapping[Weight, Bytes], slots: Mapping[Weight, Buffer]) -> None:
        self._copies, self._slots = copies, slots
        self._holds: dict[Buffer, Weight] = {}

    def upload(self, weights: Sequence[Weight]) -> None:
        for weight in weights:
            if self._holds.pop(slot := self._slots[weight], None) is not weight:
                slot.memory.write(self._copies[weight])
            self._holds[slot] = weight


class ExpertLru:
    """Which expert is in which slot. The least recently used gives way. This is policy only: it has no device."""

    def __init__(self, slots: int) -> None:
        self.slots, self.hits, self.misses = slots, 0, 0
        self._slot_of = OrderedDict[int, int]()

    def passes(self, wanted: Collection[int], load: Callable[[int, int], None]) -> Iterator[dict[int, int]]:
        """As many of the wanted experts at a time as there are slots, each with its own. `load` fills a slot."""
        order = sorted(wanted, key=lambda expert: expert not in self._slot_of)  # No hit is evicted before its use.
        for start in range(0, len(order), self.slots):
            for expert in (group := order[start : start + self.slots]):
                if expert in self._slot_of:
                    self.hits += 1
                    self._slot_of.move_to_end(expert)
                else:
                    self.misses += 1
                    load(expert, slot := self._vacate())
                    self._slot_of[expert] = slot
            yield {expert: self._slot_of[expert] for expert in group}

    def _vacate(self) -> int:
        if len(self._slot_of) < self.slots:
            return min(set(range(self.slots)).difference(self._slot_of.values()))
        return self._slot_of.popitem(last=False)[1]


class ExpertCache:
    """One layer's. Its kernel takes the slots for the experts, so the routing is renumbered while it runs."""

    def __init__(self, stacks: Sequence[tuple[Bytes, Buffer]], slots: int, chosen: int, width: int) -> None:
        """Each stack is all experts on the host, and the slots on the device."""
        self.lru, self._stacks, self._chosen, self._width = ExpertLru(slots), stacks, chosen, width

    def run(self, launch: Callable[[], None], routing: Buffer, outputs: Buffer, rows: int) -> None:
        chosen, slots = self._chosen, self.lru.slots
        routed = routing.memory.read(8 * rows * chosen).view(np.float32).reshape(rows, 2, chosen).copy()
        wanted, which = np.unique(routed[:, 0].astype(np.intp), return_inverse=True)
        gathered = np.empty((rows, chosen, self._width), np.float32) if len(wanted) > slots else None
        for lodged in self.lru.passes(wanted.tolist(), self._load):
            numbers = np.array([lodged.get(expert, -1) for expert in wanted.tolist()])[which.reshape(rows, chosen)]
            renumbered = routed.copy()
            renumbered[:, 0] = np.where(numbers < 0, slots + np.arange(chosen), numbers)  # Past the stack, no work.
            routing.memory.write(renumbered)
            launch()
            if gathered is not None:
                results = outputs.memory.read(gathered.nbytes).view(np.float32).reshape(gathered.shape)
                gathered[numbers >= 0] = results[numbers >= 0]
        if gathered is not None:
            outputs.memory.write(gathered)
        routing.memory.write(routed)

    def _load(self, expert: int, slot: int) -> None:
        for everyone, buffer in self._stacks:
            size = buffer.nbytes // self.lru.slots
            buffer.memory.write(everyone[expert * size : (expert + 1) * size], slot * size)
