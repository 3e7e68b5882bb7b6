"""A card with any size of subgroup and any matrix tile, emulated in the kernel language on a software driver.

    card = EmulatedCard(subgroup=32, tile=(16, 16, 16))
    card.check(site, "matrix units, f16")
    Suite(card.plugins).cell("card", "attention")

Kernels are traced with a card's own schedules. Each is then rewritten so that it needs no feature. A subgroup operation
becomes an exchange between two barriers, so the whole workgroup must reach it, as the language demands. Operations on
fragments become loops of each lane's own, which a subgroup may run alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import infer
from devices import require
from infer.backend import DeviceInfo, Limits
from infer.compiler.kernel_choice import KernelChoice, attempt, matching_candidates
from infer.compiler.trial import Trial
from infer.gpu import Driver, Feature, GpuDevice, gpu_candidates
from infer.kernels import Candidate, Site
from infer.lang import Array, Element, Kernel, Scalar, Value, float_from_bits, float_from_half, fma, minimum
from infer.lang.ir import Argument, Fragment, If, Let, Loop, Statement, TileOp, walk
from infer.lang.value import argument, binary
from infer.plugins import Plugins
from infer.settings import Settings

SUBGROUP_OPS = frozenset({"subgroup_add", "subgroup_max", "shuffle_xor"})
CARD_LIMITS = Limits(binding=128 << 20, bindings=30, groups=65_535, workgroup=1024, shared=48 << 10)


@dataclass(frozen=True)
class EmulatedCard:
    """A plugin with the backend `card`, whose one device has the shared GPU kernels."""

    subgroup: int = 32
    tile: tuple[int, int, int] | None = None
    on: str = "vulkan"
    """The backend that runs the rewritten kernels."""
    kind: Any = "emulated"
    """With `gpu`, infer treats it as it does a real one."""
    limits: Limits = CARD_LIMITS
    driver: str = "emulation"
    """Verdicts on kernels are cached under this, so each planted fault needs its own."""
    fault: Callable[[Kernel], Kernel] = lambda kernel: kernel
    """What the card's compiler makes of a kernel. It may raise, too."""

    name = "card"

    @property
    def info(self) -> DeviceInfo:
        features = {Feature.SUBGROUPS, Feature.INT8_DOT, Feature.F16}
        if self.tile:
            features |= {Feature.MATRIX, Feature.BF16}
        return DeviceInfo(
            self.name,
            "0",
            "the emulated card",
            self.kind,
            frozenset(features),
            driver=self.driver,
            limits=self.limits,
            subgroup=self.subgroup,
            tile=self.tile,
        )

    @property
    def plugins(self) -> Plugins:
        return Plugins({self.name: self})

    def devices(self) -> list[DeviceInfo]:
        return [self.info]

    def open(self, device: DeviceInfo, settings: Settings) -> GpuDevice:
        host: Any = Plugins().backends[self.on].open(require(self.on), settings)
        return GpuDevice(device, _RewritingDriver(host.driver, self.fault), settings)

    def check(self, site: Site[Any], candidate: str, pages: int = 1) -> None:
        """Hold one candidate, by its name, to the op's NumPy definition."""
        (named,) = (each for each in matching_candidates(site, gpu_candidates(self.info)) if each.name == candidate)
        choice = attempt(site, named, self.info)
        assert isinstance(choice, KernelChoice), f"{candidate} needs {choice}"
        trial = Trial(site, pages)
        with closing(self.open(self.info, site.settings)) as device:
            trial.check(trial.run(device, choice.launches), trial.definition, named)

    @infer.hookimpl
    def infer_backends(self) -> list[EmulatedCard]:
        return [self]

    @infer.hookimpl
    def infer_kernels(self, device: DeviceInfo) -> list[Candidate]:
        return gpu_candidates(device) if device.backend == self.name else []


class _RewritingDriver:
    """Another driver, which gets each kernel without its features."""

    def __init__(self, host: Driver, fault: Callable[[Kernel], Kernel]) -> None:
        self._host = host
        self._fault = fault

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)

    def source(self, kernel: Kernel) -> str | bytes:
        return self._host.source(WithoutFeatures(kernel))

    def compile(self, kernels: Sequence[tuple[Kernel, Any]]) -> Sequence[Any]:
        rewritten = [WithoutFeatures(self._fault(kernel)) for kernel, _ in kernels]
        return self._host.compile([(kernel, self._host.source(kernel)) for kernel in rewritten])


class WithoutFeatures(Kernel):
    """A copy of a kernel that has plain code in place of subgroup operations, fragments and `dot4`."""

    def __init__(self, source: Kernel) -> None:
        super().__init__(source.name, replace(source.schedule, subgroup=0, tile=None))
        self.memories = list(source.memories)
        self._lanes = source.subgroup
        self._tile = source.schedule.tile or (0, 0, 0)
        # A lane has this many neighbours of a sum. For each, it keeps the row of `a` and of `b` that it comes from.
        self._share = -(-self._tile[0] * self._tile[1] // max(self._lanes, 1))
        self._held = {each: self._hold(each) for each in source.fragments}
        self._copy(source.body)

    def arguments(self, *numbers: Any) -> tuple[Argument, ...]:
        return tuple(map(argument, numbers))  # The source has been checked for values that are out of scope.

    def _name(self, prefix: str) -> str:
        return "emulated_" + super()._name(prefix)

    def _copy(self, statements: Sequence[Statement]) -> None:
        exchanged: set[Let] = set()
        for at, statement in enumerate(statements):
            match statement:
                case If(condition, body):
                    with self._inside(If(condition)):
                        self._copy(body)
                case Loop(index, start, stop, step, body):
                    with self._inside(Loop(index, start, stop, step)):  # Unrolled, it would take long to compile.
                        self._copy(body)
                case TileOp():
                    self._tile_op(statement)
                case Let(op="dot4"):
                    self._define(statement, self._dot4(*map(self._value, statement.args)))
                case Let(op=op) if op in SUBGROUP_OPS:
                    if statement not in exchanged:
                        batch = _ready_subgroup_ops(statements[at:])
                        self._subgroup_ops(batch)
                        exchanged.update(batch)
                case _:
                    self.append(statement)

    def _value(self, given: Argument) -> Any:
        return Value(self, given) if isinstance(given, Let) else given

    def _define(self, let: Let, value: Value) -> None:
        self.append(Let(let.name, let.type, "select", (True, value.let, value.let)))

    def _dot4(self, a: Value, b: Value) -> Value:
        def byte(word: Value, shift: int) -> Value:
            return self.emit("shl", Scalar.I32, word, shift) >> 24  # A constant, too, must wrap at 32 bits.

        return functools.reduce(Value.__add__, (byte(a, shift) * byte(b, shift) for shift in (0, 8, 16, 24)))

    def _subgroup_ops(self, batch: Sequence[Let]) -> None:
        words = self._exchange(len(batch) * self.workgroup, self.group_x)
        for n, let in enumerate(batch):
            value = self._value(let.args[0])
            is_float = let.type is Scalar.F32
            words[n * self.workgroup + self.local] = self.emit("to_bits", Scalar.I32, value) if is_float else value
        self.barrier()

        def of_invocation(n: int, local: Value) -> Value:
            word = words[n * self.workgroup + local]
            return float_from_bits(word) if batch[n].type is Scalar.F32 else word

        first = self.local // self._lanes * self._lanes
        for n, let in enumerate(batch):
            if let.op == "shuffle_xor":
                self._define(let, of_invocation(n, first + (self.local ^ self._value(let.args[1])) % self._lanes))
                continue
            total = self.variable(of_invocation(n, first))
            for local in self.loop(first + 1, first + self._lanes):
                total.value = binary(self, let.op.removeprefix("subgroup_"), total.value, of_invocation(n, local))
            self._define(let, total.value)
        self.barrier()

    def _hold(self, fragment: Fragment) -> Array:
        if fragment.role == "sum":
            return self.private(self._share)
        return self.private(self._share * self._tile[2] // 2, Element.I32)

    def _tile_op(self, statement: TileOp) -> None:
        m, n, depth = self._tile
        words = depth // 2
        fragment, *factors = statement.fragments
        held = self._held[fragment]
        offset = self._value(statement.offset)
        for own in self.loop(0, self._share):
            element = self.local % self._lanes * self._share + own
            row = minimum(element // n, m - 1)
            column = element % n
            if statement.op == "zero":
                held[own] = 0.0
            elif statement.op == "multiply":
                for word in self.loop(own * words, own * words + words):
                    a, b = (self._unpack(self._held[each][word], each.kind) for each in factors)
                    held[own] = fma(a[1], b[1], fma(a[0], b[0], held[own]))
            elif statement.op == "load":
                start = offset + (row if fragment.role == "a" else column) * statement.stride
                for word in self.loop(0, words):
                    held[own * words + word] = Array(self, statement.memory)[start + word]
            elif statement.op == "store":
                with self.when(element < m * n):
                    Array(self, statement.memory)[offset + row * statement.stride + column] = held[own]
            else:
                raise NotImplementedError(f"the operation {statement.op} on fragments is not emulated")

    def _unpack(self, word: Value, kind: str) -> tuple[Value, Value]:
        if kind == "bf16":
            return float_from_bits(word << 16), float_from_bits(word & -65536)
        return float_from_half(word & 0xFFFF), float_from_half(word >> 16 & 0xFFFF)


def _ready_subgroup_ops(statements: Sequence[Statement]) -> list[Let]:
    """The subgroup operations among these whose operands come from before them. They can share two barriers."""
    later = {each.name for each in walk(statements) if isinstance(each, Let)}
    lets = (each for each in statements if isinstance(each, Let) and each.op in SUBGROUP_OPS)
    return [let for let in lets if not any(isinstance(each, Let) and each.name in later for each in let.args)]
