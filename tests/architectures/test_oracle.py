"""The built-in architectures against transformers' logits."""

import numpy as np
import pytest

import infer
from backends import BACKENDS, logits_in_steps
from oracle_cases import MODELS, assert_close, description, expected

CASES = ["llama", "llama-kquants", "qwen3", "gemma3"]
GGUF_ONLY = {"llama-kquants"}
SOURCES = [(case, file) for case in CASES for file in ("model.gguf", "hf") if file != "hf" or case not in GGUF_ONLY]

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.mark.parametrize("preset", ["exact", "default"])
@pytest.mark.parametrize(("case", "file"), SOURCES)
def test_prefill_and_decode_match(backend, case, file, preset):
    want = expected(case)
    prompt = want["input_ids"].tolist()
    with infer.load(MODELS / case / file, backend, preset=preset) as model:
        logits = model.logits(prompt)
        decoded = logits_in_steps(model, prompt + want["greedy_ids"].tolist()[:-1], first=len(prompt))
    assert logits.dtype == np.float32
    assert_close(logits, want["logits"], preset)
    assert_close(decoded[len(prompt) - 1 :], want["greedy_logits"], preset)


@pytest.mark.parametrize(("case", "file"), SOURCES)
def test_the_greedy_reply_to_the_text_matches(backend, case, file):
    want = expected(case)
    with infer.load(MODELS / case / file, backend, preset="exact") as model:
        reply = model.generate(description(case)["prompt"], max_tokens=16)
    assert reply.token_ids == want["greedy_ids"].tolist()
    assert (reply.finish_reason, reply.usage) == ("length", infer.Usage(len(want["input_ids"]), 16))


@pytest.mark.parametrize("setting", ["fuse", "repack"])
@pytest.mark.parametrize("case", CASES)
def test_turning_an_optimisation_off_keeps_the_logits(backend, case, setting):
    want, logits = expected(case), []
    for on in (True, False):
        with infer.load(MODELS / case / "model.gguf", backend, preset="exact", **{setting: on}) as model:
            logits.append(model.logits(want["input_ids"]))
    assert_close(logits[1], want["logits"])
    assert_close(logits[1], logits[0])


@pytest.mark.parametrize("chunk", [1, 5, 12, 13])
def test_the_window_holds_however_the_prompt_is_cut(backend, chunk):
    want = expected("gemma3")
    with infer.load(MODELS / "gemma3/model.gguf", backend, preset="exact", prefill_chunk=chunk) as model:
        assert_close(model.logits(want["input_ids"]), want["logits"])
