"""Models that are larger than their device."""

import re
from dataclasses import replace

import numpy as np
import pytest

import infer
from backends import engine_of, logits_in_steps
from devices import require
from infer.buffers import OutOfMemory
from infer.errors import UsageError
from infer.gpu.device import GpuDevice
from infer.model.loading import load_with
from infer.placement.fitting import ModelFitter
from infer.plugins import Plugins
from oracle_cases import MODELS, assert_close, expected, images_of
from random_models import Shape, random_ids, write_model

SMALL = {"preset": "deterministic", "context": 64}


def peak(model):
    return engine_of(model).program.device.pool.peak


def total_of(fit):
    (whole,) = fit.portions
    return whole.weight_bytes + whole.cache_bytes + whole.scratch_bytes


def needed(path, backend, **settings):
    with infer.load(path, backend, **settings) as model:
        (whole,) = model.placement
        return whole.weight_bytes + whole.cache_bytes + whole.scratch_bytes, whole.weight_bytes


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    shape = Shape(layers=12, mlp_width=512, vocab=1024, tied=True)
    return write_model(tmp_path_factory.mktemp("large") / "model.gguf", shape=shape, formats="Q8_0")


@pytest.mark.parametrize("offload", ["cpu", "stream"])
def test_a_model_twice_the_size_of_the_limit_generates_within_it(vulkan, large, offload, caplog):
    settings, limit, ids = SMALL | {"prefill_chunk": 8}, large.stat().st_size // 2, random_ids(12)
    with infer.load(large, vulkan, **settings) as whole:
        wanted = logits_in_steps(whole, ids, 8)
    with infer.load(large, vulkan, memory_limit=limit, offload=offload, **settings) as model:
        found = logits_in_steps(model, ids, 8)
        assert len(model.generate(random_ids(56), ignore_eos=True).token_ids) == 8
        assert limit / 2 < peak(model) <= limit
    if offload == "stream":
        assert np.array_equal(found, wanted)
        assert re.search(r"so vulkan has .*layers \d+–11 streamed, the head streamed", caplog.text)
    else:
        assert_close(found, wanted, "default")
        assert re.search(r"so vulkan has layers 0–\d+ .*; cpu has the embeddings, layers \d+–11, the head", caplog.text)


@pytest.mark.parametrize("case", ["llama", "qwen3moe", pytest.param("qwen35", marks=pytest.mark.thorough)])
def test_streaming_changes_no_bit(vulkan, case, results, unsplit):
    path, settings = MODELS / case / "model.gguf", SMALL | {"context": 128, "prefill_chunk": 128}
    total, weights = needed(path, vulkan, **settings)
    with infer.load(path, vulkan, memory_limit=total - weights // 4, offload="stream", **settings) as model:
        assert re.search("streamed|cache of", model.placement[0].holds)
        assert np.array_equal(results(model, case), unsplit(case, vulkan, "deterministic"))


@pytest.mark.parametrize("slots", [1, 3])
def test_a_cache_of_experts_changes_no_bit_and_counts_its_hits(vulkan, slots, results, unsplit):
    with infer.load(MODELS / "qwen3moe/model.gguf", vulkan, preset="deterministic", expert_cache=slots) as model:
        assert np.array_equal(results(model, "qwen3moe"), unsplit("qwen3moe", vulkan, "deterministic"))
        model.logits([7])
        before = model.load
        model.logits([7])
        hits, misses = model.load.expert_hits - before.expert_hits, model.load.expert_misses - before.expert_misses
    # The same token chooses the same two experts in each of two layers.
    assert (hits, misses) == {1: (2, 2), 3: (4, 0)}[slots]


def test_experts_leave_the_device_before_layers_do(vulkan, results):
    path, settings = MODELS / "qwen3moe/model.gguf", SMALL | {"context": 128, "prefill_chunk": 128}
    total, weights = needed(path, vulkan, **settings)
    with infer.load(path, vulkan, memory_limit=total - weights // 3, **settings) as model:
        assert [each.holds for each in model.placement] == [
            "layers 0–1, the head",
            "the embeddings, the experts of layer 1",
        ]
        want = expected("qwen3moe")["logits"]
        assert_close(results(model, "qwen3moe")[: len(want)], want, "default")


def test_when_nothing_fits_it_says_so_before_loading_with_an_option_that_works(vulkan, large, monkeypatch):
    settings = {"prefill_chunk": 8, "preset": "deterministic"}
    monkeypatch.setattr(GpuDevice, "store", lambda *_: pytest.fail("weights were loaded"))
    breakdown = r"needs .* \(weights .*, KV cache and state .*, scratch .*\)"
    with pytest.raises(OutOfMemory, match=rf"{breakdown}, and memory_limit is 1\.0 MiB\. Set offload to cpu"):
        infer.load(large, vulkan, memory_limit="1MiB", offload="off", **settings)
    with pytest.raises(OutOfMemory, match=rf"{breakdown} for layer 0 alone, and .* Use --backend cpu"):
        infer.load(large, vulkan, memory_limit="10KiB", **settings)
    with pytest.raises(OutOfMemory, match=r"context of 2000 tokens.* Use a context of \d+ or less"):
        infer.load(large, vulkan, memory_limit="2MiB", offload="stream", context=2000, **settings)


def test_the_default_chunk_shrinks_as_a_last_resort(caplog):
    path = MODELS / "llama/model.gguf"
    total, _ = needed(path, "cpu", context=300)
    with infer.load(path, "cpu", context=300, memory_limit=total - 1) as model:
        assert engine_of(model).chunk == 64 and "prefill_chunk is 64" in caplog.text
    with pytest.raises(OutOfMemory):
        infer.load(path, "cpu", context=300, prefill_chunk=256, memory_limit=total - 1)


def test_the_default_chunk_shrinks_before_the_context_is_very_short(chosen):
    fit = chosen("llama", "cpu", memory_limit=total_of(chosen("llama", "cpu", context=300)))
    assert fit.context >= 512 and "prefill_chunk is 64" in fit.notes[0]


def test_a_model_that_takes_a_text_in_one_step_gives_up_context(chosen):
    limit = total_of(chosen("embeddinggemma", "cpu", context=128))
    with infer.load(MODELS / "embeddinggemma/model.gguf", "cpu", memory_limit=limit) as model:
        assert model.context == 128 and np.isfinite(model.embed([random_ids(128)])).all()
    with pytest.raises(OutOfMemory, match="Use a context of 128 or less"):
        chosen("embeddinggemma", "cpu", context=400, memory_limit=limit)


def test_the_advice_names_the_setting_that_is_in_the_way(vulkan, chosen):
    small = {"context": 32, "prefill_chunk": 1}
    tight = small | {"memory_limit": total_of(chosen("qwen3moe", vulkan, **small)) * 3 // 4}
    with pytest.raises(OutOfMemory, match="Set layer_split to vulkan,cpu, without counts"):
        chosen("qwen3moe", vulkan, layer_split="vulkan=2,cpu", offload="off", **tight)
    with pytest.raises(OutOfMemory, match=r"its draft needs .* Turn speculate off"):
        chosen("qwen3moe", vulkan, speculate=MODELS / "qwen3moe/model.gguf", **tight)


def test_a_state_that_no_buffer_holds_is_refused_before_loading(chosen):
    with pytest.raises(OutOfMemory, match="a layer's state takes"):
        chosen("bonsai2-untied", "cpu", limits="binding=24KiB", context=32)


@pytest.mark.thorough
def test_a_tower_runs_on_the_cpu_if_the_gpu_has_no_room_for_it(vulkan, chosen):
    settings, want = {"context": 128, "prefill_chunk": 8, "deterministic": True}, expected("qwen3vl")
    limit = total_of(chosen("qwen3vl", vulkan, **settings))
    with infer.load(MODELS / "qwen3vl/model.gguf", vulkan, memory_limit=limit, **settings) as model:
        assert_close(model.logits(want["input_ids"].tolist(), images_of("qwen3vl")), want["logits"], "default")
        (tower,) = engine_of(model).program.auxiliaries
        assert len(model.placement) == 1 and tower.device.info.kind == "cpu"
    assert tower.closed and not tower.device.pool.held


def test_on_the_cpu_streaming_is_reading_in_place(large):
    with infer.load(large, "cpu", offload="stream", **SMALL) as model:
        assert model.placement[0].weight_bytes < large.stat().st_size // 20
        assert np.isfinite(model.logits([1, 2])).all()


def test_a_second_card_is_used_before_the_cpu_and_only_their_free_memory(vulkan, large, monkeypatch):
    info, plugins = require(vulkan), Plugins()
    backend = plugins.backends[vulkan]
    cards = [replace(info, id=id, kind="gpu", name=f"card {id}", cores=1) for id in "ab"]  # As small as the model.
    total, _ = needed(large, vulkan, **SMALL)
    monkeypatch.setattr(backend, "devices", lambda: cards)
    connect = backend.open
    monkeypatch.setattr(backend, "open", lambda card, settings: rename(connect(info, settings), card))
    monkeypatch.setattr(ModelFitter, "start", lambda fitting, tell: chosen.append(fitting.choose()[1]) or 1 / 0)

    def rename(device, card):
        device.info = card
        return device

    chosen = []
    for share in (3, 0.8, 0.3):  # Half of so little is left to the driver.
        monkeypatch.setattr(GpuDevice, "free_memory", lambda _, share=share: int(2 * share * total))
        with pytest.raises(ZeroDivisionError):
            load_with(plugins, large, vulkan, None, "deterministic", {"context": 64})
    devices = [[each.device if each.backend == vulkan else "cpu" for each in fit.portions] for fit in chosen]
    assert devices == [["card a"], ["card a", "card b"], ["card a", "card b", "cpu"]]


def test_tuning_needs_one_device():
    with (
        infer.load(MODELS / "llama/model.gguf", layer_split="cpu,cpu") as model,
        pytest.raises(UsageError, match="one dev"),
    ):
        engine_of(model).local.only("tuning")
