"""Tiled matmuls whose columns are split among workgroups, at each number of splits that a step can give."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from cuda_sites import down, product, silu
from devices import usable
from emulated_card import EmulatedCard
from infer import ops
from infer.compiler.kernel_choice import choose
from infer.compiler.trial import Trial
from infer.gpu import gpu_candidates
from infer.plugins import Plugins
from infer.settings import Settings
from infer.step import Span, body_table

MIXED = product(ops.MatMul(), 1792, 9, (65, "Q4_K"), (9, "Q6_K"))
GATED = product(ops.GatedMatMul(silu), 1568, 150, *[(35, "Q8_0")] * 2)
FLOATS = product(ops.MatMul(), 1064, 40, (33, "F16"))
THOROUGH = pytest.mark.thorough


def trial_of(site, *rows):
    trial = Trial(site)
    tables = [body_table([Span([0] * count, 0, np.zeros((1, 4), np.int32))]) for count in rows]
    trial._steps = [replace(trial._steps[0], table=table) for table in tables]
    return trial


@pytest.mark.parametrize(
    ("backend", "name", "site"),
    [
        ("cuda", "tensor cores, f16", MIXED),
        ("cuda", "tensor cores, f16", GATED),
        ("cuda", "tensor cores, f16", FLOATS),
        ("cuda", "matrix units, int8", GATED),
        ("vulkan", "tiled, int8", MIXED),
        pytest.param("vulkan", "matrix units, f16", FLOATS, marks=THOROUGH),
        pytest.param("cuda", "matrix units, f16", GATED, marks=THOROUGH),
        pytest.param("cuda", "matrix units, int8", MIXED, marks=THOROUGH),
        pytest.param("opencl", "tiled", GATED, marks=THOROUGH),
        pytest.param("webgpu", "tiled, int8", GATED, marks=THOROUGH),
    ],
    ids=lambda value: value if isinstance(value, str) else value.inputs.x.spec.width,
)
def test_split_columns_add_up(backend, name, site):
    trial, plugins = trial_of(site, site.max_rows, 1, site.max_rows * 2 // 3), Plugins()
    with usable(backend) as info, closing(plugins.backends[backend].open(info, Settings())) as device:
        card = replace(info, kind="gpu", cores=3)
        (candidate,) = [each for each in plugins.kernels(card) if (each.name, each.op) == (name, type(site.op))]
        launches = candidate.plan(site)
        assert launches[-1].code.name == "join_splits"
        trial.check(trial.run(device, launches), trial.definition)


@pytest.mark.parametrize("tile", [None, (16, 16, 16)])
def test_a_narrow_step_fills_a_large_card(tile):
    info = replace(EmulatedCard(tile=tile).info, kind="gpu", cores=132)
    _, multiply, _ = choose(down(32, "Q4_K"), gpu_candidates(info), info).launches
    assert multiply.grid == (4096 // 64, 8)
