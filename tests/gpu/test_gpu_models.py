"""Whole models on each GPU backend."""

import os
from pathlib import Path

import numpy as np
import pytest

import infer
from backends import engine_of, logits_in_steps
from devices import GPU_BACKENDS, missing, usually_on
from infer.engine.engine import BatchEntry
from oracle_cases import MODELS, assert_close, check_case, sources
from random_models import Shape, float_tensor, random_ids, write_model

# A dense model, a mixture, a hybrid, one that sees and a Bonsai. CUDA's shim is the quickest, and OpenCL the slowest.
USUAL = {
    ("llama", "model.gguf", "exact"): ["vulkan", "opencl"],
    ("lfm2moe", "model.gguf", "exact"): ["cuda"],
    ("qwen35", "model.gguf", "exact"): ["vulkan", "cuda"],
    ("qwen3vl", "model.gguf", "exact"): ["cuda"],
    ("bonsai-qwen3-q1", "model.gguf", "default"): ["webgpu"],
}
EVERY = [(case, file, preset) for case, file in sources() for preset in ("exact", "default")]


@pytest.mark.parametrize(
    ("gpu", "case", "file", "preset"),
    [
        pytest.param(gpu, *each, marks=() if gpu in USUAL.get(each, ()) else pytest.mark.thorough)
        for gpu in GPU_BACKENDS
        for each in EVERY
    ],
    indirect=["gpu"],
)
def test_the_oracle_cases_match_in_prefill_and_decode(gpu, case, file, preset):
    check_case(case, file, gpu, preset)


@pytest.mark.thorough
def test_deterministic_logits_are_bit_identical_however_tokens_are_batched(gpu, tmp_path):
    path = write_model(tmp_path / "model.gguf", "gemma3", Shape(width=96), {"*": "Q5_0", "attn_v": "F16"})
    ids, other = random_ids(150), random_ids(150, seed=1)
    with infer.load(path, gpu, preset="deterministic") as model:
        whole = model.logits(ids)
        for first, then in [(1, 1), (5, 7), (70, 33)]:
            assert np.array_equal(logits_in_steps(model, ids, first, then), whole)

        engine, rows = engine_of(model), []
        with engine.sequence() as ours, engine.sequence() as theirs:
            for start in range(0, 150, 30):
                batch = [
                    BatchEntry(theirs, other[start // 10 : start // 10 + 3], 0),
                    BatchEntry(ours, ids[start : start + 30], 30),
                ]
                with engine.step(batch) as logits:
                    rows.append(logits.copy())
        assert np.array_equal(np.concatenate(rows), whole)


@usually_on("vulkan", "cuda")  # The others never compute in half precision.
def test_a_residual_beyond_half_precision_stays_finite(gpu, tmp_path):
    kinds = ("post_attention_norm", "post_ffw_norm", "ffn_norm")
    large = {name: float_tensor(name, np.full(96, 3e5)) for name in (f"blk.0.{kind}.weight" for kind in kinds)}
    path = write_model(
        tmp_path / "model.gguf", "gemma3", Shape(width=96), {"*": "Q5_0", "attn_v": "F16"}, tensors=large
    )
    ids = random_ids(40)
    with infer.load(path, "reference", preset="exact") as reference, infer.load(path, gpu) as model:
        assert_close(logits_in_steps(model, ids, first=36), reference.logits(ids), "default")


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.7, "presence_penalty": 0.4, "frequency_penalty": 0.3},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "logit_bias": {7: 3.0, 65: -np.inf}, "seed": 1},
        {"temperature": 1.0, "seed": 2},
    ],
)
def test_tokens_picked_on_the_device_are_those_picked_on_the_host(vulkan, options, monkeypatch):
    def reply(backend):
        with infer.load(MODELS / "llama/model.gguf", backend, preset="exact") as model:
            program = engine_of(model).program
            read = program.read
            monkeypatch.setattr(program, "read", lambda result, rows: widths.add(result.width) or read(result, rows))
            return model.generate("The tower", max_tokens=24, ignore_eos=True, **options).token_ids

    widths = set()
    on_device = reply(vulkan)
    assert widths == {1}
    assert on_device == reply("reference")


def test_weights_that_are_not_finite_are_an_error_and_not_a_token(vulkan, tmp_path):
    broken = {"blk.0.ffn_norm.weight": float_tensor("blk.0.ffn_norm.weight", np.full(64, np.nan))}
    path = write_model(tmp_path / "model.gguf", "llama", Shape(period=1), "Q8_0", tensors=broken)
    with infer.load(path, vulkan) as model:
        for prompt in ([1], [1] * 20):
            with pytest.raises(infer.InferError, match="not finite"):
                model.generate(prompt, max_tokens=1)


@pytest.mark.parametrize("backend", ["vulkan", "webgpu", "opencl"])
@pytest.mark.parametrize("file", ["smollm2-q4_k_m.gguf", "gemma3-270m-q4_k_m.gguf"])
def test_real_models_answer(backend, file):
    if not (folder := os.environ.get("INFER_TEST_MODELS")):
        pytest.skip("set INFER_TEST_MODELS to a folder of real GGUF files")
    try:
        model = infer.load(Path(folder) / file, backend)
    except infer.backend.Unavailable as error:
        missing(str(error))
    with model:
        reply = model.generate("January, February, March, April, May,", max_tokens=3, temperature=0)
    assert reply.text == " June, July"  # Each leads by 1.5 nats or more in float32, so rounding cannot decide it.
