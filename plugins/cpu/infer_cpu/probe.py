"""Finds the instruction sets that the processor has, that a compiler knows, and that the system lets us use."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass

from infer_cpu.compiler import CompileError, Toolchain
from infer_cpu.device import open_library
from infer_cpu.isa import ISAS, PLAIN, Isa
from infer_cpu.native import Native


@dataclass(frozen=True)
class ProbedIsas:
    """The instruction sets that the processor has."""

    usable: list[Isa]
    """From the least preferred."""
    unusable: dict[str, str]
    """The names of the others, each with the reason."""


def probe_isas(toolchain: Toolchain) -> ProbedIsas:
    """Ask the processor what it has. If that includes AMX, this also asks Linux to let the process use it."""
    library = open_library(toolchain.build(Native("probe.c", "has_feature").source, PLAIN))
    library.has_feature.restype = ctypes.c_bool
    present = [isa for isa in ISAS.values() if isa is PLAIN or library.has_feature(isa.name.encode())]
    reasons = {isa.name: _compiler_fault(toolchain, isa) or _system_fault(library, isa) for isa in present}
    usable = [isa for isa in present if not reasons[isa.name]]
    return ProbedIsas(usable, {name: reason for name, reason in reasons.items() if reason})


def _compiler_fault(toolchain: Toolchain, isa: Isa) -> str | None:
    """Why no compiler can build for a set. The flags try the compiler, and an instruction tries its assembler."""
    if not isa.sample_instruction:
        return None
    errors = []
    for compiler in toolchain.compilers:
        try:
            compiler.build(f'void sample(void) {{ __asm__("{isa.sample_instruction}"); }}\n', isa)
        except CompileError as error:
            errors.append(error)
        else:
            return None
    return f"{errors[0]}. Set CC to a recent gcc or clang, or run: pip install ziglang"


def _system_fault(library: ctypes.CDLL, isa: Isa) -> str | None:
    error = library.request_amx() if isa.uses_amx else 0
    return f"Linux does not let this process use AMX: {os.strerror(error)}" if error else None
