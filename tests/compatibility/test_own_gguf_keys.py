"""The keys that `infer quantize` adds for what GGUF has none. The sample is never changed."""

from pathlib import Path

import infer
from infer.checkpoints.gguf import GGUFReader

SAMPLE = Path(__file__).with_name("samples") / "own-keys.gguf"
"""The oracle's `gemma3`, with a space only at a text's start, and an `<end_of_turn>` that swallows one before it."""


def test_its_generation_settings_are_its_sources():
    wanted = {"do_sample": False, "suppress_tokens": [3], "begin_suppress_tokens": [7]}
    assert GGUFReader().describe(SAMPLE).generation == wanted


def test_its_spaces_are_those_that_the_tokenizers_library_gave_its_source():
    assert infer.load_tokenizer(SAMPLE).encode("the <end_of_turn>end") == [265, 6, 369, 274]
