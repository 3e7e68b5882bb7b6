"""Evaluates a traced kernel with NumPy, all invocations at once. It needs no compiler, so it suits many small cases.

It knows what reading and repacking weights takes: no workgroup memory, and only loops with constant bounds.
"""

import operator

import numpy as np

from infer.lang import Scalar
from infer.lang.ir import If, Let, Loop, Store
from infer.lang.kernel import Tables


def _permute_bytes(low, high, selectors):
    picks = selectors[:, None] >> np.arange(0, 16, 4) & 15
    eight = np.stack([low, high], axis=1).view(np.uint8)
    return np.take_along_axis(eight, picks, axis=1).view(np.int32)[:, 0]


def _shift(function):
    def checked(value, places):
        assert places.min() >= 0 and places.max() < 32
        return function(value, places)

    return checked


def _on_naturals(function):
    def checked(left, right):
        assert left.min() >= 0
        return function(left, right)

    return checked


OPS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor", "lt", "le", "gt", "ge", "eq")},
    "floordiv": _on_naturals(operator.floordiv),
    "mod": _on_naturals(operator.mod),
    "and": operator.and_,
    "or": operator.or_,
    "shl": _shift(operator.lshift),
    "shr": _shift(operator.rshift),
    "min": np.minimum,
    "select": np.where,
    "fma": lambda a, b, c: a.astype(float) * b + c,
    "to_float": lambda x: x,
    "from_bits": lambda x: x.view(np.float32),
    "to_bits": lambda x: x.view(np.int32),
    "from_half": lambda x: x.astype(np.uint16).view(np.float16),
    "pack_halves": lambda low, high: np.stack([low, high], axis=1).astype(np.float16).view(np.int32)[:, 0],
    "lane": lambda vector, lane: vector[:, lane[0]],
    "permute_bytes": _permute_bytes,
}
DTYPES = {Scalar.BOOL: bool, Scalar.I32: np.int32, Scalar.F32: np.float32}


def run(kernel, groups, buffers):
    """Run so many workgroups of one invocation. `buffers` has a flat array for the key of each argument."""
    arrays = {}
    for memory in kernel.memories:
        dtype = DTYPES[memory.element.scalar]
        if memory.space == "private":
            arrays[memory] = np.zeros(groups * memory.length, dtype)
        elif memory.space == "table":
            arrays[memory] = np.array(memory.values).astype(dtype)
        elif isinstance(memory.key, Tables):
            arrays[memory] = np.frombuffer(memory.key.data, dtype)
        else:
            arrays[memory] = buffers[memory.key].view(dtype)
    with np.errstate(all="ignore"):
        _Evaluator(arrays, groups).run(kernel.body, np.arange(groups))


class _Evaluator:
    def __init__(self, arrays, groups):
        self._arrays = arrays
        self._groups = groups
        self._values = {}

    def run(self, statements, active):
        for statement in statements if len(active) else ():
            match statement:
                case Let():
                    result = self._evaluate(statement, active)
                    self._values[statement] = np.zeros((self._groups, *result.shape[1:]), DTYPES[statement.type])
                    self._values[statement][active] = result
                case Store(memory, row, column, value):
                    self._arrays[memory][self._index(memory, row, column, active)] = self._get(value, active)
                case If(condition, body):
                    self.run(body, active[self._get(condition, active)])
                case Loop(index, start, stop, step, body):
                    for counter in range(start, stop, step):
                        self._values[index] = np.full(self._groups, counter, np.int32)
                        self.run(body, active)

    def _evaluate(self, let, active):
        if let.op in ("group_x", "group_y"):
            return active * (let.op == "group_x")
        if not let.memory:
            return OPS[let.op](*(self._get(argument, active) for argument in let.args))
        index = self._index(let.memory, *let.args, active)
        if let.op == "load":
            return self._arrays[let.memory][index]
        assert not (index % 4).any()
        return self._arrays[let.memory][index[:, None] + np.arange(4)]

    def _index(self, memory, row, column, active):
        rows = active if memory.space == "private" else self._get(row, active)
        index = rows * memory.length + self._get(column, active)
        assert index.min() >= 0
        return index

    def _get(self, argument, active):
        if isinstance(argument, Let):
            return self._values[argument][active]
        if isinstance(argument, bool | float):
            return np.full(len(active), argument, bool if isinstance(argument, bool) else np.float32)
        assert -(2**31) <= argument < 2**32
        return np.full(len(active), argument % 2**32, np.uint32).view(np.int32)
