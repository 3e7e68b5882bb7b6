"""On a real GPU, a kernel that the driver gets wrong or cannot compile is dropped by name."""

from dataclasses import replace
from uuid import uuid4

import pytest

from emulated_card import EmulatedCard
from infer.conformance.models import compare, results_on, tiny_model
from infer.errors import InferError
from infer.model.loading import load_with
from infer.settings import Settings
from oracle_cases import MODELS, assert_close, expected
from planted_faults import (
    kernel_names,
    lower_norm_and_product,
    merged_names,
    refuse,
    uses,
    wrong_sums_after_divergence,
)

RUN = uuid4().hex
"""It is in each driver's name, so that no verdict comes from an earlier run of the tests."""
SOUND = EmulatedCard(kind="gpu", driver=f"sound {RUN}")
ADRENO = replace(SOUND, driver=f"wrong sums {RUN}", fault=wrong_sums_after_divergence)


@pytest.fixture
def warnings(caplog):
    return lambda: [message for message in caplog.messages if "the emulated card" in message]


def is_merged(kernel):
    return "norm" in kernel.name and "matvec" in kernel.name


def test_sums_that_are_wrong_only_after_divergent_code_are_found_once(warnings, monkeypatch):
    assert "subgroups" not in kernel_names(lower_norm_and_product(ADRENO))["RmsNorm"]
    first = warnings()
    assert "subgroups' is wrong on the emulated card, so a slower one is used: in RmsNorm" in first[0]

    monkeypatch.setattr("infer.compiler.trial.Trial", None)  # The verdicts must now come from the cache.
    assert "subgroups" not in kernel_names(lower_norm_and_product(ADRENO))["RmsNorm"]
    assert warnings() == first * 2


@pytest.mark.parametrize(
    "fault", [wrong_sums_after_divergence, pytest.param(refuse, marks=pytest.mark.thorough)], ids=["wrong", "refused"]
)
def test_a_fault_that_shows_only_in_a_merged_launch_leaves_its_parts_apart(fault, warnings):
    card = replace(SOUND, driver=f"merged {fault.__name__} {RUN}", fault=lambda k: fault(k) if is_merged(k) else k)
    lowered = lower_norm_and_product(card)
    assert not [name for name in merged_names(lowered) if "norm" in name and "matvec" in name]
    assert "subgroups" in kernel_names(lowered)["RmsNorm"]
    (warning,) = warnings()
    assert "the merged kernel" in warning and "rms_norm_matvec' fails on the emulated card" in warning


def test_a_kernel_that_does_not_compile_is_dropped(warnings):
    card = replace(SOUND, kind="emulated", fault=lambda k: refuse(k) if uses(k, "dot4") else k)
    assert kernel_names(lower_norm_and_product(card, hide_features="subgroups"))["MatMul"] == "matvec"
    (warning,) = warnings()
    assert "the kernel 'matvec, int8' does not compile" in warning and "VK_ERROR_UNKNOWN" in warning


def test_a_driver_that_compiles_nothing_is_an_error(warnings):
    with pytest.raises(InferError, match="cannot compile the kernel"):
        lower_norm_and_product(replace(SOUND, driver="broken", fault=refuse))
    assert not warnings()


@pytest.mark.thorough
def test_a_model_gives_right_logits_on_a_driver_with_wrong_sums(warnings):
    want = expected("llama")
    with load_with(ADRENO.plugins, MODELS / "llama/model.gguf", "card", None, "exact", {"prefill_chunk": 8}) as model:
        assert_close(model.logits(want["input_ids"]), want["logits"])
    assert warnings()


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gemma4", "gemma-embedding", "lfm2moe", "qwen35moe"])
def test_a_sound_driver_loses_no_kernel(name, warnings):
    card = replace(SOUND, tile=(16, 16, 16))
    plugins = card.plugins
    model = tiny_model(plugins, plugins.architectures[name])
    exact = Settings(activations="f32", kv_dtype="f32")
    wanted = results_on(plugins, model, plugins.backends["reference"].devices()[0], exact)
    compare(results_on(plugins, model, card.info, Settings(prefill_chunk=16)), wanted, exact=False)
    assert not warnings()
