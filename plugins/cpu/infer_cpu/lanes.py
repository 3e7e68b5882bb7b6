"""Runs a format's description on a row to each lane of a vector, in the terms of `kernels/lanes.h`."""

from __future__ import annotations

from collections import defaultdict

from infer.formats import Block
from infer.lang import Element, Int, Kernel, Scalar
from infer.lang.ir import Argument, Let, Memory, type_of
from infer_cpu.bit_fields import joined
from infer_cpu.dialect import C

QUAD = 16
"""Bytes of each row that are transposed at a time."""


class Span(Block):
    """So many bytes of each row. Its quads are in line with byte `anchor`, unless they would stick out at an end."""

    def __init__(self, kernel: Kernel, nbytes: int, anchor: int) -> None:
        super().__init__(self._read_byte)
        self._nbytes = nbytes
        self._anchor = anchor
        self._quads = kernel.buffer("quads", Element.I32)
        self._bytes = kernel.buffer("bytes", Element.I32)

    def u16(self, offset: Int) -> Int:
        return self._field(offset, 2) if isinstance(offset, int) else super().u16(offset)

    def word(self, offset: int) -> Int:
        """What lies outside the span is zero."""
        return self._field(offset, 4)

    def _read_byte(self, offset: Int) -> Int:
        return self._field(offset, 1) if isinstance(offset, int) else self._bytes[offset]

    def _field(self, offset: int, size: int) -> Int:
        masks: dict[tuple[int, int, int], int] = defaultdict(int)
        for at in range(max(offset, 0), min(offset + size, self._nbytes)):
            quad = max(min(at - (at - self._anchor) % QUAD, self._nbytes - QUAD), 0)
            word, byte = divmod(at - quad, 4)
            masks[quad, word, 8 * (at - offset - byte)] |= 255 << 8 * (at - offset)
        return joined((self._quads[quad, word], shift, mask) for (quad, word, shift), mask in masks.items())


class Lanes(C):
    """Prints a kernel's body as a macro. Whatever follows from a row's bytes is a vector.

    The rows are a `Span`, or the buffer "words" if they are transposed already. A store goes to the C array that is
    named by its buffer's key, or calls the macro of that name if the key is in capitals.
    """

    ON_VECTORS = {  # noqa: RUF012
        **{op: C.OPS[op] for op in ("add", "sub", "mul", "div", "neg", "and", "or", "xor", "shr")},
        **{op: C.OPS[op] for op in ("lt", "le", "gt", "ge", "eq", "ne")},
        "shl": "(vu){0} << (vu){1}",
        "select": "choose({0}, (vf){1}, (vf){2})",
        "to_float": "to_floats({0})",
        "from_bits": "{0}",
        "from_half": "from_halves({0})",
    }
    """Each is cast to its type, and truth is a mask. Any other op goes lane by lane."""

    def __init__(self) -> None:
        self._vectors: set[Argument] = set()
        self._transposed: set[Argument] = set()

    def macro(self, kernel: Kernel) -> str:
        tables = [self.declaration(memory) for memory in kernel.memories if memory.space == "table"]
        return " \\\n".join([*tables, *filter(None, self.lines(kernel.body))])

    def let(self, let: Let) -> str:
        if let.op in ("group_x", "group_y"):
            return ""
        varying = not self._vectors.isdisjoint(let.args)
        if not varying and not (let.memory and let.memory.space == "argument"):
            return super().let(let)
        self._vectors.add(let)
        type = "vf" if let.type is Scalar.F32 else "vi"
        if let.memory and let.memory.key == "quads":
            return self._word_of_quad(let)
        if let.memory:
            value = self._look_up(let.memory, let.args[1], type)
        elif let.op in self.ON_VECTORS:
            value = self.ON_VECTORS[let.op].format(*map(self._vector, let.args))
        else:
            lanes = (f"{self._vector(each)}[lane]" for each in let.args)
            value = f"BY_LANE({type}, {self.OPS[let.op].format(*lanes)})"
        return f"const {type} {let.name} = ({type})({value});"

    def atom(self, argument: Argument) -> str:
        return "chunk" if isinstance(argument, Let) and argument.op == "group_x" else super().atom(argument)

    def store(self, memory: Memory, row: Argument, column: Argument, value: str) -> str:
        if str(memory.key).isupper():
            return f"{memory.key}({value});"
        type = "vf" if memory.element is Element.F32 else "vi"
        return f"{memory.key}[{self.atom(column)}] = {value} - ({type}){{0}};"

    def _word_of_quad(self, let: Let) -> str:
        """A quad is transposed where it is first needed, so that few are in registers at once."""
        at, word = let.args
        transpose = "" if at in self._transposed else f"vi quad{at}[4]; transpose(span, {at}, quad{at}); "
        self._transposed.add(at)
        return f"{transpose}const vi {let.name} = quad{at}[{word}];"

    def _look_up(self, memory: Memory, index: Argument, type: str) -> str:
        at = self.atom(index)
        if memory.key == "bytes":
            return f"BY_LANE(vi, span.start[lane * span.stride + {self._vector(index)}[lane]])"
        if memory.key == "words":
            return f"BY_LANE(vi, words[{at}[lane]][lane])" if index in self._vectors else f"words[{at}]"
        if type == "vi" and memory.length <= 16 and all(-128 <= entry < 128 for entry in memory.values):
            return f"(vi)((vu)translate((int8_t[16]){{{', '.join(map(str, memory.values))}}}, {at}) << 24) >> 24"
        return f"gather((const int *){memory.name}, {at})"

    def _vector(self, argument: Argument) -> str:
        spread = {Scalar.BOOL: "splat_int(-{})", Scalar.I32: "splat_int({})", Scalar.F32: "splat({})"}
        return ("{}" if argument in self._vectors else spread[type_of(argument)]).format(self.atom(argument))
