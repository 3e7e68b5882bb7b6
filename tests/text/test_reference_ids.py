"""Ids and text as transformers and llama.cpp give them."""

import json
from pathlib import Path

import numpy as np
import pytest

CASES = sorted(case.parent for case in (Path(__file__).parents[1] / "oracle" / "models").glob("*/case.json"))
SEPARATOR = "\n__ggml_vocab_test__\n"
LLAMA_CPP_VOCABULARIES = ["qwen2", "qwen35", "llama-bpe", "llama-spm", "gemma-4", "gpt-2", "starcoder", "refact", "mpt"]
LLAMA_CPP_VOCABULARIES += ["phi-3"]
LLAMA_CPP_VOCABULARIES += ["deepseek-llm"]


@pytest.mark.parametrize("source", ["hf", "model.gguf"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_oracle_prompts_and_chats_get_the_ids_of_transformers(load, case, source):
    facts, tokenizer = json.loads((case / "case.json").read_bytes()), load(case / source)
    expected = np.load(case / "expected.npz")["input_ids"].tolist()
    ids = tokenizer.encode(facts["prompt"], add_special_tokens=True)
    for marker in ("<|image_pad|>", "<start_of_image>", "<|image|>", "<image>"):
        if marker in facts["prompt"]:  # The expected ids have all of the image's tokens in the place of this one.
            at = ids.index(*tokenizer.encode(marker))
            expected[at : len(expected) - len(ids[at + 1 :])] = [ids[at]]
    chat = facts["chat"]

    assert ids == expected
    assert tokenizer.render_chat(chat["messages"]) == chat["text"]
    assert tokenizer.encode_chat(chat["messages"]) == chat["ids"]
    assert tokenizer.decode(chat["ids"]) == chat["text"]


@pytest.mark.parametrize("name", LLAMA_CPP_VOCABULARIES)
def test_real_vocabularies_get_the_ids_of_llama_cpp(load, llama_cpp_models, name):
    file = llama_cpp_models / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    tokenizer = load(file)
    for text, line in zip(texts, Path(f"{file}.out").read_text().splitlines(), strict=True):
        ids = [int(id) for id in line.split()]
        assert tokenizer.encode(text, parse_special=False) == ids, text
        assert tokenizer.decode(ids) == text


def test_phi_3s_turn_markers_swallow_the_white_space_after_them(load, llama_cpp_models):
    tokenizer = load(llama_cpp_models / "ggml-vocab-phi-3.gguf")
    assert tokenizer.encode("<|user|>\nHi<|end|>\n<|assistant|>\n") == [32010, 6324, 32007, 32001]
    assert tokenizer.encode("<|endoftext|>\n")[-1] == 13


def test_the_lowest_rank_merges_first_not_the_leftmost(load, llama_cpp_models):
    assert load(llama_cpp_models / "ggml-vocab-qwen2.gguf").encode("brutalist") == [1323, 332, 53072]


def test_a_wordpiece_vocabulary_gets_the_ids_of_llama_cpp(load, llama_cpp_models):
    file = llama_cpp_models / "ggml-vocab-bert-bge.gguf"
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    tokenizer = load(file)
    for text, line in zip(texts, Path(f"{file}.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=True) == [101, *map(int, line.split()), 102], text
