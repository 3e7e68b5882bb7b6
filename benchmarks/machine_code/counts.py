"""What is counted while a launch's machine code is interpreted."""

from __future__ import annotations

from collections import Counter

import numpy as np

from benchmarks.machine_code.alu import Words
from benchmarks.machine_code.card import WARP
from benchmarks.machine_code.registers import Mask
from benchmarks.machine_code.sass import NO_SCOREBOARD, Instruction, MachineCode

_BANKS = 32
_SAMPLED_ACCESSES = 2


class Counts:
    """The instructions that some workgroups of a launch issue, and their loads from the buffers that are watched.

    Each warp has a clock that counts round trips to memory. A watched load arrives one tick after it is issued, and
    nothing else takes time. So a workgroup's bytes over its ticks are the bytes that it keeps in flight.
    """

    def __init__(self, code: MachineCode, workgroups: int) -> None:
        self.code = code
        self.workgroups = workgroups
        warps = workgroups * code.threads // WARP
        self.issued = [0] * len(code.instructions)
        """For each instruction, how many times a warp has issued it."""
        self.loads: set[int] = set()
        """The instructions that have loaded from a watched buffer."""
        self.before_first_load = 0
        """The instructions that warps issued before their own first watched load."""
        self.before_first_use = 0
        """The instructions that warps issued before they first waited for such a load."""
        self.bank_conflicts: dict[int, int] = {}
        """For each access to shared memory, the most words that one bank has had to serve in turn."""
        self._bytes = np.zeros(warps, np.int64)
        self._clock = np.zeros(warps, np.int64)
        self._latest_arrival = np.zeros(warps, np.int64)
        self._scoreboards = np.zeros((NO_SCOREBOARD + 1, warps), np.int64)
        self._async_groups = np.zeros((64, warps), np.int64)  # When each group of `cp.async` arrives, from the newest.
        self._awaited: set[int] = set()
        self._accesses = Counter[int]()
        self.enter(np.zeros(warps * WARP, np.bool_))

    @property
    def instructions(self) -> int:
        return sum(self.issued)

    @property
    def loaded_bytes(self) -> Words:
        """For each workgroup. Threads of a warp that load the same bytes count once."""
        return self._bytes.reshape(self.workgroups, -1).sum(axis=1)

    @property
    def round_trips(self) -> Words:
        """For each workgroup, how many times it has had to wait for watched loads, one after another."""
        return np.maximum(self._clock, self._latest_arrival).reshape(self.workgroups, -1).max(axis=1)

    def of(self, *opcodes: str, among: range | set[int] | None = None) -> int:
        """How many instructions with these opcodes were issued."""
        places = range(len(self.issued)) if among is None else among
        return sum(self.issued[at] for at in places if self.code.instructions[at].opcode in opcodes)

    def main_multiply(self) -> str:
        """The opcode that did the most multiply-adds."""
        work = Counter[str]()
        for issued, instruction in zip(self.issued, self.code.instructions, strict=True):
            work[instruction.opcode] += issued * instruction.multiply_adds
        return max(work, key=work.__getitem__)

    def commonest(self, among: set[int] | None = None) -> str:
        """The opcodes that were issued most often, with their shares."""
        totals = Counter[str]()
        for at in range(len(self.issued)) if among is None else among:
            totals[self.code.instructions[at].opcode] += self.issued[at]
        return ", ".join(f"{opcode} {count / totals.total():.0%}" for opcode, count in totals.most_common(8))

    def enter(self, threads: Mask) -> None:
        """The next instructions are issued by these threads."""
        self._warps = threads.reshape(-1, WARP).any(axis=1)
        self._recount()

    def issue(self, at: int, instruction: Instruction) -> None:
        for scoreboard in instruction.waits_for:
            if scoreboard in self._awaited:
                self._wait_until(self._scoreboards[scoreboard])
        self.issued[at] += self._active
        self.before_first_load += self._active_before_load
        self.before_first_use += self._active_before_use

    def load(self, at: int, instruction: Instruction, addresses: Words, watched: Mask) -> None:
        """A load from global memory, which reads a watched buffer in the threads of `watched`."""
        if watched.any():
            by_warp = np.sort(np.where(watched, addresses, 0).reshape(-1, WARP), axis=1)
            distinct = np.count_nonzero(np.diff(by_warp, axis=1, prepend=0), axis=1)
            self._bytes += distinct * instruction.access_bytes
            self._latest_arrival = np.where(distinct > 0, self._clock + 1, self._latest_arrival)
            self.loads.add(at)
            self._recount()
        if self.loads:  # Loads arrive in order, so the compiler may give a scoreboard to the last of several alone.
            self._scoreboards[instruction.scoreboard, self._warps] = self._latest_arrival[self._warps]
            self._awaited.add(instruction.scoreboard)

    def commit_async_group(self, instruction: Instruction) -> None:
        groups = self._async_groups
        groups[:, self._warps] = np.vstack([self._latest_arrival, groups[:-1]])[:, self._warps]
        self._scoreboards[instruction.scoreboard, self._warps] = self._latest_arrival[self._warps]
        self._awaited.add(instruction.scoreboard)

    def wait_for_async_groups(self, but_newest: int) -> None:
        self._wait_until(self._async_groups[but_newest])

    def barrier(self) -> None:
        slowest = self._clock.reshape(self.workgroups, -1).max(axis=1)
        self._wait_until(np.repeat(slowest, self.code.threads // WARP))

    def access_shared(self, at: int, words: int, addresses: Words, threads: Mask) -> None:
        """A warp's access of so many words a thread is served 32 words at a time. Its first runs stand for all."""
        self._accesses[at] += 1
        if self._accesses[at] > _SAMPLED_ACCESSES:
            return
        first = int(threads.argmax()) // WARP * WARP
        lanes = np.where(threads, addresses, -1)[first : first + WARP]
        for phase in lanes.reshape(words, -1):
            touched = np.unique(phase[phase >= 0, None] // 4 + np.arange(words))
            ways = int(np.bincount(touched % _BANKS, minlength=1).max())
            self.bank_conflicts[at] = max(self.bank_conflicts.get(at, 0), ways)

    def _wait_until(self, arrivals: Words) -> None:
        np.maximum(self._clock, arrivals, out=self._clock, where=self._warps)
        if self._active_before_use:
            self._recount()

    def _recount(self) -> None:
        self._active = int(np.count_nonzero(self._warps))
        self._active_before_load = int(np.count_nonzero(self._warps & (self._bytes == 0)))
        self._active_before_use = int(np.count_nonzero(self._warps & (self._clock == 0)))
