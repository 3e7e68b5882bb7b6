"""The SPIR-V dialect. Every integer has one unsigned type: in SPIR-V it is the instruction that knows of signs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import cast

import numpy as np

from infer.lang import Element, Kernel, Scalar, Value
from infer.lang.ir import Argument, Barrier, Fragment, If, Let, Loop, Memory, Statement, Store, TileOp, type_of, walk
from infer_vulkan import routines
from infer_vulkan.spirv import (
    NON_PRIVATE_POINTER,
    BuiltIn,
    Capability,
    Decoration,
    Glsl,
    Module,
    Op,
    Scope,
    Semantics,
    Storage,
)

Routines = Mapping[str, Callable[..., Value]]
"""Ops that are spelled in the kernel language, in place of the device's instruction."""

_INSTRUCTIONS: Mapping[Scalar, Mapping[str, Op | Glsl]] = {  # By the type of the last operand.
    Scalar.BOOL: {"and": Op.LogicalAnd, "or": Op.LogicalOr, "xor": Op.LogicalNotEqual, "select": Op.Select},
    Scalar.I32: {
        **{"add": Op.IAdd, "sub": Op.ISub, "mul": Op.IMul, "neg": Op.SNegate, "floordiv": Op.UDiv, "mod": Op.UMod},
        **{"shl": Op.ShiftLeftLogical, "shr": Op.ShiftRightArithmetic},
        **{"and": Op.BitwiseAnd, "or": Op.BitwiseOr, "xor": Op.BitwiseXor},
        **{"lt": Op.SLessThan, "le": Op.SLessThanEqual, "gt": Op.SGreaterThan, "ge": Op.SGreaterThanEqual},
        **{"eq": Op.IEqual, "ne": Op.INotEqual, "select": Op.Select},
        **{"to_float": Op.ConvertSToF, "from_bits": Op.Bitcast},
        **{"subgroup_add": Op.GroupNonUniformIAdd, "subgroup_max": Op.GroupNonUniformSMax},
        "min": Glsl.SMin,
        "max": Glsl.SMax,
    },
    Scalar.F32: {
        **{"add": Op.FAdd, "sub": Op.FSub, "mul": Op.FMul, "neg": Op.FNegate, "div": Op.FDiv},
        **{"lt": Op.FOrdLessThan, "le": Op.FOrdLessThanEqual, "gt": Op.FOrdGreaterThan, "ge": Op.FOrdGreaterThanEqual},
        **{"eq": Op.FOrdEqual, "ne": Op.FUnordNotEqual, "select": Op.Select, "to_bits": Op.Bitcast},
        **{"subgroup_add": Op.GroupNonUniformFAdd, "subgroup_max": Op.GroupNonUniformFMax},
        **{"min": Glsl.FMin, "max": Glsl.FMax, "fma": Glsl.Fma, "abs": Glsl.FAbs},
        **{"exp": Glsl.Exp, "sqrt": Glsl.Sqrt, "tanh": Glsl.Tanh},
    },
}
_CONTRACTIBLE = frozenset({"add", "sub", "mul", "div", "fma"})
_SUBGROUP_OPS = frozenset({"subgroup_add", "subgroup_max", "shuffle_xor"})
_STORAGE = {"workgroup": Storage.Workgroup, "private": Storage.Function, "table": Storage.Private}
_REDUCE = 0
_PACKED_BYTES = 0
_ROW_MAJOR = 0
_COLUMN_MAJOR = 1
_NO_HINT = 0
_UNROLL = 1


def to_spirv(
    kernel: Kernel, replacements: Routines | None = None, *, may_contract: bool = False, unrolls: bool = False
) -> bytes:
    """With `may_contract` the driver may fuse a product and a sum, and need not do so alike in every kernel.

    With `unrolls` it is told which loops to unroll. A software driver then takes several times as long to compile.
    """
    emitter = _Emitter(
        kernel, {"sin": routines.sin, "cos": routines.cos, **(replacements or {})}, may_contract, unrolls
    )
    emitter.statements(kernel.body)
    return emitter.module.assemble(kernel.name, kernel.workgroup)


def uses_subgroups(kernel: Kernel) -> bool:
    return bool(kernel.fragments) or any(isinstance(s, Let) and s.op in _SUBGROUP_OPS for s in walk(kernel.body))


class _Emitter:
    """Translates a kernel's statements into the instructions of `module`. Methods that return an int give an id."""

    def __init__(self, kernel: Kernel, routines: Routines, may_contract: bool, unrolls: bool) -> None:
        self.kernel = kernel
        self.may_contract = may_contract
        self.unrolls = unrolls
        self.routines = routines
        self.module = module = Module()
        self.bool = module.type(Op.TypeBool)
        self.int = module.type(Op.TypeInt, 32, 0)
        self.float = module.type(Op.TypeFloat, 32)
        self.types = {Scalar.BOOL: self.bool, Scalar.I32: self.int, Scalar.F32: self.float}
        self.values: dict[str, int] = {}
        self.variables: dict[tuple[Memory, int], int] = {}
        self.shares_buffers = any(isinstance(s, Barrier) and s.buffers for s in walk(kernel.body))
        # Cooperative matrices come only with Vulkan's own memory model, where all sharing has to be spelled out.
        self.explicit_sharing = bool(kernel.fragments)
        self.fragments = {each: module.variable(Storage.Function, self.matrix(each)) for each in kernel.fragments}
        for memory in kernel.parameters:  # Used or not: pipelines are told apart by their source.
            self.variables[memory, 1] = self.declare(memory, self.types[memory.element.scalar], 4)

    def statements(self, statements: Sequence[Statement]) -> None:
        remaining = iter(statements)
        for statement in remaining:
            match statement:
                case Let():
                    self.values[statement.name] = self.expression(statement)
                case Store(vector=count) if count > 1:
                    self.store_vector([statement, *cast(Iterator[Store], islice(remaining, count - 1))])
                case Store(memory, row, column, value):
                    pointer = self.pointer(memory, self.index(memory, row, column))
                    self.module.do(Op.Store, pointer, self.atom(value), *self.access(memory))
                case Barrier(buffers):
                    self.barrier(buffers)
                case TileOp():
                    self.tile(statement)
                case If():
                    self.branch(statement)
                case Loop():
                    self.loop(statement)

    # Values

    def atom(self, argument: Argument) -> int:
        if isinstance(argument, Let):
            return self.values[argument.name]
        if isinstance(argument, bool):
            return self.module.constant(Op.ConstantTrue if argument else Op.ConstantFalse, self.bool)
        if isinstance(argument, int):
            return self.module.constant(Op.Constant, self.int, argument % 2**32)
        return self.module.constant(Op.Constant, self.float, int(np.float32(argument).view(np.uint32)))

    def vector(self, element: int, length: int) -> int:
        return self.module.type(Op.TypeVector, element, length)

    def expression(self, let: Let) -> int:
        module = self.module
        type = self.types[let.type]
        if let.memory:
            return (self.load4 if let.op == "load4" else self.load)(let.memory, self.index(let.memory, *let.args))
        if let.op in self.routines:
            return self.inline(self.routines[let.op], let.args)
        operands = [self.atom(argument) for argument in let.args]
        match let.op, let.args:
            case "group_x" | "group_y" | "group_z", _:
                group = module.built_in(BuiltIn.WorkgroupId, self.vector(self.int, 3))
                return module.value(Op.CompositeExtract, type, group, "xyz".index(let.op[-1]))
            case "local", _:
                return self.local()
            case "lane", (_, int(lane)):
                return module.value(Op.CompositeExtract, type, operands[0], lane)
            case "round", _:
                return module.value(Op.ConvertFToS, type, module.value(Glsl.RoundEven, self.float, *operands))
            case "from_half", _:
                pair = module.value(Glsl.UnpackHalf2x16, self.vector(self.float, 2), *operands)
                return module.value(Op.CompositeExtract, type, pair, 0)
            case "pack_halves", _:
                pair = module.value(Op.CompositeConstruct, self.vector(self.float, 2), *operands)
                return module.value(Glsl.PackHalf2x16, type, pair)
            case "dot4", _:
                module.capabilities |= {Capability.DotProduct, Capability.DotProductInput4x8BitPacked}
                return module.value(Op.SDot, type, *operands, _PACKED_BYTES)
            case "shuffle_xor", _:
                module.capabilities.add(Capability.GroupNonUniformShuffle)
                return module.value(Op.GroupNonUniformShuffleXor, type, self.atom(Scope.Subgroup), *operands)
            case "subgroup_add" | "subgroup_max", _:
                module.capabilities.add(Capability.GroupNonUniformArithmetic)
                operands = [self.atom(Scope.Subgroup), _REDUCE, *operands]
        result = module.value(_INSTRUCTIONS[type_of(let.args[-1])][let.op], type, *operands)
        if let.type is Scalar.F32 and let.op in _CONTRACTIBLE and not self.may_contract:
            module.decorate(result, Decoration.NoContraction)
        return result

    def inline(self, routine: Callable[..., Value], arguments: Sequence[Argument]) -> int:
        parameters, body, result = routines.trace(routine, tuple(map(type_of, arguments)))
        outer = self.values
        self.values = dict(zip(parameters, map(self.atom, arguments), strict=True))
        self.statements(body)
        value = self.values[result]
        self.values = outer
        return value

    def local(self) -> int:
        module = self.module
        if not uses_subgroups(self.kernel):
            return module.built_in(BuiltIn.LocalInvocationIndex, self.int)
        # Vulkan does not promise that a subgroup's lanes have consecutive invocation indices.
        module.capabilities.add(Capability.GroupNonUniform)
        subgroup = module.built_in(BuiltIn.SubgroupId, self.int)
        first = module.value(Op.IMul, self.int, subgroup, self.atom(self.kernel.subgroup))
        return module.value(Op.IAdd, self.int, first, module.built_in(BuiltIn.SubgroupLocalInvocationId, self.int))

    # Memory

    def index(self, memory: Memory, row: Argument, column: Argument) -> int:
        if row == 0:
            return self.atom(column)
        start = self.module.value(Op.IMul, self.int, self.atom(row), self.atom(memory.length))
        return self.module.value(Op.IAdd, self.int, start, self.atom(column))

    def load(self, memory: Memory, index: int) -> int:
        type = self.types[memory.element.scalar]
        return self.module.value(Op.Load, type, self.pointer(memory, index), *self.access(memory))

    def load4(self, memory: Memory, index: int) -> int:
        module = self.module
        type = self.vector(self.types[memory.element.scalar], 4)
        if memory.space == "argument" and not memory.writable:
            quad = module.value(Op.UDiv, self.int, index, self.atom(4))
            return module.value(Op.Load, type, self.pointer(memory, quad, lanes=4))
        lanes = [self.load(memory, each) for each in self.aligned_indices(index, 4)]
        return module.value(Op.CompositeConstruct, type, *lanes)

    def store_vector(self, stores: Sequence[Store]) -> None:
        memory = stores[0].memory
        first = self.index(memory, stores[0].row, stores[0].column)
        for store, index in zip(stores, self.aligned_indices(first, len(stores)), strict=True):
            self.module.do(Op.Store, self.pointer(memory, index), self.atom(store.value), *self.access(memory))

    def aligned_indices(self, first: int, count: int) -> Iterator[int]:
        """The indices of a vector. A mask that changes nothing shows the driver that it may join their accesses."""
        masked = self.module.value(Op.BitwiseAnd, self.int, first, self.atom(-count))
        return (self.module.value(Op.IAdd, self.int, masked, self.atom(lane)) for lane in range(count))

    def pointer(self, memory: Memory, index: int, lanes: int = 1) -> int:
        """A read-only argument may have two variables on its binding: one of words, and one of vectors of them."""
        scalar = self.types[memory.element.scalar]
        element = scalar if lanes == 1 else self.vector(scalar, lanes)
        if (memory, lanes) not in self.variables:
            self.variables[memory, lanes] = self.declare(memory, element, 4 * lanes)
        variable = self.variables[memory, lanes]
        if memory.space == "argument":
            storage = Storage.StorageBuffer
            path = [self.atom(0), index]
        else:
            storage = _STORAGE[memory.space]
            path = [index]
        return self.module.value(Op.AccessChain, self.module.type(Op.TypePointer, storage, element), variable, *path)

    def declare(self, memory: Memory, element: int, stride: int) -> int:
        module = self.module
        if memory.element not in (Element.I32, Element.F32):
            raise TypeError(f"{self.kernel.name} must be traced for words only")
        if memory.space != "argument":
            array = module.type(Op.TypeArray, element, self.atom(memory.length))
            entries = [self.atom(float(entry) if element == self.float else entry) for entry in memory.values]
            initial = [module.constant(Op.ConstantComposite, array, *entries)] if entries else []
            return module.variable(_STORAGE[memory.space], array, *initial)
        variable = module.variable(Storage.StorageBuffer, module.block(element, stride))
        module.decorate(variable, Decoration.DescriptorSet, 0)
        module.decorate(variable, Decoration.Binding, self.kernel.parameters.index(memory))
        if not memory.writable:
            module.decorate(variable, Decoration.NonWritable)
        elif self.shares_buffers and not self.explicit_sharing:
            module.decorate(variable, Decoration.Coherent)
        return variable

    def access(self, memory: Memory) -> list[int]:
        """The operands that make a barrier order this load or store."""
        shared = memory.space == "workgroup" or (memory.space == "argument" and memory.writable and self.shares_buffers)
        return [NON_PRIVATE_POINTER] if shared and self.explicit_sharing else []

    # Control flow

    def barrier(self, buffers: bool) -> None:
        semantics = Semantics.AcquireRelease | Semantics.WorkgroupMemory | (Semantics.UniformMemory if buffers else 0)
        if self.explicit_sharing:
            semantics |= Semantics.MakeAvailable | Semantics.MakeVisible
        self.module.do(Op.ControlBarrier, *map(self.atom, (Scope.Workgroup, Scope.Workgroup, semantics)))

    def branch(self, statement: If) -> None:
        module = self.module
        body = module.new_id()
        end = module.new_id()
        module.do(Op.SelectionMerge, end, _NO_HINT)
        module.do(Op.BranchConditional, self.atom(statement.condition), body, end)
        module.do(Op.Label, body)
        self.statements(statement.body)
        self.fall_into(end)

    def loop(self, loop: Loop) -> None:
        module = self.module
        header, body, step, end = (module.new_id() for _ in range(4))
        counter = module.variable(Storage.Function, self.int)
        module.do(Op.Store, counter, self.atom(loop.start))
        self.fall_into(header)
        index = self.values[loop.index.name] = module.value(Op.Load, self.int, counter)
        more = module.value(Op.SLessThan, self.bool, index, self.atom(loop.stop))
        module.do(Op.LoopMerge, end, step, _UNROLL if loop.unroll and self.unrolls else _NO_HINT)
        module.do(Op.BranchConditional, more, body, end)
        module.do(Op.Label, body)
        self.statements(loop.body)
        self.fall_into(step)
        module.do(Op.Store, counter, module.value(Op.IAdd, self.int, index, self.atom(loop.step)))
        module.do(Op.Branch, header)
        module.do(Op.Label, end)

    def fall_into(self, label: int) -> None:
        self.module.do(Op.Branch, label)
        self.module.do(Op.Label, label)

    # Matrix units

    def matrix(self, fragment: Fragment) -> int:
        """A fragment's type. The language's `b` is [n, k], and Vulkan's is its transpose."""
        if fragment.kind == "bf16" or not self.kernel.schedule.tile:
            raise TypeError(f"{self.kernel.name} needs matrix units that the vulkan backend does not offer")
        self.module.capabilities |= {Capability.CooperativeMatrix, Capability.VulkanMemoryModel, Capability.Float16}
        m, n, k = self.kernel.schedule.tile
        rows, columns, use = {"a": (m, k, 0), "b": (k, n, 1), "sum": (m, n, 2)}[fragment.role]
        element = self.module.type(Op.TypeFloat, 32 if fragment.role == "sum" else 16)
        return self.module.type(
            Op.TypeCooperativeMatrix, element, *map(self.atom, (Scope.Subgroup, rows, columns, use))
        )

    def tile(self, statement: TileOp) -> None:
        module = self.module
        memory = statement.memory
        fragment, *factors = statement.fragments
        type = self.matrix(fragment)

        def held(fragment: Fragment) -> int:
            return module.value(Op.Load, self.matrix(fragment), self.fragments[fragment])

        if memory:
            pointer = self.pointer(memory, self.atom(statement.offset))
            order = _COLUMN_MAJOR if fragment.role == "b" else _ROW_MAJOR
            layout = [self.atom(order), self.atom(statement.stride), *self.access(memory)]
            if statement.op == "store":
                module.do(Op.CooperativeMatrixStore, pointer, held(fragment), *layout)
                return
            result = module.value(Op.CooperativeMatrixLoad, type, pointer, *layout)
        elif statement.op == "multiply":
            result = module.value(Op.CooperativeMatrixMulAdd, type, *map(held, (*factors, fragment)))
        else:
            result = module.constant(Op.ConstantComposite, type, self.atom(0.0))
        module.do(Op.Store, self.fragments[fragment], result)
