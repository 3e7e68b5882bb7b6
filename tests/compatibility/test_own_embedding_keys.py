"""The keys in which `infer quantize` keeps the settings of sentence-transformers. The samples are never changed."""

from pathlib import Path

import numpy as np

import infer

SAMPLE = Path(__file__).with_name("samples") / "own-embedding-keys.gguf"
"""The oracle's `bert`, with `query` as its default prompt."""


def test_its_default_prompt_and_its_limit_are_its_sources():
    with infer.load(SAMPLE, "reference", preset="exact") as model:
        ids = model.tokenizer.encode("the query: " + "a " * 50, add_special_tokens=True)
        np.testing.assert_array_equal(model.embed(["a " * 50], truncate=True), model.embed([ids[:39] + ids[-1:]]))


def test_a_text_goes_through_the_chat_template_if_its_sources_did():
    """The sample is the oracle's `qwen3-chat`."""
    with infer.load(SAMPLE.with_name("own-chat-embedding-keys.gguf"), "reference", preset="exact") as model:
        ids = model.tokenizer.encode("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
        np.testing.assert_array_equal(model.embed(["Hello"]), model.embed([ids]))
