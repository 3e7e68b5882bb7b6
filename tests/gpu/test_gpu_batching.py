import pytest

import infer
from devices import GPU_BACKENDS, usable
from infer.engine.speculation import Speculator
from oracle_cases import MODELS
from sameness import KINDS, Script, check_sameness

USUAL = {("vulkan", "qwen35"), ("webgpu", "gemma3"), ("cuda", "qwen3moe")}


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        pytest.param(backend, case, marks=() if (backend, case) in USUAL else pytest.mark.thorough)
        for backend in GPU_BACKENDS
        for case in KINDS
    ],
)
def test_a_deterministic_answer_is_the_same_alone_in_a_crowd_preempted_cached_and_drafted(backend, case):
    with usable(backend):
        check_sameness(case, backend, others=4 if backend == "cuda" else 16, preset="deterministic")


def test_a_draft_is_checked_on_the_device_with_each_rows_own_penalties(vulkan, monkeypatch):
    options, widths = {"max_tokens": 24, "ignore_eos": True, "repetition_penalty": 1.7, "frequency_penalty": 2}, set()
    with infer.load(MODELS / "llama/model.gguf", vulkan, preset="exact") as model:
        plain, program = model.generate([1, 2], **options), model._engine.program
        read, model._batcher.speculator = program.read, Speculator(Script([1, 2, *plain.token_ids], "RRP"))
        monkeypatch.setattr(program, "read", lambda result, rows: widths.add(result.width) or read(result, rows))
        assert model.generate([1, 2], **options) == plain
        assert (model.load.accepted_tokens > 10, widths) == (True, {1})
