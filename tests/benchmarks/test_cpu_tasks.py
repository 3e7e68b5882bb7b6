"""Decode launches of published shapes have work for 64 threads, and are not cut up for two."""

import pytest

from benchmarks.cpu_tasks import least_tasks
from benchmarks.published import SHAPES

USUAL = "qwen3-0.6b", "gemma3-1b"


@pytest.mark.parametrize("shape", [s if s in USUAL else pytest.param(s, marks=pytest.mark.thorough) for s in SHAPES])
def test_products_and_attention_have_work_for_64_threads(shape):
    least = least_tasks(shape)
    assert {"MatMul", "Attend"} <= least.keys()
    for kind in least.keys() & {"MatMul", "GatedMatMul", "Experts", "Convolve", "DeltaNet", "Mamba2", "Attend"}:
        # A task is at least a panel of one expert, and Granite's 6 chosen experts have 8 panels each.
        assert least[kind] >= (48 if (shape, kind) == ("granite-4.0-h-tiny", "Experts") else 64), kind
    # A task is at least a page of one head, and Gemma 3 1B's window has 8 pages of 4 heads.
    assert least.get("Attend, in a window", 64) >= (32 if shape == "gemma3-1b" else 64)


def test_two_threads_get_whole_panels_and_whole_kv_heads():
    assert least_tasks("qwen3-0.6b", threads=2) == {"MatMul": 1024 // 64, "GatedMatMul": 3072 // 64, "Attend": 8}
