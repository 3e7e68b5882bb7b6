"""Layers on several devices."""

import numpy as np
import pytest

import infer
from infer.errors import UsageError
from oracle_cases import MODELS, assert_close, expected
from sameness import check_sameness

KINDS = ["llama", "qwen3moe", "qwen35"]
OTHERS = ["gemma3", "gemma4", "lfm2moe", "qwen3vl", "qwen3-embedding", "embeddinggemma", "bonsai2-tied"]


def load(case, backend="auto", **settings):
    return infer.load(MODELS / case / "model.gguf", backend, **settings)


@pytest.mark.parametrize("case", KINDS + OTHERS)
def test_a_cut_changes_no_bit_on_the_cpu(case, results, unsplit):
    with load(case, layer_split="cpu,cpu") as model:
        assert len(model.placement) == 2
        assert np.array_equal(results(model, case), unsplit(case, "cpu"))


@pytest.mark.parametrize("split", ["cpu=1,cpu=1,cpu=1,cpu=1", "cpu=3,cpu", "cpu=4,cpu", ["cpu", "cpu=1"]])
def test_a_model_can_be_cut_after_any_layer(split, results, unsplit):
    with load("qwen35", layer_split=split) as model:
        assert np.array_equal(results(model, "qwen35"), unsplit("qwen35", "cpu"))


@pytest.mark.parametrize("case", KINDS)
def test_a_cut_changes_no_bit_on_a_gpu(vulkan, case, results, unsplit):
    with load(case, layer_split="vulkan=1,vulkan", preset="deterministic") as model:
        assert np.array_equal(results(model, case), unsplit(case, vulkan, "deterministic"))


@pytest.mark.parametrize("case", KINDS)
@pytest.mark.parametrize(("split", "preset"), [("vulkan=1,cpu", "deterministic"), ("reference=1,cpu", "exact")])
def test_backends_together_match_transformers(vulkan, case, split, preset, results):
    with load(case, layer_split=split, preset=preset) as model:
        assert [each.backend for each in model.placement] == [split.split("=")[0], "cpu"]
        want = expected(case)["logits"]
        assert_close(results(model, case)[: len(want)], want, preset)


def test_experts_run_on_the_cpu_while_attention_runs_on_the_gpu(vulkan, results):
    with load("qwen3moe", vulkan, cpu_experts=True, preset="deterministic") as model:
        gpu, cpu = model.placement
        assert (gpu.holds, cpu.holds) == ("layers 0–1, the head", "the embeddings, the experts of layers 0–1")
        assert gpu.cache_bytes and not cpu.cache_bytes
        want = expected("qwen3moe")["logits"]
        assert_close(results(model, "qwen3moe")[: len(want)], want, "default")


@pytest.mark.parametrize("case", ["gemma3", "qwen35"])
def test_batching_caching_and_speculation_hold_across_a_cut(case):
    check_sameness(case, "auto", others=4, layer_split="cpu=1,cpu")


def test_without_counts_the_cpu_comes_last(vulkan, chosen):
    fit = chosen("qwen3moe", "auto", layer_split="cpu,vulkan", cpu_experts=True, prefill_chunk=1)
    assert [each.backend for each in fit.portions] == [vulkan, "cpu"]


@pytest.mark.parametrize("setting", [{"cpu_experts": True}, {"expert_cache": 2}])
@pytest.mark.parametrize(("case", "reason"), [("llama", "has no experts"), ("qwen3moe", "is not on a GPU")])
def test_a_setting_that_does_nothing_says_so(case, reason, setting, chosen):
    assert chosen(case, "cpu", **setting).notes == [f"{next(iter(setting))} does nothing, because the model {reason}."]


def test_the_tools_see_across_a_cut():
    with load("llama", "cpu") as whole, load("llama", layer_split="cpu=1,cpu") as cut:
        wanted, found = (model.probe([5, 6, 7]) for model in (whole, cut))
    assert list(found) == list(wanted) == ["embedding", "layers.0.output", "layers.1.output", "logits"]
    assert all(np.array_equal(found[name], wanted[name]) for name in wanted)


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("llama", {"layer_split": "cpu=1,cpu=2"}, "places 3 layers, and the model has 2. Lower"),
        ("qwen35", {"layer_split": "cpu=1,cpu=2"}, "places 3 layers, and the model has 4"),
        ("llama", {"layer_split": "cpu,cpu=2"}, "leaves a device none"),
        ("llama", {"layer_split": "cpu=0,cpu"}, r"BACKEND\[:DEVICE\]"),
        ("llama", {"layer_split": "cpu,,cpu"}, r"BACKEND\[:DEVICE\]"),
        ("llama", {"layer_split": "cpu=1,cpu,cpu"}, "every device but one"),
        ("llama", {"layer_split": "cpu,cup"}, "cup"),
        ("llama", {"layer_split": "cpu,cpu:z80"}, "z80"),
        ("llama", {"layer_split": "cpu,cpu", "device": "plain"}, "Leave out device"),
        ("llama", {"layer_split": "cpu,cpu", "backend": "reference"}, "does not name it"),
        ("gemma4", {"layer_split": "cpu=4,cpu"}, r"share their keys. Cut it after (\d or )?5"),
        ("qwen3moe", {"cpu_experts": True, "expert_cache": 2}, "Choose one"),
    ],
)
def test_a_split_that_cannot_be_is_refused(case, settings, message):
    with pytest.raises(UsageError, match=message):
        load(case, **settings)
