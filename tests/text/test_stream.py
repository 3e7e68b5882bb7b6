import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infer.errors import InferError

texts = st.text(st.characters(codec="utf-8", exclude_characters="▁<") | st.sampled_from(" \nthe"))


@pytest.fixture(scope="module", params=["llama/hf", "llama/model.gguf", "gemma3/hf", "gemma3/model.gguf"])
def tokenizer(load, request):
    return load(request.param)


def streamed(tokenizer, ids, prompt=()):
    decoder = tokenizer.decoder(prompt)
    return "".join(map(decoder.push, ids)) + decoder.flush()


def test_a_character_of_three_tokens_comes_out_whole(smollm2):
    decoder = smollm2.decoder()
    assert [decoder.push(id) for id in smollm2.encode("😊")] == ["", "", "😊"]


def test_each_sequence_keeps_its_own_bytes(smollm2):
    first, second = smollm2.decoder(), smollm2.decoder()
    assert [(first.push(id), second.push(id)) for id in smollm2.encode("😊")][-1] == ("😊", "😊")


def test_a_sequence_that_ends_inside_a_character_ends_in_a_replacement(smollm2):
    assert streamed(smollm2, smollm2.encode("a😊")[:-1]) == "a\ufffd"


@given(text=texts, cut=st.integers(0, 40))
def test_the_stream_continues_the_prompt_wherever_it_ends(tokenizer, text, cut):
    ids = tokenizer.encode(text, add_special_tokens=True)
    complete = "".join(map(tokenizer.decoder().push, ids[:cut]))
    assert complete + streamed(tokenizer, ids[cut:], ids[:cut]) == text


@given(data=st.data())
def test_any_ids_stream_as_they_decode(tokenizer, data):
    ids = data.draw(st.lists(st.integers(0, tokenizer.vocab_size - 1)))
    assert streamed(tokenizer, ids) == tokenizer.decode(ids, skip_special=True)


@pytest.mark.parametrize("source", ["qwen3/hf", "qwen3/model.gguf"])
def test_control_tokens_are_dropped_and_markup_is_kept(load, source):
    tokenizer = load(source)
    assert streamed(tokenizer, tokenizer.encode("<|im_start|><think>so</think><|im_end|>")) == "<think>so</think>"


def test_an_implied_space_is_dropped_only_at_the_start(load, edited_gguf):
    tokenizer = load(edited_gguf("gemma3", add_space_prefix=True))
    word = tokenizer.encode("the")
    assert word == load("gemma3/hf").encode(" the")
    assert streamed(tokenizer, word, [tokenizer.bos_id]) == "the"
    assert streamed(tokenizer, word, [tokenizer.bos_id, *word]) == " the"


@pytest.fixture
def word_level(load, tmp_path):
    definition = {
        "version": "1.0",
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {"one": 0, "two": 1, "três": 2}, "unk_token": "[UNK]"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    return load(tmp_path)


def test_a_lone_word_level_file_is_a_whole_tokenizer(word_level):
    assert word_level.encode("two  três one", add_special_tokens=True) == [1, 2, 0]
    assert word_level.decode([1, 2, 0]) == "two três one"
    assert streamed(word_level, [2, 0], prompt=[1]) == " três one"
    assert (word_level.vocab_size, word_level.bos_id, word_level.end_ids) == (3, None, frozenset())


def test_a_word_that_has_no_token_is_an_error(word_level):
    with pytest.raises(InferError, match="cannot encode this text"):
        word_level.encode("four")
