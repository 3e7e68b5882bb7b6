"""The WGSL dialect."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from infer.lang import Kernel, Scalar
from infer.lang.ir import Argument, Let, Loop, Memory, walk
from infer.lang.printer import Printer

ALARM_AT_REST = (0, 3)
"""The first words of the last binding, where loops may be cut short: the alarm, and the counter of a trial loop."""

# Such a driver has one budget of iterations for all of an invocation's loops, so a last loop shows if any was cut.
_RAISE_ALARM = """
    var rounds = 0i;
    for (var left = alarm[1]; left != 0i; left >>= 1u) { rounds += left & 1i; }
    if (rounds != countOneBits(alarm[1])) { alarm[0] = 1i; }"""


@dataclass(frozen=True)
class Wgsl(Printer):
    """Prints a kernel as WGSL, with the workarounds that a driver has been found to need."""

    flushes_halves: bool = False
    """Whether the driver unpacks a subnormal half as zero."""
    cuts_loops: bool = False
    """Whether the driver leaves long loops early. Each kernel then ends by finding out if that has happened."""
    _vectors: frozenset[Memory] = field(default=frozenset(), repr=False)
    """The arguments of the kernel at hand that are declared as arrays of vectors."""

    SCALARS: ClassVar[Mapping[Scalar, str]] = {scalar: scalar.value for scalar in Scalar}
    OPS: ClassVar[Mapping[str, str]] = {
        **Printer.OPS,
        **{name: f"{name}({{0}})" for name in ("abs", "exp", "sqrt", "tanh")},
        **{name: f"{name}({{0}}, {{1}})" for name in ("min", "max")},
        **{f"group_{axis}": f"i32(group.{axis})" for axis in "xyz"},
        "floordiv": "i32(u32({0}) / u32({1}))",
        "mod": "i32(u32({0}) % u32({1}))",
        "shl": "{0} << u32({1})",
        "shr": "{0} >> u32({1})",
        "select": "select({2}, {1}, {0})",
        "fma": "fma({0}, {1}, {2})",
        "sin": "sine({0}, 0i)",
        "cos": "sine({0}, 1i)",
        "to_float": "f32({0})",
        "round": "i32(round({0}))",
        "from_bits": "bitcast<f32>({0})",
        "to_bits": "bitcast<i32>({0})",
        "from_half": "unpack2x16float(u32({0})).x",
        "pack_halves": "i32(to_half({0}) | (to_half({1}) << 16u))",
        "dot4": "dot4I8Packed(u32({0}), u32({1}))",
        "lane": "{0}[{1}]",
        "local": "i32(local)",
        "subgroup_add": "subgroupAdd({0})",
        "subgroup_max": "subgroupMax({0})",
        "shuffle_xor": "subgroupShuffleXor({0}, u32({1}))",
        "barrier": "workgroupBarrier()",
        "buffer_barrier": "storageBarrier(); workgroupBarrier()",
    }

    def source(self, kernel: Kernel) -> str:
        # Only what is read-only: a write to one component of a vector may write the others too, and race.
        loaded = (let.memory for let in walk(kernel.body) if isinstance(let, Let) and let.op == "load4")
        vectors = frozenset(each for each in loaded if each and each.space == "argument" and not each.writable)
        printer = replace(self, _vectors=vectors)
        own = [self.declaration(memory) for memory in kernel.memories if memory.space == "private"]
        return printer.function(kernel, "\n".join(f"    {line}" for line in (*own, *printer.lines(kernel.body))))

    def function(self, kernel: Kernel, body: str) -> str:
        inputs = "@builtin(local_invocation_index) local: u32"
        if "subgroup" in body:
            # Nothing promises that a subgroup's lanes are neighbours in the workgroup, so they are numbered as such.
            inputs = "@builtin(subgroup_id) subgroup: u32, @builtin(subgroup_invocation_id) lane: u32"
            body = f"    let local = subgroup * {kernel.subgroup}u + lane;\n{body}"
        lines = [
            *self._globals(kernel),
            *_helpers(body),
            f"@compute @workgroup_size({kernel.workgroup})",
            f"fn main(@builtin(workgroup_id) group: vec3u, {inputs}) {{",
            body + _RAISE_ALARM * self.cuts_loops,
            "}\n",
        ]
        return "\n".join(lines)

    def _globals(self, kernel: Kernel) -> Iterator[str]:
        for i, memory in enumerate(kernel.parameters):
            access = "read_write" if memory.writable else "read"
            element = f"vec4<{memory.element.value}>" if memory in self._vectors else memory.element.value
            yield f"@group(0) @binding({i}) var<storage, {access}> {memory.name}: array<{element}>;"
        if self.cuts_loops:
            yield f"@group(0) @binding({len(kernel.parameters)}) var<storage, read_write> alarm: array<i32>;"
        yield from (self.declaration(memory) for memory in kernel.memories if memory.space in ("workgroup", "table"))

    def declaration(self, memory: Memory) -> str:
        element = memory.element.value
        array = f"array<{element}, {memory.length}>"
        if memory.space == "table":
            values = map(float if memory.element.scalar is Scalar.F32 else int, memory.values)
            return f"var<private> {memory.name} = {array}({', '.join(map(self.atom, values))});"
        if memory.space == "workgroup":
            return f"var<workgroup> {memory.name}: {array};"
        return f"var {memory.name}: {element if _is_variable(memory) else array};"

    def loop(self, loop: Loop) -> str:
        i = self.atom(loop.index)
        return f"for (var {i} = {self.atom(loop.start)}; {i} < {self.atom(loop.stop)}; {i} += {loop.step}i)"

    def let(self, let: Let) -> str:
        return f"let {let.name} = {self.expression(let)};"

    def expression(self, let: Let) -> str:
        if let.op == "xor" and let.type is Scalar.BOOL:
            return super().expression(replace(let, op="ne"))
        if let.op == "from_half" and self.flushes_halves:
            return f"from_any_half(u32({self.atom(let.args[0])}))"
        return super().expression(let)

    def load4(self, memory: Memory, row: Argument, column: Argument) -> str:
        index = self._index(memory, row, column)
        if memory in self._vectors:
            return f"{memory.name}[{index} >> 2u]"
        return f"vec4({', '.join(f'{memory.name}[{index} + {lane}u]' for lane in range(4))})"

    def place(self, memory: Memory, row: Argument, column: Argument) -> str:
        if _is_variable(memory):
            return memory.name
        index = self._index(memory, row, column)
        return f"{memory.name}[{index} >> 2u][{index} & 3u]" if memory in self._vectors else f"{memory.name}[{index}]"

    def _index(self, memory: Memory, row: Argument, column: Argument) -> str:
        start = "" if row == 0 else f"{self.atom(row)} * {memory.length}i + "
        return f"u32({start}{self.atom(column)})"

    def atom(self, argument: Argument) -> str:
        if isinstance(argument, Let) and argument.name == "i32":
            return "i32_"  # A loop's counter would hide the type.
        if isinstance(argument, Let | bool):
            return super().atom(argument)
        if isinstance(argument, int):
            signed = (argument + 2**31) % 2**32 - 2**31
            return f"{signed}i" if signed >= 0 else f"i32({signed})"
        if not math.isfinite(argument):
            raise ValueError("WGSL has no infinity or NaN: use a large finite number")
        # All the digits of the float32, so that it is the same whether the compiler reads them as 32 bits or as 64.
        text = f"{float(np.float32(argument))!r}f"
        return f"({text})" if text.startswith("-") else text


def _is_variable(memory: Memory) -> bool:
    return memory.space == "private" and memory.length == 1


def _helpers(body: str) -> list[str]:
    prelude = Path(__file__).with_name("prelude.wgsl").read_text()
    return [match[0] for match in re.finditer(r"^fn (\w+\().*?^}", prelude, re.M | re.S) if match[1] in body]
