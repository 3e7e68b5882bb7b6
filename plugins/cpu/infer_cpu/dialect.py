"""The C dialect. A kernel becomes a function that runs one workgroup, of one invocation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from infer.lang import Kernel
from infer.lang.printer import Printer


class C(Printer):
    OPS: ClassVar[Mapping[str, str]] = {
        **Printer.OPS,
        **{name: f"__builtin_{name}f({{0}})" for name in ("exp", "sqrt", "sin", "cos", "tanh")},
        **{name: f"{name}({{0}})" for name in ("from_bits", "from_half", "to_half")},
        "dot4": "dot4({0}, {1})",
        "group_x": "x",
        "group_y": "y",
    }

    def function(self, kernel: Kernel, body: str) -> str:
        if kernel.workgroup != 1 or kernel.subgroup:
            raise ValueError(f"{kernel.name}: the CPU runs workgroups of one, with no subgroups")
        parameters = "".join(
            f"    {'' if memory.writable else 'const '}{self.ELEMENTS[memory.element]} *{memory.name} = a[{i}];\n"
            for i, memory in enumerate(kernel.parameters)
        )
        return f'#include "kernel.h"\n\ntypedef void *Buffer;\n\nKERNEL(run, Buffer) {{\n{parameters}{body}\n}}\n'
