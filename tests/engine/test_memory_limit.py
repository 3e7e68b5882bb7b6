import re

import numpy as np
import pytest

import infer
from backends import BACKENDS, engine_of
from infer.buffers import OutOfMemory
from oracle_cases import MODELS
from random_models import Shape, random_ids, write_model


def least_limit(path, backend, **settings):
    """The smallest memory_limit under which the model loads."""
    low, high = 0, 2**26
    while high - low > 4096:
        try:
            infer.load(path, backend, memory_limit=(middle := (low + high) // 2), **settings).close()
            high = middle
        except OutOfMemory:
            low = middle
    return high


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_default_context_shrinks_to_what_fits_and_can_be_filled(llama_file, backend, caplog):
    with infer.load(llama_file, backend, memory_limit="900KiB", prefill_chunk=32) as model:
        assert 64 < model.context < 2048
        assert f"the context is {model.context} tokens" in caplog.text
        assert model.generate(random_ids(model.context - 2), ignore_eos=True).usage.completion_tokens == 2
        assert engine_of(model).program.device.pool.peak <= 900 * 1024


@pytest.mark.parametrize(("arch", "context", "chunk"), [("llama", 600, 256), ("gemma3", 600, 50)])
def test_a_context_that_is_granted_can_be_filled(tmp_path, arch, context, chunk):
    path = write_model(tmp_path / "m.gguf", arch, Shape(width=16, mlp_width=16, heads=1, kv_heads=1, context=context))
    settings = {"context": context, "prefill_chunk": chunk}
    with infer.load(path, "cpu", memory_limit=least_limit(path, "cpu", **settings), **settings) as model:
        for length in (context // 3, context * 2 // 3 + 1, context):
            assert np.isfinite(model.logits(random_ids(length))).all()


def test_a_context_that_does_not_fit_is_refused_with_one_that_does(llama_file):
    settings = {"memory_limit": "900KiB", "prefill_chunk": 32}
    with pytest.raises(OutOfMemory, match=r"2000 tokens.*900\.0 KiB") as refusal:
        infer.load(llama_file, "cpu", context=2000, **settings)
    fits = int(re.search(r"context of (\d+) or less", str(refusal.value))[1])
    infer.load(llama_file, "cpu", context=fits, **settings).close()
    with pytest.raises(OutOfMemory):
        infer.load(llama_file, "cpu", context=fits + 1, **settings)


def test_weights_that_do_not_fit_can_be_read_in_place(tmp_path):
    path = write_model(tmp_path / "m.gguf", shape=Shape(mlp_width=2048))
    assert path.stat().st_size > 3 * 2**20
    settings = {"memory_limit": "1MiB", "prefill_chunk": 8, "context": 64}
    with pytest.raises(OutOfMemory, match=r"memory_limit is 1\.0 MiB.*repack"):
        infer.load(path, "cpu", **settings)
    with infer.load(path, "cpu", repack=False, **settings) as model:
        assert np.isfinite(model.logits(random_ids(64))).all()


def test_a_large_context_costs_nothing_until_it_is_used(llama_file):
    with infer.load(llama_file, "cpu", context=512) as short, infer.load(llama_file, "cpu", context=10**5) as long:
        for model in (short, long):
            model.logits([1, 2, 3])
        assert engine_of(long).program.device.pool.peak == engine_of(short).program.device.pool.peak


@pytest.mark.parametrize("case", ["llama", "gemma3", "qwen35", "lfm2"])
def test_requests_that_fit_alone_all_finish_where_only_one_does(case):
    path, settings = MODELS / case / "model.gguf", {"context": 320, "prefill_chunk": 32}
    prompts = [random_ids(count, seed=count) for count in (20, 290, 3, 130, 60, 250, 61, 62)]
    options = {"max_tokens": 90, "ignore_eos": True, "logprobs": 1}
    with infer.load(path, "cpu", **settings) as model:
        wanted = [model.generate(ids, **options) for ids in prompts]
    limit = least_limit(path, "cpu", **settings)
    with infer.load(path, "cpu", memory_limit=limit, speculate="ngram", **settings) as model:
        assert model.generate_batch(prompts, **options) == wanted
        assert model.load.preemptions and engine_of(model).program.device.pool.peak <= limit


def test_text_and_images_take_turns_in_memory_that_holds_one_at_a_time():
    path, settings = MODELS / "qwen3vl/model.gguf", {"context": 2048, "prefill_chunk": 32}
    image, long = {"images": [MODELS / "qwen3vl/image.png"], "max_tokens": 3}, random_ids(2040, vocab=300)
    with infer.load(path, "cpu", **settings) as model:
        wanted = model.generate("A", **image), model.generate(long)
    with infer.load(
        path, "cpu", memory_limit=least_limit(path, "cpu", **settings), prefix_cache=0, **settings
    ) as model:
        for _ in range(2):
            assert (model.generate("A", **image), model.generate(long)) == wanted


def test_a_draft_model_leaves_the_context_that_was_promised():
    path = MODELS / "qwen3/model.gguf"
    settings = {"context": 512, "prefill_chunk": 32, "speculate": path}
    with infer.load(path, "cpu", memory_limit=least_limit(path, "cpu", **settings), **settings) as model:
        for length in (100, 300, 480):
            assert model.generate(random_ids(length, seed=length), ignore_eos=True).finish_reason == "length"
        assert model.load.accepted_tokens


def test_texts_that_fit_alone_are_embedded():
    path = MODELS / "qwen3-embedding/model.gguf"
    with infer.load(path, "cpu", memory_limit=least_limit(path, "cpu", context=64), context=64) as model:
        assert np.array_equal(model.embed([[5, 6]] * 32), model.embed([[5, 6]]).repeat(32, axis=0))


def test_a_cache_at_its_limit_is_not_copied_again_and_again(monkeypatch):
    with infer.load(MODELS / "qwen3/model.gguf", "cpu", memory_limit="8MiB") as model:
        program, sizes = engine_of(model).program, []
        resize = program.resize_cache
        monkeypatch.setattr(program, "resize_cache", lambda kind, count: sizes.append(count) or resize(kind, count))
        model.generate_batch([random_ids(500, seed=seed) for seed in range(40)], max_tokens=2)
    assert sizes == sorted(set(sizes)) and len(sizes) < 12
