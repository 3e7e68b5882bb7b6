"""Fusing kernels: what shares workgroup memory, what is written, and what goes first."""

import pytest

from infer.lang import Element, Kernel, Schedule
from infer.lang.hoisting import hoist_prefetches
from infer.lang.inline import Call, WorksInPlace, inline
from infer.lang.ir import Let, Store, walk

WIDTH = 64
SCHEDULE = Schedule(16, prefetches=True)


class InPlaceKernel(Kernel, WorksInPlace):
    pass


def step(source, target, body=None, kind=Kernel):
    k = kind(target, SCHEDULE)
    x = k.buffer(source, Element.F32)
    out = k.buffer(target, Element.F32, writable=True)
    (body or double)(k, x, out)
    return Call(k, tuple(memory.key for memory in k.parameters))


def double(k, x, out):
    for i in k.spread(WIDTH):
        out[i] = 2.0 * x[i]


@pytest.mark.parametrize(("kind", "rows"), [(Kernel, 2), (InPlaceKernel, 1)])
def test_only_a_kernel_that_works_in_place_overwrites_its_input(kind, rows):
    k = inline([step("a", "b"), step("b", "c", kind=kind)], [step("c", "d")], {"b": WIDTH, "c": WIDTH}, ())
    assert k.shared_bytes == rows * 4 * WIDTH


def test_memory_that_nothing_reads_any_more_is_used_again():
    producers = [step("a", "b"), step("b", "c"), step("c", "d")]
    assert inline(producers, [step("d", "e")], dict.fromkeys("bcd", WIDTH), ()).shared_bytes == 2 * 4 * WIDTH


def test_a_result_that_a_later_kernel_reads_too_is_kept():
    producers = [step("a", "b"), step("b", "c", kind=InPlaceKernel)]
    k = inline(producers, [step("b", "d"), step("c", "e")], {"b": WIDTH, "c": WIDTH}, ())
    assert k.shared_bytes == 2 * 4 * WIDTH


def test_an_unwanted_result_takes_no_binding():
    k = inline([step("a", "b"), step("b", "c")], [step("c", "d")], {"b": WIDTH, "c": WIDTH}, {"c"})
    assert [memory.key for memory in k.parameters] == ["a", "b", "d"]


def test_a_prefetch_goes_before_the_producers_unless_it_needs_their_result():
    def prefetching(k, x, out):
        weights = k.buffer("weights", Element.I32)
        weights.prefetch(0, weights[0])
        weights.prefetch(0, k.local)
        hoist_prefetches(k)
        double(k, x, out)

    k = inline([step("a", "b")], [step("b", "c", prefetching)], {"b": WIDTH}, {"b"})
    accesses = [each for each in walk(k.body) if isinstance(each, Let | Store) and each.memory]
    order = [(getattr(each, "op", "store"), each.memory.key) for each in accesses if each.memory.space == "argument"]
    assert order == [
        ("prefetch", "weights"),
        ("load", "a"),
        ("load", "weights"),
        ("prefetch", "weights"),
        ("store", "c"),
    ]
