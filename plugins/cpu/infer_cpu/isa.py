"""The instruction sets that kernels are compiled for. Each that the processor has is a device of the backend."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Isa:
    """An instruction set: the header under `kernels/isa` that wraps it, and the compiler flags that enable it."""

    name: str
    header: str
    lanes: int
    """32-bit lanes in a vector."""
    flags: tuple[str, ...] = ()
    """The flags for gcc and clang. Zig takes `zig_cpu` instead."""
    zig_cpu: str = "baseline"


_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = tuple(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni"))

PLAIN = Isa("plain", "plain.h", 4)
ISAS = {
    isa.name: isa
    for isa in (  # From the slowest.
        PLAIN,
        Isa("neon", "neon.h", 4),
        Isa("neon-dot", "neon.h", 4, ("-march=armv8.2-a+dotprod",), "baseline+dotprod"),
        Isa("avx2", "avx2.h", 8, _AVX2, "baseline+avx2+fma+f16c"),
        Isa("avx-vnni", "avx2.h", 8, (*_AVX2, "-mavxvnni"), "x86_64_v3+avxvnni"),
        Isa("avx512-vnni", "avx512.h", 16, (*_AVX2, *_AVX512), "x86_64_v4+avx512vnni"),
    )
}
