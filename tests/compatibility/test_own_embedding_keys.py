"""The keys in which `infer quantize` keeps the settings of sentence-transformers. The sample is never changed."""

from pathlib import Path

import numpy as np

import infer

SAMPLE = Path(__file__).with_name("samples") / "own-embedding-keys.gguf"
"""The oracle's `bert`, with `query` as its default prompt."""


def test_its_default_prompt_and_its_limit_are_its_sources():
    with infer.load(SAMPLE, "reference", preset="exact") as model:
        ids = model.tokenizer.encode("the query: " + "a " * 50, add_special_tokens=True)
        np.testing.assert_array_equal(model.embed(["a " * 50], truncate=True), model.embed([ids[:39] + ids[-1:]]))
