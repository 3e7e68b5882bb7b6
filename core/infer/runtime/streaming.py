"""Weights that stay in the host's memory, already in the device's layout, and are uploaded when a step needs them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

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


def host_copy(device: Device, stored: StoredTensor, matrix: Matrix) -> Bytes:
    """A tensor in the layout of `matrix`. The device repacks as many rows at a time as `matrix` has."""
    full = replace(matrix, rows=stored.shape[0])
    if isinstance(full.layout, InPlace) and not full.nbytes % 4:
        return stored.data
    try:
        copy = HostMemory.allocate(-(-full.nbytes // 4) * 4).array
    except MemoryError:
        size = format_bytes(full.nbytes)
        raise OutOfMemory(f"out of memory: the host has no {size} for {stored.name}. Turn repack off.") from None
    for first in range(0, full.rows, matrix.rows):
        shard = replace(matrix, rows=min(matrix.rows, full.rows - first))
        start = replace(matrix, rows=first).nbytes
        (buffer,) = device.store([(stored.rows(first, first + matrix.rows), shard)])
        try:
            nbytes = -(-shard.nbytes // 4) * 4
            copy[start : start + nbytes] = buffer.memory.read(nbytes)
        finally:
            device.pool.release(buffer)
    device.pool.trim()
    return copy


@dataclass
class WeightStreamer:
    """Uploads the host's copies of weights into their staging buffers, unless they are still there."""

    copies: Mapping[Weight, Bytes]
    staging: Mapping[Weight, Buffer]
    _contents: dict[Buffer, Weight] = field(default_factory=dict)

    def upload(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            buffer = self.staging[weight]
            if self._contents.pop(buffer, None) is not weight:  # If the write fails, the buffer counts as empty.
                buffer.memory.write(self.copies[weight])
            self._contents[buffer] = weight
