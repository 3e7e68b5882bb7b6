"""A wrong argument is an InferError that names it."""

import math

import numpy as np
import pytest

import infer
from infer.engine.options import Options
from oracle_cases import MODELS

FILE = MODELS / "llama/model.gguf"
ODD = [-1, 0, 0.5, True, math.nan, math.inf, 10**400, "", "9" * 400, b"x", [], [None], {1: "x"}, np.ones(2), object()]


@pytest.fixture(scope="module")
def model():
    with infer.load(FILE, "reference", context=8) as model:
        yield model


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("backend", "cpi", "backend 'cpi'. Did you mean 'cpu'"),
        ("arch", "lama", "architecture 'lama'"),
        ("arch", "qwen3", "llama model, not qwen3"),
        ("preset", "fast", "preset 'fast'"),
        ("device", 99, "device '99'"),
        ("thread", 2, "setting 'thread'. Did you mean 'threads'"),
        ("threads", 0, "threads cannot be 0"),
        ("threads", True, "threads cannot be True"),
        ("context", -1, "context cannot be -1"),
        ("kv_dtype", "f8", "kv_dtype cannot be 'f8'"),
        ("prefill_chunk", 1.5, "prefill_chunk cannot be 1.5"),
        ("memory_limit", "lots", "memory_limit cannot be 'lots'"),
        ("repack", "perhaps", "repack cannot be 'perhaps'"),
    ],
)
def test_a_wrong_argument_of_load_is_named(name, value, said):
    with pytest.raises(infer.InferError, match=said):
        infer.load(FILE, **{name: value})


@pytest.mark.parametrize("name", ["source", "backend", "arch", "preset", *infer.Settings.model_fields])
def test_no_argument_of_load_raises_another_kind_of_error(name):
    for value in ODD:
        try:
            infer.load(**{"source": FILE, "backend": "reference", name: value}).close()
        except infer.InferError as error:
            assert name in ("source", "memory_limit") or name in str(error)


@pytest.mark.parametrize(
    ("text", "count"),
    [("6GiB", 6 * 2**30), ("500MB", 500 * 10**6), ("1.5 g", 3 * 2**29), ("12", 12), ("7b", 7), (2e9, 2 * 10**9)],
)
def test_sizes(text, count):
    assert infer.Settings(memory_limit=text).memory_limit == count


def test_settings_lie_over_the_preset_and_none_is_the_default():
    with infer.load(FILE, "reference", preset="exact", kv_dtype="f16", activations=None) as model:
        assert (model.settings.kv_dtype, model.settings.activations) == ("f16", "f32")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_token", 1),
        ("max_tokens", -1),
        ("temperature", -0.1),
        ("temperature", math.nan),
        ("top_k", 1.5),
        ("top_p", 1.1),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("presence_penalty", math.inf),
        ("logit_bias", {384: 1}),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {1: math.inf}),
        ("seed", "x"),
        ("stop", ""),
        ("stop", [1]),
    ],
)
def test_a_wrong_option_is_named_before_any_text(model, name, value):
    with pytest.raises(infer.InferError, match=name):
        model.stream("Hi", **{name: value})


@pytest.mark.parametrize("name", Options.model_fields)
def test_no_option_raises_another_kind_of_error(model, name):
    for value in ODD:
        try:
            model.generate([1] * 6, **{"temperature": 1, name: value})
        except infer.InferError as error:
            assert name in str(error)


@pytest.mark.parametrize("call", ["generate", "stream", "chat", "logits"])
@pytest.mark.parametrize(
    "prompt", [None, 3, b"Hi", [1.0], [-1], [384], [[1]], ["Hi"], {1: 2}, {1, 2}, [{}], np.ones(2)]
)
def test_a_wrong_prompt_is_refused(model, call, prompt):
    with pytest.raises(infer.InferError):
        getattr(model, call)(prompt)


def test_an_empty_prompt_is_refused_unless_it_gets_a_bos(model):
    assert model.generate("", max_tokens=1).usage.prompt_tokens == 1
    with pytest.raises(infer.InferError, match="empty"):
        model.generate([])


@pytest.mark.parametrize("images", [["image.png"], np.ones((1, 2, 2, 3))])
def test_a_text_model_refuses_images(model, images):
    with pytest.raises(infer.InferError, match="images"):
        model.logits([1], images=images)
