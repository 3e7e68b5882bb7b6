"""Ops that keep a state or a cache, on each instruction set: two sequences, however they are cut into steps."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from infer.backend import Part
from infer.compiler.kernel_choice import choose
from infer.compiler.trial import FLOAT32, POISON
from infer.kernels import STEP, Operand, Site
from infer.lang import Element
from infer.ops import Attend, Convolve, DeltaNet, Mamba2
from infer.ops.elementwise import silu
from infer.settings import Settings
from infer.step import Span, StepTable, body_table
from infer.tensor import PAGE, Pages, Rows, Scratch, Slots, Vector
from infer_cpu.candidates import candidates
from tests.cpu.rig import assert_same_bits

LENGTHS = 70, 5
PAGES = np.int32([[2], [0]]), np.int32([[1]])
STORED = 3
"""Pages, and slots."""


def attention(**options):
    cache = Pages(24, Element.F32)
    op = Attend(2, 1, 24, 0.5, kind=0, cap=2.0, **options)
    sinks = [Vector(2)] if op.sinks else []
    return op, (Rows(48), Rows(24), Rows(24), cache, cache, *sinks)


def delta_net(op):
    heads = op.value_heads
    qkv = Rows(2 * op.key_heads * op.key_dim + heads * op.value_dim)
    return op, (qkv, Rows(heads), Rows(heads), Vector(heads), Vector(heads), Slots(op.state_width))


def mamba2(op):
    return op, (Rows(op.channels), Rows(op.heads), *[Vector(op.heads)] * 3, Slots(op.state_width))


OPS = {
    "convolve": (Convolve(4, silu), (Rows(37), Vector(4 * 37), Slots(3 * 37), Vector(37))),
    "delta net": delta_net(DeltaNet(2, 4, 21, 64, tiled=False)),
    "Mamba-2": mamba2(Mamba2(4, 32, 21, groups=2, min_step=0.1, max_step=2.0)),
    "capped attention": attention(window=None),
    "attention with sinks": attention(window=None, sinks=True),
    "both ways": attention(window=None, causal=False),
    "both ways in a window": attention(window=9, causal=False),
}


def random_inputs(specs):
    """Rows are those of the first sequence, and then the second's. Pages and slots start as NaN."""
    rng = np.random.default_rng(0)

    def make(spec):
        if isinstance(spec, Pages):
            return np.full((STORED, PAGE, spec.token.itemsize // 4), POISON, np.uint32).view(spec.token.base)
        if isinstance(spec, Slots):
            return np.full((STORED, spec.width), POISON, np.uint32).view(np.float32)
        if isinstance(spec, Vector):
            return rng.random(spec.width, np.float32)
        return rng.standard_normal((sum(LENGTHS), spec.width), np.float32)

    return list(map(make, specs))


def steps(cuts):
    """Each step's table, and its rows among all. A step has so many tokens of each sequence, the second one first."""
    starts = [0, 0]
    while tuple(starts) != LENGTHS:
        spans, rows = [], []
        for which in (1, 0):
            if count := min(cuts[which], LENGTHS[which] - starts[which]):
                spans.append(Span([0] * count, starts[which], PAGES[which], slot=2 - which))
                rows.extend(which * LENGTHS[0] + starts[which] + np.arange(count))
                starts[which] += count
        yield body_table(spans), rows


def run(target, op, specs, cuts, threads):
    inputs = {Operand(f"in{i}", spec): x for i, (spec, x) in enumerate(zip(specs, random_inputs(specs), strict=True))}
    out = Operand("out", Rows(*op.widths(*(spec.width for spec in specs))))
    site = Site(op, tuple(inputs), (out,), sum(LENGTHS), Settings(threads=threads))
    result = np.empty((site.max_rows, out.spec.width), np.float32)
    with closing(target.open(threads=threads)) as device, ExitStack() as held:
        choice = choose(site, candidates(target.isa), device.info)
        assert choice.candidate.native
        used = {a for launch in choice.launches for a in launch.arguments if isinstance(a, Operand)}
        sizes = {o: o.spec.row_bytes * site.max_rows for o in used if isinstance(o.spec, Rows | Scratch)}
        sizes |= {operand: x.nbytes for operand, x in inputs.items()} | {STEP: 2**12}
        buffers = {o: held.enter_context(device.pool.lease(size, o.name)) for o, size in sizes.items()}
        bound = [replace(each, arguments=tuple(buffers.get(a, a) for a in each.arguments)) for each in choice.launches]
        replay = device.record([Part(bound, buffers[STEP], site.max_rows)])
        for operand, x in inputs.items():
            buffers[operand].memory.write(x)
        for table, rows in steps(cuts):
            for operand, x in inputs.items():
                if isinstance(operand.spec, Rows):
                    buffers[operand].memory.write(x[rows])
            buffers[STEP].memory.write(table)
            replay()
            result[rows] = buffers[out].memory.read(result[rows].nbytes).view(np.float32).reshape(len(rows), -1)
    return result


def check(target, op, specs):
    ((table, rows),) = steps(LENGTHS)
    inputs = (x[rows] if isinstance(spec, Rows) else x for spec, x in zip(specs, random_inputs(specs), strict=True))
    (expected,) = op.compute(StepTable(table), *inputs)
    whole = run(target, op, specs, LENGTHS, threads=1)
    np.testing.assert_allclose(whole[rows], expected, rtol=FLOAT32, atol=FLOAT32 * expected.std())
    for cuts in [LENGTHS] if op.needs_whole_sequence else [(1, 2), (33, 1)]:
        assert_same_bits(run(target, op, specs, cuts, threads=3), whole)


@pytest.mark.parametrize("name", OPS)
def test_results_are_right_and_the_same_for_any_steps_and_threads(target, name):
    check(target, *OPS[name])


@pytest.mark.parametrize("target", ["avx2"], indirect=True)
@pytest.mark.parametrize("name", ["delta net", "Mamba-2"])
@pytest.mark.parametrize("rate", [1e-4, 8, 500])
def test_a_state_that_decays_slowly_or_at_once_keeps_its_precision(target, name, rate, monkeypatch):
    """The kernels keep the decays apart from the state until their product is tiny: never, often, or at each token."""
    op, specs = OPS[name]
    inputs = random_inputs(specs)
    inputs[op.input_names.index("rates")][:] = rate
    monkeypatch.setitem(globals(), "random_inputs", lambda specs: [x.copy() for x in inputs])
    check(target, op, specs)


@pytest.mark.parametrize("target", ["avx2", "neon"], indirect=True)
def test_four_bit_codes_are_packed_and_read_at_each_width_of_vector(target):
    cache = Pages.of("q4", 64, 64)
    check(target, Attend(3, 1, 64, 0.1, None, 0), (Rows(192), Rows(64), Rows(64), cache, cache))
