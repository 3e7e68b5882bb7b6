"""The built-in architectures against transformers' logits."""

import pytest

import infer
from backends import BACKENDS
from oracle_cases import MODELS, assert_close, check_case, description, expected, images_of, sources

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def marks_of(case, file):
    """The tests of `tests/vision`, or those of their own family, already run these files."""
    is_covered = "image_chat" in description(case) or (file == "hf" and case in ("granitehybrid", "qwen3next"))
    return pytest.mark.thorough if is_covered else ()


@pytest.mark.parametrize("preset", ["exact", "default"])
@pytest.mark.parametrize(("case", "file"), [pytest.param(*each, marks=marks_of(*each)) for each in sources()])
def test_prefill_and_decode_match(backend, case, file, preset):
    check_case(case, file, backend, preset)


@pytest.mark.parametrize("setting", ["fuse", "repack"])
@pytest.mark.parametrize("case", ["llama-kquants", "gemma4", "qwen35moe", "qwen3vl"])
def test_turning_an_optimisation_off_keeps_the_logits(backend, case, setting):
    want, logits = expected(case), []
    for on in (True, False):
        with infer.load(MODELS / case / "model.gguf", backend, preset="exact", **{setting: on}) as model:
            logits.append(model.logits(want["input_ids"], images_of(case)))
    assert_close(logits[1], want["logits"])
    assert_close(logits[1], logits[0])


@pytest.mark.parametrize("chunk", [1, 5, 12, 13])
def test_the_window_holds_however_the_prompt_is_cut(backend, chunk):
    want = expected("gemma3")
    with infer.load(MODELS / "gemma3/model.gguf", backend, preset="exact", prefill_chunk=chunk) as model:
        assert_close(model.logits(want["input_ids"]), want["logits"])
