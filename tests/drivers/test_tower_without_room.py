"""A real GPU's kernels are vetted in its own memory, which a vision tower that goes to the CPU must not need."""

from dataclasses import replace

import pytest

import infer
from backends import engine_of
from devices import usable
from oracle_cases import MODELS, assert_close, expected, images_of

PATH = MODELS / "qwen3vl/model.gguf"
SETTINGS = {"context": 128, "prefill_chunk": 8, "deterministic": True}


@pytest.mark.thorough
def test_a_tower_that_the_gpu_has_no_room_for_is_not_vetted_there():
    want = expected("qwen3vl")
    with usable("vulkan"):
        with infer.load(PATH, "vulkan", **SETTINGS) as model:
            (whole,) = model.placement
        limit = whole.weight_bytes + whole.cache_bytes + whole.scratch_bytes
        with infer.load(PATH, "vulkan", memory_limit=limit, **SETTINGS) as model:
            program = engine_of(model).program
            program.device.info = replace(program.device.info, kind="gpu", driver="a card that is full")
            assert_close(model.logits(want["input_ids"].tolist(), images_of("qwen3vl")), want["logits"], "default")
            (tower,) = program.auxiliaries
            assert tower.device.info.kind == "cpu"
