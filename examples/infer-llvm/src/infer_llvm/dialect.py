"""A kernel as LLVM IR: `run(buffers, width, height)` goes through the grid, and each workgroup is one invocation."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from infer.lang import Element, Kernel, Scalar
from infer.lang.ir import Argument, If, Let, Loop, Memory, Statement, Store, type_of

from infer_llvm.instructions import ON_FLOATS, ON_INTEGERS, PRELUDE

SCALARS = {Scalar.BOOL: "i1", Scalar.I32: "i32", Scalar.F32: "float"}
ELEMENTS = {Element.U8: "i8", Element.U16: "i16", Element.I32: "i32", Element.F16: "half", Element.F32: "float"}


def translate(kernel: Kernel) -> str:
    if kernel.workgroup != 1 or kernel.subgroup:
        raise ValueError(f"{kernel.name}: the llvm backend runs workgroups of one, with no subgroups")
    function, tables = Function(), []
    for memory in kernel.memories:
        element = ELEMENTS[memory.element]
        if memory.space == "argument":
            slot = function.value(f"getelementptr ptr, ptr %buffers, i32 {kernel.parameters.index(memory)}")
            function.write(f"%{memory.name} = load ptr, ptr {slot}")
        elif memory.space == "table":
            entries = ", ".join(f"{element} {function.operand(entry, element)}" for entry in memory.values)
            tables.append(f"@{memory.name} = private constant [{memory.length} x {element}] [{entries}]")
        else:
            function.write(f"%{memory.name} = alloca [{memory.length} x {element}]")
    with function.loop("y", "0", "%height", 1), function.loop("x", "0", "%width", 1):
        function.statements(kernel.body)
    signature = "define void @run(ptr %buffers, i32 %width, i32 %height)"
    return "\n".join([f"; {kernel.name}", *tables, signature + " {", *function.lines, "  ret void", "}", "", PRELUDE])


class Function:
    """The body of an LLVM function, as it is written."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._values: dict[str, str] = {}

    def statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Let(name, memory=Memory() as memory):
                    self._values[name] = self._load(memory, *statement.args, four=statement.op == "load4")
                case Let(name):
                    self._values[name] = self._compute(statement)
                case Store(memory, row, column, value):
                    self._store(memory, row, column, value)
                case If(condition, body):
                    with self.when(self.operand(condition)):
                        self.statements(body)
                case Loop(index, start, stop, step, body):
                    with self.loop(index.name, self.operand(start), self.operand(stop), step):
                        self.statements(body)
                case _:
                    raise TypeError(f"a workgroup of one has no use for {type(statement).__name__}")

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        label = f"if{len(self.lines)}"
        self.write(f"br i1 {condition}, label %{label}, label %{label}.end")
        self.lines.append(f"{label}:")
        yield
        self._enter(f"{label}.end")

    @contextmanager
    def loop(self, i: str, start: str, stop: str, step: int) -> Iterator[None]:
        self._values[i] = f"%{i}"
        self._enter(f"{i}.start")
        self._enter(f"{i}.test")
        self.write(f"%{i} = phi i32 [{start}, %{i}.start], [%{i}.next, %{i}.step]")
        self.write(f"br i1 {self.value(f'icmp slt i32 %{i}, {stop}')}, label %{i}.body, label %{i}.end")
        self.lines.append(f"{i}.body:")
        yield
        self._enter(f"{i}.step")
        self.write(f"%{i}.next = add i32 %{i}, {step}")
        self.write(f"br label %{i}.test")
        self.lines.append(f"{i}.end:")

    def write(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def value(self, instruction: str) -> str:
        """Write an instruction, and name its result."""
        name = f"%t{len(self.lines)}"
        self.write(f"{name} = {instruction}")
        return name

    def operand(self, argument: Argument, type: str | None = None) -> str:
        if isinstance(argument, Let):
            return self._values[argument.name]
        if isinstance(argument, float) or type == "float":
            # LLVM spells a float as the bits of the double that equals it.
            (rounded,) = struct.unpack("f", struct.pack("f", argument))
            return "0x" + struct.pack(">d", rounded).hex().upper()
        return str(argument).lower()

    def _enter(self, label: str) -> None:
        self.write(f"br label %{label}")
        self.lines.append(f"{label}:")

    def _compute(self, let: Let) -> str:
        on_floats = let.args and type_of(let.args[0]) is Scalar.F32
        spelling = (ON_FLOATS if on_floats else ON_INTEGERS)[let.op]
        operands, result = [self.operand(argument) for argument in let.args], ""
        for instruction in [spelling] if isinstance(spelling, str) else spelling:
            result = self.value(instruction.format(*operands, type=SCALARS[let.type], _=result))
        return result

    def _load(self, memory: Memory, *place: Argument, four: bool) -> str:
        element, scalar = ELEMENTS[memory.element], SCALARS[memory.element.scalar]
        address, type = self._address(memory, *place), f"<4 x {element}>" if four else element
        loaded = self.value(f"load {type}, ptr {address}, align 1")
        if element == scalar:
            return loaded
        return self.value(f"{'fpext' if scalar == 'float' else 'zext'} {element} {loaded} to {scalar}")

    def _store(self, memory: Memory, row: Argument, column: Argument, value: Argument) -> None:
        element, scalar, stored = ELEMENTS[memory.element], SCALARS[memory.element.scalar], self.operand(value)
        if element != scalar:
            stored = self.value(f"{'fptrunc' if scalar == 'float' else 'trunc'} {scalar} {stored} to {element}")
        self.write(f"store {element} {stored}, ptr {self._address(memory, row, column)}")

    def _address(self, memory: Memory, row: Argument, column: Argument) -> str:
        # `getelementptr` widens its indices, so only a row need fit in 31 bits.
        rows = f"[{memory.length} x {ELEMENTS[memory.element]}]"
        base = f"@{memory.name}" if memory.space == "table" else f"%{memory.name}"
        return self.value(f"getelementptr {rows}, ptr {base}, i32 {self.operand(row)}, i32 {self.operand(column)}")
