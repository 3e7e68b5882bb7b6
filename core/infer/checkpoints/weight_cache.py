"""Keeps the weights that a backend has repacked in the host's memory, so that the next load only maps them."""

from __future__ import annotations

import atexit
import mmap
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from infer.cache import fingerprint
from infer.cache_size import chosen_limit
from infer.checkpoints.base import StoredTensor
from infer.checkpoints.mapped import MappedFile, unchanged
from infer.checkpoints.mapped_cache import PIECE_BYTES, add_entry, has_entry, map_entry
from infer.code_version import code_version
from infer.forking import in_this_process
from infer.host import HostMemory, core_count, lacks_huge_pages

Bytes = NDArray[np.uint8]
Repacked = Sequence[tuple[StoredTensor, object]]
"""Tensors, each with its layout: an object whose class and `repr` say all that the repacked bytes depend on."""

WORTH_CACHING = 16 << 20
"""Bytes of weights. Fewer are repacked as quickly as they are looked up."""
_IDLE_SECONDS = 0.5
_IDLE_SHARE = 0.1
"""A process is idle if it uses less than this share of one core."""


class WeightCache:
    """One device's use of the cache. New entries are written while the process is idle, or else when it is closed."""

    def __init__(self, *context: str) -> None:
        """`context` is whatever else repacking depends on, such as the compiler."""
        self._context = context
        self._mapped = weakref.WeakSet[MappedFile]()
        self._finishers: list[Callable[[], None]] = []

    @staticmethod
    def can_keep(tensor: StoredTensor, layout: object) -> bool:
        """Whether a later process could tell that it has the same tensor and layout."""
        return tensor.identity is not None and _code_of(layout) is not None

    def has(self, tensors: Repacked) -> bool:
        """Whether `load` is likely to need no repacking."""
        key = self._key(tensors)
        return key is not None and has_entry("weights", key)

    def load(self, tensors: Repacked, nbytes: int, repack: Callable[[Bytes], None], into: Bytes | None = None) -> Bytes:
        """The bytes that `repack` writes, on huge pages where there are any. They may be read-only.

        If the backend has placed memory for them, they are written or copied `into` that, and never mapped.
        """
        key = self._key(tensors)
        mapped = map_entry("weights", key) if key else None
        if mapped is not None and len(mapped) != nbytes:
            mapped = None
        # Many file systems are mapped only in small pages, from which a model decodes more slowly.
        if mapped is not None and into is None and not lacks_huge_pages(mapped):
            self._mapped.add(mapped)
            return np.frombuffer(mapped, np.uint8)
        data = HostMemory.allocate(nbytes, huge_pages=True).array if into is None else into
        if mapped is not None:
            _move(mapped, data)
            return data
        with unchanged(tensor for tensor, _ in tensors):
            repack(data)
        if key:
            with suppress(RuntimeError):  # No more threads can start.
                self._finishers.append(in_this_process(_Writer(key, data).finish))
                atexit.register(self._finishers[-1])
        return data

    def check(self) -> None:
        """Raise an `InferError` if another program has written into an entry that is mapped."""
        for mapped in self._mapped:
            mapped.check()

    def close(self) -> None:
        """Finish writing the new entries."""
        while self._finishers:
            finish = self._finishers.pop()
            atexit.unregister(finish)
            finish()

    def _key(self, tensors: Repacked) -> str | None:
        if sum(tensor.nbytes for tensor, _ in tensors) < WORTH_CACHING or chosen_limit() == 0:
            return None
        if not all(self.can_keep(tensor, layout) for tensor, layout in tensors):
            return None
        parts = (f"{tensor.identity} {layout!r} {_code_of(layout)}" for tensor, layout in tensors)
        return fingerprint(np.__version__, *self._context, *parts)


class _Writer:
    """A thread that writes one entry, and keeps out of the way of the model's steps."""

    def __init__(self, key: str, data: Bytes) -> None:
        self._is_due = threading.Event()
        self._is_called_off = False
        self._idle_until = 0.0
        self._thread = threading.Thread(
            target=add_entry, args=("weights", key, data, self._wait_until_idle), name="infer-cache", daemon=True
        )
        self._thread.start()

    def finish(self) -> None:
        """Write the rest at once. After an error or Ctrl-C, the entry is dropped instead."""
        self._is_called_off = sys.exception() is not None
        self._is_due.set()
        try:
            self._thread.join()
        finally:
            self._is_called_off = True

    def _wait_until_idle(self) -> bool:
        """Return whether to go on writing."""
        while time.monotonic() > self._idle_until and not self._is_due.is_set():
            before = time.process_time()
            self._is_due.wait(_IDLE_SECONDS)
            if time.process_time() - before < _IDLE_SHARE * _IDLE_SECONDS:
                self._idle_until = time.monotonic() + _IDLE_SECONDS
        return not self._is_called_off


def _code_of(layout: object) -> str | None:
    kind: type = type(layout)
    return code_version(kind)


def _move(mapped: MappedFile, data: Bytes) -> None:
    """Copy an entry, whose pages leave the process as they are copied."""
    source = np.frombuffer(mapped, np.uint8)

    def move(start: int) -> None:
        data[start : start + PIECE_BYTES] = source[start : start + PIECE_BYTES]
        mapped.madvise(mmap.MADV_DONTNEED, start, PIECE_BYTES)

    with ThreadPoolExecutor(core_count()) as workers:
        list(workers.map(move, range(0, len(mapped), PIECE_BYTES)))
    mapped.check()
