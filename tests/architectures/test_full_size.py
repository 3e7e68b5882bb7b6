"""Published shapes, with random weights."""

import functools

import pytest

import infer
from backends import logits_in_steps
from benchmarks.published import SHAPES
from benchmarks.shapes import write_shape
from devices import usable
from oracle_cases import assert_close
from random_models import random_ids

pytestmark = pytest.mark.thorough

PROMPT = 12


@pytest.fixture(scope="module")
def expected_of(tmp_path_factory):
    @functools.cache
    def expected_of(name):
        path, ids = (
            tmp_path_factory.mktemp(name) / "model.gguf",
            [*random_ids(PROMPT + 1, 65_536), SHAPES[name].vocab - 1],
        )
        write_shape(path, SHAPES[name], "Q4_K_M")
        with infer.load(path, "reference", preset="exact", context=64) as model:
            return path, ids, model.logits(ids)

    return expected_of


@pytest.mark.parametrize("preset", ["exact", "default"])
@pytest.mark.parametrize("backend", ["cpu", "vulkan", "opencl"])
@pytest.mark.parametrize("name", ["qwen3.5-0.8b", "lfm2-350m"])
def test_a_published_shape_agrees_with_the_reference(expected_of, name, backend, preset):
    with usable(backend):
        path, ids, wanted = expected_of(name)
        with infer.load(path, backend, preset=preset, context=64) as model:
            assert_close(logits_in_steps(model, ids, PROMPT), wanted, preset)
