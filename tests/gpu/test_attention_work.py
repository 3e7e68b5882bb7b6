"""The list that deals attention out to workgroups, as the device makes it for a large card."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from attention_steps import attention_site
from cuda_shim import EmulatedBackend
from devices import usable
from emulated_card import EmulatedCard
from infer.compiler.kernel_choice import choose
from infer.gpu import Dispatch, gpu_candidates
from infer.gpu.attention import plan
from infer.lang import Schedule
from infer.ops import RowKernel
from infer.plugins import Plugins
from infer.settings import Settings
from infer.step import Span, body_table
from infer.tensor import Scratch, pages_for
from infer_cuda.candidates import candidates as cuda_candidates

DEPTH = 1024
HEADS = 32
STEPS = {f"{n} streams": [(DEPTH, 1)] * n for n in range(2, 65)}
STEPS |= {f"a draft or a last chunk of {n}": [(DEPTH, n)] for n in (2, 3, 5, 8, 9, 16, 17, 32, 33, 64)}
STEPS |= {"one stream beside a chunk": [(DEPTH, 1), (0, 511)], "a deep stream beside a chunk": [(0, 500), (32_000, 1)]}
STEPS |= {"as many tiles as can be": [(3000, 17)] * 30, "as many sequences as rows": [(70, 1)] * 512}
"""For each sequence of a step, how many tokens it has had and how many it has now."""


def card(name):
    if name == "tensor cores":
        return EmulatedBackend(architecture=90, cores=132).devices()[0], cuda_candidates
    return replace(EmulatedCard(32, (16, 16, 16) if name == "matrix units" else None).info, kind="gpu"), gpu_candidates


def planned(name, rows, monkeypatch):
    """The launches of the Qwen3-8B shape, and their work list."""
    info, candidates = card(name)
    lists = []
    prepare = plan.prepare
    monkeypatch.setattr(plan, "prepare", lambda work, *a, **k: lists.append(work) or prepare(work, *a, **k))
    return choose(attention_site(HEADS, 8, 128, rows), candidates(info), info).launches, lists[-1]


def made_lists(work, steps):
    """The records of the list for each step, as [record, (few, many, row), 4]."""
    k = RowKernel("work", Schedule(128, words_only=True))
    work.write(k)
    nbytes = k.parameters[1].key.spec.row_bytes * work.site.max_rows
    with usable("cuda") as info, closing(Plugins().backends["cuda"].open(info, Settings())) as device:
        driver = device.driver
        table, words = driver.allocate(1 << 16), driver.allocate(nbytes)
        (pipeline,) = driver.compile([(k, driver.source(k))])
        replay = driver.record([Dispatch(pipeline, [table, words], (1, 1, 1))])
        for step in steps:
            table.write(body_table([Span([0] * n, at, np.zeros((pages_for(at + n), 1), np.int32)) for at, n in step]))
            replay()
            yield words.read(nbytes // 48 * 48).view(np.int32).reshape(-1, 3, 4)


@pytest.mark.parametrize(
    "name", ["tensor cores", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("matrix units", "plain"))]
)
def test_every_step_fills_the_card_and_gives_each_split_its_own_slots(name, monkeypatch):
    for bucket in (64, 512):
        _, work = planned(name, bucket, monkeypatch)
        steps = {case: step for case, step in STEPS.items() if (sum(n for _, n in step) <= 64) == (bucket == 64)}
        for case, records in zip(steps, made_lists(work, steps.values()), strict=True):
            rows = sum(n for _, n in steps[case])
            _, tokens, splits, _ = records[1 : rows + 1, 2].T
            slots = []
            covered = np.zeros(rows, int)
            for kernel, shape in enumerate(work.shapes):
                count = records[0, kernel, 0]
                assert count <= work.max_items(kernel), case
                assert count == 0 or count * HEADS // shape.heads >= 256, case
                for row, split, of, slot in records[1 : count + 1, kernel].tolist():
                    covered[row : row + tokens[row]] += 1
                    assert slot == records[row + 1, 2, 0] + split * tokens[row], case
                    slots += range(slot, slot + tokens[row]) if of > 1 else ()
            assert np.array_equal(covered, splits), case
            assert len(set(slots)) == len(slots) and max(slots, default=0) < work.max_slots, case


@pytest.mark.parametrize(("name", "deterministic"), [("tensor cores", False), ("plain", False), ("plain", True)])
def test_scratch_memory_is_a_few_times_the_output_at_512_rows(name, deterministic):
    info, candidates = card(name)
    where = attention_site(HEADS, 8, 128, 512, settings=Settings(deterministic=deterministic))
    operands = {each for launch in choose(where, candidates(info), info).launches for each in launch.arguments}
    scratch = sum(each.spec.row_bytes for each in operands if isinstance(each.spec, Scratch))
    assert scratch <= 7 * where.outputs.out.spec.row_bytes
