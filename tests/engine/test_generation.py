"""Prompts, replies and their ends, through the public calls."""

import json
import math
from collections import deque

import numpy as np
import pytest

import infer
from oracle_cases import MODELS, description, edited_folder, expected
from random_models import END_OF_TURN, EOS, Shape, float_tensor, model_tensors, write_model

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def reciting(tmp_path):
    """Loads a model that follows each of some distinct tokens with the next of them, and the last with EOS."""

    def load(tokens):
        shape = Shape(layers=1)
        table, head = np.zeros((2, shape.vocab, shape.width))
        for place, (token, following) in enumerate(zip(tokens, [*tokens[1:], EOS], strict=True)):
            table[token, place] = head[following, place] = 1
        arrays = {name: np.zeros(tensor.shape) for name, tensor in model_tensors("llama", shape).items()}
        arrays |= {"token_embd.weight": table, "output.weight": head, "output_norm.weight": np.ones(shape.width)}
        tensors = {name: float_tensor(name, array) for name, array in arrays.items()}
        return infer.load(write_model(tmp_path / "m.gguf", "llama", shape, tensors=tensors), "reference")

    return load


@pytest.mark.parametrize("file", ["model.gguf", "hf"])
@pytest.mark.parametrize("case", ["llama", "gemma3", "qwen3"])
def test_prompts_get_the_one_bos_that_transformers_gives_them(case, file):
    about = description(case)
    with infer.load(MODELS / case / file, "reference") as model:
        for call, prompt, ids in [
            (model.chat, about["chat"]["messages"], about["chat"]["ids"]),
            (model.generate, about["prompt"], expected(case)["input_ids"]),
        ]:
            reply = call(prompt, max_tokens=3)
            assert reply.usage.prompt_tokens == len(ids)
            assert reply == model.generate(ids, max_tokens=3)


@pytest.mark.parametrize("file", ["model.gguf", "hf"])
@pytest.mark.parametrize(
    ("case", "end"),
    [("llama", "<|eot_id|>"), ("gemma3", "<end_of_turn>"), ("gemma3", "<eos>"), ("qwen3", "<|im_end|>")],
)
def test_every_end_token_ends_the_reply(case, end, file):
    with infer.load(MODELS / case / file, "reference") as model:
        (token,) = model.tokenizer.encode(end)
        reply = model.chat(HELLO, logit_bias={token: 100}, max_tokens=3)
        assert (reply.text, reply.token_ids, reply.finish_reason) == ("", [], "stop")
        reply = model.chat(HELLO, logit_bias={token: 100}, max_tokens=3, ignore_eos=True)
        assert (reply.token_ids, reply.finish_reason) == ([token] * 3, "length")


def test_the_templates_end_of_turn_ends_a_reply_midway(reciting):
    with reciting([*b"abc", END_OF_TURN, *b"d"]) as model:
        assert model.generate("a") == infer.Completion("bc", [*b"bc"], "stop", infer.Usage(2, 2))


def test_a_character_split_across_tokens_streams_whole(reciting):
    with reciting("a😊b".encode()) as model:
        assert list(model.stream("a")) == ["😊", "b"]
        assert list(model.stream("a", max_tokens=2)) == ["\ufffd"]


@pytest.mark.parametrize(
    ("options", "pieces", "reason"),
    [
        ({"stop": "cde"}, ["b"], "stop"),
        ({"stop": ["x", "cdx"]}, ["b", "cde", "f"], "stop"),
        ({"stop": "fg"}, ["b", "c", "d", "e", "f"], "stop"),
        ({"stop": "cde", "max_tokens": 3}, ["b", "cd"], "length"),
        ({"stop": "cde", "max_tokens": 4}, ["b"], "stop"),
        ({"stop": "ab", "max_tokens": 1}, ["b"], "length"),
    ],
)
def test_the_start_of_a_stop_string_waits_until_it_is_decided(reciting, options, pieces, reason):
    with reciting(b"abcdef") as model:
        assert list(model.stream("a", **options)) == pieces
        reply = model.generate("a", **options)
    assert (reply.text, reply.finish_reason) == ("".join(pieces), reason)


@pytest.mark.parametrize("narrow", [{"temperature": 1e-8}, {"top_p": 1e-8}])
def test_a_very_small_temperature_or_top_p_is_greedy(model, narrow):
    common = {"max_tokens": 20, "logit_bias": dict.fromkeys(range(0, 288, 2), -math.inf)}
    assert model.generate("Hi", **narrow, **common) == model.generate("Hi", temperature=0, **common)


@pytest.mark.parametrize("container", [list, tuple, deque])
def test_a_stream_takes_messages_or_ids_in_any_sequence(model, container):
    assert "".join(model.stream(container(HELLO), max_tokens=9)) == model.chat(HELLO, max_tokens=9).text
    assert "".join(model.stream(container([1, 2]), max_tokens=9)) == model.generate(np.array([1, 2]), max_tokens=9).text


def test_a_models_own_sampling_defaults_apply(tmp_path, model):
    folder = edited_folder("qwen3", tmp_path / "hf")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 2.0, "top_k": 9}))
    file = write_model(tmp_path / "m.gguf", metadata={"general.sampling.temp": 2.0, "general.sampling.top_k": 9})
    common = {"max_tokens": 12, "seed": 1, "ignore_eos": True}
    with infer.load(MODELS / "qwen3/hf", "cpu") as qwen:
        for source, plain in [(folder, qwen), (file, model)]:
            with infer.load(source, "cpu") as own:
                assert own.generate("Hi", **common) == plain.generate("Hi", temperature=2, top_k=9, **common)
                assert own.generate("Hi", **common) != plain.generate("Hi", **common)
                assert own.generate("Hi", temperature=0, **common) == plain.generate("Hi", **common)


@pytest.mark.parametrize(("prompt", "max_tokens", "written"), [(120, None, 8), (120, 999, 8), (128, 5, 0), (9, 0, 0)])
def test_a_reply_ends_at_its_limit_or_the_contexts(llama_file, prompt, max_tokens, written):
    with infer.load(llama_file, "cpu", context=128) as model:
        reply = model.generate([1] * prompt, max_tokens=max_tokens, ignore_eos=True)
    assert (reply.finish_reason, reply.usage) == ("length", infer.Usage(prompt, written))


@pytest.mark.parametrize("call", ["generate", "stream", "logits"])
def test_a_prompt_beyond_the_context_is_refused_with_both_sizes(llama_file, call):
    with infer.load(llama_file, "cpu", context=128) as model, pytest.raises(infer.InferError, match=r"129.*128"):
        getattr(model, call)([1] * 129)


def test_the_context_is_the_models_own_and_more_is_warned_of(llama_file, model, caplog):
    assert model.context == 2048
    with infer.load(llama_file, "cpu", context=4096) as longer:
        assert longer.context == 4096
    assert "2048" in caplog.text


def test_rows_of_the_table_beyond_the_tokenizer_are_silent(tmp_path):
    def padded(tensors):
        table = tensors["model.embed_tokens.weight"]
        return tensors | {"model.embed_tokens.weight": np.resize(table, (262_208, table.shape[1]))}

    # Multimodal checkpoints leave the size to transformers' default, which the tokenizer does not reach.
    with infer.load(edited_folder("gemma3", tmp_path, drop=["vocab_size"], tensors=padded), "cpu") as model:
        reply = model.generate([2, 262_207], logit_bias={262_200: 100}, max_tokens=2)
    assert (reply.text, reply.token_ids) == ("", [262_200] * 2)


def test_a_model_with_no_tokenizer_gives_logits_only(tmp_path):
    with infer.load(write_model(tmp_path / "m.gguf", shape=Shape(vocab=10)), "cpu") as model:
        assert model.logits([1, 2]).shape == (2, 10)
        assert model.logits([]).shape == (0, 10)
        with pytest.raises(infer.InferError, match="no tokenizer"):
            model.generate("Hi")
