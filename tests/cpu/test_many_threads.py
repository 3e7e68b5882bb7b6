"""Launches that are cut into more tasks for more threads, or by NUMA node, give the bits that one thread gives."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from infer.backend import Part
from infer.checkpoints import StoredTensor
from infer.compiler.kernel_choice import choose
from infer.compiler.trial import FLOAT32
from infer.host import Core
from infer.kernels import STEP, Operand, Site
from infer.lang import Element
from infer.ops import Attend, GatedMatMul, MatMul
from infer.ops.elementwise import silu
from infer.settings import Settings
from infer.step import Span, body_table
from infer.tensor import PAGE, Pages, Rows, Scratch
from infer_cpu import topology
from infer_cpu.backend import CpuBackend
from infer_cpu.candidates import candidates
from tests.cpu.rig import ALL_FORMATS, Bench, Target, as_int8, assert_same_bits, random_matrix

LENGTHS = 35 * PAGE + 5, 3 * PAGE + 1, 40
"""The longest has two or three pages in each split, and the others leave most splits empty."""
FIRST_PAGES = 0, 36, 40
PAGES = 41


@pytest.fixture(scope="module")
def native(native_isas):
    return Target(CpuBackend(), native_isas[0])


@pytest.mark.parametrize(("threads", "nodes"), [(5, 1), (12, 1), (64, 1), (3, 3), (64, 2)])
def test_products_do_not_depend_on_how_panels_are_cut(native, threads, nodes, monkeypatch):
    x = np.random.default_rng(0).standard_normal((200, 64), np.float32)
    narrow, wide, other = (random_matrix(ALL_FORMATS["Q4_0"], rows, 64) for rows in (19, 173, 67))
    cases = [(MatMul(), narrow, wide, other), (MatMul(), other), (GatedMatMul(silu), wide, wide)]
    with Bench.on(native, threads=1) as bench:
        expected = [np.hstack(bench.run(op, x, *matrices, threads=1)) for op, *matrices in cases]
    np.testing.assert_allclose(expected[1], as_int8(x) @ other.decode().T, atol=1e-5)

    cores = [Core(cpu * nodes // threads, (cpu,)) for cpu in range(threads)]
    monkeypatch.setattr("infer_cpu.candidates.placement_here", lambda n: topology.place_threads(n, cores, range(n)))
    with Bench.on(native, threads=threads) as bench:
        for (op, *matrices), products in zip(cases, expected, strict=True):
            for rows in (1, 2, 4, 9, 200):
                assert_same_bits(np.hstack(bench.run(op, x[:rows], *matrices, threads=threads)), products[:rows])


@pytest.mark.parametrize("codes", ["random", "all ones", "all zeros"])
def test_one_row_times_weights_of_one_bit_has_the_bits_that_it_has_in_a_batch(native, codes):
    """On some processors one row looks its sums up in tables, which the extreme activations fill to their limits."""
    format = ALL_FORMATS["Q1_0"]
    blocks = random_matrix(format, 67, 384).data.reshape(-1, format.nbytes).copy()
    if codes != "random":
        blocks[:, 2:] = 255 if codes == "all ones" else 0
    matrix = StoredTensor("signs", (67, 384), format, blocks.tobytes())
    x = np.random.default_rng(0).standard_normal((4, 384), np.float32)
    x[0] = 1
    x[1] = -1
    with Bench.on(native, threads=2) as bench:
        (together,) = bench.run(MatMul(), x, matrix)
        np.testing.assert_allclose(together, as_int8(x) @ matrix.decode().T, atol=1e-4)
        for row in range(len(x)):
            assert_same_bits(bench.run(MatMul(), x[row : row + 1], matrix)[0], together[row : row + 1])


def table_of(ranges):
    """The step that has these positions of each sequence, and its rows among all."""
    spans = []
    rows = []
    for sequence, positions in ranges.items():
        pages = FIRST_PAGES[sequence] + np.arange(positions[-1] // PAGE + 1, dtype=np.int32)[:, None]
        spans.append(Span([0] * len(positions), positions[0], pages))
        rows += [sum(LENGTHS[:sequence]) + position for position in positions]
    return body_table(spans), rows


def attend(target, op, inputs, steps, threads):
    """Run the steps in turn on one cache, and give each one's output."""
    cache = Pages(24, Element.F32)
    operands = [Operand(f"in{i}", spec) for i, spec in enumerate([Rows(48), Rows(24), Rows(24), cache, cache])]
    out = Operand("out", Rows(48))
    site = Site(op, operands, (out,), sum(LENGTHS), Settings(threads=threads))
    with closing(target.open(threads=threads)) as device, ExitStack() as held:
        launches = choose(site, candidates(target.isa), device.info).launches
        used = {a for launch in launches for a in launch.arguments if isinstance(a, Operand)}
        sizes = {o: o.spec.row_bytes * site.max_rows for o in used if isinstance(o.spec, Rows | Scratch)}
        sizes |= dict.fromkeys(operands[3:], PAGES * cache.page_bytes) | {STEP: 2**18}
        buffers = {o: held.enter_context(device.pool.lease(size, o.name)) for o, size in sizes.items()}
        for buffer in buffers.values():
            buffer.memory.array[:] = 255  # NaN, so that reading what was never written shows.
        bound = [replace(each, arguments=tuple(buffers.get(a, a) for a in each.arguments)) for each in launches]
        replay = device.record([Part(bound, buffers[STEP], site.max_rows)])
        results = []
        for table, rows in map(table_of, steps):
            for operand, x in zip(operands, inputs, strict=False):
                buffers[operand].memory.write(x[rows])
            buffers[STEP].memory.write(table)
            replay()
            results.append(buffers[out].memory.read(4 * 48 * len(rows)).view(np.float32).reshape(-1, 48).copy())
    return results


@pytest.mark.parametrize("window", [None, 17 * PAGE + 9])
def test_attention_over_many_splits_is_right_and_the_same_however_they_are_dealt(native, window):
    op = Attend(2, 1, 24, 0.5, window, kind=0, cap=2.0)
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((sum(LENGTHS), width), np.float32) for width in (48, 24, 24)]
    whole = {sequence: range(length) for sequence, length in enumerate(LENGTHS)}
    (expected,) = attend(native, op, inputs, [whole], threads=1)

    q, k, v = (x[: LENGTHS[0]].astype(float) for x in inputs)
    for position in (0, PAGE, 16 * PAGE, LENGTHS[0] - 1):
        seen = slice(max(position + 1 - (window or LENGTHS[0]), 0), position + 1)
        weights = np.exp(2 * np.tanh(q[position].reshape(2, 24) @ k[seen].T * 0.5 / 2))
        mixed = weights @ v[seen] / weights.sum(axis=1, keepdims=True)
        np.testing.assert_allclose(expected[position], mixed.reshape(-1), rtol=FLOAT32, atol=FLOAT32 * mixed.std())

    steps = [
        whole,
        {0: range(LENGTHS[0] - 1, LENGTHS[0])},
        {2: range(7, 8), 0: range(32 * PAGE - 2, 32 * PAGE + 3), 1: range(3 * PAGE - 8, 3 * PAGE + 1)},
        {1: range(PAGE - 3, PAGE + 4), 2: range(5), 0: range(17 * PAGE, 17 * PAGE + 12)},
    ]
    for threads in (3, 8, 64):
        for step, result in zip(steps, attend(native, op, inputs, steps, threads), strict=True):
            assert_same_bits(result, expected[table_of(step)[1]])
