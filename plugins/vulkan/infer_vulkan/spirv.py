"""SPIR-V's binary form: the numbers that the dialect needs from the specification, and a module to put them in."""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from enum import IntEnum

MAGIC, VERSION = 0x07230203, 0x00010300  # 1.3, which every Vulkan 1.1 device takes.


class Op(IntEnum):
    Name, Extension, ExtInstImport, ExtInst = 5, 10, 11, 12
    MemoryModel, EntryPoint, ExecutionMode, Capability = 14, 15, 16, 17
    TypeVoid, TypeBool, TypeInt, TypeFloat, TypeVector = 19, 20, 21, 22, 23
    TypeArray, TypeRuntimeArray, TypeStruct, TypePointer, TypeFunction = 28, 29, 30, 32, 33
    ConstantTrue, ConstantFalse, Constant, ConstantComposite = 41, 42, 43, 44
    Function, FunctionEnd, Variable, Load, Store, AccessChain = 54, 56, 59, 61, 62, 65
    Decorate, MemberDecorate, CompositeConstruct, CompositeExtract = 71, 72, 80, 81
    ConvertFToS, ConvertSToF, Bitcast, SNegate, FNegate = 110, 111, 124, 126, 127
    IAdd, FAdd, ISub, FSub, IMul, FMul, UDiv, FDiv, UMod = 128, 129, 130, 131, 132, 133, 134, 136, 137
    LogicalNotEqual, LogicalOr, LogicalAnd, Select, IEqual, INotEqual = 165, 166, 167, 169, 170, 171
    SGreaterThan, SGreaterThanEqual, SLessThan, SLessThanEqual = 173, 175, 177, 179
    FOrdEqual, FUnordNotEqual, FOrdLessThan, FOrdGreaterThan = 180, 183, 184, 186
    FOrdLessThanEqual, FOrdGreaterThanEqual = 188, 190
    ShiftRightArithmetic, ShiftLeftLogical, BitwiseOr, BitwiseXor, BitwiseAnd = 195, 196, 197, 198, 199
    ControlBarrier, LoopMerge, SelectionMerge, Label, Branch, BranchConditional = 224, 246, 247, 248, 249, 250
    Return = 253
    GroupNonUniformShuffleXor, GroupNonUniformIAdd, GroupNonUniformFAdd = 346, 349, 350
    GroupNonUniformSMax, GroupNonUniformFMax = 356, 358
    SDot = 4450
    TypeCooperativeMatrix, CooperativeMatrixLoad, CooperativeMatrixStore = 4456, 4457, 4458
    CooperativeMatrixMulAdd = 4459


class Glsl(IntEnum):
    """Instructions of the set GLSL.std.450."""

    RoundEven, FAbs, Tanh, Exp, Sqrt = 2, 4, 21, 27, 31
    FMin, SMin, FMax, SMax, Fma, PackHalf2x16, UnpackHalf2x16 = 37, 39, 40, 42, 50, 58, 62


class Capability(IntEnum):
    Shader, Float16, GroupNonUniform, GroupNonUniformArithmetic, GroupNonUniformShuffle = 1, 9, 61, 63, 65
    VulkanMemoryModel, DotProductInput4x8BitPacked, DotProduct, CooperativeMatrix = 5345, 6018, 6019, 6022


class Decoration(IntEnum):
    Block, ArrayStride, BuiltIn, Coherent, NonWritable = 2, 6, 11, 23, 24
    Binding, DescriptorSet, Offset, NoContraction = 33, 34, 35, 42


class BuiltIn(IntEnum):
    WorkgroupId, LocalInvocationIndex, SubgroupId, SubgroupLocalInvocationId = 26, 29, 40, 41


class Storage(IntEnum):
    Input, Workgroup, Private, Function, StorageBuffer = 1, 4, 6, 7, 12


class Scope(IntEnum):
    Workgroup, Subgroup = 2, 3


class Semantics(IntEnum):
    AcquireRelease, UniformMemory, WorkgroupMemory, MakeAvailable, MakeVisible = 0x8, 0x40, 0x100, 0x2000, 0x4000


NON_PRIVATE_POINTER = 0x20
_GL_COMPUTE, _LOCAL_SIZE, _LOGICAL_ADDRESSING, _GLSL_MODEL, _VULKAN_MODEL = 5, 17, 0, 1, 3
_EXTENSIONS = {
    Capability.VulkanMemoryModel: "SPV_KHR_vulkan_memory_model",
    Capability.DotProduct: "SPV_KHR_integer_dot_product",
    Capability.CooperativeMatrix: "SPV_KHR_cooperative_matrix",
}


class Module:
    """A compute shader of one function, `main`. Each method files its instruction in the section where it belongs."""

    def __init__(self) -> None:
        self.capabilities = {Capability.Shader}
        self._ids = 0
        self._declared: dict[Hashable, int] = {}
        self._inputs: list[int] = []
        self._decorations: list[int] = []
        self._globals: list[int] = []
        self._locals: list[int] = []
        self._code: list[int] = []
        self._glsl = self.new_id()

    def new_id(self) -> int:
        self._ids += 1
        return self._ids

    def type(self, op: Op, *operands: int) -> int:
        if (key := (op, *operands)) not in self._declared:
            self._declared[key] = self.new_id()
            self._globals += _instruction(op, self._declared[key], *operands)
        return self._declared[key]

    def constant(self, op: Op, type: int, *operands: int) -> int:
        if (key := (op, type, *operands)) not in self._declared:
            self._declared[key] = self.new_id()
            self._globals += _instruction(op, type, self._declared[key], *operands)
        return self._declared[key]

    def block(self, element: int, stride: int) -> int:
        """The type of a storage buffer: a struct that holds an array of any length."""
        is_new = (Op.TypeRuntimeArray, element) not in self._declared
        elements = self.type(Op.TypeRuntimeArray, element)
        struct = self.type(Op.TypeStruct, elements)
        if is_new:
            self.decorate(elements, Decoration.ArrayStride, stride)
            self.decorate(struct, Decoration.Block)
            self._decorations += _instruction(Op.MemberDecorate, struct, 0, Decoration.Offset, 0)
        return struct

    def variable(self, storage: Storage, type: int, *initial: int) -> int:
        pointer, result = self.type(Op.TypePointer, storage, type), self.new_id()
        section = self._locals if storage is Storage.Function else self._globals
        section += _instruction(Op.Variable, pointer, result, storage, *initial)
        return result

    def built_in(self, which: BuiltIn, type: int) -> int:
        """Its value."""
        if (key := ("built-in", which)) not in self._declared:
            self._declared[key] = self.variable(Storage.Input, type)
            self._inputs.append(self._declared[key])
            self.decorate(self._declared[key], Decoration.BuiltIn, which)
        return self.value(Op.Load, type, self._declared[key])

    def decorate(self, target: int, decoration: Decoration, *operands: int) -> None:
        self._decorations += _instruction(Op.Decorate, target, decoration, *operands)

    def do(self, op: Op, *operands: int) -> None:
        self._code += _instruction(op, *operands)

    def value(self, op: Op | Glsl, type: int, *operands: int) -> int:
        result = self.new_id()
        if isinstance(op, Glsl):
            self.do(Op.ExtInst, type, result, self._glsl, op, *operands)
        else:
            self.do(op, type, result, *operands)
        return result

    def assemble(self, name: str, workgroup: int) -> bytes:
        void = self.type(Op.TypeVoid)
        signature, main, entry = self.type(Op.TypeFunction, void), self.new_id(), self.new_id()
        capabilities = sorted(self.capabilities)
        model = _VULKAN_MODEL if Capability.VulkanMemoryModel in capabilities else _GLSL_MODEL
        sections = [
            [MAGIC, VERSION, 0, self._ids + 1, 0],
            *(_instruction(Op.Capability, each) for each in capabilities),
            *(_instruction(Op.Extension, *_string(_EXTENSIONS[each])) for each in capabilities if each in _EXTENSIONS),
            _instruction(Op.ExtInstImport, self._glsl, *_string("GLSL.std.450")),
            _instruction(Op.MemoryModel, _LOGICAL_ADDRESSING, model),
            _instruction(Op.EntryPoint, _GL_COMPUTE, main, *_string("main"), *self._inputs),
            _instruction(Op.ExecutionMode, main, _LOCAL_SIZE, workgroup, 1, 1),
            _instruction(Op.Name, main, *_string(name)),
            self._decorations,
            self._globals,
            _instruction(Op.Function, void, main, 0, signature),
            _instruction(Op.Label, entry),
            self._locals,
            self._code,
            _instruction(Op.Return),
            _instruction(Op.FunctionEnd),
        ]
        return b"".join(array("I", section).tobytes() for section in sections)


def listing(module: bytes) -> str:
    """An instruction to a line: its name, and then its operands as the words that they are."""
    words, lines, at = array("I", module), [], 5
    while at < len(words):
        count, op = divmod(words[at], 1 << 16)
        lines.append(" ".join([f"Op{Op(op).name}", *map(str, words[at + 1 : at + count])]))
        at += count
    return "\n".join(lines)


def _instruction(op: Op, *operands: int) -> list[int]:
    return [(len(operands) + 1) << 16 | op, *operands]


def _string(text: str) -> list[int]:
    data = text.encode() + b"\0"
    return [int.from_bytes(data[start : start + 4], "little") for start in range(0, len(data), 4)]
