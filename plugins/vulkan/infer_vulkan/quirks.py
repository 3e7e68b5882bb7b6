"""What a driver gets wrong, or may do its own way. One small kernel finds out, each time that a device is opened."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from infer.buffers import Memory
from infer.errors import InferError
from infer.lang import Element, Kernel, bits_of, float_from_bits, float_from_half, pack_halves
from infer_vulkan import routines
from infer_vulkan.dialect import Routines

LOOP_LIMIT = 65_535
# The two words of an alarm.
_RAISED = 0
_TRIPS = 1


@dataclass(frozen=True)
class Quirks:
    """The ways in which a driver departs from what the kernel language needs."""

    flushes_halves: bool = False
    """Subnormal halves are read as zero."""
    misrounds_halves: bool = False
    """Floats do not go to the nearest half, with ties to even."""
    cuts_loops: bool = False
    """Old lavapipe ends every loop early, with no error, once an invocation has made `LOOP_LIMIT` iterations."""

    @property
    def replacements(self) -> Routines:
        return {
            **({"from_half": routines.from_half} if self.flushes_halves else {}),
            **({"pack_halves": routines.pack_halves} if self.misrounds_halves else {}),
        }


def find_quirks(run: Callable[[Kernel, NDArray[np.int32]], NDArray[np.int32]]) -> Quirks:
    """`run` runs one workgroup of a kernel whose one buffer holds these words, and gives them back."""
    halves = np.array([0x0001, 0x83FF, 0x0200], np.uint16)
    floats = np.array(
        [1 + 2**-11, 1 + 3 * 2**-11, -1.0009, 1.0001, 2.75 * 2**-24, -2.5 * 2**-24, 0.7, -0.7], np.float32
    )
    pairs = slice(len(halves), len(halves) + len(floats), 2)

    k = Kernel("probe")
    words = k.buffer("words", Element.I32, writable=True)
    count = k.variable(0)
    for i in range(len(halves)):
        words[i] = bits_of(float_from_half(words[i]))
    for i in range(pairs.start, pairs.stop, 2):
        words[i] = pack_halves(float_from_bits(words[i]), float_from_bits(words[i + 1]))
    for _ in k.loop(0, words[pairs.stop]):
        count.value += 1
    words[pairs.stop] = count.value

    seen = run(k, np.concatenate([halves, floats.view(np.int32), [LOOP_LIMIT + 2]], dtype=np.int32))
    return Quirks(
        flushes_halves=not np.array_equal(seen[: len(halves)].view(np.float32), halves.view(np.float16)),
        misrounds_halves=not np.array_equal(seen[pairs], floats.astype(np.float16).view(np.int32)),
        cuts_loops=bool(seen[-1] != LOOP_LIMIT + 2),
    )


class LoopAlarm:
    """Turns loops that were cut short into an error.

    Each kernel gains a last loop, of two trips. If only one is made, the invocation had run out of iterations. The
    alarm is never lowered again, since the KV cache may hold what that kernel wrote.
    """

    def __init__(self, memory: Memory, driver: str) -> None:
        self.memory = memory
        self._driver = driver
        memory.write(np.array([0, 2], np.int32))

    def fitted(self, kernel: Kernel) -> Kernel:
        """The kernel with one more parameter, for `memory`."""
        k = Kernel("alarm")
        alarm = k.buffer("alarm", Element.I32, writable=True)
        trips = k.variable(0)
        for _ in k.loop(0, alarm[_TRIPS]):
            trips.value += 1
        with k.when(trips.value != 2):
            alarm[_RAISED] = 1
        result = copy.copy(kernel)
        result.body = [*kernel.body, *k.body]
        result.memories = [*kernel.memories, *k.memories]
        return result

    def check(self) -> None:
        if self.memory.read(4).any():
            raise InferError(
                f"the Vulkan driver {self._driver} stopped a kernel after {LOOP_LIMIT:,} loop iterations, so its "
                "results are wrong. Install a newer lavapipe (Mesa 26 has no such limit), or use --backend cpu."
            )
