"""Several adapters over one loaded model."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import infer
from adapters import ADAPTERS, assert_as_peft, case_of, prompt_of, random_adapter
from backends import BACKENDS, engine_of
from devices import require
from oracle_cases import MODELS, assert_close, expected

GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
LLAMA = MODELS / "llama/model.gguf"


def exact(source, backend="reference", **settings):
    return infer.load(source, backend, preset="exact", threads=1, **settings)


def weight_buffers(model):
    """For each matrix of the model's program, its name and the buffer that it is read from."""
    (state,) = engine_of(model).programs[model._adapter].device_states.values()
    return [(weight.stored.name, state.buffer(weight)) for weight in state.lowered.matrices]


@pytest.mark.parametrize("adapter", ["llama", "gemma3-norms", "qwen3-tied-head", "qwen35"])
def test_an_adapter_has_no_copy_of_the_base_and_leaves_it_as_it_was(adapter):
    case = case_of(adapter)
    with exact(MODELS / case / "model.gguf") as base, base.with_adapter(ADAPTERS / adapter) as model:
        assert_as_peft(model, adapter)
        assert_close(base.logits(prompt_of(adapter)), expected(case)["logits"])
        lent = {buffer for _, buffer in weight_buffers(base)}
        assert all((buffer in lent) == ("lora_" not in name) for name, buffer in weight_buffers(model))


def test_matrices_that_are_split_for_a_device_are_held_once_too(tmp_path):
    adapter, _ = random_adapter("qwen3moe", tmp_path, r"o_proj")
    with exact(MODELS / "qwen3moe/hf", limits="binding=16KiB", context=64, prefill_chunk=4) as base:
        lent = [buffer for _, buffer in weight_buffers(base)]
        borrowed = [buffer for name, buffer in weight_buffers(base.with_adapter(adapter)) if "lora_" not in name]
        assert borrowed == lent
        assert sum("experts" in name for name, _ in weight_buffers(base)) > 2 * 3


def test_closing_an_adapter_frees_its_memory_and_ends_only_its_own_requests():
    with exact(LLAMA) as base:
        wanted = base.generate([1, 2], **GREEDY).token_ids
        pool = engine_of(base).program.device.pool
        before = pool.in_use
        model = base.with_adapter(ADAPTERS / "llama")
        assert pool.in_use > before
        streams = [each.stream([1, 2], **GREEDY) for each in (base, model)]
        for stream in streams:
            next(stream.deltas)
        model.close()
        assert pool.in_use == before and base.healthy and not model.healthy
        assert streams[0].finish().token_ids == wanted
        for call in (streams[1].finish, lambda: model.generate([1])):
            with pytest.raises(infer.InferError, match="adapter is closed"):
                call()
        model = base.with_adapter(ADAPTERS / "llama")
    assert not model.healthy
    model.close()


def test_no_cached_prefix_crosses_between_adapters():
    prompt = list(range(5, 135))
    with exact(LLAMA) as base:
        first = base.with_adapter(ADAPTERS / "llama")
        for model in (base, first, base.with_adapter(ADAPTERS / "llama-patterns")):
            cached = [model.generate(prompt, max_tokens=1).usage.cached_tokens for _ in range(2)]
            assert cached == [0, len(prompt) - 1]
        assert base.generate(prompt, max_tokens=1, cache_scope="1 ").usage.cached_tokens == 0
        first.close()
        assert base.with_adapter(ADAPTERS / "llama").generate(prompt, max_tokens=1).usage.cached_tokens == 0


@pytest.mark.parametrize(
    ("adapter", "speculate", "backend"),
    [
        ("llama", "ngram", "reference"),
        ("qwen35", "mtp", "reference"),
        pytest.param("qwen35", "mtp", "cpu", marks=pytest.mark.thorough),
        pytest.param("llama", "off", "opencl", marks=pytest.mark.thorough),
    ],
)
def test_requests_at_the_same_time_each_get_their_own_adapters_reply(adapter, speculate, backend):
    source = MODELS / case_of(adapter) / "model.gguf"
    prompt = prompt_of(adapter)[:4] * 2
    wanted = []
    for lora in (None, ADAPTERS / adapter):
        with exact(source, lora=lora, speculate="off") as model:
            wanted.append(model.generate(prompt, **GREEDY).token_ids)
    assert wanted[0] != wanted[1]
    if backend not in BACKENDS:
        require(backend)
    base = exact(source, backend, speculate=speculate)
    with base, ThreadPoolExecutor(4) as threads:
        models = [base, base.with_adapter(ADAPTERS / adapter)] * 2
        assert list(threads.map(lambda model: model.generate(prompt, **GREEDY).token_ids, models)) == wanted * 2


def test_adapters_take_turns():
    with exact(LLAMA) as base:
        other = base.with_adapter(ADAPTERS / "llama").stream([1, 2], **GREEDY | {"max_tokens": 100})
        next(other.deltas)
        base.generate([1, 2], **GREEDY)
        assert 5 <= other.timings.decode_tokens <= 12


def test_an_adapter_takes_the_place_of_the_one_that_the_model_was_loaded_with():
    with exact(ADAPTERS / "llama") as first:
        assert_as_peft(first.with_adapter(ADAPTERS / "llama-patterns"), "llama-patterns")
        assert_as_peft(first, "llama")


@pytest.mark.thorough
def test_the_context_gives_way_to_an_adapter_unless_it_was_set(caplog):
    settings = {"memory_limit": "1300KiB", "prefill_chunk": 64, "prefix_cache": 0}
    with exact(LLAMA, **settings) as base:
        alone = base.context
        base.generate([1] * (alone - 1), max_tokens=1)  # The KV cache now has all the memory.
        model = base.with_adapter(ADAPTERS / "llama")
        assert model.context == base.context < alone and "the context is now" in caplog.text
        for each in (model, base):
            each.generate([1] * (each.context - 1), max_tokens=1)
    with exact(LLAMA, context=alone, **settings) as base:
        with pytest.raises(infer.InferError, match=f"Use a context of {model.context} or less"):
            base.with_adapter(ADAPTERS / "llama")
        assert base.healthy


@pytest.mark.parametrize(("adapter", "words"), [("qwen3-new-tokens", "vocabulary"), ("qwen3vl-tower", "vision towers")])
def test_an_adapter_that_changes_more_than_the_program_is_refused(adapter, words):
    with exact(MODELS / case_of(adapter) / "hf") as base, pytest.raises(infer.InferError, match=words):
        base.with_adapter(ADAPTERS / adapter)


def test_a_probe_is_not_taken_of_the_base_by_mistake():
    with exact(LLAMA) as base, pytest.raises(infer.InferError, match="setting lora"):
        base.with_adapter(ADAPTERS / "llama").probe([1, 2])
