"""What a GPU backend must supply, and the features that its devices may have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from infer.buffers import Memory
from infer.lang import Kernel


class Feature:
    """The names in `DeviceInfo.features` that the shared kernels ask for."""

    SUBGROUPS = "subgroups"  # `subgroup_add`, `subgroup_max` and `shuffle_xor`, in full subgroups of a fixed size.
    INT8_DOT = "int8-dot"  # `dot4`.
    PERMUTE = "permute"  # `permute_bytes`.
    PREFETCH = "prefetch"  # `Array.prefetch`.
    F16 = "f16"  # Arithmetic on halves. `from_half` and `pack_halves` must work without it.
    MATRIX = "matrix"  # Fragments of halves, in the shape of `DeviceInfo.tile`.
    BF16 = "bf16"  # Fragments of bfloat16 too.


LARGEST_BINDING = 2**31 - 256
"""Kernels index a buffer's bytes with 32-bit integers, whatever the device allows."""
WATCHDOG_WORK = 2**42
"""The `Limits.work` of a GPU that may have a watchdog. It suits the fastest cards, and measured times lower it."""


@dataclass(frozen=True)
class Dispatch:
    """One run of a pipeline from `Driver.compile`, with a memory from `Driver.allocate` for each kernel parameter.

    Each memory is bound whole. One may stand twice in the list only if the kernel writes to it through neither.
    """

    pipeline: Any
    memories: Sequence[Any]
    groups: tuple[int, int, int]


class Driver(Protocol):
    """One queue on one device. It is called from one thread at a time, though not always the same.

    Kernels are traced for words only, and use no feature that the device's info lacks. Any call may raise `DeviceLost`.
    """

    def source(self, kernel: Kernel) -> str | bytes:
        """The kernel in the backend's dialect. If that is binary, a method `listing` may turn it into text.

        Sources are cached. An attribute `quirks` holds what they depend on besides the device's info and the settings.
        """

    def compile(self, kernels: Sequence[tuple[Kernel, Any]]) -> Sequence[Any]:
        """A pipeline for each kernel and its source. They last until the driver is closed."""

    def allocate(self, nbytes: int) -> Memory:
        """Memory on the device, or MemoryError. `nbytes` is a multiple of 16."""

    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        """A function that submits them, each seeing all that those before it wrote, and does not wait.

        What the recording holds is let go when the function is dropped, or at the latest when the driver is closed.
        """

    def close(self) -> None:
        """Wait for the queue, and free everything. It works on a lost device too."""
