"""Follows some workgroups of a launch through its machine code, with the real step table, all threads at once.

Integers are computed, so every loop has its real trips and every load its real address. Weights and activations are
unknown, and so is whatever is computed from them. A branch on such a value runs the code that it guards, unless that
calls the slow path of a division or a square root.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from benchmarks.machine_code.alu import OPERATIONS, WORD, Words, signed
from benchmarks.machine_code.card import WARP, IdleMemory
from benchmarks.machine_code.counts import Counts
from benchmarks.machine_code.memory import GlobalMemory, WordArray
from benchmarks.machine_code.registers import UNKNOWN, Mask, Registers
from benchmarks.machine_code.sass import INSTRUCTION_BYTES, Instruction, consecutive, machine_code
from infer.errors import InferError
from infer.gpu import Dispatch

_STACK_POINTER = 0x28
_PARAMETERS = 0x210
"""Where a kernel finds these in the constant bank, which starts with the sizes of the workgroup and of the grid."""
_RESERVED_SHARED = 1024

_JUMPS = frozenset({"BRA", "CALL", "RET", "EXIT"})
_MEETINGS = frozenset({"BSYNC", "WARPSYNC", "BAR"})
_NO_EFFECT = frozenset({"NOP", "BSSY", "BREAK", "YIELD", "MEMBAR", "ERRBAR", "CCTL", "ACQBULK", "PREEXIT"})
_DATA_ONLY = ("F", "H", "D", "MUFU", "I2F", "IDP", "IMMA", "MOVM", "ATOM")
"""How the opcodes start whose results are taken as unknown."""
_MEMORY = frozenset({"LDG", "STG", "LDGSTS", "LDS", "STS", "LDSM", "STSM", "LDL", "STL"})


def interpret(
    dispatch: Dispatch,
    workgroups: Sequence[int],
    watched: Sequence[IdleMemory],
    memory: GlobalMemory,
    *,
    to_first_load: bool = False,
) -> Counts:
    """Workgroups are numbered along x first. With `to_first_load`, each stops when it has read a watched buffer."""
    threads = _Threads(dispatch, workgroups, watched, memory, to_first_load)
    with np.errstate(all="ignore"):
        threads.run()
    return threads.counts


class _Threads:
    """The threads that are at the lowest address go next, so those that took different branches meet again."""

    def __init__(
        self,
        dispatch: Dispatch,
        workgroups: Sequence[int],
        watched: Sequence[IdleMemory],
        memory: GlobalMemory,
        to_first_load: bool,
    ) -> None:
        self._code = code = machine_code(dispatch.pipeline)
        self.counts = Counts(code, len(workgroups))
        self._watched = watched
        self._global = memory
        self._to_first_load = to_first_load
        self._thread = thread = np.arange(len(workgroups) * code.threads)

        z, y, x = np.unravel_index(np.repeat(workgroups, code.threads), dispatch.groups[::-1])
        special = {"SR_TID.X": thread % code.threads, "SR_LANEID": thread % WARP}
        special |= {"SR_CTAID.X": x, "SR_CTAID.Y": y, "SR_CTAID.Z": z, "SR_CgaCtaId": np.zeros_like(x)}
        constants = {4 * n: size for n, size in enumerate((code.threads, 1, 1, *dispatch.groups))}
        constants[_STACK_POINTER] = code.stack_bytes
        for n, address in enumerate(map(memory.address_of, dispatch.memories)):
            constants |= {_PARAMETERS + 8 * n: address & WORD, _PARAMETERS + 8 * n + 4: address >> 32}
        self._registers = Registers(special, constants)

        shared_bytes = 2 * _RESERVED_SHARED + code.shared_bytes // 16 * 16
        self._shared = WordArray(len(workgroups) * shared_bytes), thread // code.threads * shared_bytes
        self._local = WordArray(len(thread) * code.stack_bytes), thread * code.stack_bytes

        self._live = np.ones(len(thread), np.bool_)
        self._ready: dict[int, Mask] = {0: self._live}
        self._waiting: dict[tuple[bool, int], Mask] = {}
        """Threads by whether they wait at a workgroup's barrier or only for their warp, and by where they go on."""

    def run(self) -> None:
        while self._ready or self._waiting:
            if self._ready:
                start = min(self._ready)
                threads = self._ready.pop(start) & self._live
                is_barrier = False
            else:
                is_barrier, start = min(self._waiting)
                threads = self._waiting.pop((is_barrier, start)) & self._live
            if threads.any():
                self.counts.enter(threads)
                if is_barrier:
                    self.counts.barrier()
                self._run_straight(start, threads)

    def _run_straight(self, start: int, threads: Mask) -> None:
        """Run until these threads jump, wait, or catch up with others."""
        mask = None if np.array_equal(threads, self._live) else threads
        for at in range(start, len(self._code.instructions)):
            if at in self._ready:
                return self._send(at, threads)
            instruction = self._code.instructions[at]
            self.counts.issue(at, instruction)
            if instruction.opcode in _MEETINGS:
                key = instruction.opcode == "BAR", at + 1
                self._waiting[key] = threads | self._waiting.get(key, False)
                return None
            try:
                if instruction.opcode in _JUMPS:
                    return self._jump(at, instruction, threads)
                self._execute(at, instruction, threads, mask)
            except InferError as error:
                where = f"{self._code.name} at {at * INSTRUCTION_BYTES:#x}, `{instruction}`"
                raise InferError(f"cannot follow the kernel {where}: {error}.") from None
            if self._to_first_load and at in self.counts.loads:
                self._live = self._live & np.repeat(self.counts.loaded_bytes == 0, self._code.threads)
                return self._send(at + 1, threads)
        return None

    def _send(self, at: int, threads: Mask) -> None:
        if threads.any():
            self._ready[at] = threads | self._ready.get(at, False)

    def _jump(self, at: int, instruction: Instruction, threads: Mask) -> None:
        taken = threads & ("DIV" not in instruction.modifiers)  # A warp has always met again before it shuffles.
        conditions = [instruction.guard, *(instruction.operands if instruction.opcode != "RET" else ())]
        values = [self._registers.read(each) for each in conditions if each and "P" in each]
        for value in values:
            taken = taken & (value != 0)
        undecided = taken & functools.reduce(np.logical_or, (value < 0 for value in values), np.False_)
        if undecided.any():
            if instruction.opcode == "BRA" and (instruction.target or 0) <= at:
                raise InferError("a loop's trips depend on a value that is not known")
            if not (instruction.opcode == "BRA" and self._leads_to_call(at + 1)):
                taken = taken & ~undecided
        self._send(at + 1, threads & ~taken)
        if instruction.opcode == "EXIT":
            self._live = self._live & ~taken
        elif instruction.opcode == "RET":
            returns = np.broadcast_to(self._registers.read(instruction.operands[0]), taken.shape)
            for address in np.unique(returns[taken]):
                self._send(int(address) // INSTRUCTION_BYTES, taken & (returns == address))
        else:
            assert instruction.target is not None
            self._send(instruction.target, taken)

    def _leads_to_call(self, start: int) -> bool:
        return next(each.opcode for each in self._code.instructions[start:] if each.opcode in _JUMPS) == "CALL"

    def _execute(self, at: int, instruction: Instruction, threads: Mask, mask: Mask | None) -> None:
        opcode = instruction.opcode
        if opcode in _NO_EFFECT:
            return
        guard = self._registers.read(instruction.guard) if instruction.guard else None
        if guard is not None:
            threads = mask = threads & (guard != 0)
        results: Sequence[Words] = ()
        if opcode in _MEMORY:
            results = self._access(at, instruction, threads)
        elif opcode == "LDGDEPBAR":
            return self.counts.commit_async_group(instruction)
        elif opcode == "DEPBAR":
            return self.counts.wait_for_async_groups(int(instruction.operands[1], 0))
        elif opcode == "R2P":
            return self._unpack_predicates(instruction, mask)
        elif guard is not UNKNOWN:
            results = self._compute(instruction, threads)
        for n, name in enumerate(instruction.results):
            value = results[n] if results else UNKNOWN
            if guard is not None and value is not UNKNOWN:
                value = np.where(guard < 0, UNKNOWN, value)
            self._registers.write(name, value, mask)

    def _compute(self, instruction: Instruction, threads: Mask) -> Sequence[Words]:
        """The instruction's results, or none if they are unknown in every thread."""
        opcode = instruction.opcode
        modifiers = instruction.modifiers
        registers = self._registers
        operation = OPERATIONS.get(opcode)
        if operation is None:
            operation = next(filter(None, (OPERATIONS.get(f"{opcode}.{each}") for each in modifiers)), None)
        if opcode == "HFMA2" and instruction.sources[:2] == ("-RZ", "RZ"):  # This moves an immediate.
            halves = np.array([float(each) for each in instruction.sources[:1:-1]], np.float16)
            return [halves.view(np.uint32)[0].astype(np.int64)]
        if operation is None and opcode.startswith(_DATA_ONLY):
            return ()
        if opcode == "LDC":
            return [registers.constant(instruction.sources[0], word) for word in range(instruction.words)]
        if opcode == "P2R":
            return [self._pack_predicates(instruction)]

        sources = [registers.read(each) for each in instruction.sources]
        has_pair = opcode == "IMAD" and ("WIDE" in modifiers or "HI" in modifiers)
        if has_pair:
            sources[2:3] = registers.read_pair(instruction.sources[2])
        if any(each is UNKNOWN for each in sources):
            return ()
        unknown = functools.reduce(np.bitwise_or, sources) < 0
        if has_pair:
            sources[2:4] = [sources[3] << 32 | sources[2]]
        if operation is None:
            return self._across_lanes(instruction, sources, threads)
        results = operation(modifiers, *sources)
        if opcode == "LOP3" and len(instruction.results) == 1:
            results = results[1:]
        words = [result & np.int64(WORD) for result in results[: len(instruction.results)]]
        return [np.where(unknown, UNKNOWN, each) for each in words] if unknown.any() else words

    def _across_lanes(self, instruction: Instruction, sources: Sequence[Words], threads: Mask) -> Sequence[Words]:
        """Shuffles, votes and reductions, over whole warps."""
        value = np.broadcast_to(sources[0], threads.shape)
        lane = self._thread % WARP
        mode = instruction.modifiers[0] if instruction.modifiers else ""
        if instruction.opcode == "SHFL":
            other = {"IDX": sources[1] % WARP, "BFLY": lane ^ sources[1], "UP": lane - sources[1]}
            source = other.get(mode, lane + sources[1])
            segment = sources[2] >> 8 & WARP - 1
            source = lane & segment | source & ~segment if mode == "IDX" else source
            exists = (source >= 0) & (source < WARP) & (source & segment == lane & segment)
            return exists.astype(np.int64), value[self._thread - lane + np.where(exists, source, lane)]

        def over_warps(reduce: np.ufunc, values: Words, idle: int) -> Words:
            return np.repeat(reduce.reduce(np.where(threads, values, idle).reshape(-1, WARP), axis=1), WARP)

        if instruction.opcode in ("VOTE", "VOTEU"):
            vote = over_warps(np.minimum, value, 1) if mode == "ALL" else over_warps(np.maximum, value, 0)
            results = [over_warps(np.bitwise_or, value << lane, 0), vote][-len(instruction.results) :]
        elif instruction.opcode == "REDUX" and mode in ("SUM", "MIN", "MAX"):
            reduce, idle = {"SUM": (np.add, 0), "MIN": (np.minimum, WORD), "MAX": (np.maximum, -WORD)}[mode]
            results = [over_warps(reduce, signed(value) if "S32" in instruction.modifiers else value, idle) & WORD]
        else:
            raise InferError("the instruction is not modelled. Add it to benchmarks/machine_code/alu.py")
        return [np.where(over_warps(np.minimum, value, 0) < 0, UNKNOWN, each) for each in results]

    def _pack_predicates(self, instruction: Instruction) -> Words:
        """P2R keeps predicates in a register. One that is unknown is kept as true, as a branch takes it."""
        _, others, wanted = map(self._registers.read, instruction.sources)
        shift = 8 * int(instruction.modifiers[0][1]) if instruction.modifiers else 0
        bits = sum((self._registers.read(f"P{n}") & 1) << n for n in range(7))
        return np.maximum(others, 0) & ~(wanted << shift) | (bits & wanted) << shift

    def _unpack_predicates(self, instruction: Instruction, mask: Mask | None) -> None:
        register, _, byte = instruction.sources[0].partition(".B")
        bits = self._registers.read(register)
        wanted = int(instruction.sources[1], 0)
        for n in (n for n in range(7) if wanted >> n & 1):
            self._registers.write(f"P{n}", np.where(bits < 0, UNKNOWN, bits >> 8 * int(byte or 0) + n & 1), mask)

    def _access(self, at: int, instruction: Instruction, threads: Mask) -> Sequence[Words]:
        """A load or a store. Only whole words are followed."""
        opcode = instruction.opcode
        places = [self._registers.address(each) for each in instruction.operands if each.endswith("]")]
        if opcode == "LDGSTS":
            self._access_shared(at, instruction, places[0], threads)
            array, starts = self._shared
            for word in range(instruction.words):
                array.store(starts + places[0] + 4 * word, UNKNOWN, threads & (places[0] >= 0))
            if not instruction.operands[-1].endswith("]"):  # Where this predicate is false it fills with zeros.
                threads = threads & (self._registers.read(instruction.operands[-1]) != 0)
        addresses = places[-1]
        if opcode in ("LDG", "LDGSTS"):
            self.counts.load(at, instruction, addresses, threads & self._global.within(addresses, self._watched))
        if opcode in ("LDG", "STG", "LDGSTS"):
            parts = self._global.split(addresses, threads)
        else:
            array, starts = self._local if opcode in ("LDL", "STL") else self._shared
            parts = [(array, np.where(addresses < 0, UNKNOWN, starts + addresses), threads)]
            if opcode not in ("LDL", "STL"):
                self._access_shared(at, instruction, addresses, threads)

        is_followed = instruction.access_bytes >= 4 and opcode not in ("LDSM", "STSM", "LDGSTS")
        results = [UNKNOWN] * instruction.words
        for array, offsets, own in parts:
            for word in range(instruction.words):
                if opcode.startswith("ST"):
                    stored = self._registers.read(consecutive(instruction.operands[-1], instruction.words)[word])
                    array.store(offsets + 4 * word, stored if is_followed else UNKNOWN, own & (offsets >= 0))
                elif is_followed and array.has_known_words:
                    loaded = array.load(offsets + 4 * word, own & (offsets >= 0))
                    results[word] = np.maximum(results[word], loaded)
        return [UNKNOWN if each.max() < 0 else each for each in results]

    def _access_shared(self, at: int, instruction: Instruction, addresses: Words, threads: Mask) -> None:
        if instruction.opcode in ("LDSM", "STSM"):  # Eight lanes give the addresses of each matrix's rows.
            self.counts.access_shared(at, 4, addresses, threads & (self._thread % WARP < 8 * instruction.words))
        else:
            self.counts.access_shared(at, instruction.words, addresses, threads)
