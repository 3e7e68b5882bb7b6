"""The C dialect. A kernel becomes a function that runs one workgroup, of one invocation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from infer.lang import Kernel, Scalar
from infer.lang.ir import Let
from infer.lang.printer import Printer


class C(Printer):
    """Prints a portable kernel as a C function that the thread pool can call."""

    OPS: ClassVar[Mapping[str, str]] = {
        **Printer.OPS,
        **{name: f"__builtin_{name}f({{0}})" for name in ("sqrt", "sin", "cos")},
        **{name: f"inline_{name}({{0}})" for name in ("exp", "tanh")},
        **{name: f"{name}({{0}})" for name in ("from_bits", "from_half", "to_half")},
        "abs": "__builtin_fabsf({0})",
        "fma": "__builtin_fmaf({0}, {1}, {2})",
        "round": "(int)__builtin_rintf({0})",
        "to_bits": "(int)to_bits({0})",
        "pack_halves": "(int)(to_half({0}) | (unsigned)to_half({1}) << 16)",
        "lane": "{0}[{1}]",
        "dot4": "dot4({0}, {1})",
        "group_x": "x",
        "group_y": "y",
    }
    VECTORS: ClassVar[Mapping[Scalar, str]] = {Scalar.I32: "Ints", Scalar.F32: "Floats"}

    def expression(self, let: Let) -> str:
        if let.op in ("min", "max") and not isinstance(let.args[1], Let):
            # Only a NaN in the second place survives, and clamping to a constant must not turn one into a number.
            return self.OPS[let.op].format(*map(self.atom, reversed(let.args)))
        return super().expression(let)

    def function(self, kernel: Kernel, body: str) -> str:
        if kernel.workgroup != 1 or kernel.subgroup:
            raise ValueError(f"{kernel.name}: the CPU runs workgroups of one, with no subgroups")
        parameters = "".join(
            f"    {'' if memory.writable else 'const '}{self.ELEMENTS[memory.element]} *{memory.name} = a[{i}];\n"
            for i, memory in enumerate(kernel.parameters)
        )
        return f'#include "functions.h"\n\ntypedef void *Buffer;\n\nKERNEL(run, Buffer) {{\n{parameters}{body}\n}}\n'
