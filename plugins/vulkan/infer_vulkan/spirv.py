"""SPIR-V's binary form: the numbers that the dialect needs from the specification, and a module to put them in."""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from enum import IntEnum

MAGIC = 0x07230203
VERSION = 0x00010300  # 1.3, which every Vulkan 1.1 device takes.


class Op(IntEnum):
    """Opcodes."""

    Name = 5
    Extension = 10
    ExtInstImport = 11
    ExtInst = 12
    MemoryModel = 14
    EntryPoint = 15
    ExecutionMode = 16
    Capability = 17
    TypeVoid = 19
    TypeBool = 20
    TypeInt = 21
    TypeFloat = 22
    TypeVector = 23
    TypeArray = 28
    TypeRuntimeArray = 29
    TypeStruct = 30
    TypePointer = 32
    TypeFunction = 33
    ConstantTrue = 41
    ConstantFalse = 42
    Constant = 43
    ConstantComposite = 44
    Function = 54
    FunctionEnd = 56
    Variable = 59
    Load = 61
    Store = 62
    AccessChain = 65
    Decorate = 71
    MemberDecorate = 72
    CompositeConstruct = 80
    CompositeExtract = 81
    ConvertFToS = 110
    ConvertSToF = 111
    Bitcast = 124
    SNegate = 126
    FNegate = 127
    IAdd = 128
    FAdd = 129
    ISub = 130
    FSub = 131
    IMul = 132
    FMul = 133
    UDiv = 134
    FDiv = 136
    UMod = 137
    LogicalNotEqual = 165
    LogicalOr = 166
    LogicalAnd = 167
    Select = 169
    IEqual = 170
    INotEqual = 171
    SGreaterThan = 173
    SGreaterThanEqual = 175
    SLessThan = 177
    SLessThanEqual = 179
    FOrdEqual = 180
    FUnordNotEqual = 183
    FOrdLessThan = 184
    FOrdGreaterThan = 186
    FOrdLessThanEqual = 188
    FOrdGreaterThanEqual = 190
    ShiftRightArithmetic = 195
    ShiftLeftLogical = 196
    BitwiseOr = 197
    BitwiseXor = 198
    BitwiseAnd = 199
    ControlBarrier = 224
    LoopMerge = 246
    SelectionMerge = 247
    Label = 248
    Branch = 249
    BranchConditional = 250
    Return = 253
    GroupNonUniformShuffleXor = 346
    GroupNonUniformIAdd = 349
    GroupNonUniformFAdd = 350
    GroupNonUniformSMax = 356
    GroupNonUniformFMax = 358
    SDot = 4450
    TypeCooperativeMatrix = 4456
    CooperativeMatrixLoad = 4457
    CooperativeMatrixStore = 4458
    CooperativeMatrixMulAdd = 4459


class Glsl(IntEnum):
    """Instructions of the set GLSL.std.450."""

    RoundEven = 2
    FAbs = 4
    Tanh = 21
    Exp = 27
    Sqrt = 31
    FMin = 37
    SMin = 39
    FMax = 40
    SMax = 42
    Fma = 50
    PackHalf2x16 = 58
    UnpackHalf2x16 = 62


class Capability(IntEnum):
    """What a module declares that it needs of the device."""

    Shader = 1
    Float16 = 9
    GroupNonUniform = 61
    GroupNonUniformArithmetic = 63
    GroupNonUniformShuffle = 65
    VulkanMemoryModel = 5345
    DotProductInput4x8BitPacked = 6018
    DotProduct = 6019
    CooperativeMatrix = 6022


class Decoration(IntEnum):
    """Annotations on types, variables and results."""

    Block = 2
    ArrayStride = 6
    BuiltIn = 11
    Coherent = 23
    NonWritable = 24
    Binding = 33
    DescriptorSet = 34
    Offset = 35
    NoContraction = 42


class BuiltIn(IntEnum):
    """Input variables that say where in the grid an invocation is."""

    WorkgroupId = 26
    LocalInvocationIndex = 29
    SubgroupId = 40
    SubgroupLocalInvocationId = 41


class Storage(IntEnum):
    """Storage classes, which say where a variable lives."""

    Input = 1
    Workgroup = 4
    Private = 6
    Function = 7
    StorageBuffer = 12


class Scope(IntEnum):
    """The sets of invocations that a barrier or a reduction can span."""

    Workgroup = 2
    Subgroup = 3


class Semantics(IntEnum):
    """Bits that say which memory a barrier orders, and how."""

    AcquireRelease = 0x8
    UniformMemory = 0x40
    WorkgroupMemory = 0x100
    MakeAvailable = 0x2000
    MakeVisible = 0x4000


NON_PRIVATE_POINTER = 0x20
_GL_COMPUTE = 5
_LOCAL_SIZE = 17
_LOGICAL_ADDRESSING = 0
_GLSL_MODEL = 1
_VULKAN_MODEL = 3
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
        key = (op, *operands)
        if key not in self._declared:
            self._declared[key] = self.new_id()
            self._globals += _instruction(op, self._declared[key], *operands)
        return self._declared[key]

    def constant(self, op: Op, type: int, *operands: int) -> int:
        key = (op, type, *operands)
        if key not in self._declared:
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
        pointer = self.type(Op.TypePointer, storage, type)
        result = self.new_id()
        section = self._locals if storage is Storage.Function else self._globals
        section += _instruction(Op.Variable, pointer, result, storage, *initial)
        return result

    def built_in(self, which: BuiltIn, type: int) -> int:
        """Load a built-in variable, which is declared on its first use."""
        key = ("built-in", which)
        if key not in self._declared:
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
        signature = self.type(Op.TypeFunction, void)
        main = self.new_id()
        entry = self.new_id()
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
    words = array("I", module)
    lines = []
    at = 5  # Past the header.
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
