"""Trained models: one from the hub, and GGUF files from the folder that INFER_TEST_MODELS names."""

import json
import os
from pathlib import Path

import pytest

import infer
from backends import BACKENDS
from infer.checkpoints import hub

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


def fetched(repo):
    try:
        hub.fetch(repo)
    except infer.InferError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    return repo


@pytest.fixture(scope="module")
def smollm2():
    with infer.load(fetched(SMOLLM2), "cpu") as model:
        yield model


def local(name):
    if not (folder := os.environ.get("INFER_TEST_MODELS")):
        pytest.skip(f"set INFER_TEST_MODELS to a folder with {name}")
    return Path(folder) / name


def test_smollm2_knows_the_capital_of_france(smollm2):
    reply = smollm2.chat(CAPITAL, max_tokens=200)
    assert "Paris" in reply.text
    assert "<|im_end|>" not in reply.text
    assert reply.finish_reason == "stop"


def test_smollm2_writes_what_transformers_writes(smollm2):
    wanted = json.loads(Path(__file__).with_name("smollm2_greedy.json").read_bytes())
    with infer.load(SMOLLM2, "cpu", preset="exact") as model:
        assert model.tokenizer.encode_chat(wanted["messages"]) == wanted["prompt_ids"]
        reply = model.generate(wanted["prompt_ids"], max_tokens=64, temperature=0)
    assert (reply.token_ids, reply.text) == (wanted["greedy_ids"], wanted["text"])


def test_the_start_of_a_stop_string_does_not_leak(smollm2):
    assert "".join(smollm2.stream("Monday, Tuesday, Wednesday,", stop="day, Fri", max_tokens=20)) == " Thurs"


@pytest.mark.parametrize("backend", BACKENDS)
def test_smollm2_in_mixed_formats_knows_it_too(backend):
    with infer.load(local("smollm2-q4_k_m.gguf"), backend) as model:
        assert "Paris" in model.chat(CAPITAL, max_tokens=8, temperature=0).text


def test_a_base_gemma_continues_text_and_has_no_chat():
    with infer.load(local("gemma3-270m-q4_k_m.gguf"), "cpu") as model:
        reply = model.generate("Monday, Tuesday, Wednesday,", max_tokens=6, temperature=0)
        assert reply.text == " Thursday, Friday, Saturday,"
        with pytest.raises(infer.InferError, match="no chat template"):
            model.chat(CAPITAL)


@pytest.mark.thorough
def test_trained_encoders_give_the_results_of_sentence_transformers():
    with infer.load(fetched("sentence-transformers/all-MiniLM-L6-v2"), "cpu") as model:
        assert model.embed(["A cat sat on the mat."])[0, :4].tolist() == pytest.approx(
            [0.12081, -0.02354, -0.03669, 0.05646], abs=2e-4
        )
    with infer.load(fetched("cross-encoder/ms-marco-MiniLM-L6-v2"), "cpu") as model:
        scores = model.rerank("Where did the cat sit?", ["A cat sat on the mat.", ""])
        assert scores.tolist() == pytest.approx([5.4755, -8.8778], abs=2e-3)
