"""Counts over a launch's whole grid, from those of its workgroups that are interpreted."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.machine_code.card import IdleMemory
from benchmarks.machine_code.counts import Counts
from benchmarks.machine_code.interpreter import interpret
from benchmarks.machine_code.memory import GlobalMemory
from benchmarks.machine_code.sass import MachineCode, machine_code
from infer.errors import InferError
from infer.gpu import Dispatch
from infer.lang import Element
from infer.lang.ir import Let, walk

_THREADS_AT_ONCE = 1 << 15
_SAMPLE = 8


@dataclass(frozen=True)
class Launch:
    """A dispatch whose pipeline is a traced kernel, and those that came before it in its step."""

    dispatch: Dispatch
    earlier: Sequence[Dispatch] = ()

    @property
    def code(self) -> MachineCode:
        return machine_code(self.dispatch.pipeline)

    @property
    def size(self) -> int:
        """The workgroups in its grid."""
        return math.prod(self.dispatch.groups)

    @functools.cached_property
    def memory(self) -> GlobalMemory:
        """What it finds in its buffers of integers, such as a list of work that an earlier launch has dealt.

        Of the launch that last wrote such a buffer, only the first and the last row of the grid are interpreted.
        """
        memory = GlobalMemory()
        bound = zip(self.dispatch.pipeline.parameters, self.dispatch.memories, strict=True)
        wanted = {buffer for parameter, buffer in bound if parameter.element is Element.I32 and not parameter.writable}
        for writer in reversed(self.earlier):
            bound = zip(writer.pipeline.parameters, writer.memories, strict=True)
            written = wanted & {buffer for parameter, buffer in bound if parameter.writable}
            if written:
                grid = range(math.prod(writer.groups))
                interpret(writer, sorted({*grid[: writer.groups[0]], *grid[-writer.groups[0] :]}), (), memory)
                wanted -= written
        return memory

    def interpret(self, workgroups: Sequence[int], watched: Sequence[IdleMemory] = ()) -> Counts:
        return interpret(self.dispatch, workgroups, watched, self.memory)

    def with_work(self, watched: Sequence[IdleMemory], enough: int | None = None) -> list[int]:
        """The workgroups that read a watched buffer. The search ends early once it has found `enough`."""
        found: list[int] = []
        if not self._may_read(watched):
            return found
        at_once = _THREADS_AT_ONCE // self.code.threads
        for first in range(0, self.size, at_once):
            workgroups = np.arange(first, min(first + at_once, self.size))
            counts = interpret(self.dispatch, workgroups.tolist(), watched, self.memory, to_first_load=True)
            found += workgroups[counts.loaded_bytes > 0].tolist()
            if enough is not None and len(found) >= enough:
                break
        return found

    def _may_read(self, memories: Sequence[IdleMemory]) -> bool:
        """Asking this saves following every workgroup of a launch that only writes them."""
        kernel = self.dispatch.pipeline
        bound = zip(kernel.parameters, self.dispatch.memories, strict=True)
        parameters = [parameter for parameter, buffer in bound if buffer in memories]
        if not all(parameter.writable for parameter in parameters):
            return True
        return any(isinstance(each, Let) and each.memory in parameters for each in walk(kernel.body))


@dataclass(frozen=True)
class Sample:
    """A few of a launch's workgroups with work, followed to their ends."""

    counts: Counts
    workgroups: int
    """All of the launch's that have work."""

    @classmethod
    def of(cls, launch: Launch, watched: Sequence[IdleMemory], size: int = _SAMPLE) -> Sample:
        working = launch.with_work(watched)
        if not working:
            raise InferError(f"no workgroup of the kernel {launch.code.name} is seen to read its operands.")
        return cls(launch.interpret(spread(working, size), watched), len(working))

    @property
    def scale(self) -> float:
        """Multiplying a count by this gives the launch's."""
        return self.workgroups / self.counts.workgroups

    @property
    def bytes_a_round_trip(self) -> float:
        """What one workgroup has in flight."""
        return float(self.counts.loaded_bytes.sum() / self.counts.round_trips.sum())


def spread(workgroups: Sequence[int], size: int = _SAMPLE) -> list[int]:
    """One from each of so many equal runs, at places that do not fall in step with any axis of a grid."""
    runs = np.array_split(np.asarray(workgroups), min(size, len(workgroups)))
    golden_ratio = (5**0.5 - 1) / 2
    return [int(run[int((0.5 + n * golden_ratio) % 1 * len(run))]) for n, run in enumerate(runs)]
