"""Which parts of a reader are issued ahead. The tiled matmuls' conformance shows that the results stay right."""

import pytest

from infer.lang import Element, Kernel, Prefetch, Schedule
from infer.lang.ir import Let


def loads_traced_by(kernel, action):
    start = len(kernel.body)
    action()
    lets = (each for each in kernel.body[start:] if isinstance(each, Let) and each.memory)
    return [(each.op, each.memory.key) for each in lets if each.memory.space == "argument"]


def test_loads_go_ahead_and_look_ups_stay_behind():
    k = Kernel("k", Schedule(32))
    codes, scales, table = (k.buffer(name, Element.I32) for name in ("codes", "scales", "table"))

    def read(position):
        return [table[code & 15] * scales[position // 8] for code in codes.load4(0, 4 * position)]

    prefetch = Prefetch(k)
    assert loads_traced_by(k, lambda: prefetch.issue(read, k.local)) == [("load4", "codes"), ("load", "scales")]
    assert loads_traced_by(k, lambda: prefetch.take(read, k.local)) == [("load", "table")] * 4


def test_a_reader_of_too_many_words_loads_them_where_they_are_used():
    k = Kernel("k", Schedule(32))
    words = k.buffer("words", Element.I32)

    def read(position):
        return [words[position + n] for n in range(17)]

    prefetch = Prefetch(k)
    assert not loads_traced_by(k, lambda: prefetch.issue(read, k.local))
    assert len(loads_traced_by(k, lambda: prefetch.take(read, k.local))) == 17


def test_a_reader_that_stores_is_refused():
    k = Kernel("k", Schedule(32))
    with pytest.raises(TypeError, match="may not branch, loop or store"):
        Prefetch(k).issue(lambda position: [k.variable(position).value], 0)
