"""The OpenCL C dialect: version 1.2 with no extension, unless a kernel uses subgroups or the integer dot product."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from infer.lang import Kernel, Scalar
from infer.lang.ir import Argument, Barrier, If, Let, Loop, Memory, Statement, Store, walk
from infer.lang.printer import Printer

_PRELUDE = """\
#pragma OPENCL FP_CONTRACT OFF

#ifdef POCL_DEVICE_ADDRESS_BITS
// Where a branch comes straight after a barrier, pocl 3 may send every invocation the same way.
#define BARRIER(fences) { barrier(fences); volatile int between = 0; }
// It also puts barriers in a loop that looks the same for all, even within one that is not. This zero does not.
#define OWN_ZERO (int)get_local_id(1)
#define UNROLL
#else
#define OWN_ZERO 0
#define UNROLL _Pragma("unroll")
#define BARRIER(fences) barrier(fences)
#endif

// `fma` must round only once, so a device without the instruction emulates it, many times slower.
#ifdef FP_FAST_FMAF
#define FMA(a, b, c) fma(a, b, c)
#elif DETERMINISTIC
#define FMA(a, b, c) ((a) * (b) + (c))
#else
#define FMA(a, b, c) mad(a, b, c)
#endif

// Without cl_khr_fp16, a half can only be pointed at.
float from_half(ushort bits) {
    return vload_half(0, (const half *)&bits);
}

uint to_half(float x) {
    ushort bits;
    vstore_half_rte(x, 0, (half *)&bits);
    return bits;
}
"""


def entry_point(kernel: Kernel) -> str:
    """The prefix keeps it apart from the built-in functions."""
    return "infer_" + re.sub(r"\W", "_", kernel.name, flags=re.ASCII)


def _fenced(branch: If) -> If:
    """A branch that has a barrier, made to begin and end with one. A whole workgroup takes it, so this is valid.

    Otherwise pocl 3 sends every invocation the way that the first one goes, before its first barrier or after its last.
    """
    if not any(isinstance(each, Barrier) for each in walk(branch.body)):
        return branch
    first, last = ([] if isinstance(branch.body[end], Barrier) else [Barrier()] for end in (0, -1))
    return If(branch.condition, [*first, *branch.body, *last])


@dataclass(frozen=True)
class OpenClC(Printer):
    """Prints a kernel as OpenCL C."""

    deterministic: bool = False
    """Whether every kernel must round a multiply-add alike. That rules out `mad`, which a compiler may fuse or not."""

    OPS: ClassVar[Mapping[str, str]] = {
        **Printer.OPS,
        **{name: f"{name}({{0}})" for name in ("exp", "sqrt", "sin", "cos", "tanh", "from_half")},
        **{f"group_{axis}": f"(int)get_group_id({number})" for number, axis in enumerate("xyz")},
        "local": "LOCAL_ID",
        "abs": "fabs({0})",
        "fma": "FMA({0}, {1}, {2})",
        "round": "convert_int_rte({0})",
        "from_bits": "as_float({0})",
        "to_bits": "as_int({0})",
        "pack_halves": "as_int(to_half({0}) | to_half({1}) << 16)",
        "lane": "{0}.s{1}",
        "dot4": "dot_4x8packed_ss_int((uint){0}, (uint){1})",
        "subgroup_add": "sub_group_reduce_add({0})",
        "subgroup_max": "sub_group_reduce_max({0})",
        "shuffle_xor": "intel_sub_group_shuffle_xor({0}, {1}u)",
        "barrier": "BARRIER(CLK_LOCAL_MEM_FENCE)",
        "buffer_barrier": "BARRIER(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
    }
    WRAPPING: ClassVar[Mapping[str, str]] = {
        "add": "as_int((uint){0} + (uint){1})",
        "sub": "as_int((uint){0} - (uint){1})",
        "mul": "as_int((uint){0} * (uint){1})",
        "neg": "as_int(-(uint){0})",
    }
    """Signed overflow is undefined, and no build option defines it."""
    VECTORS: ClassVar[Mapping[Scalar, str]] = {Scalar.I32: "int4", Scalar.F32: "float4"}
    QUALIFIERS: ClassVar[Mapping[str, str]] = {
        "argument": "__global ",
        "workgroup": "__local ",
        "private": "",
        "table": "__constant ",
    }

    def function(self, kernel: Kernel, body: str) -> str:
        attributes = f"reqd_work_group_size({kernel.workgroup}, 1, 1)"
        local = "get_local_id(0)"
        if "sub_group_" in body:
            attributes += f", intel_reqd_sub_group_size({kernel.subgroup})"
            # A driver may assign invocations to subgroups as it likes, so they are numbered by where they landed.
            local = f"(get_sub_group_id() * {kernel.subgroup} + get_sub_group_local_id())"
        parameters = ",".join(f"\n    {self.parameter(memory)}" for memory in kernel.parameters)
        return (
            f"#define DETERMINISTIC {int(self.deterministic)}\n{_PRELUDE}\n#define LOCAL_ID (int){local}\n\n"
            f"__kernel __attribute__(({attributes}))\nvoid {entry_point(kernel)}({parameters}\n) {{\n{body}\n}}\n"
        )

    def parameter(self, memory: Memory) -> str:
        element = self.ELEMENTS[memory.element]
        # On memory that invocations share by writing, `restrict` would let a load move across a barrier.
        if memory.writable:
            return f"__global {element} *{memory.name}"
        return f"__global const {element} *restrict {memory.name}"

    def declaration(self, memory: Memory) -> str:
        for_vectors = "__attribute__((aligned(16))) " if memory.length > 1 else ""
        return for_vectors + super().declaration(memory)

    def lines(self, statements: Sequence[Statement]) -> Iterator[str]:
        return super().lines([_fenced(each) if isinstance(each, If) else each for each in statements])

    def loop(self, loop: Loop) -> str:
        opening = "UNROLL " * loop.unroll + super().loop(loop)
        if any(isinstance(each, Barrier) for each in walk(loop.body)):
            return opening
        return opening.replace(" = ", " = OWN_ZERO + ", 1)

    def expression(self, let: Let) -> str:
        if let.type is Scalar.I32 and let.op in self.WRAPPING:
            return self.WRAPPING[let.op].format(*map(self.atom, let.args))
        return super().expression(let)

    def load4(self, memory: Memory, row: Argument, column: Argument) -> str:
        pointer = f"{self.QUALIFIERS[memory.space]}const {self.VECTORS[memory.element.scalar]} *"
        return f"*({pointer})&{self.place(memory, row, column)}"

    def store_vector(self, stores: Sequence[Store]) -> Iterator[str]:
        first = stores[0]
        vector = f"{self.SCALARS[first.memory.element.scalar]}{len(stores)}"
        values = ", ".join(self.atom(each.value) for each in stores)
        place = self.place(first.memory, first.row, first.column)
        yield f"*({self.QUALIFIERS[first.memory.space]}{vector} *)&{place} = ({vector})({values});"

    def place(self, memory: Memory, row: Argument, column: Argument) -> str:
        """No buffer reaches 2 GiB, so an index needs no 64-bit arithmetic."""
        start = "" if row == 0 else f"{self.atom(row)} * {memory.length} + "
        return f"{memory.name}[{start}{self.atom(column)}]"
