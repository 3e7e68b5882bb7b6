"""Finds a matrix fragment that reaches past the end of its workgroup memory.

Results do not always show that: what is read there may go only to outputs that another workgroup then writes again.
So each fragment's place is worked out from the kernel, for every invocation and the first and last trip of each loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from infer.lang import Kernel
from infer.lang.ir import Argument, If, Let, Loop, Statement, TileOp, walk

_OPS: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "floordiv": np.floor_divide, "mod": np.mod},
    **{"min": np.minimum, "max": np.maximum, "shl": np.left_shift, "shr": np.right_shift, "select": np.where},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "eq": np.equal, "ne": np.not_equal},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
}


def tile_overrun(kernel: Kernel) -> str | None:
    """How the kernel overruns, if it does. A place that depends on the step or the workgroup is not checked."""
    if not kernel.fragments:
        return None
    with np.errstate(all="ignore"):
        return next(_Evaluator(kernel).overruns(kernel.body, np.ones(kernel.workgroup, bool)), None)


class _Evaluator:
    """Runs a kernel's arithmetic on indices, with a value for each invocation. What it cannot know is None."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._values: dict[str, Any] = {}

    def overruns(self, statements: Sequence[Statement], active: Any) -> Iterator[str]:
        for statement in statements:
            match statement:
                case Let():
                    self._values[statement.name] = self._compute(statement)
                case TileOp():
                    yield from self._overrun(statement, active)
                case If(condition, body) if _moves_tiles(body):
                    taken = self._value(condition)
                    yield from self.overruns(body, active if taken is None else active & taken)
                case Loop() if _moves_tiles(statement.body):
                    for index, reached in self._trips(statement):
                        self._values[statement.index.name] = index
                        yield from self.overruns(statement.body, active & reached)

    def _value(self, argument: Argument) -> Any:
        return self._values[argument.name] if isinstance(argument, Let) else argument

    def _compute(self, let: Let) -> Any:
        if let.op == "local":
            return np.arange(self._kernel.workgroup)
        operands = [self._value(argument) for argument in let.args]
        is_known = let.op in _OPS and all(operand is not None for operand in operands)
        return _OPS[let.op](*operands) if is_known else None

    def _trips(self, loop: Loop) -> Iterator[tuple[Any, Any]]:
        """The counter in a loop's first and last trip, and which invocations make that trip."""
        start = self._value(loop.start)
        stop = self._value(loop.stop)
        if start is None or stop is None:
            yield start, True
            return
        yield start, start < stop
        yield start + (stop - start - 1) // loop.step * loop.step, start < stop

    def _overrun(self, statement: TileOp, active: Any) -> Iterator[str]:
        offset = self._value(statement.offset)
        memory = statement.memory
        if memory is None or offset is None or not active.any():
            return
        assert self._kernel.schedule.tile
        m, n, k = self._kernel.schedule.tile
        rows, words = {"a": (m, k // 2), "b": (n, k // 2), "sum": (m, n)}[statement.fragments[0].role]
        end = np.broadcast_to(offset, active.shape)[active].max() + (rows - 1) * statement.stride + words
        if end > memory.length:
            yield f"in {self._kernel.name}, a tile of {rows} rows ends at word {end} of a memory of {memory.length}"


def _moves_tiles(statements: Sequence[Statement]) -> bool:
    return any(isinstance(each, TileOp) and each.memory for each in walk(statements))
