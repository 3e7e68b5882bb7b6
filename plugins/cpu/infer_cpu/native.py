"""Functions in the C files under `kernels/`, and the constants that they share with Python."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from pathlib import Path

from infer.ops import gelu, silu
from infer.step import LAYOUT
from infer.tensor import CHUNK, PAGE

SOURCES = Path(__file__).with_name("kernels")

SCRATCH_BYTES = 2**20
"""Each thread's own memory. Only what a kernel touches is ever resident."""
TILES = 4
"""Tiles in a panel."""
BATCH = 96
"""Rows that share one unpacking of a panel."""
SLICE = 8
"""Chunks that are unpacked at a time, so that a panel's stay in L1."""
AHEAD = 2048
"""How many bytes ahead weights are prefetched."""
TASK_QUERIES = 64
"""Most (row, head) pairs in one task of attention."""

ACTIVATIONS: dict[object, str] = {silu: "silu", gelu: "gelu"}
"""The activations that `activation.h` has, with their names there."""


def _processor() -> str:
    """A description of the processor, which includes its vendor."""
    try:
        with open("/proc/cpuinfo") as file:
            return file.read(256)
    except OSError:
        return platform.processor()


def _streams_unaided() -> bool:
    """AMD's processors read long runs of memory faster by themselves than with prefetch instructions."""
    return "AuthenticAMD" in _processor()


def prefers_one_stream(lanes: int) -> bool:
    """Zen 4 and Zen 5 decode faster from one stream to a thread than from four. Zen 3 does not, and has fewer lanes."""
    return lanes == 16 and _streams_unaided()


SHARED = {
    "PAGE": PAGE,
    **{f"STEP_{name}": words for name, words in LAYOUT.items()},
    "SCRATCH_BYTES": SCRATCH_BYTES,
    "TILES": TILES,
    "BATCH": BATCH,
    "CHUNK": CHUNK,
    "SLICE": SLICE,
    "AHEAD": AHEAD,
    "STREAMS_UNAIDED": int(_streams_unaided()),
    "TASK_QUERIES": TASK_QUERIES,
}
"""The constants that are defined at the top of every kernel's source."""

Defines = tuple[tuple[str, int | str], ...]


@dataclass(frozen=True)
class Native:
    """A function of a file, specialised by constants. As the argument of a launch, it stands for its address."""

    file: str
    symbol: str
    defines: Defines = ()

    @property
    def source(self) -> str:
        return "".join(f"#define {name} {value}\n" for name, value in self.defines) + f'#include "{self.file}"\n'

    @property
    def listing(self) -> str:
        """The source with the file's text in place of its `#include`, for `infer inspect`."""
        head = f"/* {self.symbol}, in {SOURCES / self.file} */\n"
        return head + self.source.replace(f'#include "{self.file}"\n', (SOURCES / self.file).read_text("utf-8"))
