"""Loads and closes a model again and again, and prints what the process has gained, as JSON. It needs Linux and glibc.

python tests/support/leaks.py BACKEND LOADS
"""

import ctypes
import functools
import gc
import json
import logging
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest

import infer
from devices import usable
from infer.buffers import BufferPool
from infer.plugins import Plugins
from random_models import Shape, write_model

SHAPE = Shape(layers=1, width=32, mlp_width=32, heads=1, kv_heads=1, head_dim=32, tied=True)


class Heap(ctypes.Structure):
    """`struct mallinfo2`."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "f", "g", "used", "i", "j"))


def handles():
    time.sleep(0.05)  # The system lists a thread for a moment after it is joined.
    return {"threads": len(os.listdir("/proc/self/task")), "files": len(os.listdir("/proc/self/fd"))}


def memory():
    gc.collect()
    (query := ctypes.CDLL(None).mallinfo2).restype = Heap
    heap, maps = query(), Path("/proc/self/maps").read_text().splitlines()
    return {"heap bytes": heap.used + heap.mapped, "objects": len(gc.get_objects()), "mappings": len(maps)}


def failing_at(count):
    """Inside, Ctrl-C comes as that buffer is asked for."""
    acquire, calls = BufferPool.acquire, iter(range(count))

    def acquire_or_fail(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return acquire(*arguments)

    return mock.patch.object(BufferPool, "acquire", acquire_or_fail)


def use(path, backend, number):
    """One load that stops half way, and one that is used and closed."""
    load = functools.partial(infer.load, path, backend, threads=3, prefill_chunk=1)
    with failing_at(number % 5), pytest.raises(KeyboardInterrupt):
        load()
    with load() as model:
        model.generate([1, 2], max_tokens=2)
    return model


def gains(path, backend, loads):
    """Threads and files are counted while the closed models are still held, and memory once they are dropped."""
    use(path, backend, 0)
    before = memory() | handles()
    models = [use(path, backend, number) for number in range(loads)]
    gc.collect()
    after = handles()
    models.clear()
    if card := getattr(getattr(Plugins().backends[backend], "runtime", None), "held", None):
        raise AssertionError(f"the emulated card still holds {card}")
    return {name: count - before[name] for name, count in (after | memory()).items()}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, usable(sys.argv[1]):
        print(json.dumps(gains(write_model(Path(folder, "model.gguf"), shape=SHAPE), sys.argv[1], int(sys.argv[2]))))
