"""An adapter on each GPU backend, over the buffers of its base."""

import pytest

import infer
from adapters import ADAPTERS, assert_as_peft
from oracle_cases import MODELS


@pytest.mark.thorough
def test_an_adapter_gives_the_logits_of_peft(gpu):
    with infer.load(MODELS / "llama/model.gguf", gpu, prefill_chunk=48) as base:
        assert_as_peft(base.with_adapter(ADAPTERS / "llama"), "llama", "default")
