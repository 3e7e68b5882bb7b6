"""Programmatic dependent launch: from sm_90, a kernel may start while the one before it still runs.

Every kernel waits for its predecessor before it touches a buffer, so only the start overlaps. In decode, where a kernel
takes a few microseconds, that is a large part of it. CuPy does not wrap `cuLaunchKernelEx`, which this takes.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence

from infer.lang import Element, Kernel, Schedule, where

DEPENDENT_LAUNCH = "dependent-launch"
"""The feature of a card from sm_90 whose driver, from CUDA 12.3, captures such launches in a graph."""

LaunchEx = Callable[..., int]

PROBE_WORDS = 1 << 12
PROBE_WORKGROUP = 128
_PROBE_DELAY = 5000
_PROGRAMMATIC_STREAM_SERIALIZATION = 6


class _Attribute(ctypes.Structure):
    """`CUlaunchAttribute`. Its value is a union of 64 bytes."""

    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_int * 16))


class LaunchConfig(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


def load_launch_ex() -> LaunchEx:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuLaunchKernelEx


def launch_dependent(
    launch_ex: LaunchEx, function: int, grid: Sequence[int], threads: int, shared_bytes: int, stream: int, pointers: int
) -> int:
    """Launch a kernel that may overlap the one before it in the stream, and return CUDA's status."""
    attribute = _Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))
    config = LaunchConfig(tuple(grid), (threads, 1, 1), shared_bytes, stream, ctypes.pointer(attribute), 1)
    return launch_ex(ctypes.pointer(config), ctypes.c_void_p(function), ctypes.c_void_p(pointers), None)


def probe_kernel() -> Kernel:
    """Writes one buffer's words, in reverse and plus one, to another. It reads at once, and writes late.

    In a chain of these, a kernel that reads too early or from a stale cache leaves a count short.
    """
    k = Kernel("dependent_launch_probe", Schedule(PROBE_WORKGROUP, words_only=True))
    source = k.buffer("source", Element.I32)
    target = k.buffer("target", Element.I32, writable=True)
    at = k.group_x * k.workgroup + k.local
    word = source[PROBE_WORDS - 1 - at]
    # Squared often enough, an even number is 0, which the compiler cannot know. The first workgroup takes longest.
    delay = k.variable(2 * word)
    for _ in k.loop(0, where(k.group_x == 0, _PROBE_DELAY, 5)):
        delay.value *= delay.value
    target[at] = word + 1 + delay.value
    return k
