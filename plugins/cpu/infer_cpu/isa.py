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
    sample_instruction: str = ""
    """Its newest instruction, if a compiler that is still in use may be too old for the set."""

    @property
    def uses_amx(self) -> bool:
        return self.header == "amx.h"

    def for_activations(self, precision: str) -> Isa:
        """The set to compile for. AMX's bfloat16 sums flush subnormal numbers to zero, so `f32` does without them."""
        return ISAS["amx"] if self.name == "amx-bf16" and precision == "f32" else self


_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX_VNNI = (*_AVX2, "-mavxvnni")
_AVX512 = (*_AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni")))
_AMX = (*_AVX512, "-mgfni", "-mamx-tile", "-mamx-int8")
_ZIG_AMX = "x86_64_v4+avx512vnni+gfni+amx_tile+amx_int8"
_I8MM = ("-march=armv8.2-a+dotprod+i8mm",)
_VPDPBUSD = "{vex} vpdpbusd %ymm0, %ymm1, %ymm2"
_GF2P8AFFINE = "vgf2p8affineqb $0, %zmm0, %zmm1, %zmm2"

PLAIN = Isa("plain", "plain.h", 4)
ISAS = {
    isa.name: isa
    for isa in (  # From the least preferred.
        PLAIN,
        Isa("neon", "neon.h", 4),
        Isa("neon-dot", "neon.h", 4, ("-march=armv8.2-a+dotprod",), "baseline+dotprod"),
        Isa("neon-i8mm", "neon.h", 4, _I8MM, "baseline+dotprod+i8mm", "smmla v0.4s, v1.16b, v2.16b"),
        Isa("avx2", "avx2.h", 8, _AVX2, "baseline+avx2+fma+f16c"),
        Isa("avx-vnni", "avx2.h", 8, _AVX_VNNI, "x86_64_v3+avxvnni", _VPDPBUSD),
        Isa("avx-vnni-gfni", "avx2.h", 8, (*_AVX_VNNI, "-mgfni"), "x86_64_v3+avxvnni+gfni", _VPDPBUSD),
        Isa("avx512-vnni", "avx512.h", 16, _AVX512, "x86_64_v4+avx512vnni"),
        Isa("avx512-gfni", "avx512.h", 16, (*_AVX512, "-mgfni"), "x86_64_v4+avx512vnni+gfni", _GF2P8AFFINE),
        # Its prefill of 16-bit weights should be the faster and its decode the slower, so it must be asked for.
        Isa("amx-bf16", "amx.h", 16, (*_AMX, "-mamx-bf16"), f"{_ZIG_AMX}+amx_bf16", "tdpbf16ps %tmm0, %tmm1, %tmm2"),
        Isa("amx", "amx.h", 16, _AMX, _ZIG_AMX, "tdpbssd %tmm0, %tmm1, %tmm2"),
    )
}
