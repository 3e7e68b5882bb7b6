"""The CUDA C dialect. A subgroup is a warp, and a fragment is the registers of one `mma.sync` operand.

It also prints the ops of `infer_cuda.intrinsics`.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from infer.lang import Kernel, Scalar
from infer.lang.ir import Argument, Let, Loop, Memory, Statement, Store, TileOp, walk
from infer.lang.printer import Printer

WARP = 32
TILE = (16, 8, 16)
_STATIC_SHARED = 48 << 10
"""The most workgroup memory that a kernel may declare. One that needs more is given it by its launch."""

_WAIT = Let("wait", Scalar.BOOL, "wait_for_previous_kernel")
_FRAGMENTS = {"a": "int4", "b": "int2", "sum": "float4"}
_FOUR_WIDE = ("mma_s8_k32", "mma_s8_k16", "ldmatrix_x4", "ldmatrix_x4_transposed")
_WITHOUT_RESULT = (
    "mma_f16",
    "mma_bf16",
    "prefetch",
    "copy_async",
    "copy_word_async",
    "commit_copies",
    "wait_for_copies",
)
# Signed overflow is undefined in C++, and NVRTC has no switch for it.
_WRAPPING = {
    "add": "(int)((unsigned){0} + (unsigned){1})",
    "sub": "(int)((unsigned){0} - (unsigned){1})",
    "mul": "(int)((unsigned){0} * (unsigned){1})",
    "neg": "(int)(0u - (unsigned){0})",
}


def entry_point(kernel: Kernel) -> str:
    """The function's name, as profilers show it."""
    return "infer_" + re.sub(r"\W", "_", kernel.name, flags=re.ASCII)


def dynamic_shared_bytes(kernel: Kernel) -> int:
    """The workgroup memory that a launch of this kernel must ask for."""
    nbytes = sum(_aligned_bytes(memory) for memory in kernel.memories if memory.space == "workgroup")
    return nbytes if nbytes > _STATIC_SHARED else 0


def _aligned_bytes(memory: Memory) -> int:
    return -(-memory.length * memory.element.nbytes // 16) * 16


def _touches_buffers(statement: Statement) -> bool:
    accesses = (each for each in walk([statement]) if isinstance(each, Let | Store) and each.memory)
    return any(
        each.memory and each.memory.space == "argument" and not (isinstance(each, Let) and each.op == "prefetch")
        for each in accesses
    )


class CudaC(Printer):
    """Prints a kernel as CUDA C."""

    OPS: ClassVar[Mapping[str, str]] = {
        **Printer.OPS,
        **{name: f"{name}f({{0}})" for name in ("exp", "sqrt", "sin", "cos", "tanh")},
        **{name: f"{name}({{0}})" for name in ("from_half", "subgroup_add", "subgroup_max")},
        **{name: f"{name}({{0}}, {{1}})" for name in ("min", "max", "pack_halves", "shuffle_xor")},
        **{f"group_{axis}": f"blockIdx.{axis}" for axis in "xyz"},
        "local": "threadIdx.x",
        "abs": "fabsf({0})",
        "fma": "fmaf({0}, {1}, {2})",
        "round": "__float2int_rn({0})",
        "from_bits": "__int_as_float({0})",
        "to_bits": "__float_as_int({0})",
        "dot4": "__dp4a({0}, {1}, 0)",
        "permute_bytes": "permute_bytes({0}, {1}, {2})",
        "fma_halves": "fma_halves({0}, {1}, {2})",
        "exp2": "fast_exp2({0})",
        "commit_copies": "commit_copies()",
        "wait_for_copies": "wait_for_copies<{0}>()",
        "mma_s8_k32": "mma_s8_k32({0}, {1}, {2}, {3}, {4}, {5}, {6})",
        "mma_s8_k16": "mma_s8_k16({0}, {1}, {2}, {3})",
        "barrier": "__syncthreads()",
        "buffer_barrier": "__syncthreads()",
    }
    VECTORS: ClassVar[Mapping[Scalar, str]] = {Scalar.I32: "int4", Scalar.F32: "float4"}
    QUALIFIERS: ClassVar[Mapping[str, str]] = {**Printer.QUALIFIERS, "workgroup": "__shared__ __align__(16) "}

    def source(self, kernel: Kernel) -> str:
        self._workgroup = kernel.workgroup
        self._next_shared = 0 if dynamic_shared_bytes(kernel) else None
        # Prefetches of weights, and the arithmetic for them, may overlap the previous kernel. Nothing else does.
        first = next((n for n, each in enumerate(kernel.body) if _touches_buffers(each)), 0)
        waiting = copy.copy(kernel)
        waiting.body = [*kernel.body[:first], _WAIT, *kernel.body[first:]]
        return super().source(waiting)

    def declaration(self, memory: Memory) -> str:
        if memory.space != "workgroup" or self._next_shared is None:
            return super().declaration(memory)
        offset = self._next_shared
        self._next_shared += _aligned_bytes(memory)
        return f"DYNAMIC_SHARED({self.ELEMENTS[memory.element]}, {memory.name}, {memory.length}, {offset});"

    def function(self, kernel: Kernel, body: str) -> str:
        parameters = ", ".join(map(self._parameter, kernel.parameters))
        fragments = "".join(f"    {_FRAGMENTS[fragment.role]} {fragment.name};\n" for fragment in kernel.fragments)
        # With one block a multiprocessor as the least, the compiler never spills for the sake of occupancy.
        signature = f'extern "C" __global__ void __launch_bounds__({kernel.workgroup}, 1) {entry_point(kernel)}'
        return f'#include "warp.cuh"\n\n{signature}({parameters}) {{\n{fragments}{body}\n}}\n'

    def loop(self, loop: Loop) -> str:
        match loop:
            # Told that all threads go round equally often, the compiler unrolls, and issues their loads together.
            case Loop(Let(i), Let(start, op="local"), int(stop), step) if step == self._workgroup and stop % step == 0:
                return f"for (int {i} = {start}, n = 0; n < {stop // step}; n++, {i} += {step})"
        return ('_Pragma("unroll") ' if loop.unroll else "") + super().loop(loop)

    def let(self, let: Let) -> str:
        if let is _WAIT:
            return "if (!wait_for_previous_kernel()) return;"
        if let.op in _WITHOUT_RESULT:
            return f"{self.expression(let)};"
        return f"const int4 {let.name} = {self.expression(let)};" if let.op in _FOUR_WIDE else super().let(let)

    def expression(self, let: Let) -> str:
        match let:
            case Let(op="lane", args=(vector, int(lane))):
                return f"{self.atom(vector)}.{'xyzw'[lane]}"
            case Let(op="copy_async" | "copy_word_async", args=(row, column, *others), memory=Memory() as memory):
                return f"{let.op}({self._near_address(memory, row, column)}, {', '.join(map(self.atom, others))})"
            case Let(op=op, args=(row, column, *others), memory=Memory() as memory) if op not in ("load", "load4"):
                return f"{op}({', '.join([f'&{self.place(memory, row, column)}', *map(self.atom, others)])})"
            case Let(op="add", args=(total, Let(op="dot4") as dot)):
                return f"__dp4a({', '.join(map(self.atom, (*dot.args, total)))})"
            case Let(type=Scalar.I32) if let.op in _WRAPPING:
                return _WRAPPING[let.op].format(*map(self.atom, let.args))
        return super().expression(let)

    def store_vector(self, stores: Sequence[Store]) -> Iterator[str]:
        first = stores[0]
        vector = f"{self.ELEMENTS[first.memory.element]}{len(stores)}"
        values = ", ".join(self.atom(each.value) for each in stores)
        yield f"*({vector} *)&{self.place(first.memory, first.row, first.column)} = {vector}{{{values}}};"

    def place(self, memory: Memory, row: Argument, column: Argument) -> str:
        # An index never wraps. Added apart, its constant goes into the instruction, and loads share one address.
        if isinstance(column, Let) and column.op == "add" and isinstance(column.args[1], int):
            return f"{self.place(memory, row, column.args[0])[:-1]} + {self.atom(column.args[1])}]"
        return super().place(memory, row, column)

    def tile(self, statement: TileOp) -> str:
        first, *operands = statement.fragments
        if statement.op == "multiply":
            return f"mma_{operands[0].kind}({first.name}, {operands[0].name}, {operands[1].name});"
        if statement.memory is None:
            return f"{first.name} = float4{{}};"
        rows = f"&{self.place(statement.memory, 0, statement.offset)}, {statement.stride}"
        if statement.op == "store":
            return f"store_sum({rows}, {first.name});"
        return f"{first.name} = load_{first.role}({rows});"

    def _near_address(self, memory: Memory, row: Argument, column: Argument) -> str:
        """No buffer has 2³¹ bytes. Where many rows are read, indices of 32 bits save instructions and registers."""
        if isinstance(column, Let) and column.op == "add" and isinstance(column.args[1], int):
            return f"{self._near_address(memory, row, column.args[0])} + {self.atom(column.args[1])}"
        return f"{memory.name} + (unsigned)({self.atom(row)} * {memory.length} + {self.atom(column)})"

    def _parameter(self, memory: Memory) -> str:
        # What is written is not restricted, since that would let the compiler carry its content across a barrier.
        element = self.ELEMENTS[memory.element]
        return f"{element} *{memory.name}" if memory.writable else f"const {element} *__restrict__ {memory.name}"
